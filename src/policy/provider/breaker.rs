//! The circuit breaker.
//!
//! ```text
//! closed --faults, a stall or an unusable verdict--> open --a probe passes--> half-open
//!    ^                                                 ^-------a trial fails------|
//!    '-----------------------------enough trials pass-----------------------------'
//! ```
//!
//! Every change of state starts a new generation, and a result from an older one is ignored: a slow attempt from
//! before an outage says nothing about its end.

use std::time::{Duration, Instant};

use crate::{
    config::{self, Config},
    policy::{Need, backoff::doubled, windowed_counter::WindowedCounter},
    types::BreakerState,
};

/// Fewer attempts than this in the window say too little about a failure rate.
const MIN_ATTEMPTS: u64 = 20;
/// A backup may get no trial at all. Its probe has passed, so it closes when it has had none for this long.
const MAX_IDLE_TRIAL_TIME: Duration = Duration::from_secs(10);

/// Why a breaker is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OutageCause {
    Faults,
    Unusable,
    Stall,
}

impl OutageCause {
    fn max_probe_interval(self) -> Duration {
        Duration::from_secs(if self == Self::Unusable { 30 } else { 5 })
    }
}

/// An open breaker, as a request sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Outage {
    pub cause: OutageCause,
    /// When it last left the closed state.
    pub since: Instant,
    pub next_probe: Instant,
    /// False once an unusable verdict is confirmed: a bad key or a lack of credit does not pass in seconds.
    pub is_worth_waiting: bool,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Closed,
    Open { outage: Outage, probes: u32 },
    HalfOpen { since: Instant, running: u32, passed: u32, last_success: Instant },
}

/// The state in which an attempt was admitted. It must come back through `succeed`, `fail`, `trip` or `release`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Generation {
    number: u64,
    pub is_trial: bool,
}

#[derive(Debug)]
pub(super) struct Breaker {
    rules: config::Breaker,
    /// Without probes, time alone makes an open breaker half-open.
    has_probes: bool,
    state: State,
    generation: u64,
    /// How often a failed trial has reopened it since it was last closed.
    reopenings: u32,
    streak: u32,
    last_fault: Option<Instant>,
    attempts: WindowedCounter,
    faults: WindowedCounter,
}

impl Breaker {
    pub fn new(config: &Config) -> Self {
        Self {
            rules: config.breaker.clone(),
            has_probes: config.health.probe,
            state: State::Closed,
            generation: 0,
            reopenings: 0,
            streak: 0,
            last_fault: None,
            attempts: WindowedCounter::new(config.breaker.window),
            faults: WindowedCounter::new(config.breaker.window),
        }
    }

    pub fn reconfigure(&mut self, config: &Config) {
        if config.breaker.window != self.rules.window {
            self.attempts = WindowedCounter::new(config.breaker.window);
            self.faults = WindowedCounter::new(config.breaker.window);
        }
        self.rules = config.breaker.clone();
        self.has_probes = config.health.probe;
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
            State::Open { outage, .. } => outage.cause == OutageCause::Stall && need == Need::Bypass,
        }
    }

    /// Admits a request, as a trial if the breaker is half-open.
    pub fn admit(&mut self) -> Generation {
        if let State::HalfOpen { running, .. } = &mut self.state {
            *running += 1;
            return Generation { number: self.generation, is_trial: true };
        }
        self.generation()
    }

    pub fn is_current(&self, admitted: Generation) -> bool {
        admitted.number == self.generation
    }

    /// The present generation, for a probe. A probe is not a trial.
    pub fn generation(&self) -> Generation {
        Generation { number: self.generation, is_trial: false }
    }

    /// Schedules an open breaker's next probe, now that one is being sent or, without probes, is due.
    pub fn start_probe(&mut self, now: Instant) {
        let State::Open { outage, probes } = &mut self.state else { return };
        outage.next_probe = now + doubled(self.rules.open_for, *probes, outage.cause.max_probe_interval());
        *probes = probes.saturating_add(1);
        if !self.has_probes {
            self.succeed(self.generation(), now);
        }
    }

    /// Ends an attempt without a result. Returns whether it was admitted in this generation.
    ///
    /// Requests wait for one probe after an unusable verdict, so the end of that probe also ends their wait.
    pub fn release(&mut self, admitted: Generation) -> bool {
        let is_current = self.is_current(admitted);
        match &mut self.state {
            State::HalfOpen { running, .. } if is_current && admitted.is_trial => *running = running.saturating_sub(1),
            State::Open { outage, .. } if is_current => {
                outage.is_worth_waiting &= outage.cause != OutageCause::Unusable
            }
            _ => {}
        }
        is_current
    }

    pub fn succeed(&mut self, admitted: Generation, now: Instant) {
        if !self.release(admitted) {
            return;
        }
        match &mut self.state {
            State::Closed => {
                self.streak = 0;
                self.attempts.add(now);
            }
            State::Open { outage, .. } => {
                let since = outage.since;
                self.change(State::HalfOpen { since, running: 0, passed: 0, last_success: now });
            }
            State::HalfOpen { passed, last_success, .. } if admitted.is_trial => {
                *last_success = now;
                *passed += 1;
                self.streak = 0;
                if *passed >= self.rules.success_threshold {
                    self.close();
                }
            }
            State::HalfOpen { .. } => {}
        }
    }

    pub fn fail(&mut self, admitted: Generation, now: Instant) {
        if !self.release(admitted) {
            return;
        }
        self.streak = self.streak.saturating_add(1);
        self.last_fault = Some(now);
        self.attempts.add(now);
        self.faults.add(now);
        let attempts = self.attempts.count(now);
        let faults = self.faults.count(now);
        let too_many =
            self.streak >= self.rules.failure_threshold || (attempts >= MIN_ATTEMPTS && faults * 2 >= attempts);
        if too_many || self.state() == BreakerState::HalfOpen {
            self.open(OutageCause::Faults, now);
        }
    }

    /// Opens it at once, whatever the counts say.
    pub fn trip(&mut self, admitted: Generation, cause: OutageCause, now: Instant) {
        if self.release(admitted) {
            self.streak = self.streak.saturating_add(1);
            self.open(cause, now);
        }
    }

    /// When it closes, if it is half-open and no trial comes.
    pub fn idle_close_at(&self) -> Option<Instant> {
        match self.state {
            State::HalfOpen { running: 0, last_success, .. } if self.has_probes => {
                Some(last_success + MAX_IDLE_TRIAL_TIME)
            }
            _ => None,
        }
    }

    pub fn close_if_idle(&mut self, now: Instant) {
        if self.idle_close_at().is_some_and(|at| at <= now) {
            self.close();
        }
    }

    pub fn close(&mut self) {
        self.reopenings = 0;
        self.streak = 0;
        self.last_fault = None;
        self.change(State::Closed);
    }

    fn open(&mut self, cause: OutageCause, now: Instant) {
        let since = match &mut self.state {
            State::Closed => now,
            State::HalfOpen { since, .. } => {
                self.reopenings = self.reopenings.saturating_add(1);
                *since
            }
            State::Open { outage, .. } => {
                if cause == OutageCause::Unusable {
                    outage.cause = cause;
                    outage.is_worth_waiting = false;
                }
                return;
            }
        };
        let wait = match cause {
            OutageCause::Unusable if !self.has_probes => self.rules.max_open_for,
            OutageCause::Unusable if self.reopenings == 0 => Duration::ZERO,
            _ => doubled(self.rules.open_for, self.reopenings, self.rules.max_open_for.max(self.rules.open_for)),
        };
        let is_worth_waiting = self.has_probes || cause != OutageCause::Unusable;
        self.change(State::Open {
            outage: Outage { cause, since, next_probe: now + wait, is_worth_waiting },
            probes: 0,
        });
    }

    fn change(&mut self, state: State) {
        self.state = state;
        self.generation += 1;
        self.attempts.clear();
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
        Breaker::new(&Config::default())
    }

    fn call(breaker: &mut Breaker, succeeds: bool, now: Instant) {
        let admitted = breaker.admit();
        if succeeds { breaker.succeed(admitted, now) } else { breaker.fail(admitted, now) }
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
            breaker.fail(breaker.generation(), due);
            (due - start).as_secs()
        });
        assert_eq!(times, [1, 2, 4, 8, 13, 18]);
    }

    #[test]
    fn each_failed_trial_doubles_the_time_out() {
        let now = epoch();
        let mut breaker = opened(now);
        for expected in [2, 4, 8, 16, 30, 30] {
            breaker.succeed(breaker.generation(), now);
            call(&mut breaker, false, now);
            assert_eq!(breaker.outage().unwrap().next_probe, now + SECOND * expected);
        }
    }

    #[test]
    fn an_unusable_verdict_is_probed_at_once_and_waited_for_once() {
        let now = epoch();
        let mut breaker = breaker();
        breaker.trip(breaker.generation(), OutageCause::Unusable, now);
        assert_eq!(breaker.outage().map(|o| (o.next_probe, o.is_worth_waiting)), Some((now, true)));
        breaker.trip(breaker.generation(), OutageCause::Unusable, now);
        assert!(!breaker.outage().unwrap().is_worth_waiting);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn it_opens_exactly_on_a_streak_or_on_half_of_twenty(results in prop::collection::vec(prop::bool::weighted(0.6), 0..80)) {
            let now = epoch();
            let mut breaker = breaker();
            for attempts in 1..=results.len() {
                let seen = &results[..attempts];
                call(&mut breaker, seen[attempts - 1], now);
                let streak = seen.iter().rev().take_while(|ok| !**ok).count();
                let faults = seen.iter().filter(|ok| !**ok).count();
                let should_open = streak >= 5 || (streak > 0 && attempts >= 20 && faults * 2 >= attempts);
                prop_assert_eq!(breaker.state() == BreakerState::Open, should_open);
                if should_open {
                    break;
                }
            }
        }

        #[test]
        fn old_results_change_nothing_and_no_trial_leaks(steps in prop::collection::vec((0..6u8, any::<prop::sample::Index>()), 0..200)) {
            let mut now = epoch();
            let mut breaker = breaker();
            let mut admissions = Vec::new();
            for (step, which) in steps {
                now += SECOND / 10;
                if step < 2 || admissions.is_empty() {
                    admissions.push(if breaker.admits(Need::Ordinary) { breaker.admit() } else { breaker.generation() });
                    continue;
                }
                let admitted: Generation = admissions.swap_remove(which.index(admissions.len()));
                let is_old = admitted.number != breaker.generation;
                let before = format!("{breaker:?}");
                match step {
                    2 => breaker.succeed(admitted, now),
                    3 => breaker.fail(admitted, now),
                    4 => breaker.trip(admitted, OutageCause::Stall, now),
                    _ => drop(breaker.release(admitted)),
                }
                let after = format!("{breaker:?}");
                prop_assert!(!is_old || before == after);
                if let State::HalfOpen { running, .. } = breaker.state {
                    let out = admissions.iter().filter(|admitted| admitted.is_trial && admitted.number == breaker.generation);
                    prop_assert_eq!(running as usize, out.count());
                    prop_assert!(running <= 3);
                }
            }
        }
    }
}
