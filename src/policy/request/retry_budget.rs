//! The budget for retries, and the one for hedges.

use std::time::{Duration, Instant};

use crate::policy::windowed_counter::WindowedCounter;

/// Allows extra attempts in proportion to recent requests, so that retries cannot multiply the load on a struggling provider.
#[derive(Debug)]
pub(crate) struct RetryBudget {
    per_request: f64,
    /// What is allowed however few requests there were.
    floor: f64,
    requests: WindowedCounter,
    spent: WindowedCounter,
}

impl RetryBudget {
    /// For retries: a share of the last ten seconds' requests, plus ten a second.
    pub fn for_retries(per_request: f64) -> Self {
        Self::new(per_request, 100.0, Duration::from_secs(10))
    }

    /// For hedges: a share of the last ten minutes' requests, plus one.
    pub fn for_hedges(per_request: f64) -> Self {
        Self::new(per_request, 1.0, Duration::from_mins(10))
    }

    fn new(per_request: f64, floor: f64, span: Duration) -> Self {
        Self { per_request, floor, requests: WindowedCounter::new(span), spent: WindowedCounter::new(span) }
    }

    pub fn set_share(&mut self, per_request: f64) {
        self.per_request = per_request;
    }

    pub fn record_request(&mut self, now: Instant) {
        self.requests.add(now);
    }

    pub fn has_room(&self, now: Instant) -> bool {
        (self.spent.count(now) + 1) as f64 <= self.floor + self.per_request * self.requests.count(now) as f64
    }

    pub fn spend(&mut self, now: Instant) -> bool {
        let has_room = self.has_room(now);
        if has_room {
            self.spent.add(now);
        }
        has_room
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::epoch;

    #[test]
    fn retries_are_a_share_of_recent_requests_and_come_back() {
        let now = epoch();
        let mut budget = RetryBudget::for_retries(0.2);
        (0..1000).for_each(|_| budget.record_request(now));
        assert_eq!((0..1000).filter(|_| budget.spend(now)).count(), 300);
        let later = now + Duration::from_secs(10);
        assert_eq!((0..1000).filter(|_| budget.spend(later)).count(), 100);
    }
}
