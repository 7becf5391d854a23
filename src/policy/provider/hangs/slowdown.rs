//! Steers new requests away from a model that is far slower than usual, until it is back to its usual speed.
//!
//! While that lasts, nothing that the model does is learned as usual, unless requests have no faster provider to go to.

use std::time::{Duration, Instant};

use crate::policy::{Need, Terms, backoff::doubled, samples::Estimate};

/// The bounds of the time between probes of a slow model, and between the requests that it gets as trials.
const MIN_PROBE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(10);
const MIN_TRIAL_INTERVAL: Duration = Duration::from_secs(5);
const MAX_TRIAL_INTERVAL: Duration = Duration::from_secs(30);
/// A trial is at the usual speed if it takes at most this many times the median.
const USUAL_RATIO: f64 = 1.5;
/// A stream trickles if a token takes this many times the usual, and at least `MIN_TRICKLE`.
const TRICKLE_RATIO: u32 = 8;
const MIN_TRICKLE: Duration = Duration::from_millis(100);
/// One stream may pause for reasons of its own, so it takes this many measurements in a row.
const TRICKLES_TO_STEER: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Symptom {
    /// A probe is late, and has not been answered.
    LateProbe,
    /// A probe took `latency`, from which a request would take about `expected`.
    SlowProbe {
        latency: Duration,
        expected: Duration,
    },
    Trickle,
}

/// Whether an answer's latency includes the generation of all its tokens.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AnswerKind {
    Plain,
    FirstContent,
}

#[derive(Debug)]
struct Episode {
    symptom: Symptom,
    since: Instant,
    /// Quick probes and trials in a row.
    good_signs: u32,
    probes: u32,
    probe_at: Instant,
    trials: u32,
    trial_at: Instant,
    /// Since the last probe, a request has been admitted for want of a faster provider.
    is_needed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Slowdown {
    episode: Option<Episode>,
    /// The median time for each token of a stream.
    usual_pace: Estimate<32, 50>,
    trickles: u32,
}

impl Slowdown {
    pub fn reason(&self) -> Option<&'static str> {
        self.episode.as_ref().map(|episode| match episode.symptom {
            Symptom::LateProbe | Symptom::SlowProbe { .. } => "slow: probes take far longer than usual",
            Symptom::Trickle => "slow: streams come at a small part of their usual rate",
        })
    }

    /// Whether the model is slow and still gets requests, for want of a faster provider.
    pub fn is_needed(&self) -> bool {
        self.episode.as_ref().is_some_and(|episode| episode.is_needed)
    }

    /// The latency of the last slow probe, or zero.
    pub fn probe_latency(&self) -> Duration {
        match self.episode {
            Some(Episode { symptom: Symptom::SlowProbe { latency, .. }, .. }) => latency,
            _ => Duration::ZERO,
        }
    }

    pub fn steers_away(&self, terms: &Terms, now: Instant) -> bool {
        self.episode.as_ref().is_some_and(|episode| episode.has_faster_backup(terms) && now < episode.trial_at)
    }

    pub fn on_admitted(&mut self, terms: &Terms, now: Instant) {
        let Some(episode) = &mut self.episode else { return };
        if episode.has_faster_backup(terms) {
            episode.trials += 1;
            episode.trial_at = now + doubled(MIN_TRIAL_INTERVAL, episode.trials, MAX_TRIAL_INTERVAL);
            episode.is_needed = false;
        } else {
            episode.is_needed = true;
        }
    }

    /// Probes are too short to show a trickle.
    pub fn probe_at(&self) -> Option<Instant> {
        self.episode.as_ref().filter(|episode| episode.symptom != Symptom::Trickle).map(|episode| episode.probe_at)
    }

    pub fn on_probe_started(&mut self, now: Instant) {
        if let Some(episode) = &mut self.episode {
            episode.probe_at = now + doubled(MIN_PROBE_INTERVAL, episode.probes, MAX_PROBE_INTERVAL);
            episode.probes += 1;
        }
    }

    pub fn on_late_probe(&mut self, now: Instant) {
        self.episode(Symptom::LateProbe, now).good_signs = 0;
    }

    pub fn on_slow_probe(&mut self, latency: Duration, expected: Duration, now: Instant) {
        let symptom = Symptom::SlowProbe { latency, expected };
        let episode = self.episode(symptom, now);
        episode.good_signs = 0;
        if episode.symptom != Symptom::Trickle {
            episode.symptom = symptom;
        }
    }

    pub fn on_quick_probe(&mut self, now: Instant) {
        match self.episode.as_ref().map(|episode| episode.symptom) {
            Some(Symptom::LateProbe) => self.end(),
            Some(Symptom::SlowProbe { .. }) => self.on_good_sign(now),
            Some(Symptom::Trickle) | None => {}
        }
    }

    /// An attempt that `started` then has been answered, in `ratio` times the median latency.
    pub fn on_answer(&mut self, kind: AnswerKind, started: Instant, ratio: Option<f64>, now: Instant) {
        let Some(episode) = self.episode.as_mut().filter(|episode| started >= episode.since) else { return };
        match ratio {
            _ if episode.symptom == Symptom::Trickle && kind == AnswerKind::FirstContent => {}
            Some(ratio) if ratio > USUAL_RATIO => episode.good_signs = 0,
            _ => self.on_good_sign(now),
        }
    }

    /// A stream that `started` then has lately taken `per_token` for each token.
    pub fn on_pace(&mut self, started: Instant, per_token: Duration, now: Instant) {
        let is_trickle =
            self.usual_pace.get().is_some_and(|usual| per_token > (usual * TRICKLE_RATIO).max(MIN_TRICKLE));
        if !is_trickle || self.is_needed() {
            self.usual_pace.push(per_token);
        }
        self.trickles = if is_trickle { self.trickles.saturating_add(1) } else { 0 };
        if self.trickles >= TRICKLES_TO_STEER {
            self.episode(Symptom::Trickle, now).good_signs = 0;
        } else if !is_trickle
            && self
                .episode
                .as_ref()
                .is_some_and(|episode| episode.symptom == Symptom::Trickle && started >= episode.since)
        {
            self.on_good_sign(now);
        }
    }

    pub fn end(&mut self) {
        self.episode = None;
    }

    /// One good sign may be luck, so it brings the next probe and trial at once, and a second ends the episode.
    fn on_good_sign(&mut self, now: Instant) {
        let Some(episode) = &mut self.episode else { return };
        episode.good_signs += 1;
        episode.probe_at = now;
        episode.trial_at = now;
        if episode.good_signs >= 2 {
            self.end();
        }
    }

    /// The present episode, or a new one with `symptom`.
    fn episode(&mut self, symptom: Symptom, now: Instant) -> &mut Episode {
        self.episode.get_or_insert(Episode {
            symptom,
            since: now,
            good_signs: 0,
            probes: 0,
            probe_at: now,
            trials: 0,
            trial_at: now + MIN_TRIAL_INTERVAL,
            is_needed: false,
        })
    }
}

impl Episode {
    /// A backup whose latency is unknown is assumed to be faster.
    fn has_faster_backup(&self, terms: &Terms) -> bool {
        let Some(backup) = terms.backup.filter(|_| terms.need == Need::Ordinary) else { return false };
        match (self.symptom, backup.latency) {
            (Symptom::SlowProbe { expected, .. }, Some(latency)) => latency < expected,
            _ => true,
        }
    }
}
