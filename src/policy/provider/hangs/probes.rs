//! A model's probes: how long they usually take, and which are late.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::policy::Samples;

/// A probe runs on after any verdict, so that a late answer still shows how slow the model is.
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(40);
/// A probe's assumed latency, until the model has shown better.
const PRIOR_LATENCY: Duration = Duration::from_millis(800);
/// A model in steady use is probed until this many probes have been timed, so that a slow one can be recognised.
const CALIBRATION_PROBES: usize = 3;
const ANSWERS_PER_CALIBRATION: u32 = 10;
/// The shortest time between probes that no silence calls for.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// The latency above which a probe is slow.
pub(super) fn slow_limit(usual: Duration) -> Duration {
    (usual * 4).max(Duration::from_secs(1))
}

#[derive(Debug, Default)]
pub(super) struct Probes {
    /// When each unanswered probe was sent, by the id of its grant.
    running: BTreeMap<u64, Instant>,
    /// Probes up to this id have been found late already, or are superseded.
    judged_up_to: u64,
    /// The newest probe that was quick. It supersedes what older ones show.
    last_quick: u64,
    latencies: Samples<8>,
    median: Option<Duration>,
    slowest: Duration,
    /// Answered requests since the last probe, and when the first of them was.
    answers: Option<(u32, Instant)>,
    last_check: Option<Instant>,
    check_at: Option<Instant>,
    calibration_at: Option<Instant>,
    /// The probe whose latency counts as usual, however long it is.
    calibration: Option<u64>,
}

impl Probes {
    /// Until one has been timed, a probe is taken to be no slower than a `quick_reply`.
    pub fn usual(&self, quick_reply: Option<Duration>) -> Duration {
        self.median.unwrap_or(quick_reply.map_or(PRIOR_LATENCY, |reply| reply.min(PRIOR_LATENCY)))
    }

    pub fn slowest(&self) -> Duration {
        self.slowest
    }

    pub fn learn(&mut self, latency: Duration) {
        self.latencies.push(latency);
        // Of an even number of samples this takes the slower middle one.
        self.median = self.latencies.percentile(51, 1);
        self.slowest = self.latencies.percentile(100, 1).unwrap_or_default();
    }

    pub fn on_started(&mut self, id: u64, now: Instant) {
        self.running.insert(id, now);
        self.answers = None;
        self.check_at = None;
        self.calibration_at = None;
    }

    /// Whether the next probe is the first, and is wanted only to be timed.
    pub fn is_calibration_due(&self) -> bool {
        self.calibration_at.is_some() && self.check_at.is_none() && self.median.is_none()
    }

    pub fn postpone_calibration(&mut self) {
        self.calibration_at = None;
        self.answers = None;
    }

    /// Has this probe count as usual, however long it takes.
    pub fn calibrate_with(&mut self, id: u64) {
        self.calibration = Some(id);
        self.judged_up_to = id;
    }

    pub fn is_calibration(&self, id: u64) -> bool {
        self.calibration == Some(id)
    }

    /// Returns its latency.
    pub fn on_ended(&mut self, id: u64, now: Instant) -> Option<Duration> {
        self.running.remove(&id).map(|sent| now.saturating_duration_since(sent))
    }

    pub fn on_quick(&mut self, id: u64) {
        self.last_quick = self.last_quick.max(id);
        self.judged_up_to = self.judged_up_to.max(id);
    }

    pub fn is_superseded(&self, id: u64) -> bool {
        id < self.last_quick
    }

    /// When the next unanswered probe becomes slow.
    pub fn late_at(&self, usual: Duration) -> Option<Instant> {
        self.running.range(self.judged_up_to + 1..).next().map(|(_, sent)| *sent + slow_limit(usual))
    }

    pub fn on_late(&mut self) {
        if let Some((id, _)) = self.running.range(self.judged_up_to + 1..).next() {
            self.judged_up_to = *id;
        }
    }

    pub fn on_request_answered(&mut self, now: Instant) {
        if self.latencies.len() >= CALIBRATION_PROBES {
            return;
        }
        let (count, since) = self.answers.get_or_insert((0, now));
        *count = count.saturating_add(1);
        if *count >= ANSWERS_PER_CALIBRATION && now >= *since + CHECK_INTERVAL {
            self.calibration_at = Some(now);
        }
    }

    /// Asks for a probe, because answers have slowed.
    pub fn request_check(&mut self, now: Instant) {
        if self.last_check.is_none_or(|last| now >= last + CHECK_INTERVAL) {
            self.last_check = Some(now);
            self.check_at = Some(now);
        }
    }

    pub fn check_at(&self) -> Option<Instant> {
        self.check_at.or(self.calibration_at)
    }
}
