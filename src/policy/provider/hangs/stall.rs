//! Tells a hung model from one that is thinking.
//!
//! No timeout can: both are silent for minutes. But a hung model is silent to everybody. So when calls are waiting
//! and none has shown life for much longer than is usual, the model is sent a probe, which needs no thought. If that
//! is answered, it is thinking. If that and a second stay silent too, it is stalled.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use crate::{
    policy::{Samples, backoff::doubled},
    types::format_duration,
};

const MIN_SILENCE: Duration = Duration::from_secs(1);
const MIN_PATIENCE: Duration = Duration::from_secs(2);
/// Both limits until there is history, and the most that either can learn to be.
const WITHOUT_HISTORY: Duration = Duration::from_secs(30);
const MAX_PROBE_GAP: Duration = Duration::from_secs(120);
const ENOUGH_SAMPLES: usize = 3;

/// A probe outlives our patience with it, so that a late answer can still teach us.
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(40);

/// When a flowing stream last had content. Streams write it from their own threads, in place of a message a token.
#[derive(Debug)]
pub(crate) struct LastActivity {
    epoch: Instant,
    micros: AtomicU64,
}

impl LastActivity {
    pub(super) fn new(epoch: Instant) -> Self {
        Self { epoch, micros: AtomicU64::new(0) }
    }

    pub fn record(&self, now: Instant) {
        self.micros.fetch_max(now.saturating_duration_since(self.epoch).as_micros() as u64, Relaxed);
    }

    pub fn last(&self) -> Instant {
        self.epoch + Duration::from_micros(self.micros.load(Relaxed))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// No call is waiting.
    Idle,
    /// Calls are waiting. `probes` have been answered during this silence.
    Listening {
        look_at: Instant,
        probes: u32,
    },
    /// A second probe goes out halfway, so that one unlucky probe is never the whole evidence.
    Probing {
        verdict_at: Instant,
        patience: Duration,
        second_at: Option<Instant>,
        probes: u32,
    },
    Stalled,
}

/// What the detector wants done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    Probe,
    Stalled(Evidence),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Evidence {
    silence: Duration,
    usual: Option<Duration>,
    patience: Duration,
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stalled: no sign of life for {} while calls were waiting", format_duration(self.silence))?;
        self.usual.iter().try_for_each(|usual| write!(f, " (usually under {})", format_duration(*usual)))?;
        write!(f, ", and no answer to a probe in {}", format_duration(self.patience))
    }
}

#[derive(Debug)]
pub(super) struct Stall {
    state: State,
    silent_since: Instant,
    /// Silences that ended in a sign of life. They are short under heavy traffic, however long each call takes.
    silences: Samples<32>,
    /// Times to first content.
    replies: Samples<32>,
    probes: Samples<8>,
}

impl Stall {
    pub fn new(now: Instant) -> Self {
        let (silences, replies, probes) = Default::default();
        Self { state: State::Idle, silent_since: now, silences, replies, probes }
    }

    pub fn is_stalled(&self) -> bool {
        self.state == State::Stalled
    }

    pub fn call_began(&mut self, now: Instant) {
        if self.state == State::Idle {
            self.listen(now);
        }
    }

    pub fn no_calls_left(&mut self) {
        self.state = State::Idle;
    }

    /// Content or a finished reply came at `at`.
    pub fn heard(&mut self, at: Instant) {
        if self.state != State::Idle && at > self.silent_since {
            self.listen(at);
        }
    }

    /// A call's first content came at `at`, `after` it was sent.
    pub fn answered(&mut self, after: Duration, at: Instant) {
        // A call that sat out a stall says nothing of what is usual.
        if !self.is_stalled() {
            self.silences.push(at.saturating_duration_since(self.silent_since));
            self.replies.push(after);
        }
        self.heard(at);
    }

    /// Any probe of this model was answered, so whoever is silent is thinking.
    pub fn probe_answered(&mut self, after: Duration, now: Instant) {
        self.probes.push(after);
        match self.state {
            State::Probing { probes, .. } => {
                let look_at = now + doubled(self.silence_limit(), probes + 1, MAX_PROBE_GAP);
                self.state = State::Listening { look_at, probes: probes + 1 };
            }
            State::Stalled => self.listen(now),
            State::Idle | State::Listening { .. } => {}
        }
    }

    /// A probe got an error, which shows neither thought nor a hang, unless the breaker has given up on the model too.
    pub fn probe_failed(&mut self, is_down: bool, now: Instant) {
        if let State::Probing { probes, .. } = self.state {
            self.state = if is_down { State::Stalled } else { State::Listening { look_at: now + MIN_SILENCE, probes } };
        }
    }

    pub fn wants_probe_at(&self) -> Option<Instant> {
        match self.state {
            State::Listening { look_at, .. } => Some(look_at),
            State::Probing { second_at, .. } => second_at,
            _ => None,
        }
    }

    pub fn verdict_at(&self) -> Option<Instant> {
        match self.state {
            State::Probing { verdict_at, .. } => Some(verdict_at),
            _ => None,
        }
    }

    pub fn poll(&mut self, may_probe: bool, now: Instant) -> Option<Finding> {
        match self.state {
            State::Listening { look_at, probes } if look_at <= now && may_probe => {
                // The limit costs a sort, so it is only worked out once the least silence has passed.
                let due = self.silent_since + self.silence_limit();
                if due > now {
                    self.state = State::Listening { look_at: due, probes };
                    return None;
                }
                let patience = self.patience();
                self.state = State::Probing {
                    verdict_at: now + patience,
                    patience,
                    second_at: Some(now + patience / 2),
                    probes,
                };
                Some(Finding::Probe)
            }
            State::Probing { verdict_at, patience, .. } if verdict_at <= now => {
                self.state = State::Stalled;
                let silence = now - self.silent_since;
                let usual = self.usual_silence();
                Some(Finding::Stalled(Evidence { silence, usual, patience }))
            }
            State::Probing { ref mut second_at, .. } => {
                second_at.take_if(|at| *at <= now && may_probe).map(|_| Finding::Probe)
            }
            _ => None,
        }
    }

    fn listen(&mut self, since: Instant) {
        self.silent_since = since;
        self.state = State::Listening { look_at: since + MIN_SILENCE, probes: 0 };
    }

    fn usual_silence(&self) -> Option<Duration> {
        self.silences.percentile(90, ENOUGH_SAMPLES)
    }

    /// A probe too many costs a few tokens, so this limit can be tight.
    fn silence_limit(&self) -> Duration {
        self.usual_silence().map_or(WITHOUT_HISTORY, |usual| (usual * 2).clamp(MIN_SILENCE, WITHOUT_HISTORY))
    }

    /// A stall too many pays for every waiting call twice, so this limit is generous.
    fn patience(&self) -> Duration {
        // Until probes have a history of their own, the quicker replies stand in: a probe is no slower than they are.
        let usual = self.probes.percentile(50, ENOUGH_SAMPLES).or_else(|| self.replies.percentile(25, ENOUGH_SAMPLES));
        let slowest = self.probes.percentile(100, 1).unwrap_or_default();
        usual.map_or(WITHOUT_HISTORY, |usual| (usual * 10).max(slowest * 4).clamp(MIN_PATIENCE, WITHOUT_HISTORY))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::epoch;

    const QUICK: Duration = Duration::from_millis(100);

    fn waiting_after(replies: usize) -> (Stall, Instant) {
        let mut now = epoch();
        let mut stall = Stall::new(now);
        for _ in 0..replies {
            stall.call_began(now);
            now += QUICK;
            stall.answered(QUICK, now);
            stall.no_calls_left();
        }
        stall.call_began(now);
        (stall, now)
    }

    fn next_finding(stall: &mut Stall) -> (Instant, Finding) {
        loop {
            let at = stall.wants_probe_at().or(stall.verdict_at()).unwrap();
            if let Some(finding) = stall.poll(true, at) {
                return (at, finding);
            }
        }
    }

    #[test]
    fn a_hang_takes_three_seconds_with_history_and_a_minute_without() {
        for (replies, probe_after, stalled_after) in [(3, 1, 3), (0, 30, 60)] {
            let (mut stall, start) = waiting_after(replies);
            assert_eq!(next_finding(&mut stall), (start + Duration::from_secs(probe_after), Finding::Probe));
            assert_eq!(next_finding(&mut stall).1, Finding::Probe);
            assert_eq!(next_finding(&mut stall).0, start + Duration::from_secs(stalled_after));
            assert!(stall.is_stalled());
        }
    }

    #[test]
    fn probes_of_a_thinking_model_back_off() {
        let (mut stall, start) = waiting_after(10);
        let times = [(); 5].map(|()| {
            let (at, finding) = next_finding(&mut stall);
            assert_eq!(finding, Finding::Probe);
            stall.probe_answered(QUICK, at);
            (at - start).as_secs()
        });
        assert_eq!(times, [1, 3, 7, 15, 31]);
    }

    #[test]
    fn any_sign_of_life_calls_off_a_probes_verdict() {
        let (mut stall, _) = waiting_after(10);
        let (at, _) = next_finding(&mut stall);
        stall.heard(at + QUICK);
        assert_eq!(next_finding(&mut stall), (at + QUICK + MIN_SILENCE, Finding::Probe));
    }
}
