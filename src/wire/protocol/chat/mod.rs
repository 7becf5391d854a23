//! OpenAI's Chat Completions.

mod read_answer;
mod write_answer;

pub(crate) use read_answer::Decoder;
pub(crate) use read_answer::summarize;
pub(crate) use write_answer::reply;
pub(crate) use write_answer::{Encoder, turn};
