//! Every message between the actors. Those that callers send are in `src/api`.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use actix::Message;
use tokio::sync::oneshot;

use super::{
    provider::{Permit, ProviderHandle, RacePermit, Settlement},
    router::Route,
};
use crate::{
    config::Settings,
    policy::{
        AdmissionRequest, BudgetKind, Grant, QueuePosition, RaceReason, Refusal,
        provider::{FirstContent, HealthSnapshot, RaceResult, Report},
        request::{Cause, Plan, Step},
    },
    types::{Attempt, Failure, ProviderStatus, Usd},
};

// To a Router.

/// Says what has happened to a request, and asks what it should do next.
pub(super) struct Failover {
    pub cause: Cause,
    /// The request's state, which comes back with the answer.
    pub plan: Plan,
    pub route: Arc<Route>,
    /// The model that the request names.
    pub model: Arc<str>,
    pub has_stale_answer: bool,
}

impl Message for Failover {
    /// `None` after a panic.
    type Result = Option<(Plan, Step)>;
}

/// The health of the Provider with this id has changed.
pub(super) struct HealthChanged {
    pub provider: u64,
    pub health: HealthSnapshot,
}

/// The settings have been reloaded.
pub(super) struct TableChanged;

/// The time has come to close connections that have been idle.
pub(super) struct Sweep;

// To a Provider.

/// Asks for a permit. The answer comes at once, or after a wait in the queue.
pub(super) struct Admit(pub AdmissionRequest, pub Waiter);

pub(super) struct Waiter {
    pub reply: oneshot::Sender<Result<Box<Permit>, Refusal>>,
    /// What its request has spent or reserved on other attempts.
    pub committed: Usd,
    /// The request has an output cap of its own.
    pub has_cap: bool,
}

/// Returns a permit.
pub(super) struct Outcome {
    pub grant: Grant,
    pub settlement: Settlement,
    pub report: Report,
    /// `None` if the permit was never used.
    pub attempt: Option<Attempt>,
}

/// What happens between an [`Admit`] and its [`Outcome`].
pub(super) enum Progress {
    /// A background response has ended, and its cost is in the ledger.
    Settled(Settlement),
    LeftQueue(Arc<str>, QueuePosition),
    FirstContent(Grant, FirstContent),
    /// A stream has lately taken this long for each token.
    Pace(Grant, Duration),
    /// An attempt has been silent for a while, and wants to be told if it should be raced.
    Watch(Grant, oneshot::Sender<RacePermit>),
    RaceEnded {
        model: Arc<str>,
        reason: RaceReason,
        result: RaceResult,
    },
    /// Another provider has accepted a request that this model rejected.
    Overruled(Arc<str>),
    /// A permit has waited for shared capacity. The sender gets a refusal, or is dropped if the permit still holds.
    Recheck(Grant, oneshot::Sender<Refusal>),
}

/// What other processes have found out about a provider.
pub(super) enum ClusterUpdate {
    Cooldown { model: Arc<str>, until: Instant },
    BudgetSpent(BudgetKind),
}

pub(super) enum Admin {
    Drain,
    Enable,
    ResetBreakers,
    Reconfigure(Arc<ProviderHandle>, Arc<Settings>),
    /// A reload has removed it. It stops once the requests that know of it have ended.
    Retire,
}

/// The time for a ping has come. A Provider that needs one answers with [`CheckHealth::Ping`].
pub(super) struct Ping;

/// How a ping went.
pub(super) struct PingResult(pub Result<(), Failure>);

/// A new Router needs the provider's health.
pub(super) struct Republish;

pub(super) struct GetProviderStatus;

impl Message for GetProviderStatus {
    type Result = Option<ProviderStatus>;
}

// To the Supervisor.

/// A Provider wants a health check.
pub(super) enum CheckHealth {
    Ping(Arc<ProviderHandle>),
    /// The result goes back through the permit.
    Probe(Box<Permit>),
}

/// Nobody can send a request any more. The system shuts down once the last one has ended.
pub(super) struct Released;

// To any actor.

/// Stops it at once.
pub(super) struct Stop;

/// Declares messages that have no reply.
macro_rules! unit_messages {
    ($($message:ty),*) => {
        $(impl Message for $message {
            type Result = ();
        })*
    };
}

unit_messages!(HealthChanged, TableChanged, Sweep, CheckHealth, Released, Stop);
unit_messages!(Admit, Outcome, Progress, ClusterUpdate, Admin, Ping, PingResult, Republish);
