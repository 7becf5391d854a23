//! Streams: framing server-sent events, following a provider's stream, and rewriting it for the caller.

pub(super) mod continuation;
pub(super) mod reader;
pub(super) mod restream;
pub(crate) mod sse;
pub(super) mod template;
