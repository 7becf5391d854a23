//! `max_buffered`: one limit, in bytes, on all the bodies that are held in memory.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::types::{Delivery, Error, ErrorKind, Failure, Scope, Verdict};

#[derive(Clone, Debug)]
pub(crate) struct MemoryBudget {
    used: Arc<AtomicUsize>,
    limit: usize,
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Self {
        Self { used: Arc::default(), limit }
    }

    /// A permit for no bytes yet.
    pub fn permit(&self) -> MemoryPermit {
        MemoryPermit { budget: self.clone(), bytes: 0 }
    }

    pub fn no_room_for_reply() -> Failure {
        Failure::fault("the reply does not fit within `max_buffered`").within(Scope::Ours)
    }

    pub fn no_room_for_translation() -> Failure {
        let what = "the translated request does not fit within `max_buffered`";
        Failure::new(Verdict::Fault, Delivery::Rejected, what).within(Scope::Ours)
    }

    pub fn full() -> Error {
        Error::new(ErrorKind::Overloaded, "the bodies held in memory have reached `max_buffered`")
            .with_retry_after(Some(std::time::Duration::from_secs(1)))
    }
}

/// Some bytes of the budget, which are returned when it is dropped.
#[derive(Debug)]
pub(crate) struct MemoryPermit {
    budget: MemoryBudget,
    bytes: usize,
}

impl MemoryPermit {
    /// Another permit from the same budget, for no bytes yet.
    pub fn another(&self) -> Self {
        self.budget.permit()
    }

    /// Adds `more` bytes. Returns false if there is no room.
    #[must_use]
    pub fn grow(&mut self, more: usize) -> bool {
        let add = |used: usize| used.checked_add(more).filter(|sum| *sum <= self.budget.limit);
        let fits = self.budget.used.try_update(Relaxed, Relaxed, add).is_ok();
        if fits {
            self.bytes += more;
        }
        fits
    }

    /// Makes it `bytes` large. Returns false if there is no room.
    #[must_use]
    pub fn resize(&mut self, bytes: usize) -> bool {
        if bytes < self.bytes {
            self.budget.used.fetch_sub(self.bytes - bytes, Relaxed);
            self.bytes = bytes;
        }
        bytes == self.bytes || self.grow(bytes - self.bytes)
    }

    pub fn release(&mut self) {
        let _ = self.resize(0);
    }
}

impl Drop for MemoryPermit {
    fn drop(&mut self) {
        self.release();
    }
}
