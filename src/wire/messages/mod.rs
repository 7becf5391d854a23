//! Anthropic's Messages.

mod read;
mod write;

pub(crate) use read::Decoder;
pub(super) use read::glance;
pub(crate) use write::Encoder;
pub(super) use write::{OUR_SIGNATURE, reply};
