//! One target of a route, as one request has found it.

use std::time::{Duration, Instant};

use crate::{
    config::{OnLimit, ProviderSettings},
    policy::{Need, Refusal},
    types::{Delivery, ErrorKind, Failure, Repair, Scope, Verdict},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    /// To be asked at once.
    Ready,
    /// A last resort that is not needed yet.
    Disabled,
    Running,
    /// Its retry has not been scheduled yet.
    Failed,
    /// To be retried at that time.
    RetryAt(Instant),
    Refused,
    /// Out of time or of retries, for now.
    GivenUp,
    /// Never to be asked again.
    Excluded,
}

/// What last kept a candidate from answering.
#[derive(Clone, Debug)]
enum LastError {
    Refusal(Refusal),
    Failure {
        verdict: Verdict,
        retry_at: Option<Instant>,
    },
    /// It cannot serve this request.
    Mismatch,
}

#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    /// Its index in the route.
    pub target: usize,
    /// The repairs that its rejections have called for.
    pub repairs: Vec<Repair>,
    /// It answered that the request was invalid.
    pub has_rejected: bool,
    pub is_last_resort: bool,
    pub(super) state: State,
    /// It is excluded as soon as none of its attempts is running.
    pub(super) is_excluded: bool,
    pub(super) need: Need,
    pub(super) attempts: u32,
    /// An attempt of this request has counted against its breaker.
    pub(super) has_failed: bool,
    pub(super) last_fault: Option<Instant>,
    /// Its provider's usual latency, if that is known.
    pub(super) latency: Option<Duration>,
    pub(super) on_limit: OnLimit,
    tries: u32,
    last_error: Option<LastError>,
}

impl Candidate {
    pub fn new(target: usize, provider: &ProviderSettings, latency: Option<Duration>) -> Self {
        Self {
            target,
            repairs: Vec::new(),
            has_rejected: false,
            is_last_resort: false,
            state: State::Ready,
            is_excluded: false,
            need: Need::Ordinary,
            attempts: 0,
            has_failed: false,
            last_fault: None,
            latency,
            on_limit: provider.on_limit,
            tries: provider.tries,
            last_error: None,
        }
    }

    /// The same candidate, to be asked only when all others are down.
    pub fn into_last_resort(self) -> Self {
        Self { is_last_resort: true, state: State::Disabled, ..self }
    }

    /// Whether this request has found it down. One failure may be chance, and a limit is no outage.
    pub(super) fn is_found_down(&self) -> bool {
        match &self.last_error {
            _ if self.state == State::Running => false,
            Some(LastError::Refusal(refusal)) => {
                matches!(refusal, Refusal::Down(..) | Refusal::Drained | Refusal::NoSuccessYet)
            }
            Some(LastError::Failure { verdict: Verdict::Fault, .. }) => self.attempts > 1 || self.is_excluded,
            Some(LastError::Failure { verdict, .. }) => *verdict == Verdict::Unusable,
            Some(LastError::Mismatch) | None => false,
        }
    }

    /// The refusal that last kept it from answering.
    pub fn refusal(&self) -> Option<&Refusal> {
        match &self.last_error {
            Some(LastError::Refusal(refusal)) => Some(refusal),
            _ => None,
        }
    }

    /// That refusal, unless it may be out of date.
    pub(super) fn current_refusal(&self) -> Option<&Refusal> {
        self.refusal().filter(|_| self.state == State::Refused)
    }

    /// When its `Retry-After` ends.
    pub(super) fn retry_after(&self) -> Option<Instant> {
        match self.last_error {
            Some(LastError::Failure { retry_at, .. }) => retry_at,
            _ => None,
        }
    }

    pub(super) fn is_ready(&self, now: Instant) -> bool {
        self.state == State::Ready || matches!(self.state, State::RetryAt(at) if at <= now)
    }

    /// Whether it is at a limit and has `on_limit = "wait"`, so that the candidates after it are not asked.
    pub(super) fn blocks_overflow(&self, wait_limit: Instant) -> bool {
        self.on_limit == OnLimit::Wait
            && match self.current_refusal() {
                // A cooldown that outlasts the wait is an outage, and not an overflow.
                Some(Refusal::Cooldown(end)) => *end <= wait_limit,
                refusal => matches!(refusal, Some(Refusal::RateLimited(_) | Refusal::Busy | Refusal::QueueFull)),
            }
    }

    pub(super) fn on_refused(&mut self, refusal: Refusal) {
        self.state = State::Refused;
        self.last_error = Some(LastError::Refusal(refusal));
    }

    pub(super) fn on_failed(&mut self, failure: &Failure, now: Instant) {
        let verdict = failure.verdict;
        let is_mismatch =
            matches!(verdict, Verdict::CannotServe | Verdict::CallersFault) || failure.scope == Scope::UnknownModel;
        let is_hopeless = failure.is_final
            || failure.delivery == Delivery::TimedOut
            || (verdict == Verdict::Unusable && self.has_failed);
        self.is_excluded |= is_mismatch || is_hopeless;
        self.state = if self.is_excluded { State::Excluded } else { State::Failed };
        self.has_failed |= matches!(verdict, Verdict::Fault | Verdict::Unusable) && !failure.is_local();
        self.has_rejected = failure.is_rejection();
        self.last_fault = (verdict == Verdict::Fault && !failure.is_local()).then_some(now);
        let retry_at = failure.retry_after.map(|wait| now + wait);
        self.last_error =
            Some(if is_mismatch { LastError::Mismatch } else { LastError::Failure { verdict, retry_at } });
    }

    /// Whether `tries` or `on_limit` wants it retried after `failure`, before any other candidate is asked.
    pub(super) fn wants_retry_first(&self, failure: &Failure, max_delay: Duration) -> bool {
        let has_tries = self.attempts < self.tries;
        match failure.verdict {
            Verdict::Throttled if self.on_limit == OnLimit::Wait => true,
            Verdict::Throttled => has_tries && failure.retry_after.is_some_and(|wait| wait <= max_delay),
            Verdict::Fault => has_tries && failure.retry_after.is_none_or(|wait| wait <= max_delay),
            _ => false,
        }
    }

    /// The kind of error that the request would end in, if this were its only candidate.
    pub(super) fn error_kind(&self) -> Option<ErrorKind> {
        Some(match self.last_error.as_ref()? {
            LastError::Mismatch => ErrorKind::Rejected,
            LastError::Failure { verdict: Verdict::Throttled, .. } => ErrorKind::Throttled,
            LastError::Failure { .. } => ErrorKind::Unavailable,
            LastError::Refusal(refusal) => match refusal {
                Refusal::OverBudget { .. }
                | Refusal::BudgetReserved
                | Refusal::BudgetShareSpent
                | Refusal::Unpriced => ErrorKind::OverBudget,
                Refusal::Cooldown(_) | Refusal::RateLimited(_) | Refusal::Busy | Refusal::QueueFull => {
                    ErrorKind::Throttled
                }
                _ => ErrorKind::Unavailable,
            },
        })
    }

    /// When a new request would have a chance here.
    pub(super) fn next_chance(&self, now: Instant) -> Option<Instant> {
        match self.last_error.as_ref()? {
            LastError::Refusal(refusal) => refusal.lifts_at(now),
            LastError::Failure { retry_at, .. } => Some(retry_at.unwrap_or(now)),
            LastError::Mismatch => None,
        }
    }
}
