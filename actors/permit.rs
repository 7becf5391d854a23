//! Leave to make one call. However the call ends, its Provider hears of it, so no slot, trial or dollar can leak.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{
    now,
    provider::{Handle, Outcome, Progress},
    spend::Reservation,
};
use crate::{
    policy::{FirstContent, Report, Ticket},
    types::{Api, Attempt, Cost, Delivery, Failure, Purpose, Usage, Verdict},
    wire::Billing,
};

/// What a call has shown of its use so far.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Meter {
    pub billing: Option<Billing>,
    /// An estimate, for when no billing comes.
    pub output_tokens: u64,
    /// The rest that the reply's rate-limit headers call for.
    pub rest: Option<Duration>,
}

pub(super) struct Permit {
    pub provider: Arc<Handle>,
    pub meter: Meter,
    /// Hints that the provider was not sent.
    pub left_out: Vec<String>,
    pub request_id: Option<String>,
    /// Its share of the limits that hold across routers.
    #[cfg(feature = "redis")]
    pub booking: Option<crate::store::redis::Booking>,
    /// Redis has been told all that it must know before the call.
    #[cfg(feature = "redis")]
    pub is_cleared: bool,
    ticket: Ticket,
    reservation: Reservation,
    purpose: Purpose,
    sent_at: Option<Instant>,
    is_flowing: bool,
    is_reported: bool,
}

impl Permit {
    pub fn new(provider: Arc<Handle>, ticket: Ticket, reservation: Reservation, purpose: Purpose) -> Box<Self> {
        let meter = Meter::default();
        Box::new(Self {
            provider,
            meter,
            left_out: Vec::new(),
            request_id: None,
            #[cfg(feature = "redis")]
            booking: None,
            #[cfg(feature = "redis")]
            is_cleared: false,
            ticket,
            reservation,
            purpose,
            sent_at: None,
            is_flowing: false,
            is_reported: false,
        })
    }

    pub fn model(&self) -> &Arc<str> {
        &self.ticket.model
    }

    pub fn api(&self) -> Api {
        self.ticket.api
    }

    #[cfg(feature = "redis")]
    pub fn reserved_tokens(&self) -> u64 {
        self.ticket.reserved.total_tokens()
    }

    pub fn reservation(&self) -> &Reservation {
        &self.reservation
    }

    /// The call is being made. Until then the permit returns unused.
    pub fn send(&mut self, now: Instant) {
        self.sent_at = Some(now);
    }

    /// A stream has shown content. Says whether that is its first.
    pub fn flows(&mut self, now: Instant) -> bool {
        if std::mem::replace(&mut self.is_flowing, true) {
            self.ticket.pulse.beat(now);
            return false;
        }
        let first = FirstContent { at: now, previous_life: self.ticket.pulse.last(), rest: self.meter.rest.take() };
        self.provider.tell(Progress::Began(self.ticket.clone(), first));
        self.ticket.pass_trial();
        true
    }

    /// Ends when the model is judged stalled and it is this call's turn to race.
    pub fn stall(&self) -> oneshot::Receiver<RaceSlot> {
        let (entrant, turn) = oneshot::channel();
        self.provider.tell(Progress::Waiting(self.ticket.clone(), entrant));
        turn
    }

    /// Gives the refusal, if the Provider would no longer grant this permit.
    #[cfg(feature = "redis")]
    pub fn reconsider(&self) -> oneshot::Receiver<crate::policy::Refusal> {
        let (objector, objection) = oneshot::channel();
        self.provider.tell(Progress::Delayed(self.ticket.clone(), objector));
        objection
    }

    /// The attempt as it would read if it ended now.
    pub fn attempt(&self, failure: Option<&Failure>, now: Instant) -> Attempt {
        let (usage, cost) = self.charge(failure);
        Attempt {
            provider: self.provider.endpoint().name.clone(),
            model: self.ticket.model.clone(),
            purpose: self.purpose,
            verdict: failure.map_or(Verdict::Success, |failure| failure.verdict),
            status: failure.map_or(Some(200), |failure| failure.status),
            message: failure.map(Failure::message),
            duration: now - self.sent_at.unwrap_or(now),
            race: None,
            usage,
            cost,
            left_out: self.left_out.clone(),
            request_id: failure.and_then(|failure| failure.request_id.clone()).or_else(|| self.request_id.clone()),
        }
    }

    fn charge(&self, failure: Option<&Failure>) -> (Usage, Cost) {
        let price = |usage: &Usage| self.reservation.tariff.price(usage);
        if let Some(Billing { usage, cost, is_early: false }) = self.meter.billing {
            return (usage, cost.or_else(|| price(&usage)).map_or(Cost::Unpriced, Cost::Exact));
        }
        // Providers do not charge for a call that they answer with an error, or that never reached them.
        let is_free = |failure: &Failure| failure.status.is_some() || failure.delivery == Delivery::Unsent;
        if !self.is_flowing && failure.is_some_and(is_free) {
            return (Usage::default(), Cost::FREE);
        }
        let prompt = self.meter.billing.map_or(Usage::new(self.ticket.reserved.input_tokens, 0), |early| early.usage);
        let usage = Usage { output_tokens: self.meter.output_tokens, ..prompt };
        (usage, price(&usage).map_or(Cost::Unpriced, Cost::Estimated))
    }

    /// Reports the call's end: a success, unless there is a `failure`.
    pub fn finish(&mut self, failure: Option<&Failure>, now: Instant) -> Attempt {
        let attempt = self.attempt(failure, now);
        if !std::mem::replace(&mut self.is_reported, true) {
            let answered_after = (failure.is_none() && !self.is_flowing).then_some(attempt.duration);
            let report = Report {
                failure: failure.cloned(),
                usage: attempt.usage,
                took: self.sent_at.map(|_| attempt.duration),
                answered_after,
                rest: self.meter.rest,
                at: now,
            };
            #[cfg(feature = "redis")]
            if let Some(mut booking) = self.booking.take() {
                booking.used = failure
                    .is_none_or(|failure| failure.delivery != Delivery::Unsent)
                    .then(|| attempt.usage.total_tokens());
            }
            let call = self.sent_at.map(|_| attempt.clone());
            self.provider.tell(Outcome { ticket: self.ticket.clone(), reserved: self.reservation.usd, report, call });
        }
        attempt
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if !self.is_reported {
            let delivery = if self.sent_at.is_some() { Delivery::Sent } else { Delivery::Unsent };
            self.finish(Some(&Failure::new(Verdict::Abandoned, delivery, "the caller left")), now());
        }
    }
}

/// A place among the races that a stalled model's calls may run at once. It is given back when dropped.
pub(super) struct RaceSlot {
    pub provider: Arc<Handle>,
    pub model: Arc<str>,
    /// Another provider answered.
    pub was_won: bool,
}

impl Drop for RaceSlot {
    fn drop(&mut self) {
        self.provider.tell(Progress::RaceEnded { model: self.model.clone(), was_won: self.was_won });
    }
}
