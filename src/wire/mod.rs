//! Bytes to meaning, and back. No clock and no I/O.
//!
//! Requests and replies are indexed, never parsed into a tree, so that what we do not change passes byte for byte.

mod answer;
pub(crate) mod chat;
mod continuation;
mod hints;
mod judge;
mod object;
mod redact;
mod request;
pub(crate) mod sse;
mod stencil;
mod stream;

pub(crate) use answer::{Answer, Billing, Delta};
pub(crate) use continuation::Continuation;
pub(crate) use hints::quota_rest;
pub(crate) use judge::{Head, judge_reply};
pub(crate) use object::{Edit, Object, json};
pub(crate) use redact::Redactor;
pub(crate) use request::Request;
pub(crate) use stream::StreamReader;
