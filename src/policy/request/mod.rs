//! One request's side of the policy: the order of its candidates, and what follows each thing that happens to it.
//!
//! [`Plan::on`] is the one entry. It is given a [`Cause`] and returns a [`Step`]. `tests.rs` has a row for each rule.

mod balance;
mod candidate;
mod plan;
mod rejections;
mod retries;
mod retry_budget;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

pub(crate) use self::{
    balance::{Choice, order},
    candidate::Candidate,
    plan::Plan,
    retry_budget::RetryBudget,
};
use super::{RaceReason, Refusal, Terms};
use crate::{
    config::Config,
    types::{ErrorKind, Failure},
};

/// An attempt's number within its request.
pub(crate) type AttemptId = u32;

/// What has happened to a request.
#[derive(Debug)]
pub(crate) enum Cause {
    /// It is ready to be sent: for the first time, or to recover its stream.
    Ready,
    /// The candidate with this index did not admit it.
    Refused(usize, Refusal),
    Failed(AttemptId, Failure),
    /// The attempt's provider says that it should be raced.
    Overdue(AttemptId, RaceReason),
    /// [`Plan::wake_at`] has come.
    Timer,
    /// Its stream failed after the caller had been sent a part of it.
    StreamCut(AttemptId, Failure, Delivered),
    /// Its stream has been silent this long, and the model is stalled.
    StreamStalled(AttemptId, Duration, Delivered),
}

/// What a request does next.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    /// Ask the candidate with this index for admission, for an answer at once.
    Admit(usize, Terms),
    /// Join these candidates' queues, of which there may be none, until [`Plan::wake_at`].
    Wait(Vec<(usize, Terms)>),
    /// Change nothing: an attempt that is not overdue is still running.
    Continue,
    /// No race can start. The running attempts go on, and may be raced again from that time.
    RaceLater(Instant),
    /// Prepare the request that recovers the stream, and report [`Cause::Ready`].
    Recover(Recovery),
    GiveUp {
        kind: ErrorKind,
        retry_after: Option<Duration>,
    },
}

/// How much of a stream the caller has been sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivered {
    /// Reasoning at most.
    Reasoning,
    /// Plain text.
    Text,
    /// Something that no other model can finish, such as half a tool call.
    Other,
    /// The finish.
    Everything,
}

/// How another provider finishes a stream that broke off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recovery {
    /// It adds to what the caller has.
    Continue,
    /// The caller discards what it has.
    Restart,
}

/// The budgets for extra attempts, which all requests share.
#[derive(Debug)]
pub(crate) struct RetryBudgets {
    pub retries: RetryBudget,
    pub hedges: RetryBudget,
}

impl RetryBudgets {
    pub fn record_request(&mut self, now: Instant) {
        self.retries.record_request(now);
        self.hedges.record_request(now);
    }
}

/// What a Router knows and a plan does not.
pub(crate) struct Situation<'a, G> {
    pub config: &'a Config,
    pub now: Instant,
    pub rng: &'a mut G,
    pub budgets: &'a mut RetryBudgets,
    /// Whether the target with this index in the route is known to be down.
    pub is_down: &'a dyn Fn(usize) -> bool,
    /// The cache has a stale answer that can stand in for a wait.
    pub has_stale_answer: bool,
}
