//! Exponential backoff.

use std::time::Duration;

use rand::{Rng, RngExt};

use crate::config::Retry;

/// `first`, doubled `times` times, up to `max`.
pub(crate) fn doubled(first: Duration, times: u32, max: Duration) -> Duration {
    first.saturating_mul(2u32.saturating_pow(times)).min(max)
}

/// The delay after `earlier` backoffs. Full jitter spreads out callers that failed together.
pub(super) fn backoff(rules: &Retry, earlier: u32, rng: &mut impl Rng) -> Duration {
    doubled(rules.base_delay, earlier, rules.max_delay).mul_f64(rng.random())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rand::{SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::policy::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn delays_fill_a_doubling_range_and_never_pass_the_cap(
            base in 1..5_000u64, max in 1..100_000u64, earlier in 0..70u32, seed: u64,
        ) {
            let base_delay = Duration::from_millis(base);
            let rules = Retry { base_delay, max_delay: Duration::from_millis(max), ..Retry::default() };
            let ceiling = Duration::from_millis((u128::from(base) << earlier).min(max.into()) as u64);
            let mut rng = SmallRng::seed_from_u64(seed);
            let drawn: Vec<_> = (0..200).map(|_| backoff(&rules, earlier, &mut rng)).collect();
            prop_assert!(drawn.iter().all(|delay| *delay <= ceiling));
            prop_assert!(drawn.iter().any(|delay| *delay < ceiling / 4));
            prop_assert!(drawn.iter().any(|delay| *delay > ceiling / 4 * 3));
        }
    }
}
