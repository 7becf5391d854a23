//! The last few durations of some kind.

use std::{collections::VecDeque, time::Duration};

/// The last `N` samples. Counting samples and not time serves one request a minute as well as a thousand a second.
#[derive(Clone, Debug, Default)]
pub(crate) struct Samples<const N: usize>(VecDeque<Duration>);

impl<const N: usize> Samples<N> {
    pub fn push(&mut self, sample: Duration) {
        if self.0.len() == N {
            self.0.pop_front();
        }
        self.0.push_back(sample);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The smallest sample that `percent` of them do not exceed, once there are `min_count`.
    pub fn percentile(&self, percent: usize, min_count: usize) -> Option<Duration> {
        let rank = (self.0.len() * percent).div_ceil(100).saturating_sub(1);
        (self.0.len() >= min_count.max(1)).then(|| *Vec::from(self.0.clone()).select_nth_unstable(rank).1)
    }
}

/// A percentile of the last `N` samples that is cheap to read, because it is worked out only now and then.
#[derive(Debug, Default)]
pub(crate) struct Estimate<const N: usize, const PERCENT: usize> {
    samples: Samples<N>,
    value: Option<Duration>,
    /// Samples that have come since it was last worked out.
    pending: usize,
}

impl<const N: usize, const PERCENT: usize> Estimate<N, PERCENT> {
    const MIN_SAMPLES: usize = 3;

    pub fn push(&mut self, sample: Duration) {
        self.samples.push(sample);
        self.pending += 1;
        if self.pending * 4 >= self.samples.len() {
            self.value = self.samples.percentile(PERCENT, Self::MIN_SAMPLES);
            self.pending = 0;
        }
    }

    pub fn get(&self) -> Option<Duration> {
        self.value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_forget_old_samples() {
        let mut samples = Samples::<10>::default();
        assert_eq!(samples.percentile(50, 0), None);
        (1..=20).rev().for_each(|n| samples.push(Duration::from_secs(n)));
        assert_eq!([0, 50, 90, 100].map(|p| samples.percentile(p, 10).unwrap().as_secs()), [1, 5, 9, 10]);
        assert_eq!(samples.percentile(50, 11), None);
    }
}
