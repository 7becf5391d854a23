//! A provider that is the application's own code.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, future::BoxFuture, stream::BoxStream};
use serde_json::Value;

use super::{BoxError, ToolCall, Usage};

/// A provider in your own process: a local model, a vendor's SDK or a canned apology. An async closure is one too.
///
/// It has a breaker, limits and timeouts like any other, and gets probes, which ask for a few words. It runs on
/// Understudy's threads, so hand heavy work to `spawn_blocking`. Its future is dropped when the answer is not needed.
///
/// ```
/// use understudy::{CustomReply, CustomRequest, ProviderConfig};
///
/// let apology = ProviderConfig::custom("apology", async |_: CustomRequest| Ok(CustomReply::text("Try again soon.")))
///     .last_resort();
/// ```
pub trait CustomProvider: Send + Sync + 'static {
    /// Answers one request. An error counts as a fault, unless it is a [`CustomError`].
    fn complete(&self, request: CustomRequest) -> BoxFuture<'_, Result<CustomReply, BoxError>>;
}

impl<F, R> CustomProvider for F
where
    F: Fn(CustomRequest) -> R + Send + Sync + 'static,
    R: Future<Output = Result<CustomReply, BoxError>> + Send + 'static,
{
    fn complete(&self, request: CustomRequest) -> BoxFuture<'_, Result<CustomReply, BoxError>> {
        self(request).boxed()
    }
}

impl CustomProvider for Arc<dyn CustomProvider> {
    fn complete(&self, request: CustomRequest) -> BoxFuture<'_, Result<CustomReply, BoxError>> {
        (**self).complete(request)
    }
}

impl fmt::Debug for dyn CustomProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CustomProvider")
    }
}

/// A request to a [`CustomProvider`]. It is in the form of Chat Completions, whichever protocol the caller spoke.
#[derive(Clone)]
pub struct CustomRequest {
    pub(crate) model: String,
    pub(crate) is_stream: bool,
    pub(crate) body: Bytes,
}

impl CustomRequest {
    /// The provider's own name for the model.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// Whether the caller wants a stream. Any kind of reply serves either kind of caller.
    pub fn is_stream(&self) -> bool {
        self.is_stream
    }

    /// The request as JSON text.
    pub fn bytes(&self) -> &Bytes {
        &self.body
    }

    /// The request as JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

// Prompts must not reach a log by way of `{:?}`.
impl fmt::Debug for CustomRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomRequest").field("model", &self.model).finish_non_exhaustive()
    }
}

/// What a [`CustomProvider`] answers.
pub struct CustomReply {
    pub(crate) content: CustomContent,
    pub(crate) tool_calls: Vec<ToolCall>,
    pub(crate) usage: Option<Usage>,
}

pub(crate) enum CustomContent {
    Text(BoxStream<'static, Result<String, BoxError>>),
    Completion(Bytes),
}

impl CustomReply {
    /// A whole text.
    pub fn text(text: impl Into<String>) -> Self {
        Self::stream(futures_util::stream::iter([Ok(text.into())]))
    }

    /// A text in pieces, each of which a streaming caller gets as it comes.
    pub fn stream(pieces: impl Stream<Item = Result<String, BoxError>> + Send + 'static) -> Self {
        Self { content: CustomContent::Text(pieces.boxed()), tool_calls: Vec::new(), usage: None }
    }

    /// A whole Chat Completions reply, as an SDK gives it. It has its own tool calls and usage.
    pub fn json(completion: impl Into<Bytes>) -> Self {
        Self { content: CustomContent::Completion(completion.into()), tool_calls: Vec::new(), usage: None }
    }

    /// Adds a tool call after the text.
    #[must_use]
    pub fn tool_call(mut self, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        let id = format!("call_{:016x}", rand::random::<u64>());
        self.tool_calls.push(ToolCall { id, name: name.into(), arguments: arguments.into() });
        self
    }

    /// Reports the tokens used. Without this they are estimated.
    #[must_use]
    pub fn usage(self, input_tokens: u64, output_tokens: u64) -> Self {
        Self { usage: Some(Usage::new(input_tokens, output_tokens)), ..self }
    }
}

impl fmt::Debug for CustomReply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomReply").finish_non_exhaustive()
    }
}

/// The errors of a [`CustomProvider`] that do not count against its breaker.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CustomError {
    /// It has no room, perhaps for a known time.
    #[error("it has no room")]
    Throttled(Option<Duration>),
    /// It cannot take this request, though another provider may.
    #[error("{0}")]
    CannotServe(String),
}
