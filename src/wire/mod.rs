//! Bytes to meaning, and back. No clock and no I/O.
//!
//! Requests and replies are indexed, never parsed into a tree, so that what we do not change passes byte for byte.

mod classify;
mod conversation;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
pub(crate) mod headers;
mod json;
mod outgoing;
pub(crate) mod protocol;
mod redact;
mod request;
mod side_effects;
mod state;
mod stored;
mod stream;

pub(crate) use classify::{Accepted, Head, classify_error, classify_reply, quota_cooldown};
#[cfg(feature = "schemars")]
pub(crate) use conversation::schema::{Strictness, allows as allows_schema};
pub(crate) use json::{Edit, List, Object, extended, to_json};
pub(crate) use outgoing::{Outgoing, Recipient, diagnose};
pub(crate) use protocol::{Answer, AnswerOptions, Billing, Decoder, Delta, chat};
pub(crate) use redact::Redactor;
pub(crate) use request::{Idempotency, Request};
#[cfg(feature = "testing")]
pub(crate) use state::State;
pub(crate) use state::turn::turn_of;
pub(crate) use stored::{History, Links, Stored, StoredTurn, final_response, is_our_id};
pub(crate) use stream::{
    AnswerFilter,
    continuation::Continuation,
    reader::StreamReader,
    restream::{as_stream, as_stream_without_usage},
    sse,
    transcript::Transcript,
};
