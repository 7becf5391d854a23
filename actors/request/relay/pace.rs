//! Measures how fast a stream's answer comes, so that its Provider can tell when streams trickle.

use std::time::{Duration, Instant};

/// How often a long stream reports.
const WINDOW: Duration = Duration::from_secs(3);
/// A longer gap is a pause, such as hidden reasoning or a hosted tool, and not a pace.
const MAX_GAP: Duration = Duration::from_secs(5);
/// Fewer tokens than this say nothing about a pace.
const MIN_TOKENS: u64 = 3;

#[derive(Default)]
pub(super) struct PaceMeter {
    window: Option<Window>,
    has_reported: bool,
}

struct Window {
    began: Instant,
    tokens_before: u64,
    last_content: Instant,
}

impl PaceMeter {
    /// Records that the answer has reached `tokens`. At the end of each window, returns the time for each token.
    pub fn on_content(&mut self, tokens: u64, now: Instant) -> Option<Duration> {
        let fresh = Window { began: now, tokens_before: tokens, last_content: now };
        let Some(window) = self.window.as_mut().filter(|window| now < window.last_content + MAX_GAP) else {
            self.window = Some(fresh);
            return None;
        };
        window.last_content = now;
        if now < window.began + WINDOW || tokens < window.tokens_before + MIN_TOKENS {
            return None;
        }
        let pace = window.pace(tokens);
        *window = fresh;
        self.has_reported = true;
        Some(pace)
    }

    /// Starts again, because the time so far was the caller's and not the provider's.
    pub fn restart(&mut self) {
        self.window = None;
    }

    /// The pace of a whole answer of `tokens` that was too short to fill a window.
    pub fn of_short_answer(&self, tokens: u64) -> Option<Duration> {
        self.window.as_ref().filter(|_| !self.has_reported && tokens >= MIN_TOKENS).map(|window| window.pace(tokens))
    }
}

impl Window {
    fn pace(&self, tokens: u64) -> Duration {
        (self.last_content - self.began).div_f64(tokens.saturating_sub(self.tokens_before).max(1) as f64)
    }
}
