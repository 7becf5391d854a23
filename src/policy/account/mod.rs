//! One provider's whole state: who may call it now, who waits, and what its calls have shown.
//!
//! The account has a gate, and so has each model, so that one failing model leaves its siblings alone while a dead
//! host or a bad key takes out all at once. Events go in through the methods. Work comes out of
//! [`tick`](Account::tick), which must be called when [`wake_at`](Account::wake_at) has come.

mod judging;
mod probing;
mod status;
mod steering;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Ask, Place, Refusal, Ticket, gate::Gate, lane::Lane, limiter::Load};
use crate::{
    config::{Config, Endpoint, Limits, Settings},
    types::Usage,
};

/// Callers choose the names of unlisted models, so their number and their stay are bounded.
const MOST_UNLISTED: usize = 256;
const UNLISTED_STAY: Duration = Duration::from_mins(10);

/// Work for the account's owner. `W` answers a waiter, and `R` tells a call to race.
#[derive(Debug)]
pub(crate) enum Action<W, R> {
    Answer(W, Result<Ticket, Refusal>),
    Probe(Ticket),
    Race(Arc<str>, R),
    /// A model has been judged stalled, on this evidence.
    Stalled(Arc<str>, Arc<str>),
}

#[derive(Debug)]
pub(crate) struct Account<W, R> {
    settings: Arc<Settings>,
    endpoint: Arc<Endpoint>,
    gate: Gate,
    lanes: BTreeMap<Arc<str>, Lane<W, R>>,
    queued: usize,
    /// The model whose call last spoke against the whole account. Probes of the account go to it.
    witness: Option<Arc<str>>,
    last_success: Option<Instant>,
    wake_at: Option<Instant>,
}

impl<W, R> Account<W, R> {
    pub fn new(settings: Arc<Settings>, endpoint: Arc<Endpoint>, now: Instant) -> Self {
        let (gate, lanes) = (Gate::new(&settings.config, &endpoint.limits), BTreeMap::new());
        let mut account =
            Self { settings, endpoint, gate, lanes, queued: 0, witness: None, last_success: None, wake_at: None };
        account.open_listed_lanes(now);
        account
    }

    fn config(&self) -> &Config {
        &self.settings.config
    }

    pub fn in_flight(&self) -> u64 {
        self.gate.in_flight
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.wake_at
    }

    fn wake_by(&mut self, at: Option<Instant>) {
        self.wake_at = self.wake_at.into_iter().chain(at).min();
    }

    fn open_listed_lanes(&mut self, now: Instant) {
        for model in self.endpoint.clone().models.values() {
            if !self.lanes.contains_key(model) {
                self.open_lane(model, true, now);
            }
        }
        self.note_healths(now);
        self.wake_by(Some(now));
    }

    fn open_lane(&mut self, model: &Arc<str>, is_listed: bool, now: Instant) {
        if !is_listed && self.lanes.len() >= self.endpoint.models.len() + MOST_UNLISTED {
            let idle = self.lanes.iter().filter(|(_, lane)| lane.may_be_forgotten());
            if let Some(oldest) = idle.min_by_key(|(_, lane)| lane.last_asked).map(|(name, _)| name.clone()) {
                self.lanes.remove(&oldest);
            }
        }
        let limits = self.endpoint.model_limits.get(&**model);
        let mut gate = Gate::new(self.config(), limits.unwrap_or(&Limits::default()));
        gate.chart.note_health(self.gate.health(now), now);
        self.lanes.insert(model.clone(), Lane::new(gate, is_listed || limits.is_some(), now));
    }

    /// The tokens that `ask` would reserve.
    pub fn reservation(&mut self, ask: &Ask, now: Instant) -> Usage {
        if !self.lanes.contains_key(&ask.model) {
            self.open_lane(&ask.model, false, now);
        }
        self.lanes[&ask.model].reservation(ask)
    }

    /// Answers `ask` at once, or keeps `waiter` in the queue if the ask is willing to wait and waiting can help.
    pub fn admit(&mut self, ask: Ask, waiter: W, now: Instant) -> Option<(W, Result<Ticket, Refusal>)> {
        let tokens = self.reservation(&ask, now).total_tokens();
        let lane = &self.lanes[&ask.model];
        let gates = [(&self.gate, self.ahead_at_account(&ask, now)), (&lane.gate, lane.queue.ahead_of(ask.place))];
        let refusal = match lane.objection(&ask, &gates, now) {
            None => return self.issue(&ask, now).map(|ticket| (waiter, Ok(ticket))),
            Some(refusal) => refusal,
        };
        let is_full = self.queued >= self.config().queue.capacity;
        let lane = self.lanes.get_mut(&ask.model)?;
        lane.note_ask(&ask, now);
        if refusal == Refusal::Unproven
            && lane.doubt_at.is_none()
            && lane.probes_in_flight == 0
            && self.settings.config.health.probe
        {
            lane.doubt_at = Some(now);
            self.wake_at = Some(now);
        }
        match (may_wait_out(&ask, &refusal), is_full) {
            (false, _) => Some((waiter, Err(refusal))),
            (true, true) => Some((waiter, Err(Refusal::QueueFull))),
            (true, false) => {
                let changes_an_end = lane.queue.tail().is_none_or(|(tail, _)| ask.place < tail.place);
                self.queued -= lane.queue.len();
                lane.queue.push(ask, tokens, waiter);
                self.queued += lane.queue.len();
                self.wake_by(changes_an_end.then_some(now));
                None
            }
        }
    }

    /// A model that is held up by its own gate must not hold up its siblings at the account's.
    fn ahead_at_account(&self, ask: &Ask, now: Instant) -> Load {
        if self.queued == 0 {
            return Load::default();
        }
        let rivals = self.lanes.iter().filter(|(model, lane)| **model == ask.model || lane.waits_on_account(now));
        rivals.fold(Load::default(), |ahead, (_, lane)| ahead + lane.queue.ahead_of(ask.place))
    }

    fn issue(&mut self, ask: &Ask, now: Instant) -> Option<Ticket> {
        let watches = self.endpoint.detect_stalls && self.config().health.probe;
        let lane = self.lanes.get_mut(&ask.model)?;
        let ticket = Ticket {
            api: ask.api,
            model: ask.model.clone(),
            reserved: lane.reservation(ask),
            issued: now,
            pulse: lane.pulse.clone(),
            serial: Some(ask.place.serial),
            counts: ask.counts,
            account_pass: self.gate.breaker.enter(),
            model_pass: lane.gate.breaker.enter(),
        };
        self.gate.take(&ticket);
        lane.gate.take(&ticket);
        lane.note_ask(ask, now);
        if watches {
            lane.stall.call_began(now);
            let look_at = lane.stall.wants_probe_at();
            self.wake_by(look_at);
        }
        Some(ticket)
    }

    #[cfg(feature = "redis")]
    pub fn rest_of(&self, model: &str, now: Instant) -> Option<Instant> {
        self.lanes.get(model)?.gate.cooldown.until(now)
    }

    /// What has come in the way of a ticket since it was issued.
    #[cfg(feature = "redis")]
    pub fn late_objection(&self, ticket: &Ticket, now: Instant) -> Option<Refusal> {
        let gates = [(&self.gate, ticket.account_pass), (&self.lanes.get(&ticket.model)?.gate, ticket.model_pass)];
        gates.into_iter().find_map(|(gate, pass)| {
            let is_news = gate.is_drained || gate.breaker.has_changed_since(pass);
            let refusal = gate.breaker_objects(super::Need::Ordinary).filter(|_| is_news);
            refusal.or_else(|| gate.cooldown.until(now).map(Refusal::Resting))
        })
    }

    /// Another router has been told to leave this model alone.
    #[cfg(feature = "redis")]
    pub fn rest(&mut self, model: &Arc<str>, until: Instant, now: Instant) {
        if !self.lanes.contains_key(model) && self.endpoint.models.is_empty() {
            self.open_lane(model, false, now);
        }
        self.lanes.get_mut(model).into_iter().for_each(|lane| lane.gate.cooldown.rest_until(until));
        self.wake_by(Some(now));
    }

    /// The waiter at `place` no longer waits.
    pub fn leave(&mut self, model: &str, place: Place, now: Instant) {
        if self.lanes.get_mut(model).and_then(|lane| lane.queue.remove(place)).is_some() {
            self.queued -= 1;
            self.wake_by(Some(now));
        }
    }

    /// Does everything that is due.
    pub fn tick(&mut self, now: Instant) -> Vec<Action<W, R>> {
        let mut actions = Vec::new();
        self.wake_at = None;
        let is_stale = |lane: &Lane<W, R>| lane.last_asked.is_some_and(|asked| asked + UNLISTED_STAY <= now);
        self.lanes.retain(|_, lane| !(lane.may_be_forgotten() && is_stale(lane)));
        // Probes go first, or a long queue would leave them no room within the limits.
        self.probe(&mut actions, now);
        while let Some(answer) = self.next_answer(now) {
            actions.push(answer);
        }
        self.note_healths(now);
        let gates = self.lanes.values().map(|lane| &lane.gate).chain([&self.gate]);
        self.wake_by(gates.filter_map(|gate| gate.degraded_until(now)).min());
        actions
    }

    /// The next waiter that can start or can stop hoping. None overtakes an older one, so a large one is not starved.
    fn next_answer(&mut self, now: Instant) -> Option<Action<W, R>> {
        let mut heads: Vec<_> = self.lanes.values().filter_map(|lane| Some((lane.queue.head()?, lane))).collect();
        heads.sort_by_key(|(ask, _)| ask.place);
        let (mut account_is_claimed, mut wake_at, mut decided) = (false, Vec::new(), None);
        for (ask, lane) in heads {
            let nobody = Load::default();
            match lane.objection(ask, &[(&self.gate, nobody), (&lane.gate, nobody)], now) {
                None if account_is_claimed => {}
                Some(refusal) if may_wait_out(ask, &refusal) => {
                    account_is_claimed |= lane.waits_on_account(now);
                    if let Refusal::Resting(at) | Refusal::Limited(at) = refusal {
                        wake_at.push(at);
                    }
                }
                objection => {
                    decided = Some((ask.model.clone(), ask.place, objection));
                    break;
                }
            }
        }
        let Some((model, place, objection)) = decided.or_else(|| self.displaced(now)) else {
            self.wake_by(wake_at.into_iter().min());
            return None;
        };
        let (ask, waiter) = self.lanes.get_mut(&model)?.queue.remove(place)?;
        self.queued -= 1;
        let answer = match objection {
            Some(refusal) => Err(refusal),
            None => Ok(self.issue(&ask, now)?),
        };
        Some(Action::Answer(waiter, answer))
    }

    /// A last waiter that others have pushed past its time. It is told now, and not when that time has run out.
    fn displaced(&self, now: Instant) -> Option<(Arc<str>, Place, Option<Refusal>)> {
        self.lanes.values().find_map(|lane| {
            let (ask, ahead) = lane.queue.tail()?;
            let refusal = lane.objection(ask, &[(&self.gate, ahead), (&lane.gate, ahead)], now)?;
            (!may_wait_out(ask, &refusal)).then(|| (ask.model.clone(), ask.place, Some(refusal)))
        })
    }
}

fn may_wait_out(ask: &Ask, refusal: &Refusal) -> bool {
    ask.waits_until.is_some_and(|until| match refusal {
        Refusal::Down(outage, _) => ask.waits_out_outage && outage.is_worth_waiting,
        Refusal::Resting(at) | Refusal::Limited(at) => *at <= until,
        Refusal::Busy | Refusal::OnTrial | Refusal::Unproven => true,
        Refusal::Drained
        | Refusal::QueueFull
        | Refusal::OverBudget { .. }
        | Refusal::BudgetReserved
        | Refusal::Unpriced => false,
    })
}
