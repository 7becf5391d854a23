//! The events of a stream so far, for the cache and for a continuation.
//!
//! It can also hold back a tool call or structured output until the stream is whole, since no other model could
//! finish half of one.

use bytes::Bytes;

use super::sse;
use crate::{
    types::Api,
    wire::{Decoder, Delta, Request},
};

#[derive(Debug, Default)]
pub(crate) struct Transcript {
    bytes: Vec<u8>,
    /// How many of them the caller has been sent. The rest are held back.
    sent: usize,
    hold: Option<Box<Hold>>,
}

/// Finds the first event to hold back.
#[derive(Debug)]
struct Hold {
    api: Api,
    decoder: Decoder,
    holds_text: bool,
}

impl Hold {
    fn starts_at(&mut self, event: &[u8]) -> bool {
        let mut deltas = Vec::new();
        let is_readable = self.decoder.decode_run(event, &mut deltas).is_ok();
        let must_be_whole = |delta: &Delta| match delta {
            Delta::Call { .. } | Delta::Refusal(_) => true,
            Delta::Text(_) => self.holds_text,
            _ => false,
        };
        !is_readable || deltas.iter().any(must_be_whole)
    }
}

impl Transcript {
    /// One that holds back whatever part of an answer to `request` must arrive whole.
    pub fn holding(request: &Request) -> Self {
        let api = request.api;
        let hold = Hold { api, decoder: Decoder::new(api), holds_text: request.wants_structured_output() };
        Self { hold: Some(hold.into()), ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn sent(&self) -> &[u8] {
        &self.bytes[..self.sent]
    }

    /// Adds a run of whole events, and returns those that the caller may have now.
    pub fn push(&mut self, run: Bytes) -> Bytes {
        let passing = match &mut self.hold {
            None => run.len(),
            Some(_) if self.sent < self.bytes.len() => 0,
            Some(hold) => {
                sse::events(&run).take_while(|event| !hold.starts_at(event.raw)).map(|event| event.raw.len()).sum()
            }
        };
        self.bytes.extend_from_slice(&run);
        self.sent += passing;
        run.slice(..passing)
    }

    /// Returns what was held back, now that the stream is whole.
    pub fn release(&mut self) -> Bytes {
        let held = Bytes::copy_from_slice(&self.bytes[self.sent..]);
        self.sent = self.bytes.len();
        held
    }

    /// Drops what was held back, because another provider has taken over.
    pub fn discard_held(&mut self) {
        self.bytes.truncate(self.sent);
        if let Some(hold) = &mut self.hold {
            hold.decoder = Decoder::new(hold.api);
        }
    }
}
