//! The messages for watching a running system and for changing it. Any Router takes them.

use std::{
    pin::Pin,
    task::{Context as TaskContext, Poll},
};

use actix::{Context, Handler, Message, MessageResult, Recipient, ResponseFuture};
use futures_util::{Stream, StreamExt, stream::BoxStream};
use tokio::sync::broadcast::error::RecvError;

use super::{GetStatus, Router, provider::Steer};
use crate::{
    config::{Config, ConfigError},
    types::{Error, Event, one_line},
};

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
pub struct SubscribeRecipient(Recipient<Event>);

super::notices!(SubscribeRecipient);

/// The reply to [`Subscribe`]. It ends after a shutdown.
pub struct Events(BoxStream<'static, Event>);

impl Events {
    /// The next event.
    pub async fn next(&mut self) -> Option<Event> {
        self.0.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut TaskContext<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(cx)
    }
}

impl std::fmt::Debug for Events {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}

impl Handler<Subscribe> for Router {
    type Result = MessageResult<Subscribe>;

    fn handle(&mut self, _: Subscribe, _: &mut Context<Self>) -> Self::Result {
        let state = (self.home.shared.telemetry.subscribe(), Box::pin(self.wiring.stopped()));
        let events = futures_util::stream::unfold(state, |(mut events, mut stopped)| async move {
            let event = tokio::select! {
                biased;
                event = events.recv() => match event {
                    Err(RecvError::Lagged(count)) => Event::Missed(count),
                    event => event.ok()?,
                },
                () = &mut stopped => return None,
            };
            Some((event, (events, stopped)))
        });
        MessageResult(Events(events.fuse().boxed()))
    }
}

impl Handler<SubscribeRecipient> for Router {
    type Result = ();

    fn handle(&mut self, SubscribeRecipient(recipient): SubscribeRecipient, context: &mut Context<Self>) {
        let MessageResult(mut events) = self.handle(Subscribe, context);
        // Each is awaited, so that a slow actor's mailbox cannot grow.
        actix_rt::spawn(async move {
            while let Some(event) = events.next().await
                && recipient.send(event).await.is_ok()
            {}
        });
    }
}

/// Asks for the metrics, in Prometheus's text format.
#[derive(Clone, Copy, Debug)]
pub struct GetMetrics;

impl Message for GetMetrics {
    type Result = String;
}

impl Handler<GetMetrics> for Router {
    type Result = ResponseFuture<String>;

    fn handle(&mut self, _: GetMetrics, context: &mut Context<Self>) -> Self::Result {
        let (status, shared) = (self.handle(GetStatus, context), self.home.shared.clone());
        Box::pin(async move { shared.telemetry.metrics(&status.await) })
    }
}

/// Declares a message that names a provider.
macro_rules! steering {
    ($($(#[$doc:meta])* $message:ident => $steer:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $message(pub String);

        impl Message for $message {
            type Result = Result<(), Error>;
        }

        impl Handler<$message> for Router {
            type Result = Result<(), Error>;

            fn handle(&mut self, $message(name): $message, _: &mut Context<Self>) -> Self::Result {
                self.steer(&name, $steer)
            }
        }
    )*};
}

steering! {
    /// Takes the provider with this name out of use. Its running calls finish, and its waiters go elsewhere.
    Drain => Steer::SetDrained(true);
    /// Puts a drained provider back in use.
    Enable => Steer::SetDrained(false);
    /// Closes a provider's breakers and ends its rests, for when you know that it is mended.
    ResetBreaker => Steer::ResetBreakers;
}

impl Router {
    fn steer(&self, name: &str, steer: Steer) -> Result<(), Error> {
        let provider =
            self.table.providers.iter().find(|provider| provider.endpoint().name.eq_ignore_ascii_case(name.trim()));
        provider
            .map(|provider| provider.tell(steer))
            .ok_or_else(|| Error::invalid(format!("there is no provider named `{}`", one_line(name))))
    }
}

/// Applies new settings, or changes nothing and says why. A provider that keeps its name keeps its state, its used
/// limits and its spend, and running requests finish as they began.
#[derive(Debug)]
pub struct Reconfigure(pub Config);

impl Message for Reconfigure {
    type Result = Result<(), ConfigError>;
}

impl Handler<Reconfigure> for Router {
    type Result = ResponseFuture<Result<(), ConfigError>>;

    fn handle(&mut self, reconfigure: Reconfigure, _: &mut Context<Self>) -> Self::Result {
        let asked = self.wiring.supervisor.send(reconfigure);
        Box::pin(async { asked.await.unwrap_or_else(|_| Err(ConfigError::new("", "Understudy is shutting down"))) })
    }
}
