//! The time for which a throttled model gets no requests.

use std::time::{Duration, Instant};

use crate::policy::backoff::doubled;

/// The next request may be throttled again, so a model is not called healthy until this long after its cooldown.
const AFTERMATH: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cooldown {
    until: Option<Instant>,
    /// Cooldowns in a row whose length was a guess, for want of a `Retry-After`.
    guesses: u32,
    /// It has answered 429, and has had no success since.
    was_throttled: bool,
}

impl Cooldown {
    pub fn until(&self, now: Instant) -> Option<Instant> {
        self.until.filter(|until| *until > now)
    }

    /// Whether it is in a cooldown after a 429, and not merely after an answer that used up its quota.
    pub fn is_throttled(&self, now: Instant) -> bool {
        self.was_throttled && self.until(now).is_some()
    }

    /// How long status still shows it as throttling.
    pub fn shown_until(&self, now: Instant) -> Option<Instant> {
        let aftermath = if self.was_throttled { AFTERMATH } else { Duration::ZERO };
        self.until.map(|until| until + aftermath).filter(|until| *until > now)
    }

    pub fn on_throttled(&mut self, retry_after: Option<Duration>, max_delay: Duration, now: Instant) {
        self.was_throttled = true;
        let length = match retry_after {
            Some(length) => length,
            // Attempts that were throttled together count once.
            None if self.until(now).is_some() => return,
            None => {
                self.guesses += 1;
                doubled(Duration::from_secs(1), self.guesses - 1, max_delay)
            }
        };
        self.extend_to(now + length);
    }

    /// The later end wins.
    pub fn extend_to(&mut self, end: Instant) {
        self.until = self.until.max(Some(end));
    }

    pub fn on_success(&mut self) {
        self.guesses = 0;
        self.was_throttled = false;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::policy::{epoch, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_longest_retry_after_wins(waits in prop::collection::vec(1..3_600u64, 1..10)) {
            let now = epoch();
            let mut cooldown = Cooldown::default();
            for wait in &waits {
                cooldown.on_throttled(Some(Duration::from_secs(*wait)), Duration::from_secs(60), now);
            }
            prop_assert_eq!(cooldown.until(now), waits.iter().max().map(|wait| now + Duration::from_secs(*wait)));
        }
    }

    #[test]
    fn guessed_cooldowns_double_once_for_each_burst() {
        let mut now = epoch();
        let mut cooldown = Cooldown::default();
        for expected in [1, 2, 4, 5, 5] {
            (0..3).for_each(|_| cooldown.on_throttled(None, Duration::from_secs(5), now));
            assert_eq!(cooldown.until(now), Some(now + Duration::from_secs(expected)));
            now += Duration::from_secs(expected);
        }
        cooldown.on_success();
        cooldown.on_throttled(None, Duration::from_secs(5), now);
        assert_eq!(cooldown.until(now), Some(now + Duration::from_secs(1)));
    }
}
