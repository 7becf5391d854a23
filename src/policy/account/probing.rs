//! When an account is pinged and probed, and what follows from a stall.

use std::{sync::Arc, time::Instant};

use super::{Account, Action};
use crate::{
    policy::{Ticket, breaker::Cause, gate::Gate, lane::Lane, limiter::Load, stall::Finding},
    types::{BreakerState, Usage},
};

/// What a probe reserves: a word in, and the smallest cap that every provider takes out.
const PROBE: Usage =
    Usage { input_tokens: 8, cached_tokens: 0, cache_write_tokens: 0, output_tokens: 16, reasoning_tokens: 0 };

impl<W, R> Account<W, R> {
    /// Whether a ping could tell anything that traffic or the probes of an outage do not.
    pub fn wants_ping(&self, now: Instant) -> bool {
        let is_proven = self.last_success.is_some_and(|at| now < at + self.config().health.interval);
        !is_proven && !self.gate.is_drained && self.gate.breaker.outage().is_none() && self.suspect().is_some()
    }

    /// The model that a failed ping casts doubt on: the last one used that is not known to be down.
    fn suspect(&self) -> Option<&Arc<str>> {
        let closed = self.lanes.iter().rev().filter(|(_, lane)| lane.gate.breaker.state() != BreakerState::Open);
        closed.max_by_key(|(_, lane)| lane.last_asked).map(|(model, _)| model)
    }

    pub fn ping_failed(&mut self, now: Instant) {
        if let Some(lane) = self.suspect().cloned().and_then(|model| self.lanes.get_mut(&model)) {
            lane.doubt_at.get_or_insert(now);
            self.wake_by(Some(now));
        }
    }

    /// A call that has waited a while would like to hear of a stall.
    pub fn enter_race(&mut self, ticket: &Ticket, entrant: R, now: Instant) {
        let (Some(lane), Some(serial)) = (self.lanes.get_mut(&ticket.model), ticket.serial) else { return };
        lane.races.enter(serial, entrant);
        let is_stalled = lane.stall.is_stalled();
        self.wake_by(is_stalled.then_some(now));
    }

    pub fn race_ended(&mut self, model: &str, won: bool, now: Instant) {
        if let Some(lane) = self.lanes.get_mut(model) {
            lane.races.end(won);
            self.wake_by(Some(now));
        }
    }

    pub(super) fn probe(&mut self, actions: &mut Vec<Action<W, R>>, now: Instant) {
        if let (Some(_), Some(witness)) = (self.gate.breaker.outage(), self.witness.clone())
            && !self.lanes.contains_key(&witness)
        {
            self.open_lane(&witness, false, now);
        }
        let has_probes = self.config().health.probe;
        let mut wake_at = Vec::new();
        for (model, lane) in &mut self.lanes {
            let is_witness = self.witness.as_ref() == Some(model);
            let room_at = |account: &Gate, lane: &Lane<W, R>| {
                let start = |gate: &Gate| gate.start_at(Load::default(), PROBE.total_tokens(), now);
                if has_probes { start(account).max(start(&lane.gate)) } else { now }
            };
            let may_probe = room_at(&self.gate, lane) <= now;

            lane.stall.heard(lane.pulse.last());
            let finding = lane.stall.poll(may_probe, now);
            if let Some(Finding::Stalled(evidence)) = finding {
                lane.gate.breaker.trip(lane.gate.breaker.probe_pass(), Cause::Stall, now);
                lane.gate.trouble = evidence.to_string().into();
                lane.races.begin_afresh();
                actions.push(Action::Stalled(model.clone(), lane.gate.trouble.clone()));
            }
            while let Some(entrant) = lane.stall.is_stalled().then(|| lane.races.start()).flatten() {
                actions.push(Action::Race(model.clone(), entrant));
            }

            let is_due = may_probe && probe_due(&self.gate, lane, is_witness).is_some_and(|due| due <= now);
            if is_due {
                lane.doubt_at = None;
                self.gate.breaker.start_probe(now);
                lane.gate.breaker.start_probe(now);
            }
            if has_probes && (is_due || finding == Some(Finding::Probe)) {
                actions.push(Action::Probe(probe_ticket(model, &mut self.gate, lane, now)));
            }

            let wanted = probe_due(&self.gate, lane, is_witness).into_iter().chain(lane.stall.wants_probe_at()).min();
            wake_at.extend(wanted.map(|at| at.max(room_at(&self.gate, lane))));
            wake_at.extend(lane.stall.verdict_at());
        }
        self.wake_by(wake_at.into_iter().min());
    }
}

/// When an outage or a doubt calls for a probe of this model. While the account is down, one model speaks for all.
fn probe_due<W, R>(account: &Gate, lane: &Lane<W, R>, is_witness: bool) -> Option<Instant> {
    match account.breaker.outage() {
        Some(outage) => is_witness.then_some(outage.next_probe),
        None => lane.gate.breaker.outage().map(|outage| outage.next_probe).or(lane.doubt_at),
    }
}

fn probe_ticket<W, R>(model: &Arc<str>, account: &mut Gate, lane: &mut Lane<W, R>, now: Instant) -> Ticket {
    let ticket = Ticket {
        api: lane.api_to_probe(),
        model: model.clone(),
        reserved: PROBE,
        issued: now,
        pulse: lane.pulse.clone(),
        serial: None,
        counts: true,
        account_pass: account.breaker.probe_pass(),
        model_pass: lane.gate.breaker.probe_pass(),
    };
    lane.probes_in_flight += 1;
    account.take(&ticket);
    lane.gate.take(&ticket);
    ticket
}
