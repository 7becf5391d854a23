//! What an account keeps for each of its models.

use std::{sync::Arc, time::Instant};

use super::{
    Ask, Refusal,
    gate::Gate,
    limiter::Load,
    queue::Queue,
    races::Races,
    stall::{Pulse, Stall},
};
use crate::types::{Api, Usage};

/// The guess at an answer's length until the model has given some.
pub(crate) const FIRST_GUESS: u64 = 500;

#[derive(Debug)]
pub(super) struct Lane<W, R> {
    pub gate: Gate,
    pub queue: Queue<W>,
    pub stall: Stall,
    pub races: Races<R>,
    pub pulse: Arc<Pulse>,
    /// The settings name it. Any other is only a name that a caller sent.
    pub is_listed: bool,
    pub last_asked: Option<Instant>,
    /// When a request or a probe last succeeded.
    pub last_success: Option<Instant>,
    /// Requests in a row that it refused and another provider accepted.
    pub overruled: u32,
    pub probes_in_flight: u32,
    /// When to probe it, because a ping or an earlier probe failed.
    pub doubt_at: Option<Instant>,
    /// The endpoints that it has been asked on, the one in doubt first.
    apis: Vec<Api>,
    /// Whether it gives embeddings and not answers, once a success has shown which.
    embeds: Option<bool>,
    usual_output: u64,
}

impl<W, R> Lane<W, R> {
    pub fn new(gate: Gate, is_listed: bool, now: Instant) -> Self {
        let (queue, stall, races, pulse) = (Queue::new(), Stall::new(now), Races::new(), Arc::new(Pulse::new(now)));
        Self {
            gate,
            queue,
            stall,
            races,
            pulse,
            is_listed,
            last_asked: None,
            last_success: None,
            overruled: 0,
            probes_in_flight: 0,
            doubt_at: None,
            apis: Vec::new(),
            embeds: None,
            usual_output: FIRST_GUESS,
        }
    }

    pub fn reservation(&self, ask: &Ask) -> Usage {
        Usage::new(ask.input_tokens, ask.output_cap.unwrap_or(self.usual_output))
    }

    pub fn note_ask(&mut self, ask: &Ask, now: Instant) {
        self.last_asked = Some(now);
        if !self.apis.contains(&ask.api) {
            self.apis.push(ask.api);
        }
    }

    pub fn note_success(&mut self, api: Api, now: Instant) {
        self.last_success = Some(now);
        self.overruled = 0;
        self.embeds = Some(api == Api::Embeddings);
    }

    /// Whether a call of this kind is one that the model is for; `None` while that is unknown.
    pub fn is_for(&self, api: Api) -> Option<bool> {
        let is_presumed = api != Api::Embeddings && self.last_asked.is_some();
        self.embeds.map(|embeds| embeds == (api == Api::Embeddings)).or(is_presumed.then_some(true))
    }

    pub fn doubt(&mut self, api: Api) {
        self.apis.sort_by_key(|known| *known != api);
    }

    /// Probes take turns, so that one request on the wrong endpoint cannot keep a model out for good.
    pub fn api_to_probe(&mut self) -> Api {
        let api = self.apis.first().copied().unwrap_or_default();
        self.apis.sort_by_key(|known| *known == api);
        api
    }

    pub fn note_output(&mut self, tokens: u64) {
        self.usual_output = (self.usual_output * 7 + tokens.min(1 << 20)).div_ceil(8);
    }

    pub fn may_be_forgotten(&self) -> bool {
        !self.is_listed && self.gate.in_flight == 0 && self.queue.len() == 0
    }

    /// Why `ask` cannot start now, if it cannot. Each gate comes with the load that waits ahead of it there.
    pub fn objection(&self, ask: &Ask, gates: &[(&Gate, Load)], now: Instant) -> Option<Refusal> {
        let breakers = gates.iter().filter_map(|(gate, _)| gate.breaker_objects(ask.need));
        if let Some(refusal) = breakers.min_by_key(|refusal| *refusal == Refusal::OnTrial) {
            return Some(refusal);
        }
        if ask.needs_success_after.is_some_and(|failed_at| self.last_success < Some(failed_at)) {
            return Some(Refusal::Unproven);
        }
        let tokens = self.reservation(ask).total_tokens();
        let start = gates.iter().map(|(gate, ahead)| gate.start_at(*ahead, tokens, now)).max()?;
        if gates.iter().any(|(gate, _)| gate.cooldown.until(now).is_some()) {
            Some(Refusal::Resting(start))
        } else if start > now {
            Some(Refusal::Limited(start))
        } else {
            gates.iter().any(|(gate, ahead)| gate.is_full(*ahead)).then_some(Refusal::Busy)
        }
    }

    /// Whether only the account can be holding up this model's first waiter.
    pub fn waits_on_account(&self, now: Instant) -> bool {
        self.queue.head().is_some_and(|ask| self.objection(ask, &[(&self.gate, Load::default())], now).is_none())
    }
}
