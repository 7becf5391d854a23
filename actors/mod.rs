//! The three actors, the messages between them, and the task that carries one request.
//!
//! ```text
//! caller --Complete--> Router: orders the targets, spawns a request task
//!                        task --Admit--> Provider --> a permit, a refusal, or a place in the queue
//!                        task ==HTTP==> the provider's API
//!                        permit --Outcome--> Provider --HealthChanged--> every Router
//!                        task --Failover { cause }--> Router --> the next step
//! Supervisor --Ping--> Provider --CheckHealth--> Supervisor ==ping or probe==> the provider's API
//! ```
//!
//! Handlers are short and synchronous. Whatever waits is a task of its own, because all futures on an actor's context
//! are polled whenever one of them wakes.

#[cfg(feature = "redis")]
pub(crate) mod jobs;
mod messages;
mod provider;
mod request;
mod router;
mod shared;
#[cfg(all(test, feature = "testing"))]
mod simulation;
mod status;
mod supervisor;

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::clock::now;
use actix::{Actor, Context};
pub use router::Router;
pub(crate) use supervisor::{StopGuard, Supervisor, SystemHandle, ValidatedConfig};

/// A context without a mailbox limit. A full mailbox would only reorder messages: admission is what bounds the load.
fn unbounded_context<A: Actor<Context = Context<A>>>() -> Context<A> {
    let mut context = Context::new();
    context.set_mailbox_capacity(0);
    context
}

/// Runs a handler's work so that a panic costs one message. Uncaught, it would stop the actor for good.
fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}
