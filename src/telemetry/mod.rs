//! Events, status counters, metrics and the log. Every event goes through [`Telemetry::emit`], so that subscribers,
//! status, metrics and the log cannot disagree. The log never gets a key, a prompt or a provider's own words.

mod metrics;
mod record;

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::sync::broadcast;

use self::record::Record;
use crate::{
    store::{lock, unix_time},
    types::{Attempt, Ending, ErrorKind, Event, Health, Metrics, RequestInfo, Status, Verdict},
};

/// The target of request and attempt spans, so that a log can leave them out.
pub(crate) const SPANS: &str = "understudy::spans";
/// An outage fails over every request, and must not write a warning for each.
const WARNINGS_A_SECOND: u32 = 3;
/// How far a subscriber may fall behind.
const BACKLOG: usize = 4096;

/// A request's end, borrowed, so that nothing is copied unless somebody subscribes.
pub(crate) struct Finished<'a> {
    pub ending: Ending,
    pub provider: Option<&'a Arc<str>>,
    pub error: Option<ErrorKind>,
    pub attempts: &'a [Attempt],
    pub duration: Duration,
    /// The time to its first call, and for a stream to its first content.
    pub queued: Option<Duration>,
    pub first_token: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct Telemetry {
    record: Mutex<Record>,
    events: std::sync::OnceLock<broadcast::Sender<Event>>,
    /// When this second began, and the failovers in it.
    failovers: Mutex<Option<(Instant, u32)>>,
}

impl Telemetry {
    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.events.get_or_init(|| broadcast::Sender::new(BACKLOG)).subscribe()
    }

    pub fn finished(&self, request: &Arc<RequestInfo>, finished: &Finished) {
        lock(&self.record).record_request(finished, unix_time());
        if let Some(events) = self.events.get().filter(|events| events.receiver_count() > 0) {
            let Finished { ending, provider, error, attempts, duration, .. } = *finished;
            let _ = events.send(Event::RequestFinished {
                request: request.clone(),
                ending,
                provider: provider.cloned(),
                error,
                attempts: attempts.into(),
                duration,
            });
        }
    }

    pub fn emit(&self, event: Event) {
        lock(&self.record).record_event(&event, unix_time());
        if let Some(events) = self.events.get() {
            let _ = events.send(event.clone());
        }
        match &event {
            Event::HealthChanged { provider, health: health @ Health::Healthy, breaker, .. } => {
                tracing::info!(provider = &**provider, %health, %breaker, "health changed");
            }
            Event::HealthChanged { provider, health, breaker, reason } => {
                tracing::warn!(provider = &**provider, %health, %breaker, reason, "health changed");
            }
            Event::Stalled { provider, model, reason } => {
                tracing::warn!(provider = &**provider, model = &**model, "{reason}")
            }
            Event::Budget { provider, limit, is_spent } => {
                tracing::warn!(provider = provider.as_deref(), %limit, "a daily budget is {}", if *is_spent { "spent" } else { "80% spent" });
            }
            _ => {}
        }
    }

    /// `cause` is in our own words.
    pub fn failover(
        &self,
        from: &Arc<str>,
        to: &Arc<str>,
        reason: Option<Verdict>,
        cause: &str,
        request: &Arc<RequestInfo>,
        now: Instant,
    ) {
        self.emit(Event::Failover { request: request.clone(), from: from.clone(), to: to.clone(), reason });
        let count = {
            let mut second = lock(&self.failovers);
            let current = second.filter(|(began, _)| now < *began + Duration::from_secs(1));
            second.insert(current.map_or((now, 1), |(began, count)| (began, count + 1))).1
        };
        let request_id = &*request.id;
        let from = &**from;
        let to = &**to;
        let reason = record::reason_of(reason);
        if count <= WARNINGS_A_SECOND {
            tracing::warn!(from, to, reason, cause, request_id, "failover");
        } else {
            tracing::debug!(from, to, reason, cause, request_id, "failover");
        }
    }

    /// Adds what is known of requests to what the Providers know.
    pub fn fill_in(&self, status: &mut Status) {
        lock(&self.record).fill_in(status, unix_time());
    }

    pub fn metrics(&self, status: &Status) -> Metrics {
        metrics::collect(status, &lock(&self.record))
    }
}
