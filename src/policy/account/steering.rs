//! What an operator can do to an account while it runs.

use std::{sync::Arc, time::Instant};

use super::Account;
use crate::config::{Endpoint, Settings};

impl<W, R> Account<W, R> {
    /// A drained account finishes its running calls and takes no more.
    pub fn set_drained(&mut self, is_drained: bool, now: Instant) {
        self.gate.is_drained = is_drained;
        self.wake_by(Some(now));
    }

    /// Forgets every outage and rest. What has been used of the limits stays.
    pub fn reset_breakers(&mut self, now: Instant) {
        for gate in self.lanes.values_mut().map(|lane| &mut lane.gate).chain([&mut self.gate]) {
            gate.breaker.close();
            gate.cooldown = Default::default();
        }
        self.wake_by(Some(now));
    }

    /// Takes new settings, and keeps all state.
    pub fn reconfigure(&mut self, settings: Arc<Settings>, endpoint: Arc<Endpoint>, now: Instant) {
        self.gate.reconfigure(&settings.config, &endpoint.limits);
        for (model, lane) in &mut self.lanes {
            let limits = endpoint.model_limits.get(&**model);
            lane.gate.reconfigure(&settings.config, limits.unwrap_or(&Default::default()));
            lane.is_listed = limits.is_some() || endpoint.models.values().any(|listed| listed == model);
        }
        self.lanes.retain(|_, lane| !lane.may_be_forgotten() || endpoint.models.is_empty());
        (self.settings, self.endpoint) = (settings, endpoint);
        self.open_listed_lanes(now);
    }
}
