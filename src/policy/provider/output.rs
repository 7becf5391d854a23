//! How much a model writes, and how fast: the basis for reservations, and for charging attempts that report no usage.

use std::time::Duration;

/// The assumed length of an answer in tokens, until the model has given some.
pub(crate) const DEFAULT_OUTPUT_TOKENS: u64 = 500;
/// Until a model has shown its speed, it is taken to be as fast as the fastest that are sold.
const MAX_TOKENS_PER_SECOND: f64 = 3000.0;

/// Moving averages over a model's answers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UsualOutput {
    pub tokens: u64,
    tokens_per_second: Option<f64>,
}

impl Default for UsualOutput {
    fn default() -> Self {
        Self { tokens: DEFAULT_OUTPUT_TOKENS, tokens_per_second: None }
    }
}

impl UsualOutput {
    pub fn record(&mut self, tokens: u64, duration: Duration) {
        self.tokens = (self.tokens * 7 + tokens.min(1 << 20)).div_ceil(8);
        let speed = tokens as f64 / duration.as_secs_f64().max(0.001);
        // Short answers are mostly waiting, and understate the speed. So it rises at once and falls slowly.
        self.tokens_per_second =
            Some(self.tokens_per_second.map_or(speed, |usual| speed.max((usual * 31.0 + speed) / 32.0)));
    }

    /// The tokens that the model may have written unseen in `time`.
    pub fn written_in(&self, time: Duration) -> u64 {
        (self.tokens_per_second.unwrap_or(MAX_TOKENS_PER_SECOND) * time.as_secs_f64()) as u64
    }
}
