//! `rpm`, the limits on tokens, and `max_concurrent`.
//!
//! A sliding window keeps the promise "never more in any minute". A token bucket also paces the calls, because
//! providers enforce a minute's limit in slices of a second or so.

use std::{
    collections::VecDeque,
    ops::{Add, Sub},
    time::{Duration, Instant},
};

use super::{TokenKind, Tokens};
use crate::config::Limits;

/// Amounts this close in time share an entry, which bounds a window's size.
const SLOT: Duration = Duration::from_millis(100);
/// A minute, a slot, and a margin because calls reach the provider after uneven delays.
const WINDOW: Duration = Duration::from_millis(60_500);

/// What some calls need.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub calls: u64,
    pub tokens: Tokens,
}

impl Add for Load {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self { calls: self.calls + other.calls, tokens: self.tokens + other.tokens }
    }
}

impl Sub for Load {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self { calls: self.calls - other.calls, tokens: self.tokens - other.tokens }
    }
}

#[derive(Debug)]
struct Window {
    limit: u64,
    /// When each slot began, and what it holds.
    slots: VecDeque<(Instant, u64)>,
    used: u64,
}

impl Window {
    fn new(limit: u64) -> Self {
        Self { limit, slots: VecDeque::new(), used: 0 }
    }

    /// When `amount` fits, after `ahead` has gone first. More than the limit fits an empty window.
    /// `paced` gives the earliest start of the call that is some share of the way through those ahead.
    fn fits_at(&self, ahead: u64, amount: u64, now: Instant, paced: impl Fn(f64) -> Instant) -> Instant {
        let needed = ahead + amount.min(self.limit);
        let whole_windows = needed.saturating_sub(1) / self.limit;
        let room = self.limit - (needed - whole_windows * self.limit);
        let mut used = self.used;
        let mut at = now;
        for (began, amount_in_slot) in &self.slots {
            if used <= room {
                break;
            }
            used -= amount_in_slot;
            at = now.max(*began + WINDOW);
        }
        if whole_windows > 0 {
            // Its room comes when an earlier waiter's runs out, and that one must first have had its turn.
            at = at.max(paced((self.limit - room) as f64 / needed as f64));
        }
        at + WINDOW * whole_windows.min(10_000) as u32
    }

    fn add(&mut self, amount: u64, now: Instant) {
        while let Some((_, amount_in_slot)) = self.slots.pop_front_if(|(began, _)| *began + WINDOW <= now) {
            self.used -= amount_in_slot;
        }
        match self.slots.back_mut() {
            Some((began, amount_in_slot)) if now < *began + SLOT => *amount_in_slot += amount,
            _ => self.slots.push_back((now, amount)),
        }
        self.used += amount;
    }

    fn refund(&mut self, amount: u64, added_at: Instant) {
        let after = self.slots.partition_point(|(began, _)| *began <= added_at);
        if let Some((_, amount_in_slot)) = after.checked_sub(1).and_then(|index| self.slots.get_mut(index)) {
            let amount = amount.min(*amount_in_slot);
            *amount_in_slot -= amount;
            self.used -= amount;
        }
    }
}

/// A token bucket, kept as the time at which it is full again.
#[derive(Debug)]
struct TokenBucket {
    interval: Duration,
    burst: u32,
    full_at: Option<Instant>,
}

/// The time between calls at `rpm`, and how many may start at once.
pub(crate) fn pace_of(rpm: u64) -> (Duration, u32) {
    let rpm = u32::try_from(rpm).unwrap_or(u32::MAX);
    (Duration::from_secs(60) / rpm, (rpm / 60).max(10))
}

impl TokenBucket {
    fn new(rpm: u64, parts: u32) -> Self {
        let (interval, burst) = pace_of(rpm);
        Self { interval: interval * parts, burst: (burst / parts).max(1), full_at: None }
    }

    fn fits_at(&self, ahead: u64, now: Instant) -> Instant {
        let debt = self.full_at.map_or(Duration::ZERO, |full_at| full_at.saturating_duration_since(now));
        now + (debt + self.interval * ahead as u32).saturating_sub(self.interval * (self.burst - 1))
    }

    fn take(&mut self, now: Instant) {
        self.full_at = Some(self.full_at.map_or(now, |full_at| full_at.max(now)) + self.interval);
    }

    fn give_back(&mut self) {
        self.full_at = self.full_at.and_then(|full_at| full_at.checked_sub(self.interval));
    }
}

#[derive(Debug)]
pub(crate) struct Limiter {
    calls: Option<(Window, TokenBucket)>,
    tokens: Vec<(TokenKind, Window)>,
    max_concurrent: Option<u64>,
}

pub(crate) fn token_limits(limits: &Limits) -> impl Iterator<Item = (TokenKind, u64)> {
    let all =
        [(TokenKind::All, limits.tpm), (TokenKind::Input, limits.input_tpm), (TokenKind::Output, limits.output_tpm)];
    all.into_iter().filter_map(|(kind, limit)| Some((kind, limit?)))
}

impl Limiter {
    pub fn new(limits: &Limits) -> Self {
        Self::share_of(limits, 1)
    }

    /// One of `parts` equal shares of the limits per minute.
    pub fn share_of(limits: &Limits, parts: u64) -> Self {
        let window = |limit: u64| Window::new((limit / parts).max(1));
        let calls = limits.rpm.map(|rpm| (window(rpm), TokenBucket::new(rpm, parts.min(10_000) as u32)));
        let tokens = token_limits(limits).map(|(kind, limit)| (kind, window(limit))).collect();
        Self { calls, tokens, max_concurrent: limits.max_concurrent }
    }

    /// Adds calls or tokens that were used elsewhere, oldest first, to each window that it has.
    #[cfg(feature = "redis")]
    pub fn remember(&mut self, amount: u64, at: Instant) {
        let of_tokens = self.tokens.iter_mut().map(|(_, window)| window);
        for window in self.calls.iter_mut().map(|(window, _)| window).chain(of_tokens) {
            window.add(amount, at);
        }
    }

    /// Takes new limits, and remembers what has been used.
    pub fn reconfigure(&mut self, limits: &Limits) {
        let old = std::mem::replace(self, Self::new(limits));
        if let (Some((window, pace)), Some((used, paced))) = (&mut self.calls, old.calls) {
            *window = Window { limit: window.limit, ..used };
            pace.full_at = paced.full_at;
        }
        for (old_kind, used) in old.tokens {
            if let Some((_, window)) = self.tokens.iter_mut().find(|(kind, _)| *kind == old_kind) {
                *window = Window { limit: window.limit, ..used };
            }
        }
    }

    /// The calls and the tokens that the last minute leaves, the tokens by their tightest limit.
    pub fn left(&self, now: Instant) -> (Option<u64>, Option<u64>) {
        let left = |window: &Window| {
            window.limit.saturating_sub(
                window
                    .slots
                    .iter()
                    .filter(|(began, _)| now < *began + WINDOW)
                    .map(|(_, amount_in_slot)| amount_in_slot)
                    .sum(),
            )
        };
        (self.calls.as_ref().map(|(window, _)| left(window)), self.tokens.iter().map(|(_, window)| left(window)).min())
    }

    /// When a call of `tokens` may start, after `ahead` has gone first.
    pub fn start_at(&self, ahead: Load, tokens: Tokens, now: Instant) -> Instant {
        let paced = |share: f64| {
            self.calls.as_ref().map_or(now, |(_, pace)| pace.fits_at((ahead.calls as f64 * share) as u64, now))
        };
        let by_calls = self.calls.iter().map(|(window, _)| window.fits_at(ahead.calls, 1, now, paced));
        let by_tokens = self
            .tokens
            .iter()
            .map(|(kind, window)| window.fits_at(ahead.tokens.of(*kind), tokens.of(*kind), now, paced));
        by_calls.chain(by_tokens).fold(paced(1.0), Instant::max)
    }

    pub fn is_full(&self, calls: u64) -> bool {
        self.max_concurrent.is_some_and(|max| calls >= max)
    }

    pub fn reserve(&mut self, tokens: Tokens, now: Instant) {
        if let Some((window, pace)) = &mut self.calls {
            window.add(1, now);
            pace.take(now);
        }
        for (kind, window) in &mut self.tokens {
            window.add(tokens.of(*kind), now);
        }
    }

    /// Replaces a reservation by what was `used`, which is `None` if the call was never made.
    pub fn settle(&mut self, reserved: Tokens, reserved_at: Instant, used: Option<Tokens>, now: Instant) {
        if let (Some((window, pace)), None) = (&mut self.calls, used) {
            window.refund(1, reserved_at);
            pace.give_back();
        }
        for (kind, window) in &mut self.tokens {
            let reserved = reserved.of(*kind);
            let used = used.unwrap_or_default().of(*kind);
            if used > reserved {
                window.add((used - reserved).min(window.limit), now);
            } else {
                window.refund(reserved - used, reserved_at);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::policy::{epoch, seeded};

    fn limiter(rpm: Option<u64>, tpm: Option<u64>) -> Limiter {
        Limiter::new(&Limits { rpm, tpm, ..Limits::default() })
    }

    fn input(input: u64) -> Tokens {
        Tokens { input, output: 0 }
    }

    #[test]
    fn a_burst_is_one_seconds_worth_or_ten_and_the_rest_is_paced() {
        for (rpm, burst) in [(5, 5), (600, 10), (6000, 100)] {
            let now = epoch();
            let mut limiter = limiter(Some(rpm), None);
            for _ in 0..burst {
                assert_eq!(limiter.start_at(Load::default(), input(0), now), now);
                limiter.reserve(input(0), now);
            }
            let next = if rpm < 10 { WINDOW } else { Duration::from_secs(60) / rpm as u32 };
            assert_eq!(limiter.start_at(Load::default(), input(0), now), now + next);
        }
    }

    #[test]
    fn a_reservation_above_the_limit_runs_alone() {
        let now = epoch();
        let mut limiter = limiter(None, Some(1000));
        assert_eq!(limiter.start_at(Load::default(), input(5000), now), now);
        limiter.reserve(input(1), now);
        assert_eq!(limiter.start_at(Load::default(), input(5000), now), now + WINDOW);
        limiter.reserve(input(5000), now + WINDOW);
        assert_eq!(limiter.start_at(Load::default(), input(1), now + WINDOW), now + WINDOW * 2);
    }

    #[test]
    fn an_overrun_is_charged() {
        let now = epoch();
        let mut limiter = limiter(None, Some(1000));
        limiter.reserve(input(100), now);
        limiter.settle(input(100), now, Some(input(950)), now);
        assert_eq!([50, 51].map(|tokens| limiter.start_at(Load::default(), input(tokens), now)), [now, now + WINDOW]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_minute_holds_more_than_the_limit_and_nothing_reserved_is_lost(
            rpm in 1..200u64,
            tpm in 1000..50_000u64,
            steps in prop::collection::vec((0..1500u64, 1..1000u64, 0..4u8, any::<prop::sample::Index>()), 0..300),
        ) {
            let mut now = epoch();
            let mut limiter = limiter(Some(rpm), Some(tpm));
            let mut running = Vec::new();
            let mut made = Vec::new();
            for (pause, tokens, step, which) in steps {
                now += Duration::from_millis(pause);
                if step < 2 || running.is_empty() {
                    // Half of the arrivals wait for the time that the limiter names, which must then hold.
                    let start = limiter.start_at(Load::default(), input(tokens), now);
                    if start == now || step == 0 {
                        now = start;
                        prop_assert_eq!(limiter.start_at(Load::default(), input(tokens), now), now);
                        limiter.reserve(input(tokens), now);
                        running.push((now, tokens));
                    }
                } else {
                    let (at, reserved) = running.swap_remove(which.index(running.len()));
                    let used = (step == 2).then_some(tokens.min(reserved));
                    limiter.settle(input(reserved), at, used.map(input), now);
                    made.extend(used.map(|used| (at, used)));
                }
            }
            made.extend(running);
            for (start, _) in &made {
                let minute: Vec<_> = made.iter().filter(|(at, _)| (*start..=*start + Duration::from_secs(60)).contains(at)).collect();
                prop_assert!(minute.len() as u64 <= rpm && minute.iter().map(|(_, tokens)| tokens).sum::<u64>() <= tpm);
            }
            let (_, window) = &limiter.tokens[0];
            let remembered = made.iter().filter(|(at, _)| window.slots.front().is_some_and(|(oldest, _)| at >= oldest));
            prop_assert_eq!(window.used, remembered.map(|(_, tokens)| tokens).sum::<u64>());
        }
    }
}
