//! A breaker, a cooldown and limits. Each attempt passes two of these: its provider's and its model's.

use std::{sync::Arc, time::Instant};

use super::{
    Report, Tokens,
    breaker::{Breaker, Generation, OutageCause},
    cooldown::Cooldown,
    limiter::{Limiter, Load},
    stats::Stats,
};
use crate::{
    config::{Config, Limits},
    policy::{Grant, Need, Refusal},
    types::{BreakerState, Failure, Health, Vitals},
};

#[derive(Debug)]
pub(super) struct AdmissionControl {
    pub breaker: Breaker,
    pub cooldown: Cooldown,
    limiter: Limiter,
    /// Probes are not counted, or hung attempts could keep out the probe that would find them.
    pub in_flight: u64,
    /// What last went wrong, in our own words.
    pub last_problem: Arc<str>,
    /// When the evidence for it began. An attempt that was sent earlier has older news.
    pub problem_as_of: Option<Instant>,
    pub is_problem_a_stall: bool,
    pub is_drained: bool,
    pub stats: Stats,
}

impl AdmissionControl {
    pub fn new(config: &Config, limits: &Limits) -> Self {
        Self {
            breaker: Breaker::new(config),
            cooldown: Cooldown::default(),
            limiter: Limiter::new(limits),
            in_flight: 0,
            last_problem: Arc::default(),
            problem_as_of: None,
            is_problem_a_stall: false,
            is_drained: false,
            stats: Stats::default(),
        }
    }

    pub fn reconfigure(&mut self, config: &Config, limits: &Limits) {
        self.breaker.reconfigure(config);
        self.limiter.reconfigure(limits);
    }

    /// Closes the breaker and ends the cooldown.
    pub fn reset(&mut self) {
        self.breaker.close();
        self.cooldown = Cooldown::default();
    }

    /// Opens the breaker at once.
    pub fn trip(&mut self, cause: OutageCause, reason: Arc<str>, now: Instant) {
        self.breaker.trip(self.breaker.generation(), cause, now);
        self.stats.record_error(&Failure::fault(reason.to_string()), now);
        self.last_problem = reason;
        self.problem_as_of = Some(now);
        self.is_problem_a_stall = cause == OutageCause::Stall;
    }

    /// The refusal of a drain or of the breaker.
    pub fn availability_refusal(&self, need: Need) -> Option<Refusal> {
        match self.breaker.outage() {
            _ if self.is_drained => Some(Refusal::Drained),
            _ if self.breaker.admits(need) => None,
            Some(outage) => Some(Refusal::Down(outage, self.last_problem.clone())),
            None => Some(Refusal::OnTrial),
        }
    }

    /// The refusal that has come up since an attempt was admitted in `generation`.
    pub fn recheck(&self, generation: Generation, now: Instant) -> Option<Refusal> {
        let has_changed = self.is_drained || !self.breaker.is_current(generation);
        let refusal = self.availability_refusal(Need::Ordinary).filter(|_| has_changed);
        refusal.or_else(|| self.cooldown.until(now).map(Refusal::Cooldown))
    }

    /// When the cooldown and the rate limits let an attempt of `tokens` start, after `ahead` has gone first.
    pub fn start_at(&self, ahead: Load, tokens: Tokens, now: Instant) -> Instant {
        self.limiter.start_at(ahead, tokens, self.cooldown.until(now).unwrap_or(now))
    }

    /// Whether it is in a cooldown or an outage.
    pub fn is_suspended(&self, now: Instant) -> bool {
        self.breaker.state() == BreakerState::Open || self.cooldown.until(now).is_some()
    }

    pub fn is_full(&self, ahead: Load) -> bool {
        self.limiter.is_full(self.in_flight + ahead.calls)
    }

    pub fn acquire(&mut self, grant: &Grant) {
        self.limiter.reserve(grant.tokens, grant.issued);
        if !grant.is_probe() {
            self.in_flight += 1;
        }
    }

    pub fn release(&mut self, grant: &Grant, report: &Report, now: Instant) {
        self.limiter.settle(grant.tokens, grant.issued, report.used_tokens(grant), now);
        let is_news = self.breaker.outage().is_none() || self.problem_as_of <= Some(grant.issued);
        if let Some(failure) = report.failure.as_ref().filter(|_| is_news) {
            self.stats.record_error(failure, now);
        }
        if grant.is_probe() {
            return;
        }
        self.in_flight = self.in_flight.saturating_sub(1);
        if let Some(duration) = report.duration {
            self.stats.record_attempt(report.failure.as_ref(), duration);
        }
    }

    pub fn health(&self, now: Instant) -> Health {
        match self.breaker.state() {
            _ if self.is_drained => Health::Unavailable,
            BreakerState::Open => Health::Unavailable,
            BreakerState::Closed if self.breaker.degraded_until(now).or(self.cooldown.shown_until(now)).is_none() => {
                Health::Healthy
            }
            _ => Health::Degraded,
        }
    }

    /// Its health for choosing among equals. After an outage or a cooldown it needs traffic, so it counts as healthy.
    pub fn routing_health(&self, now: Instant) -> Health {
        match self.breaker.state() {
            _ if self.is_drained => Health::Unavailable,
            BreakerState::Open => Health::Unavailable,
            BreakerState::Closed if self.breaker.degraded_until(now).or(self.cooldown.until(now)).is_some() => {
                Health::Degraded
            }
            BreakerState::Closed | BreakerState::HalfOpen => Health::Healthy,
        }
    }

    /// Whether a success would change nothing about its health.
    pub fn is_unimpaired(&self, now: Instant) -> bool {
        self.breaker.state() == BreakerState::Closed
            && self.breaker.streak() == 0
            && self.cooldown.shown_until(now).is_none()
    }

    /// When its health next changes by itself.
    pub fn changes_at(&self, now: Instant) -> Option<Instant> {
        let ends = [
            self.breaker.degraded_until(now),
            self.breaker.idle_close_at(),
            self.cooldown.until(now),
            self.cooldown.shown_until(now),
        ];
        ends.into_iter().flatten().min()
    }

    pub fn reason(&self, now: Instant) -> Option<String> {
        let problem = &self.last_problem;
        match self.breaker.state() {
            _ if self.is_drained => Some("drained by an operator".into()),
            BreakerState::Open => Some(problem.to_string()),
            BreakerState::HalfOpen => Some(format!("on trial after an outage ({problem})")),
            BreakerState::Closed if self.cooldown.until(now).is_some() => Some("cooling down at its rate limit".into()),
            BreakerState::Closed if self.cooldown.shown_until(now).is_some() => Some("it was throttling".into()),
            BreakerState::Closed => self.breaker.degraded_until(now).map(|_| format!("failed recently ({problem})")),
        }
    }

    pub fn vitals(&self, now: Instant) -> Vitals {
        let (calls_left, tokens_left) = self.limiter.left(now);
        Vitals {
            next_probe: self.breaker.outage().map(|outage| outage.next_probe.saturating_duration_since(now)),
            cooldown: self.cooldown.until(now).map(|until| until - now),
            calls_left,
            tokens_left,
            ..self.stats.vitals(now)
        }
    }
}
