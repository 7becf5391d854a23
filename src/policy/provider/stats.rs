//! How a provider's or a model's recent attempts have gone. This is for status only, and decides nothing.

use std::time::{Duration, Instant};

use crate::{
    policy::Samples,
    types::{Failure, Health, Percentiles, Verdict, Vitals},
};

#[derive(Debug, Default)]
pub(super) struct Stats {
    counts: [u64; Verdict::ALL.len()],
    /// One bit for each of the last `judged` attempts that the provider answered or failed. A failure is a 1.
    failures: u128,
    judged: u32,
    latency: Samples<128>,
    first_token: Samples<128>,
    /// When it came, its message, and how much of that is in our own words.
    last_error: Option<(Instant, String, usize)>,
    /// The present health, and since when.
    health: Option<(Health, Instant)>,
}

fn is_providers_fault(verdict: Verdict) -> bool {
    matches!(verdict, Verdict::Fault | Verdict::Throttled | Verdict::Unusable)
}

impl Stats {
    pub fn record_first_token(&mut self, latency: Duration) {
        self.first_token.push(latency);
    }

    pub fn record_error(&mut self, failure: &Failure, now: Instant) {
        if is_providers_fault(failure.verdict) {
            self.last_error = Some((now, failure.message(), failure.what.len()));
        }
    }

    pub fn record_attempt(&mut self, failure: Option<&Failure>, duration: Duration) {
        let verdict = failure.map_or(Verdict::Success, |failure| failure.verdict);
        self.counts[verdict as usize] += 1;
        match failure {
            None => self.latency.push(duration),
            Some(_) if is_providers_fault(verdict) => {}
            Some(_) => return,
        }
        self.failures = self.failures << 1 | u128::from(failure.is_some());
        self.judged = u128::BITS.min(self.judged + 1);
    }

    pub fn record_health(&mut self, health: Health, now: Instant) {
        if self.health.is_none_or(|(known, _)| known != health) {
            self.health = Some((health, now));
        }
    }

    pub fn vitals(&self, now: Instant) -> Vitals {
        let percentiles = |samples: &Samples<128>| {
            Some(Percentiles { p50: samples.percentile(50, 1)?, p95: samples.percentile(95, 1)? })
        };
        Vitals {
            health_for: self.health.map_or_default(|(_, since)| now - since),
            attempts: Verdict::ALL.into_iter().zip(self.counts).collect(),
            success_rate: (self.judged > 0)
                .then(|| 1.0 - f64::from(self.failures.count_ones()) / f64::from(self.judged)),
            latency: percentiles(&self.latency),
            first_token: percentiles(&self.first_token),
            last_error: self.last_error.as_ref().map(|(_, error, _)| error.clone()),
            own_words: self.last_error.as_ref().map_or(0, |(.., length)| *length),
            last_error_ago: self.last_error.as_ref().map(|(at, ..)| now - *at),
            ..Vitals::default()
        }
    }
}
