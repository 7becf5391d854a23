//! Status and the record, in Prometheus's text format.
//!
//! No label needs escaping: each is a word of ours or a provider's name, which the settings keep plain.

use std::fmt::{Display, Write};

use super::record::{BOUNDS, Histogram, Record};
use crate::types::{BreakerState, Health, ProviderStatus, Status, Verdict};

struct Page(String);

impl Page {
    fn family(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, impl Display)>,
    ) {
        let _ = writeln!(self.0, "# HELP understudy_{name} {help}\n# TYPE understudy_{name} {kind}");
        for (rest_of_name, value) in samples {
            let _ = writeln!(self.0, "understudy_{name}{rest_of_name} {value}");
        }
    }

    fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        let bounds = BOUNDS.iter().map(ToString::to_string).chain(["+Inf".into()]);
        let so_far = histogram.counts.iter().scan(0, |sum, count| {
            *sum += count;
            Some(*sum as f64)
        });
        let buckets = bounds.map(|bound| format!("_bucket{}", labels(&[("le", &bound)]))).zip(so_far);
        let totals = [
            ("_sum".into(), histogram.sum.as_secs_f64()),
            ("_count".into(), histogram.counts.iter().sum::<u64>() as f64),
        ];
        self.family(name, "histogram", help, buckets.chain(totals));
    }
}

fn labels(pairs: &[(&str, &str)]) -> String {
    format!("{{{}}}", pairs.iter().map(|(name, value)| format!("{name}=\"{value}\"")).collect::<Vec<_>>().join(","))
}

pub(super) fn text(status: &Status, record: &Record) -> String {
    let mut page = Page(String::new());
    let requests = &status.requests;
    let each = |value: &dyn Fn(&ProviderStatus) -> Option<f64>| -> Vec<_> {
        status
            .providers
            .iter()
            .filter_map(|provider| Some((labels(&[("provider", &provider.name)]), value(provider)?)))
            .collect()
    };
    let split = |label: &str, values: &dyn Fn(&ProviderStatus) -> Vec<(&'static str, u64)>| -> Vec<_> {
        let of = |one: &ProviderStatus| {
            Vec::from_iter(
                values(one).into_iter().map(|(word, value)| (labels(&[("provider", &one.name), (label, word)]), value)),
            )
        };
        status.providers.iter().flat_map(of).collect()
    };

    let endings = [
        ("answered", requests.answered),
        ("rescued", requests.rescued),
        ("rejected", requests.rejected),
        ("lost", requests.lost),
        ("abandoned", requests.abandoned),
    ];
    page.family(
        "requests_total",
        "counter",
        "Requests, by how they ended.",
        endings.map(|(word, count)| (labels(&[("ending", word)]), count)),
    );
    let verdicts =
        |one: &ProviderStatus| Verdict::ALL.map(|verdict| (verdict.as_str(), one.vitals.calls(verdict))).into();
    page.family("attempts_total", "counter", "Calls made for requests, by verdict.", split("verdict", &verdicts));
    let failovers = record
        .failovers
        .iter()
        .map(|((from, to, reason), count)| (labels(&[("from", from), ("to", to), ("reason", reason)]), count));
    page.family("failovers_total", "counter", "Moves of a request from one provider to another.", failovers);
    page.family(
        "throttles_total",
        "counter",
        "Calls that a provider throttled.",
        each(&|one| Some(one.vitals.calls(Verdict::Throttled) as f64)),
    );
    page.family(
        "stalls_total",
        "counter",
        "Hangs found.",
        each(&|one| Some(record.stalls.get(&one.name).map_or(0.0, |count| *count as f64))),
    );
    page.histogram("request_duration_seconds", "From a request's arrival to its end.", &record.duration);
    page.histogram(
        "first_token_seconds",
        "From a streamed request's arrival to its first content.",
        &record.first_token,
    );
    page.histogram("queue_wait_seconds", "From a request's arrival to its first call.", &record.queued);

    let healths = [("healthy", Health::Healthy), ("degraded", Health::Degraded), ("unavailable", Health::Unavailable)];
    page.family(
        "health",
        "gauge",
        "1 for a provider's health.",
        split("state", &|one| healths.map(|(word, it)| (word, (one.health == it).into())).into()),
    );
    let states =
        [("closed", BreakerState::Closed), ("half_open", BreakerState::HalfOpen), ("open", BreakerState::Open)];
    page.family(
        "breaker",
        "gauge",
        "1 for its breaker's state.",
        split("state", &|one| states.map(|(word, it)| (word, (one.breaker == it).into())).into()),
    );
    page.family("running", "gauge", "Requests that have begun and not ended.", [(String::new(), status.running)]);
    page.family("in_flight", "gauge", "Calls that are running.", each(&|one| Some(one.in_flight as f64)));
    page.family("queued", "gauge", "Requests that wait.", each(&|one| Some(one.queued as f64)));

    let tokens = |one: &ProviderStatus| {
        vec![
            ("input", one.usage.input_tokens),
            ("cached", one.usage.cached_tokens),
            ("output", one.usage.output_tokens),
        ]
    };
    page.family("tokens_total", "counter", "Tokens used; cached ones are part of the input.", split("kind", &tokens));
    page.family("cost_usd_total", "counter", "What priced calls cost.", each(&|one| Some(one.cost_usd.as_dollars())));
    page.family(
        "unpriced_requests_total",
        "counter",
        "Calls without a price.",
        each(&|one| Some(one.unpriced_requests as f64)),
    );
    page.family(
        "budget_left_usd",
        "gauge",
        "What the daily budgets leave.",
        each(&|one| Some(one.budget_left_usd?.as_dollars())),
    );
    let cached =
        ["fresh", "stale"].into_iter().zip(record.from_cache).map(|(word, count)| (labels(&[("kind", word)]), count));
    page.family("cache_answers_total", "counter", "Requests that the cache answered.", cached);
    page.family(
        "redis_sharing",
        "gauge",
        "1 while limits are shared through Redis.",
        status.redis.iter().map(|redis| (String::new(), u8::from(redis.is_sharing))),
    );
    page.family(
        "ledger_failing",
        "gauge",
        "1 while spend cannot be saved.",
        [(String::new(), u8::from(status.ledger_error.is_some()))],
    );
    page.0
}
