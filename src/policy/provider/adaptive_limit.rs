//! How many attempts a model can run at once, learned from its overload errors.
//!
//! There is no limit until the model shows one. An overload error sets the limit to the attempts that the model is
//! still running. Successes and time raise it again, and after a calm spell it is lifted. After a cooldown or an
//! outage the limit starts small and doubles, as in TCP's slow start, so that the waiters do not all arrive together.

use std::time::{Duration, Instant};

/// The attempts that may start at once when a model is back.
const INITIAL_LIMIT: u64 = 10;
/// Near a known limit it is raised once in this many successes, which bounds the share of attempts that it wastes.
const SUCCESSES_PER_RAISE: u32 = 10;
/// The room above the limit doubles this often, since long answers bring no success to raise it.
const GROWTH_INTERVAL: Duration = Duration::from_secs(1);
/// The limit is lifted after this many intervals without an overload error.
const INTERVALS_TO_LIFT: u32 = 15;
/// If passing the limit costs a cooldown, the limit is then held for this many times as long.
const HOLD_FACTOR: u32 = 8;
/// A longer cooldown comes from a limit per minute, and says nothing of attempts at once.
const MAX_COOLDOWN_TO_HOLD: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct AdaptiveLimit {
    limit: Option<Limit>,
    /// The model is in a cooldown or an outage.
    is_suspended: bool,
    /// The most attempts at once that the model has accepted since the limit was last lowered.
    proven: u64,
    /// An overload error has come since the last success.
    was_overloaded: bool,
}

#[derive(Clone, Copy, Debug)]
struct Limit {
    attempts: u64,
    /// Nothing raises it before then.
    grows_from: Instant,
    /// No overload error has come since the model is back.
    is_slow_start: bool,
    /// Successes since the limit was first set.
    successes: u32,
}

impl Limit {
    fn intervals(&self, now: Instant) -> u32 {
        now.saturating_duration_since(self.grows_from).div_duration_f64(GROWTH_INTERVAL) as u32
    }

    fn allowed(&self, now: Instant) -> u64 {
        self.attempts + (1 << self.intervals(now)) - 1
    }
}

impl AdaptiveLimit {
    fn current(&self, now: Instant) -> Option<Limit> {
        self.limit.filter(|limit| limit.intervals(now) < INTERVALS_TO_LIFT)
    }

    pub fn is_full(&self, attempts: u64, now: Instant) -> bool {
        self.current(now).is_some_and(|limit| attempts >= limit.allowed(now))
    }

    /// When time next raises the limit.
    pub fn grows_at(&self, now: Instant) -> Option<Instant> {
        self.current(now).map(|limit| limit.grows_from + GROWTH_INTERVAL * (limit.intervals(now) + 1))
    }

    /// The model has turned away an attempt that began as one of `concurrency`. It is `running` others, and may have
    /// asked for a `cooldown`.
    pub fn on_overload(&mut self, concurrency: u64, running: u64, cooldown: Option<Duration>, now: Instant) {
        let known = self.current(now);
        // Attempts that are sent together arrive in any order, so the error may strike one that began below the limit.
        let is_at_limit = known.is_some_and(|limit| concurrency.max(running + 1) >= limit.attempts);
        // A lone error at a load that the model has carried before is chance, and must not wear the limit down.
        let is_repeated = std::mem::replace(&mut self.was_overloaded, true);
        let is_chance = concurrency <= self.proven && !is_repeated;
        if is_chance && cooldown.is_none() {
            return;
        }
        if running == 0 || cooldown > Some(MAX_COOLDOWN_TO_HOLD) || (is_chance && !is_at_limit) {
            self.limit = None;
            return;
        }
        self.proven = running;
        let successes = known.map_or(0, |limit| limit.successes);
        let cooldown = cooldown.unwrap_or_default();
        // A first error may be a stray one. One that follows our own raising of the limit is not.
        let hold = if is_at_limit && successes > 0 { cooldown * HOLD_FACTOR } else { Duration::ZERO };
        let held_until = known.map_or(now, |limit| limit.grows_from);
        let grows_from = held_until.max(now + cooldown + hold);
        self.limit = Some(Limit { attempts: running, grows_from, is_slow_start: false, successes });
    }

    /// The model has accepted an attempt that began as one of `concurrency`.
    pub fn on_success(&mut self, concurrency: u64, now: Instant) {
        self.was_overloaded = false;
        self.proven = self.proven.max(concurrency);
        self.limit = self.current(now);
        let Some(limit) = self.limit.as_mut().filter(|limit| now >= limit.grows_from) else { return };
        limit.successes = limit.successes.saturating_add(1);
        let is_disproved = concurrency > limit.attempts;
        if is_disproved || limit.is_slow_start || limit.successes.is_multiple_of(SUCCESSES_PER_RAISE) {
            limit.attempts += 1;
        }
    }

    /// Tells it whether the model is in a cooldown or an outage. When that ends, a slow start begins, unless a limit
    /// is known.
    pub fn set_suspended(&mut self, is_suspended: bool, running: u64, now: Instant) {
        let is_back = self.is_suspended && !is_suspended;
        self.is_suspended = is_suspended;
        let is_known = self.current(now).is_some_and(|limit| limit.intervals(now) == 0 && !limit.is_slow_start);
        if is_back && !is_known {
            self.limit =
                Some(Limit { attempts: running + INITIAL_LIMIT, grows_from: now, is_slow_start: true, successes: 0 });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::epoch;

    const SECOND: Duration = Duration::from_secs(1);

    fn allowed(limit: &AdaptiveLimit, now: Instant) -> Option<u64> {
        limit.current(now).map(|limit| limit.allowed(now))
    }

    #[test]
    fn a_burst_of_errors_leaves_what_the_model_accepted_and_time_lifts_that() {
        let now = epoch();
        let mut limit = AdaptiveLimit::default();
        for running in (30..100).rev() {
            limit.on_overload(100, running, None, now);
        }
        let over_time = [0, 1, 2, 5, 15].map(|seconds| allowed(&limit, now + SECOND * seconds));
        assert_eq!(over_time, [Some(30), Some(31), Some(33), Some(61), None]);
    }

    #[test]
    fn a_model_that_is_back_starts_slowly_and_doubles() {
        let now = epoch();
        let mut limit = AdaptiveLimit::default();
        limit.set_suspended(true, 0, now);
        limit.set_suspended(false, 0, now);
        assert_eq!(allowed(&limit, now), Some(10));
        (1..=10).for_each(|concurrency| limit.on_success(concurrency, now));
        assert_eq!(allowed(&limit, now), Some(20));
    }

    #[test]
    fn a_cooldown_at_a_usual_load_says_nothing_of_capacity() {
        let now = epoch();
        let mut limit = AdaptiveLimit::default();
        limit.on_success(3, now);
        limit.on_overload(3, 2, Some(SECOND), now);
        assert_eq!(allowed(&limit, now), None);
    }

    #[test]
    fn a_limit_whose_passing_costs_a_cooldown_is_held() {
        let now = epoch();
        let mut limit = AdaptiveLimit::default();
        limit.on_overload(31, 30, None, now);
        (0..10).for_each(|_| limit.on_success(30, now));
        assert_eq!(allowed(&limit, now), Some(31));
        limit.on_overload(31, 30, Some(SECOND), now);
        (0..100).for_each(|_| limit.on_success(31, now + SECOND * 5));
        assert_eq!([9, 10].map(|seconds| allowed(&limit, now + SECOND * seconds)), [Some(30), Some(31)]);
    }
}
