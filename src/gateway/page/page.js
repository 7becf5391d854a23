// Everything that came from outside is put in as text, never as markup.
const MARKS = { healthy: "✓", degraded: "!", unavailable: "✕", untried: "?" };
const WORST_FIRST = ["unavailable", "degraded", "untried", "healthy"];
const DEMO_BUTTONS = { mend: "Mend", fail: "Fail", hang: "Hang", throttle: "Throttle" };
const SLICE_SECONDS = 5;
const SLICES = 60;
// The busiest providers get a series each, and the rest share one.
const OWN_SERIES = 6;
const MAX_ROWS = { outages: 10, routes: 20, incidents: 5, named: 3 };
const isDemo = Boolean(document.body.dataset.demo);
const byId = (id) => document.getElementById(id);
let key = "";
let keysTried = 0;
let heard = null;

function make(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter(Boolean));
  return node;
}

// Changes only what differs, so that a selection or a click outlasts a redraw.
function patch(parent, children) {
  for (const [index, fresh] of children.entries()) {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old instanceof Text) {
      if (old.data !== fresh.data) old.data = fresh.data;
    } else {
      for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
      patch(old, [...fresh.childNodes]);
    }
  }
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

const show = (id, ...children) => patch(byId(id), [...make("div", "", ...children).childNodes]);

function span(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

function clock(unixSeconds) {
  const date = new Date(unixSeconds * 1000);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
const dollars = (usd) => `$${usd.toFixed(usd > 0 && usd < 1 ? 4 : 2)}`;
const times = (pair) => pair && `${span(pair.p50)} / ${span(pair.p95)}`;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const targetName = ({ provider, model }) => (model ? `${provider} (${model})` : provider);
const stateOf = (provider) => (provider.is_untried && provider.health === "healthy" ? "untried" : provider.health);
const wordFor = (state) => (state === "untried" ? "not tried yet" : state);
const facts = (rows) => rows.filter((row) => row[1]).map(([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value)));

function spend(usd, unpriced) {
  if (!unpriced) return dollars(usd);
  return usd ? `${dollars(usd)} + ${unpriced.toLocaleString()} unpriced` : "unpriced";
}

function nextStep(provider) {
  if (provider.is_drained) return "It takes nothing until it is enabled.";
  if (provider.next_probe_seconds !== null) return `Next probe in ${span(provider.next_probe_seconds)}.`;
  if (provider.cooldown_seconds !== null) return `Its cooldown ends in ${span(provider.cooldown_seconds)}.`;
  if (provider.breaker !== "half_open") return "";
  return provider.in_flight ? "A few requests are trying it." : "The next request will try it.";
}

function demoButtons(provider, inForce = "mend") {
  const button = ([behaviour, label]) => {
    const node = make("button", "", label);
    node.dataset.path = `demo/${provider}/${behaviour}`;
    node.ariaPressed = behaviour === inForce;
    return node;
  };
  return make("p", "buttons", ...Object.entries(DEMO_BUTTONS).map(button));
}

// Each part has a fixed place, so that one which appears does not move the text of the others.
function card(provider, demo) {
  const { calls_left: calls, tokens_left: tokens, budget_left_usd: budget } = provider;
  const quota = [calls !== null && count(calls, "call"), tokens !== null && count(tokens, "token"), budget !== null && dollars(budget)];
  const unwell = provider.models.filter((model) => model.health !== "healthy" && provider.models.length > 1);
  const state = stateOf(provider);
  const lasted = state === "untried" ? "" : `, ${span(provider.health_for_seconds)}`;
  const lastError = provider.last_error ? [make("span", "", `Last error, ${span(provider.last_error_ago_seconds)} ago: `), make("span", "error", provider.last_error)] : [];
  return make(
    "article",
    `panel card ${state}`,
    make("h2", "", provider.name, make("span", "state", `${MARKS[state]} ${wordFor(state)}${lasted}`)),
    make("p", "", provider.reason && make("strong", "", `${provider.reason}. `), provider.reason && nextStep(provider)),
    make("dl", "", ...facts([
      ["Breaker", provider.breaker.replace("_", "-")],
      ["Success, recent calls", provider.success_rate !== null && `${Math.round(provider.success_rate * 100)}%`],
      ["Latency p50 / p95", times(provider.latency_seconds)],
      ["First token p50 / p95", times(provider.first_token_seconds)],
      ["Running / waiting", `${provider.in_flight} / ${provider.queued}`],
      ["Quota left", quota.filter(Boolean).join(", ")],
      ["Spent today", spend(provider.cost_today_usd, provider.unpriced_requests)],
      ...unwell.map((model) => [model.name, make("span", `state ${model.health}`, `${MARKS[model.health]} ${model.health}`)]),
    ])),
    make("p", "soft", ...lastError),
    demo && demoButtons(provider.name, demo[provider.name]),
  );
}

function drawChart({ history }) {
  const totals = new Map();
  for (const [name, answers] of history.flatMap((slice) => Object.entries(slice.answered))) totals.set(name, (totals.get(name) ?? 0) + answers);
  const busiest = [...totals.keys()].toSorted((a, b) => totals.get(b) - totals.get(a));
  const series = busiest.slice(0, OWN_SERIES).toSorted().map((name) => [name, [name]]);
  if (busiest.length > OWN_SERIES) series.push([count(busiest.length - OWN_SERIES, "other"), busiest.slice(OWN_SERIES)]);
  const most = Math.max(1, ...history.map((slice) => sum(Object.values(slice.answered))));
  const start = history.at(-1).at - SLICE_SECONDS * (SLICES - 1);
  const column = (_, index) => {
    const slice = history.find(({ at }) => at === start + SLICE_SECONDS * index);
    if (!slice) return make("div", "");
    const bars = series.map(([, names], number) => {
      const bar = make("i", `s${number}`);
      bar.style.height = `${(100 * sum(names.map((name) => slice.answered[name] ?? 0))) / most}%`;
      return bar;
    });
    return make("div", "", ...bars, make("b", "", slice.lost || slice.given_up ? "✕" : slice.failed_calls && "▲"));
  };
  const tick = (third) => make("span", "", new Date((start + (third * SLICES * SLICE_SECONDS) / 3) * 1000).toLocaleTimeString());
  const legend = series.map(([label], number) => make("span", "", make("i", `s${number}`), label));
  show("chart", ...Array.from({ length: SLICES }, column));
  show("axis", ...[0, 1, 2, 3].map(tick));
  show("scale", `The tallest bar is ${count(most, "request")} in ${SLICE_SECONDS} s.`);
  show("legend", ...legend, make("span", "", "▲ failed calls"), make("span", "", "✕ requests without an answer"));
}

function drawList(id, items, row, whenEmpty) {
  const left = items.length - MAX_ROWS[id];
  const note = items.length ? left > 0 && `/status has ${left} more.` : whenEmpty;
  show(id, ...items.slice(0, MAX_ROWS[id]).map(row), note && make("li", "soft", note));
}

function outageRow(outage) {
  const going = outage.is_recovering ? ["degraded", "recovering"] : ["unavailable", "still out"];
  const [state, end] = outage.ended ? ["untried", `ended ${clock(outage.ended)}`] : going;
  const cost = outage.extra_cost_usd === null ? "unpriced" : dollars(outage.extra_cost_usd);
  const effects = `${count(outage.answered_elsewhere, "request")} answered elsewhere, ${outage.lost.toLocaleString()} lost.`;
  return make(
    "li",
    state,
    make("strong", "", `${targetName(outage)}: `, make("span", "", outage.cause)),
    make("p", "", `Began ${clock(outage.began)}, `, make("span", "state", end), ` after ${span(outage.seconds)}.`),
    make("p", "soft", `${effects} Longest wait ${span(outage.longest_wait_seconds)}. Extra cost: ${cost}.`),
  );
}

function routeRow({ name, targets }) {
  const answering = targets.filter((target) => target.is_answering).map(targetName);
  const others = targets.filter((target) => !target.is_answering).map((target) => `${MARKS[target.health]} ${targetName(target)}`);
  const now = answering.length ? answering.join(", ") : make("span", "state unavailable", "no provider can answer");
  return make("li", "", make("strong", "", `${name} → `), now, others.length > 0 && make("p", "soft", `Others: ${others.join(", ")}`));
}

function incidentRow({ at, is_lost: isLost, attempts }) {
  const step = (attempt) => make("p", "soft", `${attempt.provider}: ${attempt.message ?? "answered"} (${span(attempt.seconds)})`);
  return make("li", "", make("strong", "", `${clock(at)} ${isLost ? "✕ lost" : "✓ rescued"}`), ...attempts.map(step));
}

// What needs a banner.
function warnings(status) {
  const spent = status.providers.filter((provider) => provider.is_over_budget).map(({ name }) => name);
  return [
    status.is_stopping && `The gateway is stopping. It refuses new requests, and waits for ${count(status.running, "request")}.`,
    status.is_over_budget && "The daily budget is spent. Requests are refused until midnight UTC.",
    !status.is_over_budget && spent.length > 0 && `The daily budget of ${spent.join(", ")} is spent.`,
    status.ledger_error && `Spend is not being saved: ${status.ledger_error}`,
    status.redis?.trouble && `Redis cannot be reached, so this router keeps to its share: ${status.redis.trouble}`,
  ].filter(Boolean);
}

// The headline, and the worst of it for the tab's title.
function summary(status) {
  const troubles = [status.is_stopping && "Stopping", status.is_over_budget && "The budget is spent"];
  for (const state of WORST_FIRST.slice(0, -1)) {
    const names = status.providers.filter((provider) => stateOf(provider) === state).map(({ name }) => name);
    const who = names.length > MAX_ROWS.named ? count(names.length, "provider") : names.join(", ");
    troubles.push(names.length > 0 && `${who} ${names.length > 1 ? "are" : "is"} ${wordFor(state)}`);
  }
  const [lost, givenUp, rejected] = ["lost", "given_up", "rejected"].map((name) => sum(status.history.map((slice) => slice[name])));
  const unanswered = [lost && `${count(lost, "request")} lost`, givenUp && `${count(givenUp, "caller")} got no answer`].filter(Boolean);
  const recent = [...(unanswered.length ? unanswered : ["no requests lost"]), rejected && `${count(rejected, "request")} rejected`];
  const needsAttention = warnings(status).length > 0 && "Needs attention";
  const present = troubles.filter(Boolean);
  return {
    headline: `${present.join("; ") || needsAttention || "All providers are healthy"}; ${recent.filter(Boolean).join(", ")} in five minutes.`,
    worst: present[0] ?? unanswered[0] ?? needsAttention,
  };
}

function draw(status, demo) {
  const { requests } = status;
  const rank = (provider) => WORST_FIRST.indexOf(stateOf(provider));
  // The demo's cards stay where they are, under the pointer.
  const providers = demo ? status.providers : status.providers.toSorted((a, b) => rank(a) - rank(b));
  const counts = [
    ["Answered", requests.answered + requests.rescued],
    ["By a backup", requests.from_backup],
    ["Lost", requests.lost],
    ["Caller gave up", requests.given_up],
    ["Rejected", requests.rejected],
  ];
  const spent = ["Spent today (UTC)", spend(status.cost_today_usd, status.unpriced_requests_today)];
  const isStranded = (route) => !route.targets.some((target) => target.is_answering);
  show("providers", ...providers.map((provider) => card(provider, demo)));
  show("since", `Requests since ${clock(status.since)}`);
  show("totals", ...facts([...counts.map(([name, number]) => [name, number.toLocaleString()]), spent]));
  drawChart(status);
  drawList("outages", status.outages, outageRow, "None so far.");
  drawList("routes", status.route_statuses.toSorted((a, b) => isStranded(b) - isStranded(a)), routeRow, "None.");
  drawList("incidents", status.incidents, incidentRow, "None so far.");
}

function announce(headline, worst, banners) {
  show("summary", headline);
  show("alert", ...banners.map((text) => make("p", "", text)));
  byId("alert").hidden = banners.length === 0;
  document.title = worst ? `⚠ ${worst} – Understudy` : "Understudy";
}

// A key that no header can hold, as with a curly quote in it, is a wrong key like any other.
async function get(path) {
  const headers = /^[!-~]+$/.test(key) ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(3000) });
  if (response.status === 401) return null;
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

async function refresh() {
  let status, demo;
  try {
    [status, demo] = await Promise.all([get("status"), isDemo && get("demo")]);
  } catch {
    const from = heard ? ` What you see is from ${clock(heard.at)}.` : "";
    announce(heard ? `As of ${clock(heard.at)}: ${heard.headline}` : "No status.", "Lost contact", [`Lost contact with the gateway.${from}`]);
    document.body.classList.add("stale");
    return;
  }
  document.body.classList.remove("stale");
  byId("login").hidden = Boolean(status);
  document.querySelector("main").hidden = !status;
  if (status) {
    const { headline, worst } = summary(status);
    draw(status, demo);
    announce(headline, worst, warnings(status));
    heard = { at: Date.now() / 1000, headline };
  } else {
    const tries = keysTried > 1 ? ` (try ${keysTried})` : "";
    announce("Locked.", "", keysTried ? [`That key was not accepted${tries}.`] : []);
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  keysTried += 1;
  refresh();
});

byId("providers").addEventListener("click", async ({ target }) => {
  if (!target.dataset.path) return;
  await fetch(target.dataset.path, { method: "POST" });
  await refresh();
});

async function keepFresh() {
  await refresh().finally(() => setTimeout(keepFresh, 1000));
}

await keepFresh();
