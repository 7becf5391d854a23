//! What the actors tell the outside of their work. Nothing here may hold a key, a prompt or a provider's own words.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::{
    store::lock,
    types::{BreakerState, Health, Verdict},
};

/// An outage fails over every request, and must not write a warning for each.
const WARNINGS_A_SECOND: u32 = 3;

#[derive(Debug, Default)]
pub(crate) struct Telemetry {
    /// When this second began, and the failovers in it.
    failovers: Mutex<Option<(Instant, u32)>>,
}

impl Telemetry {
    pub fn failover(&self, from: &str, to: &str, verdict: Option<Verdict>, cause: &str, now: Instant) {
        let count = {
            let mut second = lock(&self.failovers);
            let current = second.filter(|(began, _)| now < *began + Duration::from_secs(1));
            second.insert(current.map_or((now, 1), |(began, count)| (began, count + 1))).1
        };
        let reason = verdict.map_or("race", Verdict::as_str);
        if count <= WARNINGS_A_SECOND {
            tracing::warn!(from, to, reason, cause, "failover");
        } else {
            tracing::debug!(from, to, reason, cause, "failover");
        }
    }

    pub fn health_changed(&self, provider: &str, health: Health, breaker: BreakerState, reason: Option<&str>) {
        match health {
            Health::Healthy => tracing::info!(provider, %health, %breaker, "health changed"),
            _ => tracing::warn!(provider, %health, %breaker, reason, "health changed"),
        }
    }
}
