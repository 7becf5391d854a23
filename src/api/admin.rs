//! The messages that look at a running system, change it or stop it. Any Router takes them.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use actix::{Message, Recipient};
use futures_util::{Stream, StreamExt, stream::BoxStream};

use crate::{
    config::{Config, ConfigError},
    types::{CostReport, Error, Event, Metrics, Status},
};

/// Asks for every provider's health, breaker and load.
#[derive(Clone, Copy, Debug)]
pub struct GetStatus;

impl Message for GetStatus {
    type Result = Status;
}

/// Asks what has been spent: since the start or, with a ledger, since its first day.
#[derive(Clone, Copy, Debug)]
pub struct GetCostReport;

impl Message for GetCostReport {
    type Result = CostReport;
}

/// Refuses new requests, gives running ones up to `drain`, saves the ledger and stops every actor. The reply comes
/// when all that is done.
#[derive(Clone, Copy, Debug)]
pub struct Shutdown;

impl Message for Shutdown {
    type Result = ();
}

/// Asks for a stream of [`Event`]s from now on. A subscriber that falls behind loses events, is told how many with
/// [`Event::Missed`], and slows nobody.
#[derive(Clone, Copy, Debug)]
pub struct Subscribe;

impl Message for Subscribe {
    type Result = Events;
}

impl Subscribe {
    /// Has the events sent to an actor instead, until that stops.
    pub fn recipient(recipient: Recipient<Event>) -> SubscribeRecipient {
        SubscribeRecipient(recipient)
    }
}

/// The message that [`Subscribe::recipient`] makes.
#[derive(Debug)]
pub struct SubscribeRecipient(pub(crate) Recipient<Event>);

impl Message for SubscribeRecipient {
    type Result = ();
}

/// The reply to [`Subscribe`]. It ends after a shutdown.
pub struct Events(pub(crate) BoxStream<'static, Event>);

impl Events {
    /// The next event.
    pub async fn next(&mut self) -> Option<Event> {
        self.0.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(cx)
    }
}

impl std::fmt::Debug for Events {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}

/// Asks for the metrics, in Prometheus's text format.
#[derive(Clone, Copy, Debug)]
pub struct GetMetrics;

impl Message for GetMetrics {
    type Result = String;
}

/// Asks for the metrics as data, for an application's own registry.
#[derive(Clone, Copy, Debug)]
pub struct GetMetricFamilies;

impl Message for GetMetricFamilies {
    type Result = Metrics;
}

/// Takes the provider with this name out of use. Its running attempts finish, and queued requests go elsewhere.
#[derive(Clone, Debug)]
pub struct Drain(pub String);

impl Message for Drain {
    type Result = Result<(), Error>;
}

/// Puts a drained provider back in use.
#[derive(Clone, Debug)]
pub struct Enable(pub String);

impl Message for Enable {
    type Result = Result<(), Error>;
}

/// Closes a provider's breakers and ends its cooldowns, for when you know that it works again.
#[derive(Clone, Debug)]
pub struct ResetBreaker(pub String);

impl Message for ResetBreaker {
    type Result = Result<(), Error>;
}

/// Applies new settings, or changes nothing and says why. A provider that keeps its name keeps its state, its used
/// limits and its spend, and running requests finish as they began.
#[derive(Debug)]
pub struct Reconfigure(pub Config);

impl Message for Reconfigure {
    type Result = Result<(), ConfigError>;
}
