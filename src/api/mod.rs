//! What callers build and get back: requests, replies, streams and admin messages.

mod admin;
mod complete;
mod draft;
mod embed;
#[cfg(feature = "gateway")]
pub(crate) mod internal;
mod passthrough;
mod reply;
mod reply_stream;

pub use self::{
    admin::{
        Drain, Enable, Events, GetCostReport, GetMetrics, GetStatus, Reconfigure, ResetBreaker, Shutdown, Subscribe,
        SubscribeRecipient,
    },
    complete::{Complete, CompleteStream},
    embed::{Embed, Embeddings},
    passthrough::{CountTokens, StoredResponse, TokenCount},
    reply::Reply,
    reply_stream::{ReplyStream, SseStream, StreamEvent},
};
pub(crate) use self::{
    complete::{Options, ReplyForm},
    reply::ReplyMeta,
    reply_stream::StreamItem,
};

cfg_select! {
    feature = "redis" => {
        mod job_request;
        mod jobs;
        pub use self::jobs::{GetJob, Submit};
        pub(crate) use self::{complete::{DispatchGuard, SideEffectsHook}, job_request::JobRequest};
    }
    _ => {}
}
