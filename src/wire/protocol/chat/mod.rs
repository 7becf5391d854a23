//! OpenAI's Chat Completions.

mod read_answer;
mod read_request;
mod turns;
mod write_answer;
mod write_request;

pub(crate) use self::{
    read_answer::{Decoder, summarize},
    read_request::read_request,
    turns::{collect_reasoning_details, read_turn, write_turn},
    write_answer::{Encoder, reply},
    write_request::write_request,
};

/// What Google accepts in place of a signature, for a call that another model made.
pub(crate) const PLACEHOLDER_SIGNATURE: &str = "skip_thought_signature_validator";

/// The `extra_content` of a tool call that carries one of Google's signatures, given escaped.
pub(crate) fn extra_content(signature: &str) -> String {
    format!(r#"{{"google":{{"thought_signature":"{signature}"}}}}"#)
}
