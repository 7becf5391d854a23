//! What an operator or a reload can do to a running provider.

use std::{sync::Arc, time::Instant};

use super::ProviderState;
use crate::config::{ProviderSettings, Settings};

impl<W, R> ProviderState<W, R> {
    /// Lets running attempts finish, and admits no more.
    pub fn drain(&mut self, now: Instant) {
        self.control.is_drained = true;
        self.wake_by(now);
    }

    pub fn enable(&mut self, now: Instant) {
        self.control.is_drained = false;
        self.wake_by(now);
    }

    /// Stops the health checks of a provider that a reload has removed. Requests that began before may still use it.
    pub fn retire(&mut self) {
        self.is_retired = true;
    }

    /// Forgets every outage and cooldown. What has been used of the limits stays.
    pub fn reset_breakers(&mut self, now: Instant) {
        self.control.reset();
        self.ping_problem = None;
        self.last_ping = None;
        for model in self.models.values_mut() {
            model.control.reset();
            model.hangs.reset(now);
        }
        self.wake_by(now);
    }

    /// Takes new settings. All state is kept, unless they name another URL or key.
    pub fn reconfigure(&mut self, settings: Arc<Settings>, provider: Arc<ProviderSettings>, now: Instant) {
        if !provider.is_same_account(&self.provider) {
            self.reset_breakers(now);
        }
        self.settings = settings;
        self.provider = provider;
        let detects_hangs = self.detects_hangs();
        let counting = self.counting();
        self.control.reconfigure(&self.settings.config, &self.provider.limits);
        for (name, model) in &mut self.models {
            let limits = self.provider.model_limits.get(&**name);
            model.control.reconfigure(&self.settings.config, limits.unwrap_or(&Default::default()));
            model.is_listed = self.provider.lists(name);
            model.counting = counting;
            if !detects_hangs {
                model.hangs.stop(now);
            }
        }
        self.models.retain(|_, model| !model.may_be_forgotten() || self.provider.models.takes_unlisted);
        // A model that has left the settings cannot show that the provider is back.
        if self
            .probe_model
            .as_ref()
            .is_some_and(|name| !self.provider.models.takes_unlisted && !self.provider.lists(name))
        {
            self.probe_model = self.provider.models.listed.first().cloned();
        }
        self.add_listed_models(now);
    }
}
