//! What happens, as it happens.

use std::{sync::Arc, time::Duration};

use serde::Serialize;

use super::{Attempt, BreakerState, Cached, ErrorKind, Health, Outage, RequestInfo, Usd, Verdict, seconds};

/// One thing that happened. [`Subscribe`](crate::Subscribe) asks for them.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// A request has ended, for a stream at its last event.
    #[non_exhaustive]
    RequestFinished {
        /// The request.
        request: Arc<RequestInfo>,
        /// How it ended.
        ending: Ending,
        /// Who answered.
        provider: Option<Arc<str>>,
        /// The kind of its error.
        error: Option<ErrorKind>,
        /// Every attempt that was made.
        attempts: Vec<Attempt>,
        /// From its arrival to its end.
        #[serde(rename = "seconds", serialize_with = "seconds")]
        duration: Duration,
    },
    /// A request's attempt has failed in any way, throttling included.
    AttemptFailed(Attempt),
    /// A request has gone on to another provider.
    #[non_exhaustive]
    Failover {
        /// The request.
        request: Arc<RequestInfo>,
        /// The provider that it leaves.
        from: Arc<str>,
        /// The provider that it calls now.
        to: Arc<str>,
        /// The verdict on the first; `None` for a race.
        reason: Option<Verdict>,
    },
    /// A provider is throttling.
    #[non_exhaustive]
    Throttled {
        /// The request.
        request: Arc<RequestInfo>,
        /// The provider.
        provider: Arc<str>,
        /// Its model.
        model: Arc<str>,
        /// Its `Retry-After`, if it gave one.
        #[serde(rename = "hint_seconds", serialize_with = "seconds")]
        hint: Option<Duration>,
    },
    /// A provider's health or breaker has changed.
    HealthChanged {
        /// The provider.
        provider: Arc<str>,
        /// Its health now.
        health: Health,
        /// Its breaker now.
        breaker: BreakerState,
        /// Why it is not healthy.
        reason: Option<String>,
    },
    /// A model's breaker has opened, or has closed again.
    #[non_exhaustive]
    BreakerChanged {
        /// The provider.
        provider: Arc<str>,
        /// Its model.
        model: Arc<str>,
        /// Open or closed.
        breaker: BreakerState,
        /// Why it opened.
        cause: Arc<str>,
    },
    /// An outage has begun.
    OutageBegan(Outage),
    /// An outage has ended.
    OutageEnded(Outage),
    /// An idle model has failed the probe that `standby_interval` calls for.
    #[non_exhaustive]
    StandbyFailed {
        /// The provider.
        provider: Arc<str>,
        /// Its model.
        model: Arc<str>,
        /// What went wrong, in our own words.
        cause: Arc<str>,
    },
    /// A model hangs.
    Stalled {
        /// The provider.
        provider: Arc<str>,
        /// Its model.
        model: Arc<str>,
        /// The evidence.
        reason: Arc<str>,
    },
    /// A daily budget is 80% spent, or has refused its first request. Each comes once a day.
    Budget {
        /// Whose it is; `None` for the overall budget.
        provider: Option<Arc<str>>,
        /// The budget.
        limit: Usd,
        /// Whether it has begun to refuse requests.
        is_spent: bool,
    },
    /// The cache has answered a request.
    CacheStoodIn(Cached),
    /// The subscriber was too slow, and this many events were dropped.
    Missed(u64),
}

impl Event {
    /// The request that it belongs to, if it belongs to one.
    pub fn request(&self) -> Option<&RequestInfo> {
        match self {
            Self::RequestFinished { request, .. }
            | Self::Failover { request, .. }
            | Self::Throttled { request, .. } => Some(request),
            Self::AttemptFailed(attempt) => attempt.request.as_deref(),
            _ => None,
        }
    }
}

impl actix::Message for Event {
    type Result = ();
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ending {
    /// Its first attempt, or a fresh cached answer, answered it.
    Answered,
    /// It was answered after an attempt had failed or stalled, or by a stale cached answer.
    Rescued,
    /// It was at fault itself.
    Rejected,
    /// It got an error that was no fault of its own.
    Lost,
    /// Its caller left.
    Abandoned,
}
