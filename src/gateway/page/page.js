// Everything that came from outside is put in as text, never as markup.
const MARKS = { healthy: "✓", degraded: "!", unavailable: "✕" };
const ACTS = { mend: "Mend", fail: "Fail", hang: "Hang", throttle: "Throttle" };
const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
let key = "";
let heardAt = null;

function make(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter(Boolean));
  return node;
}

function span(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

const dollars = (usd) => `$${usd.toFixed(usd > 0 && usd < 1 ? 4 : 2)}`;
const times = (pair) => pair && `${span(pair.p50)} / ${span(pair.p95)}`;
const facts = (rows) => rows.filter((row) => row[1]).map(([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value)));

function next(provider) {
  if (provider.is_drained) return "It takes nothing until it is enabled.";
  if (provider.next_probe_seconds !== null) return `Next probe in ${span(provider.next_probe_seconds)}.`;
  if (provider.cooldown_seconds !== null) return `It rests for another ${span(provider.cooldown_seconds)}.`;
  return provider.breaker === "half_open" ? "A few requests are trying it." : "";
}

function describe(provider) {
  const { calls_left: calls, tokens_left: tokens, budget_left_usd: budget } = provider;
  const quota = [calls !== null && `${calls} calls`, tokens !== null && `${tokens} tokens`, budget !== null && dollars(budget)];
  const ailing = provider.models.filter((model) => model.health !== "healthy" && provider.models.length > 1);
  const state = `${MARKS[provider.health]} ${provider.health}, ${span(provider.health_for_seconds)}`;
  return [
    make("h2", "", provider.name, make("span", "state", state)),
    provider.reason && make("p", "", make("strong", "", `${provider.reason}. `), next(provider)),
    make("dl", "", ...facts([
      ["Breaker", provider.breaker.replace("_", "-")],
      ["Success, recent calls", provider.success_rate !== null && `${Math.round(provider.success_rate * 100)}%`],
      ["Latency p50 / p95", times(provider.latency_seconds)],
      ["First token p50 / p95", times(provider.first_token_seconds)],
      ["Running / waiting", `${provider.in_flight} / ${provider.queued}`],
      ["Quota left", quota.filter(Boolean).join(", ")],
      ["Spent today", dollars(provider.cost_today_usd) + (provider.unpriced_requests ? ` + ${provider.unpriced_requests} unpriced` : "")],
      ...ailing.map((model) => [model.name.slice(0, 24), `${MARKS[model.health]} ${model.health}`]),
    ])),
    provider.last_error && make("p", "soft", `Last error, ${span(provider.last_error_ago_seconds)} ago: ${provider.last_error}`),
  ].filter(Boolean);
}

// Cards are kept from one drawing to the next, so that a button is never replaced under a click.
function drawCards(providers) {
  const list = byId("providers");
  const names = providers.map((provider) => provider.name).join();
  if (list.dataset.names !== names) {
    list.dataset.names = names;
    list.replaceChildren(...providers.map(({ name }) => {
      const button = ([act, label]) => Object.assign(make("button", "", label), { onclick: () => fetch(`demo/${name}/${act}`, { method: "POST" }) });
      return make("article", "", make("div", ""), document.body.dataset.demo && make("p", "acts", ...Object.entries(ACTS).map(button)));
    }));
  }
  providers.forEach((provider, index) => {
    list.children[index].className = `panel card ${provider.health}`;
    list.children[index].firstChild.replaceChildren(...describe(provider));
  });
}

function drawChart({ providers, history }) {
  const total = (slice) => Object.values(slice.answered).reduce((sum, count) => sum + count, 0);
  const most = Math.max(1, ...history.map(total));
  const column = (_, index) => {
    const slice = history.find(({ at }) => at === history.at(-1).at - 5 * (59 - index));
    if (!slice) return make("div", "");
    const bars = providers.map(({ name }, series) => {
      const bar = make("i", `s${series % 4}`);
      bar.style.height = `${(100 * (slice.answered[name] ?? 0)) / most}%`;
      return bar;
    });
    return make("div", "", ...bars, make("b", "", slice.lost ? "✕" : slice.failed_calls && "▲"));
  };
  byId("chart").replaceChildren(...Array.from({ length: 60 }, column));
  byId("scale").textContent = `top: ${(most / 5).toFixed(1)} a second`;
  const series = providers.map(({ name }, index) => make("span", "", make("i", `s${index % 4}`), name));
  byId("legend").replaceChildren(...series, make("span", "", "▲ failed calls"), make("span", "", "✕ lost requests"));
}

function drawIncidents(incidents) {
  const step = (attempt) => make("p", "soft", `${attempt.provider}: ${attempt.message ?? "answered"} (${span(attempt.seconds)})`);
  const item = ({ at, is_lost: isLost, attempts }) =>
    make("li", "", make("strong", "", `${new Date(at * 1000).toLocaleTimeString()} ${isLost ? "✕ lost" : "✓ rescued"}`), ...attempts.map(step));
  byId("incidents").replaceChildren(...(incidents.length ? incidents.slice(0, 5).map(item) : [make("li", "soft", "None so far.")]));
}

function draw(status) {
  const { requests, providers, history } = status;
  const ailing = providers.filter((provider) => provider.health !== "healthy").map(({ name, health }) => `${name} is ${health}`);
  const lost = history.reduce((sum, slice) => sum + slice.lost, 0);
  byId("summary").textContent = `${ailing.join(", ") || "All providers are healthy"}; ${lost || "no"} requests lost in five minutes.`;
  const counts = [["Answered at once", requests.answered], ["Rescued by failover", requests.rescued], ["Lost", requests.lost]];
  const spent = providers.reduce((sum, provider) => sum + provider.cost_today_usd, 0);
  byId("totals").replaceChildren(...facts([...counts.map(([name, count]) => [name, count.toLocaleString()]), ["Spent today", dollars(spent)]]));
  drawCards(providers);
  drawChart(status);
  drawIncidents(status.incidents);
  warn(status.ledger_error ?? (status.redis?.trouble && `Redis is away, so this router keeps to its share: ${status.redis.trouble}`));
}

function warn(text) {
  Object.assign(byId("alert"), { hidden: !text, textContent: text ?? "" });
}

async function refresh() {
  try {
    const response = await fetch("status", { headers: key ? { authorization: `Bearer ${key}` } : {}, signal: AbortSignal.timeout(3000) });
    byId("door").hidden = response.status !== 401;
    if (response.status === 401) {
      warn(key && "That key was not accepted.");
    } else {
      draw(await response.json());
      heardAt = new Date();
    }
    main.hidden = !response.ok;
    main.classList.remove("stale");
  } catch {
    warn(`Lost contact with the gateway.${heardAt ? ` What you see is from ${heardAt.toLocaleTimeString()}.` : ""}`);
    main.classList.add("stale");
  }
  setTimeout(refresh, 1000);
}

byId("door").onsubmit = (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
};
refresh();
