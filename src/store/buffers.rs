//! One bound, in bytes, on all the bodies that are held in memory.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::types::{Error, ErrorKind, Failure, Scope};

#[derive(Clone, Debug)]
pub(crate) struct Buffers(Arc<(AtomicUsize, usize)>);

impl Buffers {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new((AtomicUsize::new(0), limit)))
    }

    /// A share of no bytes yet.
    pub fn share(&self) -> Held {
        Held { buffers: self.clone(), bytes: 0 }
    }

    pub fn no_room_for_reply() -> Failure {
        Failure::fault("the reply does not fit within `max_buffered`").within(Scope::Ours)
    }

    pub fn full() -> Error {
        Error::new(ErrorKind::Overloaded, "the bodies held in memory have reached `max_buffered`")
            .with_retry_after(Some(std::time::Duration::from_secs(1)))
    }
}

/// Some bytes' share of the bound, returned when dropped.
#[derive(Debug)]
pub(crate) struct Held {
    buffers: Buffers,
    bytes: usize,
}

impl Held {
    /// Another share of the same bound, of no bytes yet.
    pub fn another(&self) -> Self {
        self.buffers.share()
    }

    /// Whether there was room for `more`.
    #[must_use]
    pub fn grow(&mut self, more: usize) -> bool {
        let (used, limit) = &*self.buffers.0;
        let fits = used.try_update(Relaxed, Relaxed, |used| used.checked_add(more).filter(|sum| sum <= limit)).is_ok();
        self.bytes += if fits { more } else { 0 };
        fits
    }

    /// Makes the share `bytes` large, if there is room.
    #[must_use]
    pub fn resize(&mut self, bytes: usize) -> bool {
        if bytes < self.bytes {
            self.buffers.0.0.fetch_sub(std::mem::replace(&mut self.bytes, bytes) - bytes, Relaxed);
        }
        bytes == self.bytes || self.grow(bytes - self.bytes)
    }

    pub fn release(&mut self) {
        let _ = self.resize(0);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.release();
    }
}
