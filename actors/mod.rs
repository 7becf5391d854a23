//! The three actors, their messages, and the task that carries one request.
//!
//! Handlers are short and synchronous. Everything that waits is a task of its own, because futures on an actor's
//! context are all polled whenever one wakes.

mod call;
mod complete;
mod draft;
mod embed;
mod errands;
#[cfg(feature = "redis")]
mod jobs;
mod messages;
#[cfg(feature = "redis")]
mod order;
mod permit;
mod provider;
mod reply;
mod reply_stream;
mod router;
mod shared;
#[cfg(feature = "redis")]
mod sharing;
#[cfg(all(test, feature = "testing"))]
mod simulation;
mod spend;
mod steering;
mod supervisor;
mod table;
#[cfg(feature = "redis")]
mod worker;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Instant,
};

use actix::{
    Actor, Context, Message,
    dev::{MessageResponse, OneshotSender},
};
pub use complete::{Complete, CompleteStream};
pub use embed::{Embed, Embeddings};
pub use errands::{CountTokens, StoredResponse, TokenCount};
#[cfg(feature = "redis")]
pub use jobs::{GetJob, Submit};
pub use messages::{GetCostReport, GetStatus, Shutdown};
#[cfg(all(feature = "gateway", feature = "redis"))]
pub(crate) use order::Order;
pub use reply::Reply;
pub use reply_stream::{ReplyStream, SseStream, StreamEvent};
pub use router::Router;
pub(crate) use shared::Shared;
pub use steering::{Drain, Enable, Events, GetMetrics, Reconfigure, ResetBreaker, Subscribe, SubscribeRecipient};
pub(crate) use supervisor::{Prepared, Supervisor, Wiring};

/// Declares messages that have no reply.
macro_rules! notices {
    ($($message:ty),*) => {
        $(impl actix::Message for $message {
            type Result = ();
        })*
    };
}
use notices;

/// A full mailbox would reorder messages without holding anybody back. Admission is what bounds the load.
fn unbounded_context<A: Actor<Context = Context<A>>>() -> Context<A> {
    let mut context = Context::new();
    context.set_mailbox_capacity(0);
    context
}

/// Tokio's clock, which tests can pause.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// Runs a handler's work so that a panic costs that one message. Left alone, it would end the actor for good.
fn contained<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// A handler's answer that takes over the reply channel, to answer later and to see when the caller has left.
pub struct Deferred<T>(Box<dyn FnOnce(Option<OneshotSender<T>>)>);

impl<A: Actor, M: Message> MessageResponse<A, M> for Deferred<M::Result> {
    fn handle(self, _: &mut A::Context, reply: Option<OneshotSender<M::Result>>) {
        self.0(reply);
    }
}
