//! How an account's or a model's recent calls have gone, for people to look at. Nothing is decided by it.

use std::time::{Duration, Instant};

use super::Recent;
use crate::types::{Failure, Health, Percentiles, Verdict, Vitals};

/// The bits of `Chart::failures`.
const REMEMBERED: u32 = 128;

#[derive(Debug, Default)]
pub(super) struct Chart {
    counts: [u64; Verdict::ALL.len()],
    /// A bit for each of the last calls that say something of the provider, and how many there are.
    failures: (u128, u32),
    latency: Recent<128>,
    first_token: Recent<128>,
    last_error: Option<(Instant, String)>,
    health: Option<(Health, Instant)>,
}

impl Chart {
    pub fn note_first_token(&mut self, after: Duration) {
        self.first_token.push(after);
    }

    pub fn note_call(&mut self, failure: Option<&Failure>, took: Duration, now: Instant) {
        let verdict = failure.map_or(Verdict::Success, |failure| failure.verdict);
        self.counts[verdict as usize] += 1;
        match (verdict, failure) {
            (_, None) => self.latency.push(took),
            (Verdict::Fault | Verdict::Throttled | Verdict::Unusable, Some(failure)) => {
                self.last_error = Some((now, failure.message()))
            }
            _ => return,
        }
        self.failures = (self.failures.0 << 1 | u128::from(failure.is_some()), REMEMBERED.min(self.failures.1 + 1));
    }

    pub fn note_health(&mut self, health: Health, now: Instant) {
        self.health = self.health.filter(|(known, _)| *known == health).or(Some((health, now)));
    }

    pub fn vitals(&self, now: Instant) -> Vitals {
        let percentiles =
            |recent: &Recent<128>| Some(Percentiles { p50: recent.percentile(50, 1)?, p95: recent.percentile(95, 1)? });
        let (failures, calls) = self.failures;
        Vitals {
            health_for: self.health.map_or_default(|(_, since)| now - since),
            attempts: Verdict::ALL.into_iter().zip(self.counts).collect(),
            success_rate: (calls > 0).then(|| 1.0 - f64::from(failures.count_ones()) / f64::from(calls)),
            latency: percentiles(&self.latency),
            first_token: percentiles(&self.first_token),
            last_error: self.last_error.as_ref().map(|(_, error)| error.clone()),
            last_error_ago: self.last_error.as_ref().map(|(at, _)| now - *at),
            ..Vitals::default()
        }
    }
}
