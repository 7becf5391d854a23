//! A whole answer, with its provider, usage and attempts.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;

use crate::{
    types::{Api, Attempt, Cached, Cost, FinishReason, Issuer, RequestInfo, ToolCall, Turn, Usage},
    wire::{self, Answer},
};

/// Where an answer came from.
#[derive(Clone, Debug)]
pub(crate) struct ReplyMeta {
    pub provider: Arc<str>,
    pub model: Arc<str>,
    pub usage: Usage,
    pub attempts: Vec<Attempt>,
    pub cached: Option<Cached>,
    pub request: Arc<RequestInfo>,
}

impl ReplyMeta {
    /// For the answer that `origin` gave.
    pub fn new(origin: &Attempt, attempts: Vec<Attempt>, cached: Option<Cached>, request: &Arc<RequestInfo>) -> Self {
        Self {
            provider: origin.provider.clone(),
            model: origin.model.clone(),
            usage: origin.usage,
            attempts,
            cached,
            request: request.clone(),
        }
    }
}

/// A whole answer. With several choices, the parts are the first's.
#[derive(Clone)]
pub struct Reply {
    api: Api,
    body: Bytes,
    meta: ReplyMeta,
    answer: OnceLock<Arc<Answer>>,
}

impl Reply {
    pub(crate) fn new(api: Api, body: Bytes, answer: Option<Arc<Answer>>, meta: ReplyMeta) -> Self {
        Self { api, body, meta, answer: answer.map_or_default(OnceLock::from) }
    }

    /// A provider's reply has been decoded before it was accepted. One from the cache is decoded only now.
    fn answer(&self) -> &Answer {
        self.answer.get_or_init(|| Answer::of_reply(self.api, &self.body).unwrap_or_default().into())
    }

    /// What the model wrote; empty if it only called tools.
    pub fn text(&self) -> &str {
        &self.answer().text
    }

    /// The model's reasoning, where the provider shows it.
    pub fn reasoning(&self) -> &str {
        &self.answer().reasoning
    }

    /// The model's words if it refused.
    pub fn refusal(&self) -> Option<&str> {
        Some(&*self.answer().refusal).filter(|refusal| !refusal.is_empty())
    }

    /// The functions that the model wants run.
    pub fn tool_calls(&self) -> &[ToolCall] {
        &self.answer().tool_calls
    }

    /// Why the model stopped, if the provider said.
    pub fn finish_reason(&self) -> Option<&FinishReason> {
        self.answer().finish.as_ref()
    }

    /// The tokens of this answer. They are our estimate if the provider reported none.
    pub fn usage(&self) -> Usage {
        self.meta.usage
    }

    /// What all attempts cost together.
    pub fn cost(&self) -> Cost {
        self.attempts().iter().map(|attempt| attempt.cost).sum()
    }

    /// The name of the provider that answered.
    pub fn provider(&self) -> &str {
        &self.meta.provider
    }

    /// That provider's own name for the model.
    pub fn model(&self) -> &str {
        &self.meta.model
    }

    /// Every call that was made, in the order in which they ended.
    pub fn attempts(&self) -> &[Attempt] {
        &self.meta.attempts
    }

    /// Whether it came from the cache.
    pub fn cached(&self) -> Option<Cached> {
        self.meta.cached
    }

    /// The provider's JSON, untouched unless it had to be translated. Empty at the end of a stream.
    pub fn bytes(&self) -> &Bytes {
        &self.body
    }

    /// The request's id, route and tags.
    pub fn request(&self) -> &RequestInfo {
        &self.meta.request
    }
}

impl From<&Reply> for Turn {
    fn from(reply: &Reply) -> Self {
        wire::turn_of(reply.answer(), Issuer::named(reply.provider()))
    }
}

impl From<Reply> for Turn {
    fn from(reply: Reply) -> Self {
        Self::from(&reply)
    }
}

// Answers must not reach a log by way of `{:?}`.
impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply")
            .field("provider", &self.provider())
            .field("attempts", &self.attempts())
            .finish_non_exhaustive()
    }
}
