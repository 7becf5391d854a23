//! What a request and a provider exchange: an admission request, and a grant or a refusal.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::provider::{Counting, Generation, LastActivity, Outage, Tokens, UsualOutput};
use crate::types::{Api, Priority, Purpose, Usage, Usd, format_duration};

/// A request's position in every queue. It keeps it when it moves from one queue to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueuePosition {
    pub(super) class: usize,
    /// The request's number in order of arrival.
    serial: u64,
}

impl QueuePosition {
    pub(super) const CLASSES: usize = 4;

    /// A race already has an attempt running, so it queues behind new requests of its priority.
    pub fn new(priority: Priority, purpose: Purpose, serial: u64) -> Self {
        Self { class: priority as usize * 2 + usize::from(purpose == Purpose::Race), serial }
    }
}

/// How much a request needs this provider.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    #[default]
    Ordinary,
    /// No other provider can take the request now, so it is admitted even by a slow or half-open one.
    LastChoice,
    /// No other provider is worth waiting for, so it bypasses a breaker that a stall has opened.
    Bypass,
}

/// The terms on which a request asks for admission. Its plan sets them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Terms {
    pub purpose: Purpose,
    pub need: Need,
    /// False once the request has failed here, so that one bad request cannot open a breaker.
    pub counts_for_breaker: bool,
    /// How long it waits in the queue. `None` asks for an answer at once.
    pub queues_until: Option<Instant>,
    /// How long it waits for capacity that is shared through Redis.
    pub quota_waits_until: Option<Instant>,
    /// It knows that the breaker is open, and waits for it to close.
    pub waits_out_outage: bool,
    /// It failed here at that time, and starts only once something has succeeded since.
    pub needs_success_after: Option<Instant>,
    /// Set if the request has another provider still to try.
    pub backup: Option<Backup>,
}

/// The provider that a request would go to next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Backup {
    /// The time until the request's deadline.
    pub time_left: Duration,
    /// Its usual latency, if that is known.
    pub latency: Option<Duration>,
}

/// Asks a provider whether one attempt may start.
#[derive(Clone, Debug)]
pub(crate) struct AdmissionRequest {
    /// The endpoint that it would call.
    pub api: Api,
    pub model: Arc<str>,
    pub is_stream: bool,
    pub position: QueuePosition,
    pub input_tokens: u64,
    pub output_cap: Option<u64>,
    pub terms: Terms,
}

/// A provider's record of one attempt that it has admitted. A `Permit` holds it and returns it.
#[derive(Clone, Debug)]
pub(crate) struct Grant {
    pub api: Api,
    pub model: Arc<str>,
    pub purpose: Purpose,
    /// The most that it is expected to use.
    pub reserved: Usage,
    /// Its share of the limits on tokens.
    pub tokens: Tokens,
    pub counting: Counting,
    pub usual_output: UsualOutput,
    pub issued: Instant,
    /// Where a stream records that the model is still sending.
    pub last_activity: Arc<LastActivity>,
    /// Its number among this provider's grants.
    pub(super) id: u64,
    /// How many attempts its model was running, with this one.
    pub concurrency: u64,
    pub(super) counts_for_breaker: bool,
    pub(super) provider_generation: Generation,
    pub(super) model_generation: Generation,
}

impl Grant {
    pub fn is_probe(&self) -> bool {
        self.purpose == Purpose::Probe
    }

    /// A stream passes its trial at its first content, so its end must not count as a second trial.
    pub fn end_trial(&mut self) {
        self.provider_generation.is_trial = false;
        self.model_generation.is_trial = false;
    }
}

/// Why an attempt that is still running gets a second one beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RaceReason {
    /// Its model is stalled.
    Stall,
    /// It was sent before or during a stall that has ended, and has still not been answered.
    Stranded,
    /// Its model is alive, and it has waited far longer than comparable attempts.
    Straggler,
    /// It has passed `[hedge] after`.
    Hedge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BudgetKind {
    Provider,
    Total,
    Request,
}

/// Why a provider does not admit a request now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// Its breaker is open, for this reason.
    Down(Outage, Arc<str>),
    /// An operator has taken it out of use.
    Drained,
    /// Its breaker is half-open, and enough trials are running.
    OnTrial,
    /// It is far slower than usual.
    Slow,
    /// Nothing has succeeded since this request failed here.
    NoSuccessYet,
    /// It is in a cooldown until then.
    Cooldown(Instant),
    /// `rpm` or `tpm` has room then.
    RateLimited(Instant),
    /// `max_concurrent` or the model's learned capacity is reached.
    Busy,
    QueueFull,
    /// Redis could not record that a job with side effects is being sent.
    JobNotRecorded,
    OverBudget {
        kind: BudgetKind,
        limit: Usd,
        resets: Option<Instant>,
    },
    /// A budget has room, but running attempts have reserved it.
    BudgetReserved,
    /// Redis is unreachable, and this process has used its share of a budget.
    #[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "only Redis splits a budget"))]
    BudgetShareSpent,
    /// A budget applies, and the model has no price.
    Unpriced,
}

impl Refusal {
    /// When asking again has a chance; `None` if waiting will not help.
    pub fn lifts_at(&self, now: Instant) -> Option<Instant> {
        match self {
            Self::Down(outage, _) => Some(outage.next_probe),
            Self::Cooldown(at) | Self::RateLimited(at) => Some(*at),
            Self::OnTrial | Self::Slow | Self::NoSuccessYet => Some(now),
            Self::Busy | Self::QueueFull | Self::JobNotRecorded | Self::BudgetReserved => Some(now),
            Self::BudgetShareSpent => Some(now),
            Self::OverBudget { resets, .. } => *resets,
            Self::Drained | Self::Unpriced => None,
        }
    }

    /// The rest of a sentence that begins with the provider's name.
    pub fn explain(&self, now: Instant) -> String {
        let left = |at: &Instant| format_duration(at.saturating_duration_since(now));
        match self {
            Self::Down(outage, why) => format!("has been down for {}: {why}", format_duration(now - outage.since)),
            Self::Drained => "is drained".into(),
            Self::OnTrial => "has a half-open breaker, and enough trials are running".into(),
            Self::Slow => "is far slower than usual".into(),
            Self::NoSuccessYet => "has answered nothing since it failed".into(),
            Self::Cooldown(at) => format!("is throttled for another {}", left(at)),
            Self::RateLimited(at) => format!("is at its `rpm` or `tpm`, with no room for {}", left(at)),
            Self::Busy => "is running as many requests as it can, or as `max_concurrent` allows".into(),
            Self::QueueFull => "has a full queue".into(),
            Self::JobNotRecorded => "was not asked, since Redis could not record the job as sent".into(),
            Self::OverBudget { kind, limit, resets } => {
                let setting = match kind {
                    BudgetKind::Provider => "its `daily_budget_usd`",
                    BudgetKind::Total => "the overall `daily_usd`",
                    BudgetKind::Request => "`per_request_usd`",
                };
                let reset = resets.map_or_default(|at| format!(", which resets at 00:00 UTC, in {}", left(&at)));
                format!("would pass {setting} of {limit}{reset}")
            }
            Self::BudgetReserved => "has the rest of a daily budget reserved by running requests".into(),
            Self::BudgetShareSpent => {
                "has used this process's share of a daily budget, while Redis is unreachable".into()
            }
            Self::Unpriced => "has no price for this model, which a budget needs: add it under `[prices]`".into(),
        }
    }
}
