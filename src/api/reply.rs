//! A whole answer, with its provider, usage and attempts.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;

use crate::{
    types::{Api, Attempt, Cached, Cost, FinishReason, ToolCall, Usage},
    wire::{Answer, Decoder, chat},
};

/// Where an answer came from.
#[derive(Clone, Debug)]
pub(crate) struct ReplyMeta {
    pub provider: Arc<str>,
    pub model: Arc<str>,
    pub usage: Usage,
    pub attempts: Vec<Attempt>,
    pub cached: Option<Cached>,
}

impl ReplyMeta {
    /// For the answer that `origin` gave.
    pub fn new(origin: &Attempt, attempts: Vec<Attempt>, cached: Option<Cached>) -> Self {
        Self { provider: origin.provider.clone(), model: origin.model.clone(), usage: origin.usage, attempts, cached }
    }
}

/// A whole answer. Its JSON is only read if you ask for a part of it; with several choices, the parts are the first's.
#[derive(Clone)]
pub struct Reply {
    api: Api,
    body: Bytes,
    meta: ReplyMeta,
    answer: OnceLock<Box<Answer>>,
}

impl Reply {
    pub(crate) fn new(api: Api, body: Bytes, meta: ReplyMeta) -> Self {
        Self { api, body, meta, answer: OnceLock::new() }
    }

    pub(crate) fn of_stream(answer: Answer, meta: ReplyMeta) -> Self {
        Self { api: Api::default(), body: Bytes::new(), meta, answer: Box::new(answer).into() }
    }

    fn answer(&self) -> &Answer {
        self.answer.get_or_init(|| {
            let mut answer = Answer::default();
            // The body was classified as a reply. What cannot be decoded stays in `bytes`.
            let _ = Decoder::new(self.api).decode(&self.body, &mut answer);
            answer.into()
        })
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

    /// The answer as a turn in a later request.
    pub(crate) fn as_turn(&self) -> Bytes {
        chat::turn(self.answer())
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
