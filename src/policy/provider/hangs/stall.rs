//! Finds a model that answers nobody.
//!
//! When attempts are waiting and nothing has come for much longer than usual, the model is sent a probe, which needs no
//! thought. If that is answered, the model is thinking. If that and a second probe stay silent too, it is stalled.

use std::time::{Duration, Instant};

use crate::{
    policy::{backoff::doubled, samples::Estimate},
    types::format_duration,
};

/// The silence before a probe: twice the usual one, within these bounds. The upper one also bounds the time between
/// the probes of a model that is thinking.
const MIN_SILENCE: Duration = Duration::from_secs(1);
const MAX_SILENCE: Duration = Duration::from_secs(20);
const SILENCE_WITHOUT_HISTORY: Duration = Duration::from_secs(4);
/// The bounds of the time that probes get before the verdict.
const MIN_PROBE_WAIT: Duration = Duration::from_secs(2);
const MAX_PROBE_WAIT: Duration = Duration::from_secs(30);
/// No deadline compresses the silence or the wait for probes below this.
const MIN_COMPRESSED: Duration = Duration::from_millis(500);
/// If probes are rejected, a silence alone is a stall once it lasts four times the longest answer, and at least this.
const MIN_SILENCE_WITHOUT_PROBES: Duration = Duration::from_secs(20);
const LONGEST_REPLY_WITHOUT_HISTORY: Duration = Duration::from_secs(30);

/// What the limits of a stall depend on.
pub(super) struct StallTimes {
    pub usual_probe: Duration,
    pub slowest_probe: Duration,
    pub longest_reply: Option<Duration>,
    /// The shortest deadline among recent requests. The verdict comes within half of it, to leave the backup time.
    pub time_left: Option<Duration>,
}

impl StallTimes {
    /// `time`, or the `part`th part of the deadline if that is shorter.
    fn compressed(&self, time: Duration, part: u32) -> Duration {
        self.time_left.map_or(time, |time_left| time.min((time_left / part).max(MIN_COMPRESSED)))
    }

    /// A false stall pays for attempts twice, so this limit is generous.
    fn probe_wait(&self) -> Duration {
        let usual = (self.usual_probe * 10).max(self.slowest_probe * 4).clamp(MIN_PROBE_WAIT, MAX_PROBE_WAIT);
        self.compressed(usual, 3).max((self.usual_probe * 5 / 2).min(usual))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Watching {
        /// Probes that have been answered during this silence.
        answered: u32,
        /// When the last probe of this silence ended.
        last_probe: Option<Instant>,
    },
    Probing {
        since: Instant,
        silent_since: Instant,
        answered: u32,
        /// A second probe goes out halfway, so that one unlucky probe is never the whole evidence.
        has_second: bool,
        was_rejected: bool,
    },
    Stalled(Instant),
}

const QUIET: State = State::Watching { answered: 0, last_probe: None };

#[derive(Debug)]
pub(super) struct Stall {
    state: State,
    /// Since when attempts have waited with no first content for any.
    waiting_since: Instant,
    /// The silence that attempts sat through before their callers gave up.
    carried: Duration,
    /// The 90th percentile of silences that ended in content. They are short under heavy traffic, however long each
    /// attempt takes.
    usual_silence: Estimate<32, 90>,
}

impl Stall {
    pub fn new(now: Instant) -> Self {
        Self { state: QUIET, waiting_since: now, carried: Duration::ZERO, usual_silence: Estimate::default() }
    }

    pub fn is_probing(&self) -> bool {
        matches!(self.state, State::Probing { .. })
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled_at().is_some()
    }

    pub fn stalled_at(&self) -> Option<Instant> {
        if let State::Stalled(at) = self.state { Some(at) } else { None }
    }

    pub fn waiting_since(&self) -> Instant {
        self.waiting_since
    }

    /// An attempt has started, and no other is waiting.
    pub fn on_waiting_began(&mut self, now: Instant) {
        self.waiting_since = now.checked_sub(std::mem::take(&mut self.carried)).unwrap_or(now);
        if let State::Watching { .. } = self.state {
            self.state = QUIET;
        }
    }

    /// The last waiting attempt has been abandoned. Silences add up, or impatient callers would hide a hang.
    pub fn carry_silence(&mut self, now: Instant) {
        if !matches!(self.state, State::Watching { answered: 1.., .. }) {
            self.carried = now.saturating_duration_since(self.waiting_since).min(MAX_SILENCE);
        }
    }

    /// First content has come at `at`, and the silence before it is to count as usual.
    pub fn learn_silence(&mut self, at: Instant) {
        self.usual_silence.push(at.saturating_duration_since(self.waiting_since));
    }

    pub fn end_silence(&mut self, now: Instant) {
        self.state = QUIET;
        self.waiting_since = now;
        self.carried = Duration::ZERO;
    }

    /// No attempt is waiting for first content, and a stream last had content at `at`.
    pub fn on_stream_activity(&mut self, at: Instant) {
        if let State::Probing { since, .. } | State::Watching { last_probe: Some(since), .. } = self.state
            && at > since
        {
            self.state = QUIET;
        }
    }

    pub fn begin(&mut self, now: Instant) {
        self.state = State::Stalled(now);
    }

    /// When a probe is wanted, for a model that has been silent since `silent_since`.
    pub fn probe_at(&self, silent_since: Option<Instant>, times: &StallTimes) -> Option<Instant> {
        // A probe too many costs a few tokens, so this limit can be tight.
        let usual = self.usual_silence.get().map(|usual| (usual * 2).clamp(MIN_SILENCE, MAX_SILENCE));
        let limit = usual.unwrap_or(SILENCE_WITHOUT_HISTORY);
        match self.state {
            State::Watching { last_probe: None, .. } => Some(silent_since? + times.compressed(limit, 6)),
            State::Watching { last_probe: Some(last_probe), answered } => {
                Some(silent_since?.max(last_probe) + times.compressed(doubled(limit, answered * 2, MAX_SILENCE), 4))
            }
            State::Probing { since, has_second: false, .. } => Some(since + times.probe_wait() / 2),
            State::Probing { .. } | State::Stalled(_) => None,
        }
    }

    pub fn on_probe_started(&mut self, silent_since: Option<Instant>, times: &StallTimes, now: Instant) {
        let is_due = self.probe_at(silent_since, times).is_some_and(|at| at <= now);
        match (&mut self.state, silent_since) {
            (&mut State::Watching { answered, .. }, Some(silent_since)) if is_due => {
                self.state =
                    State::Probing { since: now, silent_since, answered, has_second: false, was_rejected: false };
            }
            (State::Probing { has_second, .. }, _) => *has_second = true,
            _ => {}
        }
    }

    /// Whoever is silent is thinking.
    pub fn on_probe_answered(&mut self, now: Instant) {
        self.carried = Duration::ZERO;
        if let State::Probing { answered, .. } = self.state {
            self.state = State::Watching { answered: (answered + 1).min(8), last_probe: Some(now) };
        }
    }

    /// An error shows neither thought nor a hang, so the model is probed again.
    pub fn on_probe_failed(&mut self, now: Instant) {
        if self.is_probing() {
            self.state = State::Watching { answered: 0, last_probe: Some(now) };
        }
    }

    pub fn on_probe_rejected(&mut self) {
        if let State::Probing { has_second, was_rejected, .. } = &mut self.state {
            *has_second = true;
            *was_rejected = true;
        }
    }

    /// No attempt is running any more, so a silence alone shows nothing.
    pub fn on_idle(&mut self) {
        if let State::Probing { was_rejected: true, .. } = self.state {
            self.state = QUIET;
        }
    }

    /// When the model is stalled, unless something comes before.
    pub fn verdict_at(&self, times: &StallTimes) -> Option<Instant> {
        let State::Probing { since, silent_since, was_rejected, .. } = self.state else { return None };
        if !was_rejected {
            return Some(since + times.probe_wait());
        }
        let limit = (times.longest_reply.unwrap_or(LONGEST_REPLY_WITHOUT_HISTORY) * 4).max(MIN_SILENCE_WITHOUT_PROBES);
        Some(silent_since + times.compressed(limit, 2))
    }

    /// The reason for a verdict at `now`.
    pub fn evidence(&self, now: Instant) -> String {
        let State::Probing { since, silent_since, was_rejected, .. } = self.state else { return "stalled".into() };
        let silence = format_duration(now - silent_since);
        let usual =
            self.usual_silence.get().map_or_default(|usual| format!(" (usually under {})", format_duration(usual)));
        let probes = match was_rejected {
            true => "it rejects probes".into(),
            false => format!("no answer to a probe in {}", format_duration(now - since)),
        };
        format!("stalled: no sign of life for {silence} while requests were waiting{usual}, and {probes}")
    }
}
