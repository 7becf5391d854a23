//! Finds a model that hangs, and chooses the attempts to race.

mod races;
#[cfg(test)]
mod simulation;
mod stall;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use self::stall::{LastActivity, PROBE_TIMEOUT};
use self::{races::Races, stall::Stall};
use crate::policy::{AdmissionRequest, RaceReason};

pub(super) enum Finding<R> {
    Stalled(Arc<str>),
    Race(R, RaceReason),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ProbeResult {
    Answered,
    Rejected,
    Failed,
    FailedWhileDown,
}

/// How a race ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RaceResult {
    /// The second attempt answered first.
    RacerWon,
    /// The original answered after all.
    OriginalWon,
    Undecided,
}

#[derive(Debug)]
pub(super) struct HangDetector<R> {
    pub last_activity: Arc<LastActivity>,
    stall: Stall,
    races: Races<R>,
    running: std::collections::BTreeSet<u64>,
    probes: BTreeMap<u64, Instant>,
    races_due_at: Option<Instant>,
}

impl<R> HangDetector<R> {
    pub fn new(now: Instant) -> Self {
        Self {
            last_activity: Arc::new(LastActivity::new(now)),
            stall: Stall::new(now),
            races: Races::new(),
            running: Default::default(),
            probes: BTreeMap::new(),
            races_due_at: None,
        }
    }

    pub fn reset(&mut self, now: Instant) {
        self.stall.heard(now);
    }

    pub fn stop(&mut self, now: Instant) {
        self.stall = Stall::new(now);
    }

    pub fn on_started(&mut self, id: u64, _: &AdmissionRequest, now: Instant) {
        self.running.insert(id);
        self.stall.call_began(now);
    }

    pub fn on_first_content(&mut self, id: u64, latency: Duration, at: Instant) {
        self.stall.heard(self.last_activity.last().min(at));
        self.stall.answered(latency, at);
        self.races.withdraw(id);
    }

    pub fn on_ended(&mut self, id: u64, _: Instant) {
        self.races.withdraw(id);
        self.running.remove(&id);
        if self.running.is_empty() {
            self.stall.no_calls_left();
        }
    }

    pub fn on_probe_started(&mut self, id: u64, now: Instant) {
        self.probes.insert(id, now);
    }

    pub fn on_probe_ended(&mut self, id: u64, result: ProbeResult, now: Instant) {
        let Some(sent) = self.probes.remove(&id) else { return };
        match result {
            ProbeResult::Answered | ProbeResult::Rejected => self.stall.probe_answered(now - sent, now),
            failed => self.stall.probe_failed(failed == ProbeResult::FailedWhileDown, now),
        }
    }

    pub fn watch(&mut self, id: u64, watcher: R, now: Instant) {
        self.races.enter(id, watcher);
        self.races_due_at = self.stall.is_stalled().then_some(now);
    }

    pub fn on_race_ended(&mut self, _: RaceReason, result: RaceResult) {
        self.races.end(result == RaceResult::RacerWon);
    }

    pub fn poll(&mut self, now: Instant) -> Option<Finding<R>> {
        self.races_due_at = None;
        self.stall.heard(self.last_activity.last());
        if let Some(stall::Finding::Stalled(evidence)) = self.stall.poll(false, now) {
            self.races.begin_afresh();
            return Some(Finding::Stalled(evidence.to_string().into()));
        }
        self.stall.is_stalled().then(|| self.races.start())?.map(|watcher| Finding::Race(watcher, RaceReason::Stall))
    }

    pub fn wants_probe(&mut self, now: Instant) -> bool {
        self.stall.poll(true, now) == Some(stall::Finding::Probe)
    }

    pub fn probe_at(&self) -> Option<Instant> {
        self.stall.wants_probe_at()
    }

    pub fn finding_at(&self) -> Option<Instant> {
        self.races_due_at.or(self.stall.verdict_at())
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.probe_at().into_iter().chain(self.finding_at()).min()
    }
}
