//! Counts over the recent past, and the allowance for extra calls that is built on them.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// How many events there were in the last `span`, to within a tenth of it.
#[derive(Clone, Debug)]
pub(super) struct Tally {
    span: Duration,
    /// When each slice began, and its count.
    slices: VecDeque<(Instant, u64)>,
}

impl Tally {
    pub fn new(span: Duration) -> Self {
        Self { span, slices: VecDeque::new() }
    }

    pub fn add(&mut self, now: Instant) {
        match self.slices.back_mut() {
            Some((began, count)) if now < *began + self.span / 10 => *count += 1,
            _ => {
                self.slices.retain(|(began, _)| now < *began + self.span);
                self.slices.push_back((now, 1));
            }
        }
    }

    pub fn count(&self, now: Instant) -> u64 {
        self.slices.iter().filter(|(began, _)| now < *began + self.span).map(|(_, count)| count).sum()
    }

    pub fn clear(&mut self) {
        self.slices.clear();
    }
}

/// Extra calls in proportion to recent requests, so that repeats cannot multiply the load on a struggling provider.
#[derive(Debug)]
pub(crate) struct Allowance {
    per_request: f64,
    /// What is allowed however few requests there were.
    floor: f64,
    requests: Tally,
    spent: Tally,
}

impl Allowance {
    /// For repeats: a share of the last ten seconds' requests, plus ten a second.
    pub fn for_retries(per_request: f64) -> Self {
        Self::new(per_request, 100.0, Duration::from_secs(10))
    }

    /// For hedges: a share of the last ten minutes' requests, plus one.
    pub fn for_hedges(per_request: f64) -> Self {
        Self::new(per_request, 1.0, Duration::from_mins(10))
    }

    fn new(per_request: f64, floor: f64, span: Duration) -> Self {
        Self { per_request, floor, requests: Tally::new(span), spent: Tally::new(span) }
    }

    pub fn set_share(&mut self, per_request: f64) {
        self.per_request = per_request;
    }

    pub fn note_request(&mut self, now: Instant) {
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
        let (now, mut allowance) = (epoch(), Allowance::for_retries(0.2));
        (0..1000).for_each(|_| allowance.note_request(now));
        assert_eq!((0..1000).filter(|_| allowance.spend(now)).count(), 300);
        let later = now + Duration::from_secs(10);
        assert_eq!((0..1000).filter(|_| allowance.spend(later)).count(), 100);
    }
}
