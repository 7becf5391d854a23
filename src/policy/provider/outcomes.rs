//! What an attempt's first content and its end do to the provider: above all, when a breaker opens.

use std::time::{Duration, Instant};

use super::{
    ProviderState, Tokens,
    admission_control::AdmissionControl,
    breaker::{Generation, OutageCause},
    hangs::ProbeResult,
    model::ModelState,
};
use crate::{
    config::Config,
    policy::Grant,
    types::{Delivery, ErrorClass, Failure, Scope, Usage, Verdict},
};

/// How a stream began.
#[derive(Debug)]
pub(crate) struct FirstContent {
    pub at: Instant,
    /// The cooldown that the response's rate-limit headers call for.
    pub cooldown: Option<Duration>,
}

/// How an attempt ended.
#[derive(Debug)]
pub(crate) struct Report {
    /// `None` for a success.
    pub failure: Option<Failure>,
    pub usage: Usage,
    /// `None` if the attempt was never sent.
    pub duration: Option<Duration>,
    /// The time to a plain reply. A stream reports its [`FirstContent`] when that comes.
    pub answered_after: Option<Duration>,
    /// The time for each token, of a stream that was too short to report that while it ran.
    pub pace: Option<Duration>,
    /// The cooldown that the response's rate-limit headers call for.
    pub cooldown: Option<Duration>,
    pub at: Instant,
}

impl Report {
    /// For a grant that is returned unused.
    pub fn unused(now: Instant) -> Self {
        let failure = Some(Failure::new(Verdict::Abandoned, Delivery::Unsent, "it was never sent"));
        Self {
            failure,
            usage: Usage::default(),
            duration: None,
            answered_after: None,
            pace: None,
            cooldown: None,
            at: now,
        }
    }

    /// The tokens that count toward the limits; `None` if the provider never got the request.
    pub fn used_tokens(&self, grant: &Grant) -> Option<Tokens> {
        let was_sent = self.failure.as_ref().is_none_or(|failure| failure.delivery != Delivery::Unsent);
        was_sent.then(|| grant.counting.used(&self.usage))
    }
}

/// Whether `failure` shows that the model has no room beside the attempts that it is `running`.
///
/// In an outage those fail too. So the last of them count as faults, and are enough to open the breaker.
fn is_overload(failure: &Failure, running: u64, config: &Config) -> bool {
    match failure.verdict {
        Verdict::Throttled => running > 0,
        _ => failure.may_be_overload() && running >= config.breaker.failure_threshold.into(),
    }
}

/// What one attempt tells one breaker.
#[derive(Clone, Copy, PartialEq)]
enum BreakerSignal {
    Success,
    /// It counts toward the failure threshold and the failure rate.
    Failure,
    /// The breaker opens at once.
    Unusable,
    Ignore,
}

/// The signals for the provider's breaker and for the model's.
fn signals<W, R>(
    grant: &Grant,
    failure: Option<&Failure>,
    model: &ModelState<W, R>,
    config: &Config,
) -> [BreakerSignal; 2] {
    use BreakerSignal::{Failure, Ignore, Success, Unusable};
    let Some(failure) = failure else { return [Success, Success] };
    // A probe that gets any HTTP status has shown that the provider is reachable.
    let reached = if grant.is_probe() && failure.status.is_some() { Success } else { Ignore };
    let is_right_kind = model.is_for(grant.api);
    match (failure.verdict, failure.scope) {
        _ if !grant.counts_for_breaker => [Ignore, Ignore],
        (_, Scope::Ours) => [Ignore, Ignore],
        // The adaptive limit answers an overload.
        _ if !grant.is_probe() && is_overload(failure, model.control.in_flight, config) => [Ignore, Ignore],
        (Verdict::Fault, Scope::Account) => [Failure, Failure],
        (Verdict::Unusable, Scope::Account) => [Unusable, Ignore],
        // Asking a chat model for embeddings, or the reverse, must not take it out for everybody else.
        (Verdict::Fault, _) if is_right_kind == Some(false) => [reached, Ignore],
        (Verdict::Unusable, _) if is_right_kind != Some(true) => [reached, reached],
        (Verdict::Fault, _) => [reached, Failure],
        (Verdict::Unusable, Scope::UnknownModel) if !model.is_listed => [reached, reached],
        (Verdict::Unusable, _) => [reached, Unusable],
        (Verdict::CallersFault | Verdict::CannotServe, _) => [reached, reached],
        (Verdict::Success | Verdict::Throttled | Verdict::Abandoned, _) => [Ignore, Ignore],
    }
}

impl AdmissionControl {
    fn apply(&mut self, signal: BreakerSignal, generation: Generation, grant: &Grant, report: &Report, now: Instant) {
        match signal {
            BreakerSignal::Success => self.breaker.succeed(generation, now),
            BreakerSignal::Failure => self.breaker.fail(generation, now),
            BreakerSignal::Unusable => self.breaker.trip(generation, OutageCause::Unusable, now),
            BreakerSignal::Ignore => drop(self.breaker.release(generation)),
        }
        let Some(failure) = &report.failure else { return };
        // The reason for a stall says more than that of the timeouts which follow it.
        let is_same_stall = failure.delivery == Delivery::TimedOut && self.is_problem_a_stall;
        let is_failure = matches!(signal, BreakerSignal::Failure | BreakerSignal::Unusable);
        if is_failure && !is_same_stall && self.problem_as_of <= Some(grant.issued) {
            self.last_problem = failure.what.as_ref().into();
            self.problem_as_of = Some(grant.issued);
            self.is_problem_a_stall = false;
        }
    }
}

impl<W, R> ModelState<W, R> {
    /// Holds back a signal that a probe should confirm first.
    fn confirm(&mut self, signal: BreakerSignal, grant: &Grant, report: &Report, config: &Config) -> BreakerSignal {
        let Some(failure) = &report.failure else { return signal };
        // A bare 403 or 404 may be about this one request, so a model that has been answering is probed first.
        let is_ambiguous = matches!(failure.class, Some(ErrorClass::NoAccess | ErrorClass::UnknownModel));
        let can_ask_probe = !grant.is_probe() && self.last_success.is_some() && config.health.probe;
        if signal == BreakerSignal::Unusable && is_ambiguous && can_ask_probe {
            self.probe_due_at = Some(report.at);
            return BreakerSignal::Ignore;
        }
        // A model that is out for rejecting everything has to answer a probe, and not merely reject that too.
        if signal == BreakerSignal::Success && self.overruled >= config.breaker.failure_threshold {
            return BreakerSignal::Ignore;
        }
        signal
    }

    fn update_capacity(&mut self, grant: &Grant, report: &Report, config: &Config) {
        let running = self.control.in_flight;
        match &report.failure {
            // A stream has been counted at its first content.
            None if report.answered_after.is_some() => self.capacity.on_success(grant.concurrency, report.at),
            Some(failure) if failure.verdict == Verdict::Throttled => {
                self.capacity.on_overload(grant.concurrency, running, failure.retry_after, report.at);
            }
            Some(failure) if is_overload(failure, running, config) => {
                self.capacity.on_overload(grant.concurrency, running, None, report.at)
            }
            _ => {}
        }
    }

    fn update_cooldown(&mut self, grant: &Grant, report: &Report, config: &Config) {
        // A model that is still running other attempts needs fewer at once, and no pause that it did not ask for.
        let is_serving = !grant.is_probe() && self.control.in_flight > 0;
        let cooldown = &mut self.control.cooldown;
        match &report.failure {
            None => cooldown.on_success(),
            Some(failure) if is_serving && failure.retry_after.is_none() => {}
            Some(failure) if failure.verdict == Verdict::Throttled => {
                cooldown.on_throttled(failure.retry_after, config.retry.max_delay, report.at);
            }
            Some(_) => {}
        }
        if let Some(length) = report.cooldown {
            cooldown.extend_to(report.at + length);
        }
    }

    fn on_request_ended(&mut self, grant: &Grant, report: &Report) {
        if report.failure.is_some() {
            self.probe_first(grant.api);
        } else {
            self.probe_due_at = None;
            self.usual_output.record(report.usage.output_tokens, report.duration.unwrap_or_default());
        }
        match &report.failure {
            None => self.hangs.on_first_content(grant.id, report.at),
            Some(failure) if failure.verdict == Verdict::Abandoned => self.hangs.on_abandoned(grant.id, report.at),
            Some(_) => {}
        }
        if let Some(per_token) = report.pace {
            self.hangs.on_pace(grant.id, per_token, report.at);
        }
        self.hangs.on_ended(grant.id);
    }
}

impl<W, R> ProviderState<W, R> {
    pub fn on_first_content(&mut self, grant: &Grant, first: &FirstContent, now: Instant) {
        let Some(model) = self.models.get_mut(&grant.model) else { return };
        let latency = first.at - grant.issued;
        let slowness = model.hangs.slowness();
        model.last_success = Some(now);
        model.hangs.on_first_content(grant.id, first.at);
        model.capacity.on_success(grant.concurrency, first.at);
        let is_routine = model.hangs.slowness() == slowness && model.queue.len() == 0;
        let mut wake_at = if is_routine { model.hangs.wake_at() } else { Some(now) };
        if let Some(length) = first.cooldown {
            model.control.cooldown.extend_to(first.at + length);
            wake_at = Some(now);
        }
        for (control, generation) in
            [(&mut self.control, grant.provider_generation), (&mut model.control, grant.model_generation)]
        {
            control.stats.record_first_token(latency);
            if generation.is_trial {
                control.breaker.succeed(generation, now);
                wake_at = Some(now);
            }
        }
        self.last_success = Some(now);
        self.is_tried = true;
        self.wake_by(wake_at);
    }

    /// A stream has lately taken `per_token` for each token.
    pub fn on_pace(&mut self, grant: &Grant, per_token: Duration, now: Instant) {
        let Some(model) = self.models.get_mut(&grant.model) else { return };
        let slowness = model.hangs.slowness();
        model.hangs.on_pace(grant.id, per_token, now);
        if model.hangs.slowness() != slowness {
            self.wake_by(now);
        }
    }

    /// Another provider has accepted a request that this model rejected.
    pub fn on_overruled(&mut self, model: &str, now: Instant) {
        let failure_threshold = self.config().breaker.failure_threshold;
        let Some(model) = self.models.get_mut(model) else { return };
        model.overruled = model.overruled.saturating_add(1);
        if model.overruled >= failure_threshold {
            model.control.trip(OutageCause::Unusable, "it refuses requests that other providers accept".into(), now);
            self.wake_by(now);
        }
    }

    /// Takes back a grant, with the report of its attempt.
    pub fn on_attempt_ended(&mut self, grant: &Grant, report: &Report, now: Instant) {
        let config = &self.settings.config;
        let had_ping_problem = self.ping_problem.is_some();
        // A probe that hangs after a ping has failed is the second sign, so no further probes are needed.
        let is_timeout = report.failure.as_ref().is_some_and(|failure| failure.delivery == Delivery::TimedOut);
        let is_silent = is_timeout && grant.is_probe() && had_ping_problem && self.provider.detect_stalls;
        if report.failure.as_ref().is_none_or(|failure| failure.verdict != Verdict::Abandoned) {
            self.is_tried = true;
            self.ping_problem = None;
        }
        self.control.release(grant, report, now);
        let Some(model) = self.models.get_mut(&grant.model) else { return };
        model.control.release(grant, report, now);
        let were_well = !had_ping_problem && [&self.control, &model.control].iter().all(|one| one.is_unimpaired(now));
        let slowness = model.hangs.slowness();

        let [for_provider, for_model] = signals(grant, report.failure.as_ref(), model, config);
        let for_model = model.confirm(for_model, grant, report, config);
        self.control.apply(for_provider, grant.provider_generation, grant, report, now);
        model.control.apply(for_model, grant.model_generation, grant, report, now);
        if matches!(for_provider, BreakerSignal::Failure | BreakerSignal::Unusable) {
            self.probe_model = Some(grant.model.clone());
        }

        if is_silent {
            model.control.trip(OutageCause::Stall, "stalled: it answers neither a ping nor a probe".into(), now);
        }
        model.update_cooldown(grant, report, config);
        if report.failure.is_none() {
            self.last_success = Some(now);
            model.record_success(grant.api, now);
        }
        if grant.is_probe() {
            let is_down = [&self.control, &model.control].iter().any(|control| control.breaker.outage().is_some());
            let result = match for_model {
                _ if report.failure.is_none() => ProbeResult::Answered,
                BreakerSignal::Success => ProbeResult::Rejected,
                _ if is_down => ProbeResult::FailedWhileDown,
                _ => ProbeResult::Failed,
            };
            model.hangs.on_probe_ended(grant.id, result, report.at);
            model.probes_in_flight = model.probes_in_flight.saturating_sub(1);
            // Further probes decide whether this failure was chance or an outage.
            let needs_another = for_model == BreakerSignal::Failure && !is_down;
            model.probe_due_at = needs_another.then(|| now + config.breaker.open_for);
        } else {
            model.update_capacity(grant, report, config);
            model.on_request_ended(grant, report);
        }

        // After an ordinary success nothing is due, which spares nearly every request a tick.
        let is_plain_success = report.failure.is_none() && report.cooldown.is_none() && !grant.is_probe();
        let is_routine = is_plain_success && were_well && self.queued == 0 && model.hangs.slowness() == slowness;
        let wake_at = if is_routine { model.hangs.wake_at() } else { Some(now) };
        let is_unknown = report.failure.as_ref().is_some_and(|failure| failure.scope == Scope::UnknownModel);
        if is_unknown && model.may_be_forgotten() {
            self.models.remove(&grant.model);
        }
        self.wake_by(wake_at);
    }
}
