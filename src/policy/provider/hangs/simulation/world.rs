//! One model under a detector, beside a backup that is always well, on a virtual clock.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    f64::consts::TAU,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::{Arrivals, Fault, Traffic};
use crate::{
    policy::{
        AdmissionRequest, Backup, Need, QueuePosition, RaceReason, Terms, epoch,
        provider::hangs::{Finding, HangDetector, ProbeResult, RaceResult},
    },
    types::{Api, Priority, Purpose},
};

/// Spend is counted in tokens.
const PROMPT_TOKENS: f64 = 1000.0;
const TOKENS_PER_SECOND: f64 = 50.0;
const PROBE_TOKENS: f64 = 24.0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrival,
    Watch(u64),
    Answer(u64),
    ProbeAnswer(u64),
}

struct Attempt {
    request: usize,
    started: Instant,
    /// The seconds that its prompt takes, give or take.
    work: f64,
    is_at_backup: bool,
    is_stuck: bool,
    race: Option<RaceReason>,
}

pub(super) struct World {
    traffic: Traffic,
    rng: SmallRng,
    now: Instant,
    detector: HangDetector<u64>,
    events: BinaryHeap<Reverse<(Instant, Event)>>,
    attempts: BTreeMap<u64, Attempt>,
    last_id: u64,
    arrived: usize,
    fault: Option<(Fault, Instant)>,
    /// When the first attempt that the fault hit was sent, or the fault began if that was later.
    first_hit: Option<Instant>,
    rescued_at: Option<Instant>,
    pub useful_tokens: f64,
    pub extra_tokens: f64,
    pub stalls: usize,
    pub steered: usize,
}

impl World {
    pub fn new(traffic: Traffic, seed: u64) -> Self {
        let now = epoch();
        Self {
            traffic,
            rng: SmallRng::seed_from_u64(seed),
            now,
            detector: HangDetector::new(now),
            events: BinaryHeap::from([Reverse((now, Event::Arrival))]),
            attempts: BTreeMap::new(),
            last_id: 0,
            arrived: 0,
            fault: None,
            first_hit: None,
            rescued_at: None,
            useful_tokens: 0.0,
            extra_tokens: 0.0,
            stalls: 0,
            steered: 0,
        }
    }

    /// Runs until this many requests have arrived.
    pub fn run(&mut self, requests: usize) {
        while self.arrived < requests {
            self.step();
        }
    }

    /// Starts `fault`, and returns the seconds until the first race for it or, for a brown-out, until steering begins.
    /// The default `request` timeout of ten minutes ends every wait.
    pub fn seconds_to_rescue(&mut self, fault: Fault) -> f64 {
        // The fault begins at a random moment, often in the middle of a request.
        let begins = self.now + Duration::from_secs_f64(self.rng.random_range(0.0..30.0) * f64::from(self.arrived > 0));
        while self.next_at() < begins {
            self.step();
        }
        self.now = begins;
        self.fault = Some((fault, begins));
        if fault == Fault::Hang && !self.attempts.is_empty() {
            self.first_hit = Some(begins);
        }
        while self.rescued_at.is_none() && self.first_hit.is_none_or(|hit| self.now < hit + Duration::from_mins(10)) {
            self.step();
        }
        self.rescued_at.zip(self.first_hit).map_or(600.0, |(rescued, hit)| (rescued - hit).as_secs_f64().min(600.0))
    }

    fn next_at(&self) -> Instant {
        let event_at = self.events.peek().map(|Reverse((at, _))| *at);
        event_at.into_iter().chain(self.detector.wake_at()).min().unwrap().max(self.now)
    }

    fn step(&mut self) {
        self.now = self.next_at();
        if let Some(Reverse((_, event))) = self.events.peek().copied().filter(|Reverse((at, _))| *at <= self.now) {
            self.events.pop();
            return self.handle(event);
        }
        while let Some(finding) = self.detector.poll(self.now) {
            match finding {
                Finding::Stalled(_) => self.stalls += 1,
                Finding::Race(id, reason) => self.race(id, reason),
            }
        }
        if self.is(Fault::BrownOut) && self.detector.slowness().is_some() && self.first_hit.is_some() {
            self.rescued_at = Some(self.now);
        }
        if self.detector.probe_at().is_some_and(|at| at <= self.now) {
            self.last_id += 1;
            self.detector.on_probe_started(self.last_id, self.now);
            self.extra_tokens += PROBE_TOKENS;
            let seconds = self.log_normal(0.4, 0.5) * self.slowness();
            self.schedule(seconds, Event::ProbeAnswer(self.last_id));
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Arrival => self.arrive(),
            Event::Watch(id) => self.detector.watch(id, id),
            Event::Answer(id) if self.attempts.get(&id).is_some_and(|one| one.is_at_backup) => self.answer(id),
            _ if self.is(Fault::Hang) => {}
            Event::Answer(id) => self.answer(id),
            Event::ProbeAnswer(id) => self.detector.on_probe_ended(id, ProbeResult::Answered, self.now),
        }
    }

    fn arrive(&mut self) {
        self.arrived += 1;
        let work = match self.rng.random_bool(self.traffic.reasoning) {
            true => self.log_normal(30.0, 1.0).clamp(5.0, 300.0),
            false => self.log_normal(1.0, 0.7),
        };
        self.useful_tokens += PROMPT_TOKENS + TOKENS_PER_SECOND * work;
        if let Arrivals::PerSecond(rate) = self.traffic.arrivals {
            let gap = -(1.0 - self.rng.random::<f64>()).ln() / rate;
            self.schedule(gap, Event::Arrival);
        }
        if self.detector.steers_away(&self.admission(Purpose::First).terms, self.now) {
            self.steered += 1;
            self.send_to_backup(self.arrived, work);
        } else {
            self.send(self.arrived, work, Purpose::First);
        }
    }

    fn admission(&self, purpose: Purpose) -> AdmissionRequest {
        let terms = Terms {
            purpose,
            need: Need::Ordinary,
            counts_for_breaker: true,
            queues_until: None,
            quota_waits_until: None,
            waits_out_outage: false,
            needs_success_after: None,
            backup: Some(Backup { time_left: self.traffic.deadline, latency: None }),
        };
        let position = QueuePosition::new(Priority::Interactive, purpose, 0);
        AdmissionRequest {
            api: Api::Chat,
            model: "".into(),
            is_stream: false,
            position,
            input_tokens: 0,
            output_cap: None,
            terms,
        }
    }

    fn send(&mut self, request: usize, work: f64, purpose: Purpose) {
        self.last_id += 1;
        let id = self.last_id;
        let is_first_hit = self.fault.is_some() && self.first_hit.is_none() && purpose == Purpose::First;
        let is_stuck = is_first_hit && self.is(Fault::OneStuck);
        if is_first_hit {
            self.first_hit = Some(self.now);
        }
        self.detector.on_started(id, &self.admission(purpose), self.now);
        self.attempts
            .insert(id, Attempt { request, started: self.now, work, is_at_backup: false, is_stuck, race: None });
        self.schedule(1.0, Event::Watch(id));
        if !is_stuck {
            let seconds = self.log_normal(work, 0.2) * self.slowness();
            self.schedule(seconds, Event::Answer(id));
        }
    }

    fn send_to_backup(&mut self, request: usize, work: f64) {
        self.last_id += 1;
        let attempt = Attempt { request, started: self.now, work, is_at_backup: true, is_stuck: false, race: None };
        self.attempts.insert(self.last_id, attempt);
        let seconds = self.log_normal(work, 0.2);
        self.schedule(seconds, Event::Answer(self.last_id));
    }

    fn race(&mut self, id: u64, reason: RaceReason) {
        let original = self.attempts.get_mut(&id).unwrap();
        original.race = Some(reason);
        let Attempt { request, work, is_stuck, .. } = *original;
        if is_stuck || (reason == RaceReason::Stall && self.is(Fault::Hang)) {
            self.rescued_at = Some(self.now);
        }
        if reason == RaceReason::Stall {
            self.send_to_backup(request, work)
        } else {
            self.send(request, work, Purpose::Race)
        }
    }

    fn answer(&mut self, winner: u64) {
        let Some(request) = self.attempts.get(&winner).map(|attempt| attempt.request) else { return };
        self.detector.on_first_content(winner, self.now);
        for (id, attempt) in self.attempts.extract_if(.., |_, attempt| attempt.request == request) {
            if id != winner {
                self.extra_tokens += PROMPT_TOKENS + TOKENS_PER_SECOND * (self.now - attempt.started).as_secs_f64();
                self.detector.on_abandoned(id, self.now);
            }
            if let Some(reason) = attempt.race {
                self.detector.on_race_ended(
                    reason,
                    if id < winner { RaceResult::RacerWon } else { RaceResult::OriginalWon },
                    self.now,
                );
            }
            self.detector.on_ended(id);
        }
        if self.traffic.arrivals == Arrivals::OneAtATime {
            self.schedule(1.0, Event::Arrival);
        }
    }

    fn is(&self, fault: Fault) -> bool {
        self.fault.is_some_and(|(present, _)| present == fault)
    }

    fn slowness(&self) -> f64 {
        if self.is(Fault::BrownOut) { 10.0 } else { 1.0 }
    }

    fn schedule(&mut self, seconds: f64, event: Event) {
        self.events.push(Reverse((self.now + Duration::from_secs_f64(seconds), event)));
    }

    fn log_normal(&mut self, median: f64, sigma: f64) -> f64 {
        let normal = (-2.0 * (1.0 - self.rng.random::<f64>()).ln()).sqrt() * (TAU * self.rng.random::<f64>()).cos();
        median * (sigma * normal).exp()
    }
}
