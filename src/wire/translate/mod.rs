//! Between Chat Completions and Messages. `docs/vendors.md` has the table.
//!
//! Translation is pure and deterministic, so that a conversation looks the same to a provider at every turn. Texts,
//! schemas and arguments are copied as JSON text, which keeps the order of their keys and the digits of their numbers.

#[cfg(test)]
mod tests;
mod to_chat;
mod to_messages;
mod view;

use bytes::Bytes;
pub(crate) use to_chat::to_chat;
pub(crate) use to_messages::to_messages;

use super::{Answer, Decoder, Delta, Encoder, protocol, sse};
use crate::types::Api;

/// A plain reply in another API.
pub(crate) fn reply(body: &[u8], from: Api, to: Api, unix_time: u64) -> serde_json::Result<Bytes> {
    let mut answer = Answer::default();
    Decoder::new(from).decode(body, &mut answer)?;
    protocol::reply(to, &answer, unix_time)
}

/// Rewrites a stream's events in another API.
#[derive(Debug)]
pub(crate) struct Translator {
    decoder: Decoder,
    encoder: Encoder,
}

impl Translator {
    pub fn new(from: Api, to: Api, unix_time: u64, shows_usage: bool) -> serde_json::Result<Self> {
        Ok(Self { decoder: Decoder::new(from), encoder: Encoder::new(to, unix_time, shows_usage)? })
    }

    /// What the caller gets for a run of whole events.
    pub fn translate(&mut self, run: &[u8]) -> serde_json::Result<Bytes> {
        let mut deltas = Vec::new();
        self.decoder.decode_run(run, &mut deltas)?;
        let is_keep_alive = deltas.is_empty() && sse::events(run).any(|event| event.is_keep_alive());
        Ok(if is_keep_alive { sse::KEEP_ALIVE } else { self.encode(deltas) })
    }

    fn encode(&mut self, deltas: Vec<Delta>) -> Bytes {
        let mut out = Vec::new();
        deltas.into_iter().for_each(|delta| self.encoder.encode(delta, &mut out));
        out.into()
    }

    /// The events that close a whole stream.
    pub fn end(&mut self) -> Bytes {
        let mut out = Vec::new();
        self.encoder.end(&mut out);
        out.into()
    }
}
