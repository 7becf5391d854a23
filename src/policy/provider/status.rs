//! A provider as Routers and people see it.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use super::{ProviderState, model::ModelState};
use crate::types::{BreakerState, Health, ModelStatus, ProviderStatus, Vitals};

/// What a Router needs to know of a provider's health. The default is good health.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct HealthSnapshot {
    provider: Health,
    /// The models that are worse off than the provider.
    models: BTreeMap<Arc<str>, Health>,
}

impl HealthSnapshot {
    /// Whether the provider as a whole is out of use.
    pub fn is_unreachable(&self) -> bool {
        self.provider == Health::Unavailable
    }

    pub fn of(&self, model: &str) -> Health {
        *self.models.get(model).unwrap_or(&self.provider)
    }
}

/// Behind an open breaker nothing succeeds, however well the calls before it went.
fn as_of_now(vitals: Vitals, breaker: BreakerState) -> Vitals {
    if breaker == BreakerState::Open { Vitals { success_rate: Some(0.0), ..vitals } } else { vitals }
}

impl<W, R> ProviderState<W, R> {
    pub fn snapshot(&self, now: Instant) -> HealthSnapshot {
        let provider = self.control.routing_health(now);
        let models = self.models.iter().map(|(name, model)| (name, model.control.routing_health(now)));
        let worse = models.filter(|(_, health)| *health > provider).map(|(name, health)| (name.clone(), health));
        HealthSnapshot { provider, models: worse.collect() }
    }

    /// The breaker of the provider as a whole, which is as available as its best model.
    pub fn breaker(&self) -> BreakerState {
        let best_model = self.models.values().map(|model| model.control.breaker.state()).min();
        best_model.unwrap_or_default().max(self.control.breaker.state())
    }

    pub fn health(&self, now: Instant) -> Health {
        if self.breaker() == BreakerState::Open || self.control.is_drained || self.is_unreachable() {
            return Health::Unavailable;
        }
        let worst = self.models.values().map(|model| model.health(now)).fold(self.control.health(now), Health::max);
        if self.ping_problem.is_some() { Health::Degraded } else { worst.min(Health::Degraded) }
    }

    pub(super) fn record_health(&mut self, now: Instant) {
        self.control.stats.record_health(self.health(now), now);
        for model in self.models.values_mut() {
            model.control.stats.record_health(model.health(now).max(self.control.health(now)), now);
        }
    }

    /// Why the provider is not healthy: its own reason, or that of a model which is worse off.
    pub fn reason(&self, now: Instant) -> Option<String> {
        match self.models.iter().max_by_key(|(_, model)| model.health(now)) {
            Some((name, model)) if model.health(now) > self.control.health(now) => {
                let reason = model.reason(now)?;
                Some(if self.models.len() > 1 { format!("{name}: {reason}") } else { reason })
            }
            _ => self
                .control
                .reason(now)
                .or(self.ping_problem.as_ref().map(|problem| format!("its ping failed ({problem})"))),
        }
    }

    fn model_status(&self, name: &Arc<str>, model: &ModelState<W, R>, now: Instant) -> ModelStatus {
        let is_worse = model.health(now) > self.control.health(now);
        let breaker = model.control.breaker.state().max(self.control.breaker.state());
        ModelStatus {
            name: name.clone(),
            health: model.health(now).max(self.control.health(now)),
            reason: if is_worse { model.reason(now) } else { self.control.reason(now) },
            breaker,
            consecutive_failures: model.control.breaker.streak(),
            in_flight: model.control.in_flight,
            queued: model.queue.len() as u64,
            vitals: as_of_now(model.control.vitals(now), breaker),
            ..ModelStatus::default()
        }
    }

    /// Everything but spend, which the Provider actor adds.
    pub fn status(&self, now: Instant) -> ProviderStatus {
        let models: Vec<_> = self.models.iter().map(|(name, model)| self.model_status(name, model, now)).collect();
        let mut vitals = self.control.vitals(now);
        vitals.next_probe = vitals.next_probe.or(models.iter().filter_map(|model| model.vitals.next_probe).min());
        vitals.cooldown = models.iter().filter_map(|model| model.vitals.cooldown).min();
        // A stall is known to its model alone.
        let errors = models.iter().map(|model| &model.vitals).filter(|own| own.last_error.is_some());
        if let Some(latest) = errors.min_by_key(|own| own.last_error_ago) {
            vitals.last_error.clone_from(&latest.last_error);
            vitals.last_error_ago = latest.last_error_ago;
            vitals.own_words = latest.own_words;
        }
        let streaks = models.iter().map(|model| model.consecutive_failures);
        ProviderStatus {
            name: self.provider.name.clone(),
            priority: self.provider.priority,
            health: self.health(now),
            reason: self.reason(now),
            breaker: self.breaker(),
            consecutive_failures: streaks.fold(self.control.breaker.streak(), u32::max),
            in_flight: self.control.in_flight,
            queued: self.queued as u64,
            is_drained: self.control.is_drained,
            is_untried: !self.is_tried && self.health(now) == Health::Healthy,
            vitals: as_of_now(vitals, self.breaker()),
            models,
            ..ProviderStatus::default()
        }
    }
}
