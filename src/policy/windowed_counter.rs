//! A count of events in a sliding window.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// How many events there were in the last `span`, to within a tenth of it.
#[derive(Clone, Debug)]
pub(super) struct WindowedCounter {
    span: Duration,
    /// When each slice began, and its count.
    slices: VecDeque<(Instant, u64)>,
}

impl WindowedCounter {
    pub fn new(span: Duration) -> Self {
        Self { span, slices: VecDeque::new() }
    }

    pub fn add(&mut self, now: Instant) {
        match self.slices.back_mut() {
            Some((began, count)) if now < *began + self.span / 10 => *count += 1,
            _ => {
                self.slices.retain(|(began, _)| now < *began + self.span);
                self.slices.push_back((now, 1));
            }
        }
    }

    pub fn count(&self, now: Instant) -> u64 {
        self.slices.iter().filter(|(began, _)| now < *began + self.span).map(|(_, count)| count).sum()
    }

    pub fn clear(&mut self) {
        self.slices.clear();
    }
}
