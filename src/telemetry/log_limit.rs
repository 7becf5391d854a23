//! Keeps one kind of log line within a rate, since an outage would write one for every request.

use std::time::{Duration, Instant};

pub(super) struct LogLimit {
    per_second: u32,
    /// When this second began, and the lines in it.
    second: Option<(Instant, u32)>,
    skipped: u64,
}

impl LogLimit {
    pub fn new(per_second: u32) -> Self {
        Self { per_second, second: None, skipped: 0 }
    }

    /// If a line may be written now, the number of lines that were skipped before it.
    pub fn admit(&mut self, now: Instant) -> Option<u64> {
        self.second.take_if(|(began, _)| now >= *began + Duration::from_secs(1));
        let (_, lines) = self.second.get_or_insert((now, 0));
        if *lines >= self.per_second {
            self.skipped += 1;
            return None;
        }
        *lines += 1;
        Some(std::mem::take(&mut self.skipped))
    }
}
