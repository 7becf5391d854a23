//! An account as Routers and people see it.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use super::Account;
use crate::types::{BreakerState, Health, ModelStatus, ProviderStatus};

impl<W, R> Account<W, R> {
    /// The account's health for routing, and that of each model which is worse off.
    pub fn standing(&self, now: Instant) -> (Health, BTreeMap<Arc<str>, Health>) {
        let account = self.gate.standing(now);
        let models = self.lanes.iter().map(|(model, lane)| (model, lane.gate.standing(now)));
        (
            account,
            models.filter(|(_, health)| *health > account).map(|(model, health)| (model.clone(), health)).collect(),
        )
    }

    /// Health and breaker of the provider as a whole, which is as available as its best model.
    pub fn condition(&self, now: Instant) -> (Health, BreakerState) {
        let best_model = self.lanes.values().map(|lane| lane.gate.breaker.state()).min();
        let breaker = best_model.unwrap_or_default().max(self.gate.breaker.state());
        let worst = self.lanes.values().map(|lane| lane.gate.health(now)).fold(self.gate.health(now), Health::max);
        (
            if breaker == BreakerState::Open || self.gate.is_drained {
                Health::Unavailable
            } else {
                worst.min(Health::Degraded)
            },
            breaker,
        )
    }

    pub(super) fn note_healths(&mut self, now: Instant) {
        let (of_account, (of_provider, _)) = (self.gate.health(now), self.condition(now));
        self.gate.chart.note_health(of_provider, now);
        self.lanes
            .values_mut()
            .for_each(|lane| lane.gate.chart.note_health(lane.gate.health(now).max(of_account), now));
    }

    /// Why the provider is not healthy: the reason of the gate that is worst off.
    pub fn reason(&self, now: Instant) -> Option<String> {
        match self.lanes.iter().max_by_key(|(_, lane)| lane.gate.health(now)) {
            Some((model, lane)) if lane.gate.health(now) > self.gate.health(now) => {
                let reason = lane.gate.reason(now)?;
                Some(if self.lanes.len() > 1 { format!("{model}: {reason}") } else { reason })
            }
            _ => self.gate.reason(now),
        }
    }

    /// Everything but money, which the account does not keep.
    pub fn status(&self, now: Instant) -> ProviderStatus {
        let models = self.lanes.iter().map(|(name, lane)| {
            let worse = if lane.gate.health(now) > self.gate.health(now) { &lane.gate } else { &self.gate };
            ModelStatus {
                name: name.clone(),
                health: worse.health(now),
                reason: worse.reason(now),
                breaker: lane.gate.breaker.state().max(self.gate.breaker.state()),
                consecutive_failures: lane.gate.breaker.streak(),
                in_flight: lane.gate.in_flight,
                queued: lane.queue.len() as u64,
                vitals: lane.gate.vitals(now),
                ..ModelStatus::default()
            }
        });
        let models: Vec<_> = models.collect();
        let ((health, breaker), mut vitals) = (self.condition(now), self.gate.vitals(now));
        vitals.next_probe = vitals.next_probe.or(models.iter().filter_map(|model| model.vitals.next_probe).min());
        vitals.cooldown = models.iter().filter_map(|model| model.vitals.cooldown).min();
        ProviderStatus {
            name: self.endpoint.name.clone(),
            priority: self.endpoint.priority,
            health,
            reason: self.reason(now),
            breaker,
            consecutive_failures: models
                .iter()
                .map(|m| m.consecutive_failures)
                .fold(self.gate.breaker.streak(), u32::max),
            in_flight: self.gate.in_flight,
            queued: self.queued as u64,
            is_drained: self.gate.is_drained,
            vitals,
            models,
            ..ProviderStatus::default()
        }
    }
}
