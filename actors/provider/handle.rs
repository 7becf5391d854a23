//! How the other actors reach a Provider.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use actix::{Addr, Handler, Message};

use super::Provider;
use crate::{
    actors::messages::{Admin, GetProviderStatus},
    config::{ProviderSettings, Settings},
    types::ProviderStatus,
    upstream::Connector,
};

/// A Provider's address, with one version of its settings.
pub(in crate::actors) struct ProviderHandle {
    /// It stays the same through reloads. A provider that is removed and added again gets a new one.
    pub id: u64,
    pub connector: Arc<Connector>,
    address: Addr<Provider>,
    gauges: Arc<Gauges>,
}

/// What changes with every attempt, and so too often to be published by message.
#[derive(Default)]
struct Gauges {
    in_flight: AtomicU64,
    latency_micros: AtomicU64,
}

impl ProviderHandle {
    pub(super) fn new(id: u64, connector: Connector, address: Addr<Provider>) -> Arc<Self> {
        Arc::new(Self { id, connector: connector.into(), address, gauges: Arc::default() })
    }

    /// Gives the Provider new settings, and returns the handle that goes with them.
    pub fn reconfigure(&self, connector: Connector, settings: &Arc<Settings>) -> Arc<Self> {
        let handle = Self {
            id: self.id,
            connector: connector.into(),
            address: self.address.clone(),
            gauges: self.gauges.clone(),
        };
        let handle = Arc::new(handle);
        self.tell(Admin::Reconfigure(handle.clone(), settings.clone()));
        handle
    }

    /// Whether no other handle to the Provider is left.
    pub(super) fn is_last(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1 && Arc::strong_count(&self.gauges) == 1
    }

    pub fn settings(&self) -> &Arc<ProviderSettings> {
        &self.connector.provider
    }

    /// Sends without waiting. Unlike `send`, this is delivered even if the sender is gone by then.
    pub fn tell<M: Message<Result: Send> + Send + 'static>(&self, message: M)
    where
        Provider: Handler<M>,
    {
        self.address.do_send(message);
    }

    pub fn status(&self) -> impl Future<Output = Option<ProviderStatus>> + use<> {
        let status = self.address.send(GetProviderStatus);
        async { status.await.ok().flatten() }
    }

    pub fn in_flight(&self) -> u64 {
        self.gauges.in_flight.load(Relaxed)
    }

    pub(super) fn set_in_flight(&self, attempts: u64) {
        self.gauges.in_flight.store(attempts, Relaxed);
    }

    /// A moving average of the time to first content. Zero until the first answer.
    pub fn latency(&self) -> Duration {
        Duration::from_micros(self.gauges.latency_micros.load(Relaxed))
    }

    pub(super) fn record_latency(&self, sample: Duration) {
        let average = if self.latency().is_zero() { sample } else { (self.latency() * 7 + sample) / 8 };
        self.gauges.latency_micros.store(average.as_micros() as u64, Relaxed);
    }
}
