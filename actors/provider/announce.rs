//! Tells subscribers, the log and the records of outages what has changed at a provider.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use super::Provider;
use crate::{
    store::unix_time,
    telemetry::ImpairmentReport,
    types::{BreakerState, Event, Health},
};

/// What they were last told.
#[derive(Default)]
pub(super) struct Announced {
    health: Health,
    breaker: BreakerState,
    open_breakers: BTreeMap<Arc<str>, Arc<str>>,
    /// The records have something open for this provider.
    has_impairments: bool,
}

impl Provider {
    pub(super) fn announce_changes(&mut self, now: Instant) {
        let health = self.state.health(now);
        let breaker = self.state.breaker();
        if (self.announced.health, self.announced.breaker) != (health, breaker) {
            self.announced.health = health;
            self.announced.breaker = breaker;
            self.emit(Event::HealthChanged { provider: self.name(), health, breaker, reason: self.state.reason(now) });
        }
        self.announce_breakers();
        self.report_impairments(now);
    }

    fn announce_breakers(&mut self) {
        let before = std::mem::replace(&mut self.announced.open_breakers, self.state.open_breakers());
        let after = &self.announced.open_breakers;
        for (breaker, models, others) in [(BreakerState::Open, after, &before), (BreakerState::Closed, &before, after)]
        {
            for (model, cause) in models.iter().filter(|(model, _)| !others.contains_key(*model)) {
                self.emit(Event::BreakerChanged {
                    provider: self.name(),
                    model: model.clone(),
                    breaker,
                    cause: cause.clone(),
                });
            }
        }
    }

    fn report_impairments(&mut self, now: Instant) {
        let impairments = self.state.impairments(now);
        if impairments.is_empty() && !self.announced.has_impairments {
            return;
        }
        let provider = self.name();
        let mut tariffs =
            || self.state.model_names().map(|model| (model.clone(), self.spend.tariff(model, now))).collect();
        let report = ImpairmentReport {
            provider: &provider,
            impairments: &impairments,
            tariffs: &mut tariffs,
            now,
            unix_time: unix_time(),
        };
        let (events, wake_at) = self.shared.telemetry.report_impairments(report);
        self.announced.has_impairments = !impairments.is_empty() || wake_at.is_some();
        self.state.wake_by(wake_at);
        for event in events {
            self.emit(event);
        }
    }
}
