//! Streams: framing server-sent events, following a provider's stream, and rewriting it for the caller.

pub(super) mod continuation;
pub(super) mod reader;
pub(super) mod restream;
pub(super) mod rewriter;
pub(crate) mod sse;
pub(super) mod template;
pub(super) mod transcript;
pub(super) mod translator;

use bytes::Bytes;

use self::{rewriter::Rewriter, translator::Translator};

/// Turns a provider's answer, plain or streamed, into the one that the caller gets.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is always boxed as a whole")]
pub(crate) enum AnswerFilter {
    Translate(Translator),
    Rewrite(Rewriter),
}

impl AnswerFilter {
    pub fn reply(self, body: Bytes) -> serde_json::Result<Bytes> {
        match self {
            Self::Translate(translator) => translator.reply(&body),
            Self::Rewrite(mut rewriter) => Ok(rewriter.reply(body)),
        }
    }

    /// What the caller gets for a run of whole events.
    pub fn events(&mut self, run: Bytes) -> serde_json::Result<Bytes> {
        match self {
            Self::Translate(translator) => translator.events(&run),
            Self::Rewrite(rewriter) => Ok(rewriter.events(run)),
        }
    }

    /// The events that close a whole stream.
    pub fn end(&mut self) -> serde_json::Result<Bytes> {
        match self {
            Self::Translate(translator) => translator.end(),
            Self::Rewrite(_) => Ok(Bytes::new()),
        }
    }

    /// The bytes of the answer that it keeps in memory.
    pub fn retained(&self) -> usize {
        match self {
            Self::Translate(translator) => translator.retained(),
            Self::Rewrite(_) => 0,
        }
    }
}
