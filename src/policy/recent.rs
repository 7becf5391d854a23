//! The last few durations of some kind.

use std::{collections::VecDeque, time::Duration};

/// The last `N` samples. Counting samples and not time serves one request a minute as well as a thousand a second.
#[derive(Clone, Debug, Default)]
pub(crate) struct Recent<const N: usize>(VecDeque<Duration>);

impl<const N: usize> Recent<N> {
    pub fn push(&mut self, sample: Duration) {
        if self.0.len() == N {
            self.0.pop_front();
        }
        self.0.push_back(sample);
    }

    /// The smallest sample that `percent` of them do not exceed, once there are `enough`.
    pub fn percentile(&self, percent: usize, enough: usize) -> Option<Duration> {
        let rank = (self.0.len() * percent).div_ceil(100).saturating_sub(1);
        (self.0.len() >= enough.max(1)).then(|| *Vec::from(self.0.clone()).select_nth_unstable(rank).1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_forget_old_samples() {
        let mut recent = Recent::<10>::default();
        assert_eq!(recent.percentile(50, 0), None);
        (1..=20).rev().for_each(|n| recent.push(Duration::from_secs(n)));
        assert_eq!([0, 50, 90, 100].map(|p| recent.percentile(p, 10).unwrap().as_secs()), [1, 5, 9, 10]);
        assert_eq!(recent.percentile(50, 11), None);
    }
}
