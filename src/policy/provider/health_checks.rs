//! When a provider wants a ping or a probe, and what follows from a stall. The Supervisor makes those calls.
//!
//! A ping asks for the list of models and is free. A probe is the smallest real request.

use std::{sync::Arc, time::Instant};

use super::{
    Action, ProviderState,
    admission_control::AdmissionControl,
    breaker::OutageCause,
    hangs::{Finding, RaceResult},
    limiter::Load,
    model::ModelState,
};
use crate::{
    policy::{Grant, RaceReason},
    types::{BreakerState, Failure, Purpose, Usage},
};

/// What a probe reserves: a few words in, and the smallest output cap that every provider accepts.
const PROBE_USAGE: Usage =
    Usage { input_tokens: 8, cached_tokens: 0, cache_write_tokens: 0, output_tokens: 16, reasoning_tokens: 0 };

impl<W, R> ProviderState<W, R> {
    /// Whether a ping could show anything that traffic or the probes of an outage do not.
    pub fn wants_ping(&self, now: Instant) -> bool {
        let has_recent_success = self.last_success.is_some_and(|at| now < at + self.config().health.interval);
        let is_in_use = !self.is_retired && !self.control.is_drained && self.control.breaker.outage().is_none();
        let has_model_to_learn_of = self.models.is_empty() || self.last_used_model().is_some();
        // A provider without a list of models is asked only until any answer has shown that it is there.
        let is_unknown = (self.last_ping.is_none() && !self.is_tried) || self.ping_problem.is_some();
        let has_ping = self.provider.preset.ping.is_some() || is_unknown;
        is_in_use && !has_recent_success && has_model_to_learn_of && has_ping
    }

    /// The last model used that is not known to be down.
    fn last_used_model(&self) -> Option<&Arc<str>> {
        let usable = self.models.iter().rev().filter(|(_, model)| model.control.breaker.state() != BreakerState::Open);
        usable.max_by_key(|(_, model)| model.last_requested).map(|(name, _)| name)
    }

    /// A failed ping opens no breaker by itself. It brings a probe, if there is a model to probe.
    pub fn on_ping(&mut self, failure: Option<&Failure>, now: Instant) {
        let result = failure.map_or(Ok(()), |failure| Err(failure.status));
        // A provider without a model list, or a key that may not read it, fails every ping alike.
        let is_repeated = self.last_ping.replace(result) == Some(result);
        let is_refusal = matches!(result, Err(Some(400..=499 | 501)));
        let is_expected = is_refusal && (is_repeated || self.provider.preset.ping.is_none());
        self.ping_problem = None;
        self.wake_by(now);
        let Some(failure) = failure.filter(|failure| !is_expected && !failure.is_local()) else {
            self.is_tried = true;
            return;
        };
        if is_refusal {
            self.is_tried |= self.models.is_empty();
        } else {
            self.ping_problem = Some(failure.what.as_ref().into());
        }
        if let Some(model) = self.last_used_model().cloned().and_then(|name| self.models.get_mut(&name)) {
            model.probe_due_at.get_or_insert(now);
        }
    }

    /// Whether only a ping can show that it is back.
    pub fn is_unreachable(&self) -> bool {
        self.ping_problem.is_some() && self.models.is_empty()
    }

    pub fn is_standby_check(&self, grant: &Grant) -> bool {
        self.models.get(&grant.model).is_some_and(|model| model.standby_check == Some(grant.id))
    }

    /// Has the model probed, unless a probe is running or scheduled.
    pub(super) fn probe_soon(&mut self, model: &str, now: Instant) {
        let has_probes = self.config().health.probe;
        let Some(model) = self.models.get_mut(model) else { return };
        if has_probes && model.probe_due_at.is_none() && model.probes_in_flight == 0 {
            model.probe_due_at = Some(now);
            self.wake_by(now);
        }
    }

    pub(super) fn detects_hangs(&self) -> bool {
        self.provider.detect_stalls && self.config().health.probe
    }

    /// An attempt that has been silent for a while wants to be told if it should be raced.
    pub fn watch(&mut self, grant: &Grant, watcher: R) {
        let Some(model) = self.models.get_mut(&grant.model) else { return };
        model.hangs.watch(grant.id, watcher);
        let wake_at = model.hangs.wake_at();
        self.wake_by(wake_at);
    }

    pub fn on_race_ended(&mut self, model: &str, reason: RaceReason, result: RaceResult, now: Instant) {
        if let Some(model) = self.models.get_mut(model) {
            model.hangs.on_race_ended(reason, result, now);
            self.wake_by(now);
        }
    }

    /// The probes, stalls and races that are due.
    pub(super) fn check_health(&mut self, now: Instant) -> Vec<Action<W, R>> {
        if let Some(name) = self.probe_model.clone().filter(|_| self.control.breaker.outage().is_some()) {
            self.add_model(&name, now);
        }
        let mut actions = Vec::new();
        for name in Vec::from_iter(self.models.keys().cloned()) {
            self.check_model(&name, &mut actions, now);
        }
        actions
    }

    fn check_model(&mut self, name: &Arc<str>, actions: &mut Vec<Action<W, R>>, now: Instant) {
        let has_probes = self.config().health.probe;
        let standby_interval = self.provider.standby_interval.filter(|_| has_probes && !self.control.is_drained);
        let is_probe_model = self.probe_model.as_ref() == Some(name);
        // A removed provider is probed only for the sake of attempts that still run there.
        let Some(model) = self.models.get_mut(name).filter(|model| !self.is_retired || model.control.in_flight > 0)
        else {
            return;
        };
        // Queued requests need all the room within the limits.
        if self.queued > 0 {
            model.hangs.postpone_calibration();
        }
        while let Some(finding) = model.hangs.poll(now) {
            actions.push(match finding {
                Finding::Stalled(evidence) => {
                    model.control.trip(OutageCause::Stall, evidence.clone(), now);
                    Action::Stalled { model: name.clone(), evidence }
                }
                Finding::Race(watcher, reason) => Action::Race { model: name.clone(), watcher, reason },
            });
        }

        let room_at = |provider: &AdmissionControl, model: &ModelState<W, R>| {
            let start =
                |control: &AdmissionControl| control.start_at(Load::default(), model.counting.used(&PROBE_USAGE), now);
            if has_probes { start(provider).max(start(&model.control)) } else { now }
        };
        // While the provider's own breaker is open, one model is probed for all.
        let recovery_probe_at = |provider: &AdmissionControl, model: &ModelState<W, R>| match provider.breaker.outage()
        {
            Some(outage) => is_probe_model.then_some(outage.next_probe),
            None => match model.control.breaker.outage() {
                Some(outage) => Some(outage.next_probe),
                None => model.probe_due_at.or(model.standby_probe_at(standby_interval)),
            },
        };
        if room_at(&self.control, model) <= now {
            let is_recovery_due = recovery_probe_at(&self.control, model).is_some_and(|due| due <= now);
            let is_well = [&self.control, &model.control].iter().all(|control| control.breaker.outage().is_none());
            let is_standby_check = is_recovery_due && is_well && model.probe_due_at.is_none();
            if is_recovery_due {
                model.probe_due_at = None;
                self.control.breaker.start_probe(now);
                model.control.breaker.start_probe(now);
            }
            if has_probes && (is_recovery_due || model.hangs.probe_at().is_some_and(|due| due <= now)) {
                self.grants += 1;
                model.last_checked = now;
                if is_standby_check {
                    model.standby_check = Some(self.grants);
                }
                actions.push(Action::Probe(grant_probe(self.grants, name, &mut self.control, model, now)));
            }
        }

        let probe_at = recovery_probe_at(&self.control, model).into_iter().chain(model.hangs.probe_at()).min();
        let probe_at = probe_at.map(|at| at.max(room_at(&self.control, model)));
        let finding_at = model.hangs.finding_at();
        self.wake_by(probe_at);
        self.wake_by(finding_at);
    }
}

fn grant_probe<W, R>(
    id: u64,
    name: &Arc<str>,
    provider: &mut AdmissionControl,
    model: &mut ModelState<W, R>,
    now: Instant,
) -> Grant {
    let grant = Grant {
        api: model.next_api_to_probe(),
        model: name.clone(),
        purpose: Purpose::Probe,
        reserved: PROBE_USAGE,
        issued: now,
        last_activity: model.hangs.last_activity.clone(),
        id,
        concurrency: 0,
        tokens: model.counting.used(&PROBE_USAGE),
        counting: model.counting,
        usual_output: model.usual_output,
        counts_for_breaker: true,
        provider_generation: provider.breaker.generation(),
        model_generation: model.control.breaker.generation(),
    };
    model.probes_in_flight += 1;
    model.hangs.on_probe_started(id, now);
    provider.acquire(&grant);
    model.control.acquire(&grant);
    grant
}
