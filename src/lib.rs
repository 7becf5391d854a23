//! Actix actors that keep an application's LLM calls answered while providers fail, throttle or hang.
//!
//! [`Understudy::start`] starts the actors from a [`Config`]. Send the [`Router`] a [`Complete`] for a [`Reply`], a
//! [`CompleteStream`] for a [`ReplyStream`], or a [`GetStatus`] for the health of every provider.
//!
//! ```no_run
//! use understudy::{Complete, Config, Understudy};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let system = Understudy::start(Config::from_file("understudy.toml")?)?;
//! let reply = system.router().send(Complete::new("chat").user("Hello")).await??;
//! println!("{} (from {}, {} attempts)", reply.text(), reply.provider(), reply.attempts().len());
//! # Ok(())
//! # }
//! ```
//!
//! `docs/library.md` is the guide: conversations, streams, typed tools, providers in code and tests of outages. It also
//! lists the features, all of which are on by default.

#[path = "../actors/mod.rs"]
mod actors;
mod api;
mod blocking;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod clock;
mod cluster;
pub mod config;
#[cfg(feature = "gateway")]
pub mod gateway;
mod policy;
mod store;
mod system;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod types;
mod upstream;
mod wire;

pub use actix::{Addr, MailboxError, Recipient};
pub use actors::Router;
pub use api::{
    Complete, CompleteStream, Conversation, CountTokens, Drain, Embed, Embeddings, Enable, Events, GetCostReport,
    GetMetricFamilies, GetMetrics, GetStatus, Reconfigure, Reply, ReplyStream, ResetBreaker, Shutdown, SseStream,
    StoredResponse, StreamEvent, Subscribe, SubscribeRecipient, TokenCount, ToolChoice,
};
pub use bytes::Bytes;
#[doc(inline)]
pub use config::{Config, ConfigError, ProviderConfig};
pub use futures_util::future::BoxFuture;
#[cfg(feature = "schemars")]
pub use schemars;
pub use system::Understudy;
pub use types::{
    Attempt, AuthHeaders, AuthRequest, Authorize, BoxError, BreakerState, Cached, Cost, CostReport, CostRow,
    CustomError, CustomProvider, CustomReply, CustomRequest, Effort, Ending, Error, ErrorKind, Event, FinishReason,
    Health, Incident, MetricFamily, MetricKind, MetricSample, Metrics, ModelStatus, Outage, Percentiles, Priority,
    ProviderStatus, Purpose, Race, RedisStatus, RequestInfo, Requests, RouteStatus, Slice, Status, TargetStatus,
    ToolCall, Totals, Turn, TurnState, Usage, Usd, Verdict, Vitals,
};
#[cfg(feature = "redis")]
pub use {
    api::{GetJob, Submit},
    types::{Job, JobState},
};

/// The checks that the programs in `fuzz/` run.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::{cli::batch::fuzzing::batch, store::ledger, wire::fuzzing::*};
}

#[cfg(all(doctest, feature = "cli"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/migrating.md")]
#[doc = include_str!("../tests/released/samples.md")]
struct DocSamples;
