//! The timeouts of a stream that has begun.

use std::time::{Duration, Instant};

use crate::{
    config::Timeouts,
    types::{Failure, format_duration},
    wire::StreamReader,
};

/// Once the answer is complete, its usage and end marker get this long.
const AFTER_FINISH: Duration = Duration::from_secs(5);

/// Keep-alives reset the `idle` timer. A stream that sends only keep-alives for `first_token` is ended.
pub(super) struct Silence {
    idle: Duration,
    without_content: Duration,
    progress: Option<u64>,
    is_complete: bool,
    pub last_content: Instant,
    last_chunk: Instant,
}

impl Silence {
    pub fn new(timeouts: &Timeouts, now: Instant) -> Self {
        Self {
            idle: timeouts.idle,
            without_content: timeouts.first_token.max(timeouts.idle),
            progress: None,
            is_complete: false,
            last_content: now,
            last_chunk: now,
        }
    }

    /// Records that a chunk has been read. Returns whether it brought content or the finish.
    pub fn on_chunk(&mut self, reader: &StreamReader, now: Instant) -> bool {
        let has_content = self.progress != Some(reader.progress()) || self.is_complete != reader.is_complete();
        if has_content {
            self.progress = Some(reader.progress());
            self.is_complete = reader.is_complete();
            self.last_content = now;
        }
        self.last_chunk = now;
        has_content
    }

    pub fn deadline(&self) -> Instant {
        let limit = if self.is_complete { AFTER_FINISH } else { self.without_content };
        (self.last_content + limit).min(self.last_chunk + self.idle)
    }

    /// The failure of a stream that has reached its deadline.
    pub fn timeout(&self) -> Failure {
        if self.deadline() < self.last_chunk + self.idle {
            Failure::timeout(format!("only keep-alives came for {}", format_duration(self.without_content)))
        } else {
            Failure::timeout(format!("nothing came within `idle` ({})", format_duration(self.idle)))
        }
    }
}
