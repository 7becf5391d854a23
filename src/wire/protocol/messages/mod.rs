//! Anthropic's Messages.

mod read_answer;
mod write_answer;

pub(crate) use read_answer::Decoder;
pub(crate) use read_answer::summarize;
pub(crate) use write_answer::Encoder;
pub(crate) use write_answer::{OUR_SIGNATURE, reply};
