//! How the other actors reach a Provider, and what they can say to it.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use actix::{Addr, Handler, Message};
use tokio::sync::oneshot;

use super::Provider;
use crate::{
    actors::permit::{Permit, RaceSlot},
    config::{Endpoint, Settings},
    policy::{Ask, FirstContent, Place, Refusal, Report, Ticket},
    types::{Attempt, Health, ProviderStatus, Purpose, Usd},
    upstream::Remote,
};

/// A Provider as the other actors know it, under one version of the settings.
pub(in crate::actors) struct Handle {
    pub remote: Arc<Remote>,
    link: Arc<Link>,
}

/// What stays the same through a reload.
struct Link {
    address: Addr<Provider>,
    /// These two change with every call, too often to publish by message.
    in_flight: AtomicU64,
    latency_micros: AtomicU64,
}

impl Handle {
    pub(super) fn new(remote: Remote, address: Addr<Provider>) -> Arc<Self> {
        Arc::new(Self {
            remote: remote.into(),
            link: Arc::new(Link { address, in_flight: 0.into(), latency_micros: 0.into() }),
        })
    }

    /// The same Provider under new settings.
    pub fn reconfigured(&self, remote: Remote, settings: &Arc<Settings>) -> Arc<Self> {
        let handle = Arc::new(Self { remote: remote.into(), link: self.link.clone() });
        self.tell(Steer::Reconfigure(handle.clone(), settings.clone()));
        handle
    }

    /// Whether nobody but its holder can still reach the Provider.
    pub(super) fn is_last(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1 && Arc::strong_count(&self.link) == 1
    }

    pub(super) fn set_in_flight(&self, calls: u64) {
        self.link.in_flight.store(calls, Relaxed);
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.remote.endpoint
    }

    /// Sends without waiting. Unlike `send`, this is delivered even if the sender is gone by then.
    pub fn tell<M: Message<Result: Send> + Send + 'static>(&self, message: M)
    where
        Provider: Handler<M>,
    {
        self.link.address.do_send(message);
    }

    pub fn status(&self) -> impl Future<Output = Option<ProviderStatus>> + use<> {
        let asked = self.link.address.send(GetProviderStatus);
        async { asked.await.ok().flatten() }
    }

    pub fn in_flight(&self) -> u64 {
        self.link.in_flight.load(Relaxed)
    }

    /// A moving average of the time to first content, of answers only.
    pub fn latency(&self) -> Duration {
        Duration::from_micros(self.link.latency_micros.load(Relaxed))
    }

    pub(super) fn note_latency(&self, sample: Duration) {
        let average = if self.latency().is_zero() { sample } else { (self.latency() * 7 + sample) / 8 };
        self.link.latency_micros.store(average.as_micros() as u64, Relaxed);
    }
}

/// A provider's health for routing, and that of each of its models which is worse off.
pub(in crate::actors) type Standing = (Health, BTreeMap<Arc<str>, Health>);

/// Asks for a permit. The answer may come at once, or after a wait in the queue.
pub(in crate::actors) struct Admit(pub Ask, pub Waiter);

pub(in crate::actors) struct Waiter {
    pub reply: oneshot::Sender<Result<Box<Permit>, Refusal>>,
    pub purpose: Purpose,
    /// What its request has spent or reserved on other attempts.
    pub committed: Usd,
}

/// The end of a permit.
pub(in crate::actors) struct Outcome {
    pub ticket: Ticket,
    pub reserved: Usd,
    pub report: Report,
    /// `None` if the permit was never used.
    pub call: Option<Attempt>,
}

/// News of a request between its `Admit` and its `Outcome`.
pub(in crate::actors) enum Progress {
    LeftQueue(Arc<str>, Place),
    /// Another provider has accepted a request that this model refused.
    Overruled(Arc<str>),
    Began(Ticket, FirstContent),
    Waiting(Ticket, oneshot::Sender<RaceSlot>),
    RaceEnded {
        model: Arc<str>,
        was_won: bool,
    },
    /// Another router has been told to leave this model alone until then.
    #[cfg(feature = "redis")]
    RestsElsewhere(Arc<str>, std::time::Instant),
    /// All routers together have spent this budget.
    #[cfg(feature = "redis")]
    SpentElsewhere(crate::policy::BudgetKind),
    /// A permit has waited for its booked start. The sender is for an objection, and is dropped if there is none.
    #[cfg(feature = "redis")]
    Delayed(Ticket, oneshot::Sender<Refusal>),
}

/// An operator's or the Supervisor's order.
pub(in crate::actors) enum Steer {
    SetDrained(bool),
    ResetBreakers,
    Reconfigure(Arc<Handle>, Arc<Settings>),
    /// It is no longer in the settings, and stops once the requests that know of it have ended.
    Retire,
}

/// The Supervisor's call to check on the provider, at no cost.
pub(in crate::actors) struct Ping;

/// How a ping went; a failure has the status, if one came.
pub(super) struct Pong(pub Result<(), Option<u16>>);

/// A new Router needs to hear the provider's standing.
pub(in crate::actors) struct Republish;

pub(super) struct GetProviderStatus;

crate::actors::notices!(Steer, Admit, Outcome, Progress, Ping, Pong, Republish);

impl Message for GetProviderStatus {
    type Result = Option<ProviderStatus>;
}
