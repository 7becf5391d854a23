//! OpenAI's Chat Completions.

mod read;
mod write;

pub(crate) use read::Decoder;
pub(super) use read::glance;
pub(super) use write::reply;
pub(crate) use write::{Encoder, turn};
