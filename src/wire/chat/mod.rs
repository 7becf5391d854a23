//! OpenAI's Chat Completions.

mod read;
mod write;

pub(crate) use read::Decoder;
pub(super) use read::glance;
pub(crate) use write::{Encoder, error, probe, turn};
#[cfg(feature = "testing")]
pub(crate) use write::{PROBE_TEXT, reply};
