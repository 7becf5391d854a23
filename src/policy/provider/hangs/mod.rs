//! Tells a model that hangs from one that is thinking. No timeout can, since both are silent for minutes.
//!
//! | Evidence | Response | File |
//! |---|---|---|
//! | Probes are slow, or streams trickle | New requests go to the next provider | `slowdown.rs` |
//! | Nothing is answered, not even probes | The breaker opens, and waiting attempts are raced elsewhere | `stall.rs` |
//! | One attempt waits far longer than comparable ones | It is repeated at the same model | `stragglers.rs` |
//!
//! Steering new requests is cheap, so weak evidence is enough. A race pays twice, so `races.rs` starts with few.

mod probes;
mod races;
#[cfg(test)]
mod simulation;
mod slowdown;
mod stall;
mod stragglers;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

pub(crate) use self::{probes::PROBE_TIMEOUT, races::RaceResult};
use self::{
    probes::Probes,
    races::{Group, RaceLimit, Watchers},
    slowdown::{AnswerKind, Slowdown},
    stall::{Stall, StallTimes},
    stragglers::Latencies,
};
use crate::{
    policy::{AdmissionRequest, RaceReason, Terms},
    types::Purpose,
};

/// When any stream of a model last had content. Streams write it from their own threads, in place of a message for
/// each token.
#[derive(Debug)]
pub(crate) struct LastActivity {
    epoch: Instant,
    micros: AtomicU64,
}

impl LastActivity {
    pub fn record(&self, now: Instant) {
        self.micros.fetch_max(now.saturating_duration_since(self.epoch).as_micros() as u64, Relaxed);
    }

    fn get(&self) -> Instant {
        self.epoch + Duration::from_micros(self.micros.load(Relaxed))
    }
}

pub(super) enum Finding<R> {
    /// The model is stalled, on this evidence.
    Stalled(Arc<str>),
    /// The attempt with this watcher is to be raced.
    Race(R, RaceReason),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ProbeResult {
    Answered,
    /// The provider called it invalid, which its front end can do while the model hangs.
    Rejected,
    Failed,
    /// It failed, and a breaker is open.
    FailedWhileDown,
}

#[derive(Debug)]
struct Running {
    started: Instant,
    group: Group,
}

/// The attempts that were waiting when a stall ended. The provider may have lost them.
#[derive(Clone, Copy, Debug)]
struct Stranded {
    stalled_at: Instant,
    last_id: u64,
}

/// One model's hang detection. `R` is the way to tell an attempt that it is to be raced.
#[derive(Debug)]
pub(super) struct HangDetector<R> {
    pub last_activity: Arc<LastActivity>,
    /// By the ids of their grants, which grow with time.
    running: BTreeMap<u64, Running>,
    /// How many of them have had no content yet.
    waiting: usize,
    last_id: u64,
    /// The shortest time that a recent request had left when it was sent, and that request's deadline.
    urgency: Option<(Duration, Instant)>,
    /// Of plain requests, and of streams.
    latencies: [Latencies; 2],
    probes: Probes,
    stall: Stall,
    slowdown: Slowdown,
    stranded: Option<Stranded>,
    watchers: Watchers<R>,
    stall_races: RaceLimit,
    straggler_races: RaceLimit,
}

impl<R> HangDetector<R> {
    pub fn new(now: Instant) -> Self {
        Self {
            last_activity: Arc::new(LastActivity { epoch: now, micros: AtomicU64::new(0) }),
            running: BTreeMap::new(),
            waiting: 0,
            last_id: 0,
            urgency: None,
            latencies: Default::default(),
            probes: Probes::default(),
            stall: Stall::new(now),
            slowdown: Slowdown::default(),
            stranded: None,
            watchers: Watchers::default(),
            stall_races: RaceLimit::for_stalls(now),
            straggler_races: RaceLimit::for_stragglers(now),
        }
    }

    /// Forgets any stall or slowdown, because an operator or a reload says that it is over.
    pub fn reset(&mut self, now: Instant) {
        self.end_stall(now);
        self.slowdown.end();
    }

    /// Forgets everything, because detection has been turned off.
    pub fn stop(&mut self, now: Instant) {
        *self = Self::new(now);
    }

    /// Whether a request should go to its next provider instead.
    pub fn steers_away(&self, terms: &Terms, now: Instant) -> bool {
        self.slowdown.steers_away(terms, now)
    }

    /// Why the model counts as slow, while it does.
    pub fn slowness(&self) -> Option<&'static str> {
        self.slowdown.reason()
    }

    pub fn on_started(&mut self, id: u64, request: &AdmissionRequest, now: Instant) {
        let group = Group::Waiting { is_stream: request.is_stream, is_race: request.terms.purpose == Purpose::Race };
        self.running.insert(id, Running { started: now, group });
        self.last_id = id;
        self.waiting += 1;
        if self.waiting == 1 {
            self.stall.on_waiting_began(now);
        }
        self.urgency.take_if(|(_, deadline)| *deadline <= now);
        if let Some(backup) = request.terms.backup
            && self.urgency.is_none_or(|(time_left, _)| backup.time_left <= time_left)
        {
            self.urgency = Some((backup.time_left, now + backup.time_left));
        }
        self.slowdown.on_admitted(&request.terms, now);
    }

    /// A plain reply has come, or a stream's first content.
    pub fn on_first_content(&mut self, id: u64, at: Instant) {
        let Some(attempt) = self.running.get_mut(&id) else { return };
        let Group::Waiting { is_stream, .. } = attempt.group else { return };
        self.watchers.remove(attempt.group, id);
        attempt.group = Group::Streaming;
        self.waiting -= 1;
        self.last_activity.record(at);

        let started = attempt.started;
        let latency = at.saturating_duration_since(started);
        let is_usual = !self.stall.is_stalled() && (self.slowdown.reason().is_none() || self.slowdown.is_needed());
        let latencies = &mut self.latencies[usize::from(is_stream)];
        latencies.record(id, latency);
        let ratio = latencies.ratio_to_usual(latency);
        if is_usual {
            latencies.learn(latency);
            self.stall.learn_silence(at);
        }
        let kind = if is_stream { AnswerKind::FirstContent } else { AnswerKind::Plain };
        self.slowdown.on_answer(kind, started, ratio, at);
        if latencies.has_slowed() {
            self.probes.request_check(at);
        }
        self.probes.on_request_answered(at);

        self.end_stall(at);
        // An attempt that is answered after sitting out a stall shows that the model was busy, and lost nothing.
        self.stranded.take_if(|stranded| started < stranded.stalled_at);
    }

    /// A stream has measured its pace.
    pub fn on_pace(&mut self, id: u64, per_token: Duration, now: Instant) {
        if let Some(attempt) = self.running.get(&id) {
            self.slowdown.on_pace(attempt.started, per_token, now);
        }
    }

    /// The attempt's caller has left, or another attempt has answered.
    pub fn on_abandoned(&mut self, id: u64, now: Instant) {
        let was_last_to_wait =
            self.waiting == 1 && self.running.get(&id).is_some_and(|one| one.group != Group::Streaming);
        if was_last_to_wait {
            self.stall.carry_silence(now);
        }
    }

    pub fn on_ended(&mut self, id: u64) {
        if let Some(attempt) = self.running.remove(&id) {
            self.watchers.remove(attempt.group, id);
            self.waiting -= usize::from(attempt.group != Group::Streaming);
        }
        if self.running.is_empty() {
            self.stall.on_idle();
        }
    }

    /// Puts off a probe that is wanted only to be timed.
    pub fn postpone_calibration(&mut self) {
        self.probes.postpone_calibration();
    }

    pub fn on_probe_started(&mut self, id: u64, now: Instant) {
        self.stall.on_probe_started(self.silent_since(), &self.stall_times(), now);
        let is_well = !self.stall.is_probing() && !self.stall.is_stalled() && self.slowness().is_none();
        if is_well && self.probes.is_calibration_due() {
            self.probes.calibrate_with(id);
        }
        self.slowdown.on_probe_started(now);
        self.probes.on_started(id, now);
    }

    pub fn on_probe_ended(&mut self, id: u64, result: ProbeResult, now: Instant) {
        let Some(latency) = self.probes.on_ended(id, now) else { return };
        match result {
            ProbeResult::Answered => {
                self.on_probe_answered(id, latency, now);
                if self.stall.is_stalled() { self.end_stall(now) } else { self.stall.on_probe_answered(now) }
            }
            // The breaker lets real requests through as trials, since probes can show nothing.
            ProbeResult::Rejected if self.stall.is_stalled() => self.end_stall(now),
            ProbeResult::Rejected => self.stall.on_probe_rejected(),
            ProbeResult::FailedWhileDown if self.stall.is_probing() => self.begin_stall(now),
            ProbeResult::Failed | ProbeResult::FailedWhileDown => self.stall.on_probe_failed(now),
        }
    }

    fn on_probe_answered(&mut self, id: u64, latency: Duration, now: Instant) {
        if self.probes.is_calibration(id) {
            return self.probes.learn(latency);
        }
        let usual = self.usual_probe();
        if latency <= probes::slow_limit(usual) {
            self.probes.on_quick(id);
            self.slowdown.on_quick_probe(now);
        } else if !self.probes.is_superseded(id) {
            let usual_reply = self.latencies.iter().filter_map(Latencies::median).max().unwrap_or(usual);
            let factor = latency.div_duration_f64(usual.max(Duration::from_millis(1)));
            self.slowdown.on_slow_probe(latency, usual_reply.mul_f64(factor).max(latency), now);
        }
        // A brown-out must not become the new normal while requests have somewhere faster to go.
        if latency <= usual * 2 || self.slowdown.is_needed() {
            self.probes.learn(latency);
        }
    }

    /// An attempt that has been silent for a while wants to be told if it should be raced.
    pub fn watch(&mut self, id: u64, watcher: R) {
        if let Some(attempt) = self.running.get(&id) {
            self.watchers.insert(attempt.group, id, attempt.started, watcher);
        }
    }

    pub fn on_race_ended(&mut self, reason: RaceReason, result: RaceResult, now: Instant) {
        self.race_limit(reason).on_ended(result, now);
    }

    /// The next thing that is due, other than a probe.
    pub fn poll(&mut self, now: Instant) -> Option<Finding<R>> {
        self.urgency.take_if(|(_, deadline)| *deadline <= now);
        self.straggler_races.forget_old_wins(now);
        if self.waiting == 0 {
            self.stall.on_stream_activity(self.last_activity.get());
        }
        if self.probes.late_at(self.usual_probe()).is_some_and(|at| at <= now) {
            self.probes.on_late();
            self.slowdown.on_late_probe(now);
        }
        if self.stall.verdict_at(&self.stall_times()).is_some_and(|at| at <= now) {
            let evidence = self.stall.evidence(now);
            self.begin_stall(now);
            return Some(Finding::Stalled(evidence.into()));
        }
        let (_, group, reason) = self.next_race().filter(|(at, ..)| *at <= now)?;
        self.race_limit(reason).on_started(now);
        Some(Finding::Race(self.watchers.pop_oldest(group)?, reason))
    }

    /// When [`poll`](Self::poll) has something to do.
    pub fn finding_at(&self) -> Option<Instant> {
        let race_at = self.next_race().map(|(at, ..)| at);
        [race_at, self.stall.verdict_at(&self.stall_times()), self.probes.late_at(self.usual_probe())]
            .into_iter()
            .flatten()
            .min()
    }

    /// When a probe is wanted.
    pub fn probe_at(&self) -> Option<Instant> {
        let for_silence = self.stall.probe_at(self.silent_since(), &self.stall_times());
        // A stall has opened the breaker, whose probes serve here too.
        let for_slowdown = self.slowdown.probe_at().filter(|_| !self.stall.is_stalled());
        [for_silence, for_slowdown, self.probes.check_at()].into_iter().flatten().min()
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.probe_at().into_iter().chain(self.finding_at()).min()
    }

    /// Since when the model has been silent. Only first content counts while any attempt waits for that, since a
    /// provider can go on with old streams while every new request hangs.
    fn silent_since(&self) -> Option<Instant> {
        match self.waiting {
            0 if self.running.is_empty() => None,
            0 => Some(self.last_activity.get()),
            _ => Some(self.stall.waiting_since()),
        }
    }

    fn usual_probe(&self) -> Duration {
        self.probes.usual(self.latencies.iter().filter_map(Latencies::quick).min())
    }

    fn stall_times(&self) -> StallTimes {
        StallTimes {
            usual_probe: self.usual_probe(),
            slowest_probe: self.probes.slowest().max(self.slowdown.probe_latency()),
            longest_reply: self.latencies.iter().filter_map(Latencies::longest).max(),
            time_left: self.urgency.map(|(time_left, _)| time_left),
        }
    }

    fn begin_stall(&mut self, now: Instant) {
        self.stall.begin(now);
        self.stall_races.restart(self.waiting, now);
    }

    /// Also ends any silence.
    fn end_stall(&mut self, now: Instant) {
        if let Some(stalled_at) = self.stall.stalled_at() {
            self.stranded = Some(Stranded { stalled_at, last_id: self.last_id });
        }
        self.stall.end_silence(now);
    }

    fn race_limit(&mut self, reason: RaceReason) -> &mut RaceLimit {
        if reason == RaceReason::Straggler { &mut self.straggler_races } else { &mut self.stall_races }
    }

    /// The next race: when it may start, and the group whose oldest watcher it is for.
    fn next_race(&self) -> Option<(Instant, Group, RaceReason)> {
        let race_of = |(group, id, started): (Group, u64, Instant)| {
            let (at, reason) = match group {
                _ if self.stall.is_stalled() => (self.stall_races.room_at(), RaceReason::Stall),
                Group::Streaming => return None,
                _ if self.stranded.is_some_and(|stranded| id <= stranded.last_id) => {
                    (self.stall_races.room_at(), RaceReason::Stranded)
                }
                // The probe that is out will show whether the model is alive.
                _ if self.stall.is_probing() => return None,
                Group::Waiting { is_stream, is_race } => {
                    let latencies = &self.latencies[usize::from(is_stream)];
                    let mut limit = match latencies.is_overtaken(id) && self.slowness().is_none() {
                        true => latencies.limit_when_overtaken(),
                        false => latencies.limit_alone(self.urgency.map(|(time_left, _)| time_left)),
                    };
                    // A repeat that is silent too is far more likely thinking, until stuck attempts have been seen.
                    if is_race && !self.straggler_races.has_wins() {
                        limit *= 4;
                    }
                    (self.straggler_races.room_at().max(started + limit), RaceReason::Straggler)
                }
            };
            Some((at, id, group, reason))
        };
        let (at, _, group, reason) =
            self.watchers.oldest().filter_map(race_of).min_by_key(|(at, id, ..)| (*at, *id))?;
        Some((at, group, reason))
    }
}
