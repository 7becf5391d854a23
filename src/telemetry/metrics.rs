//! Status and the record, as metrics.

use super::record::{BOUNDS, Histogram, Record};
use crate::types::{
    BreakerState, Health, MetricFamily,
    MetricKind::{self, Counter, Gauge},
    MetricSample, Metrics, ProviderStatus, Status, Verdict,
};

type Labels = Vec<(&'static str, String)>;

impl Metrics {
    fn add(
        &mut self,
        name: &str,
        kind: MetricKind,
        help: &'static str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let samples = samples.into_iter().map(|(labels, value)| MetricSample { suffix: "", labels, value }).collect();
        self.families.push(MetricFamily { name: format!("understudy_{name}"), kind, help, samples });
    }

    fn add_histogram(&mut self, name: &str, help: &'static str, histogram: &Histogram) {
        let bounds = BOUNDS.iter().map(ToString::to_string).chain(["+Inf".into()]);
        let mut samples = Vec::new();
        let mut so_far = 0.0;
        for (bound, count) in bounds.zip(histogram.counts) {
            so_far += count as f64;
            samples.push(MetricSample { suffix: "_bucket", labels: vec![("le", bound)], value: so_far });
        }
        samples.push(MetricSample { suffix: "_sum", labels: Vec::new(), value: histogram.sum.as_secs_f64() });
        samples.push(MetricSample { suffix: "_count", labels: Vec::new(), value: so_far });
        self.families.push(MetricFamily {
            name: format!("understudy_{name}"),
            kind: MetricKind::Histogram,
            help,
            samples,
        });
    }
}

fn labels(pairs: &[(&'static str, &str)]) -> Labels {
    pairs.iter().map(|(name, value)| (*name, value.to_string())).collect()
}

pub(super) fn collect(status: &Status, record: &Record) -> Metrics {
    let mut metrics = Metrics::default();
    let requests = &status.requests;
    let each = |value: &dyn Fn(&ProviderStatus) -> Option<f64>| -> Vec<_> {
        status
            .providers
            .iter()
            .filter_map(|provider| Some((labels(&[("provider", &provider.name)]), value(provider)?)))
            .collect()
    };
    let split = |label: &'static str, values: &dyn Fn(&ProviderStatus) -> Vec<(&'static str, u64)>| -> Vec<_> {
        let of = |one: &ProviderStatus| {
            Vec::from_iter(
                values(one)
                    .into_iter()
                    .map(|(word, value)| (labels(&[("provider", &one.name), (label, word)]), value as f64)),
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
    metrics.add(
        "requests_total",
        Counter,
        "Requests, by how they ended.",
        endings.map(|(word, count)| (labels(&[("ending", word)]), count as f64)),
    );
    let verdicts =
        |one: &ProviderStatus| Verdict::ALL.map(|verdict| (verdict.as_str(), one.vitals.calls(verdict))).into();
    metrics.add("attempts_total", Counter, "Calls made for requests, by verdict.", split("verdict", &verdicts));
    let failovers = record
        .failovers
        .iter()
        .map(|((from, to, reason), count)| (labels(&[("from", from), ("to", to), ("reason", reason)]), *count as f64));
    metrics.add("failovers_total", Counter, "Moves of a request from one provider to another.", failovers);
    metrics.add(
        "throttles_total",
        Counter,
        "Calls that a provider throttled.",
        each(&|one| Some(one.vitals.calls(Verdict::Throttled) as f64)),
    );
    metrics.add(
        "stalls_total",
        Counter,
        "Hangs found.",
        each(&|one| Some(record.stalls.get(&one.name).map_or(0.0, |count| *count as f64))),
    );
    metrics.add_histogram("request_duration_seconds", "From a request's arrival to its end.", &record.duration);
    metrics.add_histogram(
        "first_token_seconds",
        "From a streamed request's arrival to its first content.",
        &record.first_token,
    );
    metrics.add_histogram("queue_wait_seconds", "From a request's arrival to its first call.", &record.queued);

    let healths = [("healthy", Health::Healthy), ("degraded", Health::Degraded), ("unavailable", Health::Unavailable)];
    metrics.add(
        "health",
        Gauge,
        "1 for a provider's health.",
        split("state", &|one| healths.map(|(word, it)| (word, (one.health == it).into())).into()),
    );
    let states =
        [("closed", BreakerState::Closed), ("half_open", BreakerState::HalfOpen), ("open", BreakerState::Open)];
    metrics.add(
        "breaker",
        Gauge,
        "1 for its breaker's state.",
        split("state", &|one| states.map(|(word, it)| (word, (one.breaker == it).into())).into()),
    );
    metrics.add("running", Gauge, "Requests that have begun and not ended.", [(Vec::new(), status.running as f64)]);
    metrics.add("in_flight", Gauge, "Calls that are running.", each(&|one| Some(one.in_flight as f64)));
    metrics.add("queued", Gauge, "Requests that wait.", each(&|one| Some(one.queued as f64)));

    let tokens = |one: &ProviderStatus| {
        vec![
            ("input", one.usage.input_tokens),
            ("cached", one.usage.cached_tokens),
            ("output", one.usage.output_tokens),
        ]
    };
    metrics.add("tokens_total", Counter, "Tokens used; cached ones are part of the input.", split("kind", &tokens));
    metrics.add("cost_usd_total", Counter, "What priced calls cost.", each(&|one| Some(one.cost_usd.as_dollars())));
    metrics.add(
        "unpriced_requests_total",
        Counter,
        "Calls without a price.",
        each(&|one| Some(one.unpriced_requests as f64)),
    );
    metrics.add(
        "budget_left_usd",
        Gauge,
        "What the daily budgets leave.",
        each(&|one| Some(one.budget_left_usd?.as_dollars())),
    );
    let cached = ["fresh", "stale"]
        .into_iter()
        .zip(record.from_cache)
        .map(|(word, count)| (labels(&[("kind", word)]), count as f64));
    metrics.add("cache_answers_total", Counter, "Requests that the cache answered.", cached);
    metrics.add(
        "redis_sharing",
        Gauge,
        "1 while limits are shared through Redis.",
        status.redis.iter().map(|redis| (Vec::new(), f64::from(redis.is_sharing))),
    );
    metrics.add(
        "ledger_failing",
        Gauge,
        "1 while spend cannot be saved.",
        [(Vec::new(), f64::from(status.ledger_error.is_some()))],
    );
    metrics
}
