//! What callers build and get back: requests, replies, streams and admin messages.

mod admin;
pub(crate) mod checks;
mod complete;
mod conversation;
mod draft;
mod embed;
#[cfg(feature = "gateway")]
pub(crate) mod internal;
mod options;
mod passthrough;
mod prompt;
mod reply;
mod reply_stream;
#[cfg(feature = "schemars")]
mod typed;

pub use self::{
    admin::{
        Drain, Enable, Events, GetCostReport, GetMetricFamilies, GetMetrics, GetStatus, Reconfigure, ResetBreaker,
        Shutdown, Subscribe, SubscribeRecipient,
    },
    complete::{Complete, CompleteStream},
    conversation::Conversation,
    embed::{Embed, Embeddings},
    passthrough::{CountTokens, StoredResponse, TokenCount},
    prompt::ToolChoice,
    reply::Reply,
    reply_stream::{ReplyStream, SseStream, StreamEvent},
};
pub(crate) use self::{complete::ReplyForm, options::Options, reply::ReplyMeta, reply_stream::StreamItem};

cfg_select! {
    feature = "redis" => {
        mod job_request;
        mod jobs;
        pub use self::jobs::{GetJob, Submit};
        pub(crate) use self::{options::{DispatchGuard, SideEffectsHook}, job_request::JobRequest};
    }
    _ => {}
}
