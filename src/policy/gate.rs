//! A breaker, a cooldown and limits in a row. Each call passes two gates: its account's and its model's.

use std::{sync::Arc, time::Instant};

use super::{
    Need, Refusal, Ticket,
    backoff::Cooldown,
    breaker::Breaker,
    chart::Chart,
    limiter::{Limiter, Load},
};
use crate::{
    config::{Config, Limits},
    types::{BreakerState, Health, Vitals},
};

#[derive(Debug)]
pub(super) struct Gate {
    pub breaker: Breaker,
    pub cooldown: Cooldown,
    pub limiter: Limiter,
    /// Requests only. Probes take no slot, or hung calls could keep out the probe that would find them.
    pub in_flight: u64,
    /// What last went wrong, in our words.
    pub trouble: Arc<str>,
    pub is_drained: bool,
    pub chart: Chart,
}

impl Gate {
    pub fn new(config: &Config, limits: &Limits) -> Self {
        Self {
            breaker: Breaker::new(config.breaker.clone(), config.health.probe),
            cooldown: Cooldown::default(),
            limiter: Limiter::new(limits),
            in_flight: 0,
            trouble: Arc::default(),
            is_drained: false,
            chart: Chart::default(),
        }
    }

    pub fn reconfigure(&mut self, config: &Config, limits: &Limits) {
        self.breaker.reconfigure(config.breaker.clone(), config.health.probe);
        self.limiter.reconfigure(limits);
    }

    pub fn vitals(&self, now: Instant) -> Vitals {
        let next_probe = self.breaker.outage().map(|outage| outage.next_probe.saturating_duration_since(now));
        let (cooldown, (calls_left, tokens_left)) =
            (self.cooldown.until(now).map(|until| until - now), self.limiter.left(now));
        Vitals { next_probe, cooldown, calls_left, tokens_left, ..self.chart.vitals(now) }
    }

    pub fn breaker_objects(&self, need: Need) -> Option<Refusal> {
        if self.is_drained {
            return Some(Refusal::Drained);
        }
        if self.breaker.admits(need) {
            return None;
        }
        Some(self.breaker.outage().map_or(Refusal::OnTrial, |outage| Refusal::Down(outage, self.trouble.clone())))
    }

    /// When a call of `tokens` may start as far as time is concerned, after `ahead` has gone first.
    pub fn start_at(&self, ahead: Load, tokens: u64, now: Instant) -> Instant {
        self.limiter.start_at(ahead, tokens, self.cooldown.until(now).unwrap_or(now))
    }

    pub fn is_full(&self, ahead: Load) -> bool {
        self.limiter.is_full(self.in_flight + ahead.calls)
    }

    pub fn take(&mut self, ticket: &Ticket) {
        self.limiter.reserve(ticket.reserved.total_tokens(), ticket.issued);
        self.in_flight += u64::from(ticket.serial.is_some());
    }

    pub fn give_back(&mut self, ticket: &Ticket, used: Option<u64>, now: Instant) {
        self.limiter.settle(ticket.reserved.total_tokens(), ticket.issued, used, now);
        self.in_flight = self.in_flight.saturating_sub(ticket.serial.is_some().into());
    }

    pub fn health(&self, now: Instant) -> Health {
        match self.breaker.state() {
            _ if self.is_drained => Health::Unavailable,
            BreakerState::Open => Health::Unavailable,
            BreakerState::Closed if self.degraded_until(now).is_none() => Health::Healthy,
            _ => Health::Degraded,
        }
    }

    /// Its health for choosing among equals. A trial needs traffic, so there it counts as healthy.
    pub fn standing(&self, now: Instant) -> Health {
        if self.breaker.state() == BreakerState::HalfOpen && !self.is_drained {
            Health::Healthy
        } else {
            self.health(now)
        }
    }

    pub fn degraded_until(&self, now: Instant) -> Option<Instant> {
        self.breaker.degraded_until(now).max(self.cooldown.until(now))
    }

    pub fn reason(&self, now: Instant) -> Option<String> {
        let trouble = &self.trouble;
        match self.breaker.state() {
            _ if self.is_drained => Some("drained by an operator".into()),
            BreakerState::Open => Some(trouble.to_string()),
            BreakerState::HalfOpen => Some(format!("on trial after an outage ({trouble})")),
            BreakerState::Closed if self.cooldown.until(now).is_some() => Some("resting at its rate limit".into()),
            BreakerState::Closed => self.breaker.degraded_until(now).map(|_| format!("failed recently ({trouble})")),
        }
    }
}
