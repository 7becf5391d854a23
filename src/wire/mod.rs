//! Bytes to meaning, and back. No clock and no I/O.
//!
//! Requests and replies are indexed, never parsed into a tree, so that what we do not change passes byte for byte.

mod answer;
mod bounded;
pub(crate) mod chat;
pub(crate) mod codec;
mod continuation;
mod decoder;
mod dialect;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod hints;
mod json_text;
mod judge;
mod messages;
mod object;
mod outgoing;
mod redact;
mod request;
mod responses;
mod restream;
mod scan;
pub(crate) mod sse;
mod stencil;
mod stored;
mod stream;
mod tool_ids;
pub(crate) mod translate;
mod usage;

pub(crate) use answer::{Answer, Delta};
pub(crate) use codec::Encoder;
pub(crate) use continuation::Continuation;
pub(crate) use decoder::Decoder;
pub(crate) use hints::quota_rest;
pub(crate) use json_text::{List, extended, json};
pub(crate) use judge::{Head, Judged, judge_refusal, judge_reply};
pub(crate) use object::{Edit, Object};
pub(crate) use outgoing::Outgoing;
pub(crate) use redact::Redactor;
pub(crate) use request::Request;
pub(crate) use restream::as_stream;
pub(crate) use stored::Stored;
pub(crate) use stream::StreamReader;
pub(crate) use usage::Billing;
