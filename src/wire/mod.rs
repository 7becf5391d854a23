//! Bytes to meaning, and back. No clock and no I/O.
//!
//! Requests and replies are indexed, never parsed into a tree, so that what we do not change passes byte for byte.

mod classify;
mod dialect;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod json;
mod outgoing;
pub(crate) mod protocol;
mod redact;
mod request;
mod stored;
mod stream;
mod tool_ids;
pub(crate) mod translate;

pub(crate) use classify::{Accepted, Head, classify_refusal, classify_reply, quota_cooldown};
pub(crate) use json::{Edit, List, Object, extended, to_json};
pub(crate) use outgoing::Outgoing;
pub(crate) use protocol::{Answer, Billing, Decoder, Delta, Encoder, chat};
pub(crate) use redact::Redactor;
pub(crate) use request::Request;
pub(crate) use stored::Stored;
pub(crate) use stream::{continuation::Continuation, reader::StreamReader, restream::as_stream, sse};
