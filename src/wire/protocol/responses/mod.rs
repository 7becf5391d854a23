//! OpenAI's Responses.

mod read_answer;

pub(crate) use read_answer::{Decoder, summarize};
