//! One bound, in bytes, on all the bodies that are held in memory.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::types::{Error, ErrorKind};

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
    /// Whether there was room for `more`.
    #[must_use]
    pub fn grow(&mut self, more: usize) -> bool {
        let (used, limit) = &*self.buffers.0;
        let fits = used.try_update(Relaxed, Relaxed, |used| used.checked_add(more).filter(|sum| sum <= limit)).is_ok();
        self.bytes += if fits { more } else { 0 };
        fits
    }

    pub fn release(&mut self) {
        if self.bytes > 0 {
            self.buffers.0.0.fetch_sub(std::mem::take(&mut self.bytes), Relaxed);
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.release();
    }
}
