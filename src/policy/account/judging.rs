//! What the end of a call does to the account: the "provider" column of the verdict table.

use std::time::{Duration, Instant};

use super::Account;
use crate::{
    policy::{
        FirstContent, Report, Ticket,
        breaker::{Breaker, Cause, Pass},
    },
    types::{BreakerState, Delivery, ErrorClass, Failure, Scope, Verdict},
};

/// What one call says about one gate.
#[derive(Clone, Copy, PartialEq)]
enum Says {
    Works,
    Fails,
    Unusable,
    Nothing,
}

impl Says {
    /// What a call says about the account, and about the model.
    fn of(ticket: &Ticket, failure: Option<&Failure>, is_listed: bool, is_right_kind: Option<bool>) -> (Self, Self) {
        let Some(failure) = failure else { return (Self::Works, Self::Works) };
        let is_probe = ticket.serial.is_none();
        // An account's probe must not be held against it for what is wrong with one model.
        let reached = if is_probe && failure.status.is_some() { Self::Works } else { Self::Nothing };
        match (failure.verdict, failure.scope) {
            _ if !ticket.counts => (Self::Nothing, Self::Nothing),
            (_, Scope::Ours) => (Self::Nothing, Self::Nothing),
            (Verdict::Fault, Scope::Account) => (Self::Fails, Self::Fails),
            (Verdict::Unusable, Scope::Account) => (Self::Unusable, Self::Nothing),
            // Asking a chat model for embeddings, or the reverse, must not take it out for those who use it rightly.
            (Verdict::Fault, _) if is_right_kind == Some(false) => (reached, Self::Nothing),
            (Verdict::Unusable, _) if is_right_kind != Some(true) => (reached, reached),
            (Verdict::Fault, _) => (reached, Self::Fails),
            (Verdict::Unusable, Scope::UnknownModel) if !is_listed => (reached, reached),
            (Verdict::Unusable, _) => (reached, Self::Unusable),
            (Verdict::CallersFault | Verdict::CannotServe, _) => (reached, reached),
            (Verdict::Success | Verdict::Throttled | Verdict::Abandoned, _) => (Self::Nothing, Self::Nothing),
        }
    }

    fn tell(self, breaker: &mut Breaker, pass: Pass, now: Instant) {
        match self {
            Self::Works => breaker.succeed(pass, now),
            Self::Fails => breaker.fail(pass, now),
            Self::Unusable => breaker.trip(pass, Cause::Unusable, now),
            Self::Nothing => drop(breaker.release(pass)),
        }
    }
}

impl<W, R> Account<W, R> {
    pub fn stream_began(&mut self, ticket: &Ticket, first: &FirstContent, now: Instant) {
        let FirstContent { at, previous_life, rest } = *first;
        let Some(lane) = self.lanes.get_mut(&ticket.model) else { return };
        rest.iter().for_each(|rest| lane.gate.cooldown.rest_until(at + *rest));
        lane.last_success = Some(now);
        lane.stall.heard(previous_life);
        lane.stall.answered(at - ticket.issued, at);
        lane.races.withdraw(ticket.serial.unwrap_or_default());
        let mut wake_at = rest.map(|_| now).or(lane.stall.wants_probe_at());
        for (gate, pass) in [(&mut self.gate, ticket.account_pass), (&mut lane.gate, ticket.model_pass)] {
            gate.chart.note_first_token(at - ticket.issued);
            if pass.is_trial() {
                gate.breaker.succeed(pass, now);
                wake_at = Some(now);
            }
        }
        self.last_success = Some(now);
        self.wake_by(wake_at);
    }

    /// Another provider has accepted a request that this model refused.
    pub fn overruled(&mut self, model: &str, now: Instant) {
        let failure_threshold = self.config().breaker.failure_threshold;
        let Some(lane) = self.lanes.get_mut(model) else { return };
        lane.overruled = lane.overruled.saturating_add(1);
        if lane.overruled >= failure_threshold {
            lane.gate.breaker.trip(lane.gate.breaker.probe_pass(), Cause::Unusable, now);
            lane.gate.trouble = "it refuses requests that other providers accept".into();
            self.wake_by(Some(now));
        }
    }

    /// Takes back a ticket, with the story of its call.
    pub fn report(&mut self, ticket: &Ticket, report: &Report, now: Instant) {
        let failure = report.failure.as_ref();
        let was_sent = failure.is_none_or(|failure| failure.delivery != Delivery::Unsent);
        let used = was_sent.then(|| report.usage.total_tokens());
        let (max_delay, open_for) = (self.config().retry.max_delay, self.config().breaker.open_for);
        let has_probes = self.config().health.probe;
        let failure_threshold = self.config().breaker.failure_threshold;
        self.gate.give_back(ticket, used, now);
        let Some(lane) = self.lanes.get_mut(&ticket.model) else { return };
        lane.gate.give_back(ticket, used, now);

        let (of_account, mut of_model) = Says::of(ticket, failure, lane.is_listed, lane.is_for(ticket.api));
        lane.probes_in_flight = lane.probes_in_flight.saturating_sub(ticket.serial.is_none().into());
        // A bare 403 or 404 may be about this one request, so a model that has been answering is probed first.
        let is_ambiguous = failure
            .is_some_and(|failure| matches!(failure.class, Some(ErrorClass::NoAccess | ErrorClass::UnknownModel)));
        if of_model == Says::Unusable
            && is_ambiguous
            && ticket.serial.is_some()
            && lane.last_success.is_some()
            && has_probes
        {
            of_model = Says::Nothing;
            lane.doubt_at = Some(now);
        }
        // A model that is out for refusing everything has to answer a probe, and not merely refuse that too.
        if failure.is_some() && of_model == Says::Works && lane.overruled >= failure_threshold {
            of_model = Says::Nothing;
        }
        let mut is_routine = failure.is_none() && report.rest.is_none() && self.queued == 0;
        for (gate, says, pass) in
            [(&mut self.gate, of_account, ticket.account_pass), (&mut lane.gate, of_model, ticket.model_pass)]
        {
            report.took.filter(|_| ticket.serial.is_some()).inspect(|took| gate.chart.note_call(failure, *took, now));
            let before = gate.breaker.state();
            says.tell(&mut gate.breaker, pass, now);
            is_routine &= before == BreakerState::Closed;
            // The reason for a stall or a bad key says more than that of the failures which follow it.
            let keeps_reason =
                gate.breaker.outage().is_some_and(|outage| outage.cause != Cause::Faults) && says == Says::Fails;
            if let (Some(failure), Says::Fails | Says::Unusable, false) = (failure, says, keeps_reason) {
                gate.trouble = failure.what.as_ref().into();
            }
        }

        match failure {
            None => {
                self.last_success = Some(now);
                lane.note_success(ticket.api, now);
                lane.gate.cooldown.note_success();
            }
            Some(failure) if failure.verdict == Verdict::Throttled => {
                lane.gate.cooldown.rest(failure.hint, max_delay, report.at);
            }
            Some(_) if matches!(of_account, Says::Fails | Says::Unusable) => self.witness = Some(ticket.model.clone()),
            Some(_) => {}
        }
        report.rest.iter().for_each(|rest| lane.gate.cooldown.rest_until(report.at + *rest));

        let took: Duration = report.at.saturating_duration_since(ticket.issued);
        match ticket.serial {
            None if of_model == Says::Works => {
                lane.stall.probe_answered(took, now);
                lane.doubt_at = None;
            }
            None => {
                let is_down = [&self.gate, &lane.gate].iter().any(|gate| gate.breaker.outage().is_some());
                lane.stall.probe_failed(is_down, now);
                lane.doubt_at = (of_model == Says::Fails && !is_down).then(|| now + open_for);
            }
            Some(serial) => {
                lane.races.withdraw(serial);
                failure.inspect(|_| lane.doubt(ticket.api));
                if failure.is_none() {
                    lane.doubt_at = None;
                    lane.note_output(report.usage.output_tokens);
                    lane.stall.heard(lane.pulse.last().min(report.at));
                    report.answered_after.iter().for_each(|after| lane.stall.answered(*after, report.at));
                    lane.stall.heard(report.at);
                }
                if lane.gate.in_flight == 0 {
                    lane.stall.no_calls_left();
                }
            }
        }

        let wake_at = if is_routine && ticket.serial.is_some() { lane.stall.wants_probe_at() } else { Some(now) };
        if failure.is_some_and(|failure| failure.scope == Scope::UnknownModel) && lane.may_be_forgotten() {
            self.lanes.remove(&ticket.model);
        }
        self.wake_by(wake_at);
    }
}
