//! The caller's side of a stream, which outlasts any one provider's.

use std::time::Duration;

use bytes::Bytes;
use tokio::{
    sync::mpsc::{self, error::TrySendError},
    time::timeout,
};

use super::StopReason;
use crate::{
    actors::request::cache::CacheAccess,
    api::StreamItem,
    store::MemoryPermit,
    types::{Failure, Usage},
    wire::{Continuation, Transcript},
};

/// A longer stream is neither cached nor continued.
const MAX_TRANSCRIPT_SIZE: usize = 16 << 20;

pub(super) struct Downstream {
    pub sender: mpsc::Sender<StreamItem>,
    pub cache: CacheAccess,
    /// Kept while the cache or a continuation may need it.
    pub transcript: Option<Transcript>,
    pub transcript_memory: MemoryPermit,
    /// Set once a second model is finishing the answer.
    pub continuation: Option<Box<Continuation>>,
    /// How long the caller may take nothing.
    pub idle: Duration,
}

impl Downstream {
    /// The events that the caller gets for a run of the provider's.
    pub fn rewrite(&mut self, run: Bytes) -> Result<Bytes, Failure> {
        let Some(continuation) = &mut self.continuation else { return Ok(self.record(run)) };
        let rewritten =
            continuation.rewrite(&run).map_err(|_| Failure::fault("the stream held an unreadable event"))?;
        Ok(self.record(rewritten.into()))
    }

    /// Whatever was still held back when the stream became whole, given what its last provider `used`.
    pub fn closing_events(&mut self, used: Usage) -> Bytes {
        let end = self.continuation.as_mut().map_or_default(|continuation| continuation.end(used));
        let passing = self.record(end.into());
        join(passing, self.transcript.as_mut().map_or_default(Transcript::release))
    }

    /// Adds a run to the transcript, and returns the part that is not held back.
    fn record(&mut self, run: Bytes) -> Bytes {
        let Some(transcript) = &mut self.transcript else { return run };
        let size = transcript.len() + run.len();
        if size <= MAX_TRANSCRIPT_SIZE && self.transcript_memory.resize(size) {
            return transcript.push(run);
        }
        let held = transcript.release();
        self.cache = CacheAccess::default();
        self.drop_transcript();
        join(held, run)
    }

    pub fn drop_transcript(&mut self) {
        self.transcript = None;
        self.transcript_memory.release();
    }

    pub async fn send_events(&self, events: Bytes) -> Result<(), StopReason> {
        if events.is_empty() { Ok(()) } else { self.send(StreamItem::Events(events)).await }
    }

    /// A slow caller makes the provider wait, for up to `idle`.
    pub async fn send(&self, item: StreamItem) -> Result<(), StopReason> {
        let is_taken = match self.sender.try_send(item) {
            Err(TrySendError::Full(item)) => {
                let sent = Box::pin(timeout(self.idle, self.sender.send(item))).await;
                sent.map_err(|_| StopReason::CallerIdle)?.is_ok()
            }
            sent => sent.is_ok(),
        };
        (is_taken || self.cache.has_followers()).ok_or(StopReason::CallerLeft)
    }
}

/// Copies only if both have bytes.
pub(super) fn join(first: Bytes, second: Bytes) -> Bytes {
    if first.is_empty() {
        second
    } else if second.is_empty() {
        first
    } else {
        [first, second].concat().into()
    }
}
