//! How long a request pauses before it asks again, and how long a throttled model rests.

use std::time::{Duration, Instant};

use rand::{Rng, RngExt};

use crate::config::Retry;

/// `first`, doubled `times` times, up to `most`.
pub(super) fn doubled(first: Duration, times: u32, most: Duration) -> Duration {
    first.saturating_mul(2u32.saturating_pow(times)).min(most)
}

/// The pause after `pauses` earlier ones. Full jitter spreads out callers that failed together.
pub(super) fn backoff(rules: &Retry, pauses: u32, rng: &mut impl Rng) -> Duration {
    doubled(rules.base_delay, pauses, rules.max_delay).mul_f64(rng.random())
}

/// A rest that the provider asked for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cooldown {
    until: Option<Instant>,
    /// Rests in a row that came without a hint.
    guesses: u32,
}

impl Cooldown {
    pub fn until(&self, now: Instant) -> Option<Instant> {
        self.until.filter(|until| *until > now)
    }

    pub fn rest(&mut self, hint: Option<Duration>, max_delay: Duration, now: Instant) {
        let rest = match hint {
            Some(hint) => hint,
            // Calls that were turned away together are one refusal, not a run of them.
            None if self.until(now).is_some() => return,
            None => {
                self.guesses += 1;
                doubled(Duration::from_secs(1), self.guesses - 1, max_delay)
            }
        };
        self.rest_until(now + rest);
    }

    /// The later end wins.
    pub fn rest_until(&mut self, end: Instant) {
        self.until = self.until.max(Some(end));
    }

    pub fn note_success(&mut self) {
        self.guesses = 0;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rand::{SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::policy::{epoch, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn pauses_fill_a_doubling_range_and_never_pass_the_cap(base in 1..5_000u64, most in 1..100_000u64, pauses in 0..70u32, seed: u64) {
            let rules = Retry { base_delay: Duration::from_millis(base), max_delay: Duration::from_millis(most), ..Retry::default() };
            let ceiling = Duration::from_millis((u128::from(base) << pauses).min(most.into()) as u64);
            let mut rng = SmallRng::seed_from_u64(seed);
            let drawn: Vec<_> = (0..200).map(|_| backoff(&rules, pauses, &mut rng)).collect();
            prop_assert!(drawn.iter().all(|pause| *pause <= ceiling));
            prop_assert!(drawn.iter().any(|pause| *pause < ceiling / 4) && drawn.iter().any(|pause| *pause > ceiling / 4 * 3));
        }

        #[test]
        fn the_latest_hint_wins(hints in prop::collection::vec(1..3_600u64, 1..10)) {
            let (now, mut cooldown) = (epoch(), Cooldown::default());
            hints.iter().for_each(|hint| cooldown.rest(Some(Duration::from_secs(*hint)), Duration::from_secs(60), now));
            prop_assert_eq!(cooldown.until(now), hints.iter().max().map(|hint| now + Duration::from_secs(*hint)));
        }
    }

    #[test]
    fn rests_without_a_hint_double_once_for_each_burst() {
        let (mut now, mut cooldown) = (epoch(), Cooldown::default());
        for expected in [1, 2, 4, 5, 5] {
            (0..3).for_each(|_| cooldown.rest(None, Duration::from_secs(5), now));
            assert_eq!(cooldown.until(now), Some(now + Duration::from_secs(expected)));
            now += Duration::from_secs(expected);
        }
        cooldown.note_success();
        cooldown.rest(None, Duration::from_secs(5), now);
        assert_eq!(cooldown.until(now), Some(now + Duration::from_secs(1)));
    }
}
