//! What a request and a provider say to each other: an ask, a ticket or a refusal, and at last a report.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    breaker::{Outage, Pass},
    stall::Pulse,
};
use crate::types::{Api, Failure, Priority, Usage, Usd, spoken};

/// A request's place in every queue. It keeps it when it moves from one queue to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub(super) class: usize,
    /// Its number in order of arrival.
    pub(super) serial: u64,
}

impl Place {
    pub(super) const CLASSES: usize = 4;

    /// A race already has a call running, so it goes behind new requests of its priority.
    pub fn new(priority: Priority, is_race: bool, serial: u64) -> Self {
        Self { class: priority as usize * 2 + usize::from(is_race), serial }
    }
}

/// How badly a request needs this provider.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    #[default]
    Ordinary,
    /// No other provider can take it now, so it joins a trial however many are running.
    LastChoice,
    /// No other provider is worth waiting for, so it is sent even into a stall.
    LastHope,
}

#[derive(Clone, Debug)]
pub(crate) struct Ask {
    /// The provider's endpoint that it would call.
    pub api: Api,
    pub model: Arc<str>,
    pub place: Place,
    pub need: Need,
    pub input_tokens: u64,
    pub output_cap: Option<u64>,
    /// False once the request has failed here: one bad request must not open a breaker by itself.
    pub counts: bool,
    /// Until when it will wait in the queue, if at all.
    pub waits_until: Option<Instant>,
    /// It knows that the breaker is open, and waits for it to close.
    pub waits_out_outage: bool,
    /// It failed here then, and starts only once something has succeeded since.
    pub needs_success_after: Option<Instant>,
}

/// Leave to make one call, with its share of the limits reserved.
#[derive(Clone, Debug)]
pub(crate) struct Ticket {
    pub api: Api,
    pub model: Arc<str>,
    pub reserved: Usage,
    pub issued: Instant,
    /// Where a flowing stream shows that the model is alive.
    pub pulse: Arc<Pulse>,
    /// The request's number; `None` for a probe.
    pub(super) serial: Option<u64>,
    pub(super) counts: bool,
    pub(super) account_pass: Pass,
    pub(super) model_pass: Pass,
}

impl Ticket {
    /// A stream's trial is passed at its first content, so its end must not count as another.
    pub fn pass_trial(&mut self) {
        (self.account_pass, self.model_pass) = (self.account_pass.past_trial(), self.model_pass.past_trial());
    }
}

/// How a stream began.
#[derive(Debug)]
pub(crate) struct FirstContent {
    pub at: Instant,
    /// When any stream of this model last had content before that.
    pub previous_life: Instant,
    /// A rest that the reply's rate-limit headers call for.
    pub rest: Option<Duration>,
}

/// How a call ended.
#[derive(Debug)]
pub(crate) struct Report {
    /// `None` for a success.
    pub failure: Option<Failure>,
    pub usage: Usage,
    /// How long the call took; `None` if its ticket went unused.
    pub took: Option<Duration>,
    /// The time to a plain reply. A stream tells of its first content when that comes.
    pub answered_after: Option<Duration>,
    /// A rest that the reply's rate-limit headers call for.
    pub rest: Option<Duration>,
    pub at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BudgetKind {
    Provider,
    Total,
    Request,
}

/// Why a provider does not take a request now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// Its breaker is open, for this reason.
    Down(Outage, Arc<str>),
    /// An operator has taken it out of use.
    Drained,
    /// It has as many trials as it wants.
    OnTrial,
    /// Nothing has succeeded since this request failed here.
    Unproven,
    /// It asked for a pause until then.
    Resting(Instant),
    /// `rpm` or `tpm` has room then.
    Limited(Instant),
    /// `max_concurrent` is reached.
    Busy,
    QueueFull,
    OverBudget {
        kind: BudgetKind,
        limit: Usd,
        resets: Option<Instant>,
    },
    /// A budget has room, but running calls have reserved it.
    BudgetReserved,
    /// A budget applies, and the model has no price to hold against it.
    Unpriced,
}

impl Refusal {
    /// When asking again has a chance; `None` if waiting will not help.
    pub fn lifts_at(&self, now: Instant) -> Option<Instant> {
        match self {
            Self::Down(outage, _) => Some(outage.next_probe),
            Self::Resting(at) | Self::Limited(at) => Some(*at),
            Self::OnTrial | Self::Unproven | Self::Busy | Self::QueueFull | Self::BudgetReserved => Some(now),
            Self::OverBudget { resets, .. } => *resets,
            Self::Drained | Self::Unpriced => None,
        }
    }

    /// The rest of a sentence that begins with the provider's name.
    pub fn explain(&self, now: Instant) -> String {
        let left = |at: &Instant| spoken(at.saturating_duration_since(now));
        match self {
            Self::Down(outage, why) => format!("has been down for {}: {why}", spoken(now - outage.since)),
            Self::Drained => "is drained".into(),
            Self::OnTrial => "is on trial after an outage".into(),
            Self::Unproven => "has answered nothing since it failed".into(),
            Self::Resting(at) => format!("asked for a pause, of which {} are left", left(at)),
            Self::Limited(at) => format!("is at its `rpm` or `tpm`, with no room for {}", left(at)),
            Self::Busy => "is at its `max_concurrent`".into(),
            Self::QueueFull => "has a full queue".into(),
            Self::OverBudget { kind, limit, resets } => {
                let setting = match kind {
                    BudgetKind::Provider => "its `daily_budget_usd`",
                    BudgetKind::Total => "the overall `daily_usd`",
                    BudgetKind::Request => "`per_request_usd`",
                };
                let reset = resets.map(|at| format!(", which resets at 00:00 UTC, in {}", left(&at)));
                format!("would pass {setting} of {limit}{}", reset.unwrap_or_default())
            }
            Self::BudgetReserved => "has the rest of a daily budget reserved by calls that are running".into(),
            Self::Unpriced => "has no price for this model, which a budget needs: add it under `[prices]`".into(),
        }
    }
}
