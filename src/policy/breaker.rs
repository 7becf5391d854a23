//! The circuit breaker.
//!
//! ```text
//! closed --faults, a stall or an unusable verdict--> open --a probe passes--> half-open
//!    ^                                                 ^-------a trial fails------|
//!    '-----------------------------enough trials pass-----------------------------'
//! ```
//!
//! Every change of state starts a new generation, and a result from an older one is ignored: a slow call from
//! before an outage says nothing about its end.

use std::time::{Duration, Instant};

use super::{Need, backoff::doubled, tally::Tally};
use crate::{config, types::BreakerState};

/// Fewer calls than this in the window say too little about a failure rate.
const ENOUGH_CALLS: u64 = 20;

/// Why a breaker is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Faults,
    Unusable,
    Stall,
}

impl Cause {
    fn longest_probe_gap(self) -> Duration {
        Duration::from_secs(if self == Self::Unusable { 30 } else { 5 })
    }
}

/// An open breaker, as a request sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Outage {
    pub cause: Cause,
    /// When it last left the closed state.
    pub since: Instant,
    pub next_probe: Instant,
    /// False once an unusable verdict is confirmed: keys and credit do not mend themselves in seconds.
    pub is_worth_waiting: bool,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Closed,
    Open { outage: Outage, probes: u32 },
    HalfOpen { since: Instant, running: u32, passed: u32 },
}

/// Leave to make one call. It must come back through `succeed`, `fail`, `trip` or `release`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pass {
    generation: u64,
    is_trial: bool,
}

impl Pass {
    /// The same pass once its trial has been counted.
    pub fn past_trial(self) -> Self {
        Self { is_trial: false, ..self }
    }

    pub fn is_trial(self) -> bool {
        self.is_trial
    }
}

#[derive(Debug)]
pub(super) struct Breaker {
    rules: config::Breaker,
    /// Without probes, time alone makes an open breaker half-open.
    has_probes: bool,
    state: State,
    generation: u64,
    /// Trials failed since it was last closed.
    relapses: u32,
    streak: u32,
    last_fault: Option<Instant>,
    calls: Tally,
    faults: Tally,
}

impl Breaker {
    pub fn new(rules: config::Breaker, has_probes: bool) -> Self {
        let (calls, faults, state) = (Tally::new(rules.window), Tally::new(rules.window), State::Closed);
        Self { rules, has_probes, state, generation: 0, relapses: 0, streak: 0, last_fault: None, calls, faults }
    }

    pub fn reconfigure(&mut self, rules: config::Breaker, has_probes: bool) {
        if rules.window != self.rules.window {
            (self.calls, self.faults) = (Tally::new(rules.window), Tally::new(rules.window));
        }
        (self.rules, self.has_probes) = (rules, has_probes);
    }

    pub fn state(&self) -> BreakerState {
        match self.state {
            State::Closed => BreakerState::Closed,
            State::Open { .. } => BreakerState::Open,
            State::HalfOpen { .. } => BreakerState::HalfOpen,
        }
    }

    pub fn outage(&self) -> Option<Outage> {
        match self.state {
            State::Open { outage, .. } => Some(outage),
            _ => None,
        }
    }

    pub fn streak(&self) -> u32 {
        self.streak
    }

    /// When the last fault stops counting against its health, if that is still to come.
    pub fn degraded_until(&self, now: Instant) -> Option<Instant> {
        self.last_fault.map(|at| at + self.rules.window).filter(|until| *until > now)
    }

    pub fn admits(&self, need: Need) -> bool {
        match self.state {
            State::Closed => true,
            State::HalfOpen { running, .. } => running < self.rules.success_threshold || need >= Need::LastChoice,
            State::Open { outage, .. } => outage.cause == Cause::Stall && need == Need::LastHope,
        }
    }

    /// A pass for a real request.
    pub fn enter(&mut self) -> Pass {
        if let State::HalfOpen { running, .. } = &mut self.state {
            *running += 1;
            return Pass { generation: self.generation, is_trial: true };
        }
        self.probe_pass()
    }

    #[cfg(feature = "redis")]
    pub fn has_changed_since(&self, pass: Pass) -> bool {
        pass.generation != self.generation
    }

    /// A pass that takes no trial's place.
    pub fn probe_pass(&self) -> Pass {
        Pass { generation: self.generation, is_trial: false }
    }

    /// Books an open breaker's next probe, now that one is being sent or, without probes, is due.
    pub fn start_probe(&mut self, now: Instant) {
        let State::Open { outage, probes } = &mut self.state else { return };
        outage.next_probe = now + doubled(self.rules.open_for, *probes, outage.cause.longest_probe_gap());
        *probes = probes.saturating_add(1);
        if !self.has_probes {
            self.succeed(self.probe_pass(), now);
        }
    }

    /// Takes back a pass without a judgement, and says whether it is of this generation.
    pub fn release(&mut self, pass: Pass) -> bool {
        let is_current = pass.generation == self.generation;
        match &mut self.state {
            State::HalfOpen { running, .. } if is_current && pass.is_trial => *running = running.saturating_sub(1),
            State::Open { outage, .. } if is_current => outage.is_worth_waiting &= outage.cause != Cause::Unusable,
            _ => {}
        }
        is_current
    }

    pub fn succeed(&mut self, pass: Pass, now: Instant) {
        if !self.release(pass) {
            return;
        }
        match &mut self.state {
            State::Closed => {
                self.streak = 0;
                self.calls.add(now);
            }
            State::Open { outage, .. } => {
                let since = outage.since;
                self.change(State::HalfOpen { since, running: 0, passed: 0 });
            }
            State::HalfOpen { passed, .. } if pass.is_trial => {
                (*passed, self.streak) = (*passed + 1, 0);
                if *passed >= self.rules.success_threshold {
                    self.close();
                }
            }
            State::HalfOpen { .. } => {}
        }
    }

    pub fn fail(&mut self, pass: Pass, now: Instant) {
        if !self.release(pass) {
            return;
        }
        (self.streak, self.last_fault) = (self.streak.saturating_add(1), Some(now));
        self.calls.add(now);
        self.faults.add(now);
        let (calls, faults) = (self.calls.count(now), self.faults.count(now));
        let too_many = self.streak >= self.rules.failure_threshold || (calls >= ENOUGH_CALLS && faults * 2 >= calls);
        if too_many || self.state() == BreakerState::HalfOpen {
            self.open(Cause::Faults, now);
        }
    }

    /// Opens it at once, whatever the counts say.
    pub fn trip(&mut self, pass: Pass, cause: Cause, now: Instant) {
        if self.release(pass) {
            self.streak = self.streak.saturating_add(1);
            self.open(cause, now);
        }
    }

    pub fn close(&mut self) {
        (self.relapses, self.streak, self.last_fault) = (0, 0, None);
        self.change(State::Closed);
    }

    fn open(&mut self, cause: Cause, now: Instant) {
        let since = match &mut self.state {
            State::Closed => now,
            State::HalfOpen { since, .. } => {
                self.relapses = self.relapses.saturating_add(1);
                *since
            }
            State::Open { outage, .. } => {
                if cause == Cause::Unusable {
                    (outage.cause, outage.is_worth_waiting) = (cause, false);
                }
                return;
            }
        };
        let wait = match cause {
            Cause::Unusable if !self.has_probes => self.rules.max_open_for,
            Cause::Unusable if self.relapses == 0 => Duration::ZERO,
            _ => doubled(self.rules.open_for, self.relapses, self.rules.max_open_for.max(self.rules.open_for)),
        };
        let is_worth_waiting = self.has_probes || cause != Cause::Unusable;
        self.change(State::Open {
            outage: Outage { cause, since, next_probe: now + wait, is_worth_waiting },
            probes: 0,
        });
    }

    fn change(&mut self, state: State) {
        (self.state, self.generation) = (state, self.generation + 1);
        self.calls.clear();
        self.faults.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::policy::{epoch, seeded};

    const SECOND: Duration = Duration::from_secs(1);

    fn breaker() -> Breaker {
        Breaker::new(config::Breaker::default(), true)
    }

    fn call(breaker: &mut Breaker, succeeds: bool, now: Instant) {
        let pass = breaker.enter();
        if succeeds { breaker.succeed(pass, now) } else { breaker.fail(pass, now) }
    }

    fn opened(now: Instant) -> Breaker {
        let mut breaker = breaker();
        (0..5).for_each(|_| call(&mut breaker, false, now));
        breaker
    }

    #[test]
    fn probes_of_an_open_breaker_spread_out_to_five_seconds() {
        let start = epoch();
        let mut breaker = opened(start);
        let times = [(); 6].map(|()| {
            let due = breaker.outage().unwrap().next_probe;
            breaker.start_probe(due);
            breaker.fail(breaker.probe_pass(), due);
            (due - start).as_secs()
        });
        assert_eq!(times, [1, 2, 4, 8, 13, 18]);
    }

    #[test]
    fn each_failed_trial_doubles_the_time_out() {
        let now = epoch();
        let mut breaker = opened(now);
        for expected in [2, 4, 8, 16, 30, 30] {
            breaker.succeed(breaker.probe_pass(), now);
            call(&mut breaker, false, now);
            assert_eq!(breaker.outage().unwrap().next_probe, now + SECOND * expected);
        }
    }

    #[test]
    fn an_unusable_verdict_is_probed_at_once_and_waited_for_once() {
        let (now, mut breaker) = (epoch(), breaker());
        breaker.trip(breaker.probe_pass(), Cause::Unusable, now);
        assert_eq!(breaker.outage().map(|o| (o.next_probe, o.is_worth_waiting)), Some((now, true)));
        breaker.trip(breaker.probe_pass(), Cause::Unusable, now);
        assert!(!breaker.outage().unwrap().is_worth_waiting);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn it_opens_exactly_on_a_streak_or_on_half_of_twenty(results in prop::collection::vec(prop::bool::weighted(0.6), 0..80)) {
            let (now, mut breaker) = (epoch(), breaker());
            for calls in 1..=results.len() {
                let seen = &results[..calls];
                call(&mut breaker, seen[calls - 1], now);
                let streak = seen.iter().rev().take_while(|ok| !**ok).count();
                let faults = seen.iter().filter(|ok| !**ok).count();
                let should_open = streak >= 5 || (streak > 0 && calls >= 20 && faults * 2 >= calls);
                prop_assert_eq!(breaker.state() == BreakerState::Open, should_open);
                if should_open {
                    break;
                }
            }
        }

        #[test]
        fn old_results_change_nothing_and_no_trial_leaks(steps in prop::collection::vec((0..6u8, any::<prop::sample::Index>()), 0..200)) {
            let (mut now, mut breaker, mut passes) = (epoch(), breaker(), Vec::new());
            for (step, which) in steps {
                now += SECOND / 10;
                if step < 2 || passes.is_empty() {
                    passes.push(if breaker.admits(Need::Ordinary) { breaker.enter() } else { breaker.probe_pass() });
                    continue;
                }
                let pass: Pass = passes.swap_remove(which.index(passes.len()));
                let (is_old, before) = (pass.generation != breaker.generation, format!("{breaker:?}"));
                match step {
                    2 => breaker.succeed(pass, now),
                    3 => breaker.fail(pass, now),
                    4 => breaker.trip(pass, Cause::Stall, now),
                    _ => drop(breaker.release(pass)),
                }
                let after = format!("{breaker:?}");
                prop_assert!(!is_old || before == after);
                if let State::HalfOpen { running, .. } = breaker.state {
                    let out = passes.iter().filter(|pass| pass.is_trial && pass.generation == breaker.generation);
                    prop_assert_eq!(running as usize, out.count());
                    prop_assert!(running <= 3);
                }
            }
        }
    }
}
