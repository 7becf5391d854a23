//! Counts of requests since the start, and the last few minutes in some detail.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Finished, outages::Outages};
use crate::types::{Cached, Ending, Event, Incident, Requests, Slice, Status, Verdict};

const SLICE_SECONDS: u64 = 5;
const SLICES: u64 = 60;
const INCIDENTS: usize = 20;
/// In seconds.
pub(super) const BOUNDS: [f64; 14] = [0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 180.0, 600.0];

#[derive(Default)]
pub(super) struct Histogram {
    /// One for each bound, and one for the rest.
    pub counts: [u64; BOUNDS.len() + 1],
    pub sum: Duration,
}

impl Histogram {
    fn add(&mut self, time: impl Into<Option<Duration>>) {
        if let Some(time) = time.into() {
            self.counts[BOUNDS.partition_point(|bound| *bound < time.as_secs_f64())] += 1;
            self.sum += time;
        }
    }
}

pub(super) fn reason_of(verdict: Option<Verdict>) -> &'static str {
    verdict.map_or("race", Verdict::as_str)
}

/// Its labels are providers' names and words of our own, so callers cannot make it grow.
#[derive(Default)]
pub(super) struct Record {
    /// In Unix seconds.
    since: u64,
    requests: Requests,
    pub outages: Outages,
    pub failovers: BTreeMap<(Arc<str>, Arc<str>, &'static str), u64>,
    pub stalls: BTreeMap<Arc<str>, u64>,
    pub from_cache: [u64; 2],
    pub duration: Histogram,
    pub first_token: Histogram,
    pub queued: Histogram,
    history: VecDeque<Slice>,
    incidents: VecDeque<Incident>,
}

impl Record {
    pub fn new(unix_time: Duration) -> Self {
        Self { since: unix_time.as_secs(), ..Self::default() }
    }

    fn slice(&mut self, unix_time: Duration) -> &mut Slice {
        let at = unix_time.as_secs() - unix_time.as_secs() % SLICE_SECONDS;
        if self.history.back().is_none_or(|last| last.at < at) {
            self.history.retain(|slice| slice.at + SLICES * SLICE_SECONDS > at);
            self.history.push_back(Slice { at, ..Slice::default() });
        }
        let last = self.history.len() - 1;
        &mut self.history[last]
    }

    pub fn record_request(&mut self, request: &Finished, now: Instant, unix_time: Duration) {
        *match request.ending {
            Ending::Answered => &mut self.requests.answered,
            Ending::Rescued => &mut self.requests.rescued,
            Ending::Rejected => &mut self.requests.rejected,
            Ending::Lost => &mut self.requests.lost,
            Ending::Abandoned => &mut self.requests.abandoned,
        } += 1;
        self.requests.given_up += u64::from(request.was_given_up());
        self.requests.from_backup += u64::from(request.is_from_backup);
        self.outages.on_request(request, now);
        self.duration.add(request.duration);
        self.first_token.add(request.first_token);
        self.queued.add(request.queued);
        let slice = self.slice(unix_time);
        slice.lost += u64::from(request.ending == Ending::Lost);
        slice.given_up += u64::from(request.was_given_up());
        slice.rejected += u64::from(request.ending == Ending::Rejected);
        if let Some(provider) = request.provider {
            *slice.answered.entry(provider.clone()).or_default() += 1;
        }
        if matches!(request.ending, Ending::Rescued | Ending::Lost) && !request.attempts.is_empty() {
            self.incidents.truncate(INCIDENTS - 1);
            self.incidents.push_front(Incident {
                at: unix_time.as_secs(),
                is_lost: request.ending == Ending::Lost,
                attempts: request.attempts.into(),
            });
        }
    }

    pub fn record_event(&mut self, event: &Event, unix_time: Duration) {
        match event {
            Event::Failover { from, to, reason, .. } => {
                *self.failovers.entry((from.clone(), to.clone(), reason_of(*reason))).or_default() += 1
            }
            Event::Stalled { provider, .. } => {
                *self.stalls.entry(provider.clone()).or_default() += 1;
                self.slice(unix_time).failed_calls += 1;
            }
            Event::CacheStoodIn(how) => self.from_cache[usize::from(*how == Cached::Stale)] += 1,
            Event::AttemptFailed(attempt) if attempt.verdict != Verdict::CallersFault => {
                self.slice(unix_time).failed_calls += 1
            }
            _ => {}
        }
    }

    pub fn fill_in(&mut self, status: &mut Status, now: Instant, unix_time: Duration) {
        self.slice(unix_time);
        status.since = self.since;
        status.outages = self.outages.records(now);
        status.requests = self.requests;
        status.history = self.history.clone().into();
        status.incidents = self.incidents.clone().into();
    }
}
