//! Events, status counters, metrics and the log. Every event goes through [`Telemetry::emit`], so that subscribers,
//! status, metrics and the log cannot disagree. The log never gets a key, a prompt or a provider's own words.

mod log_limit;
mod metrics;
mod outages;
mod record;

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use tokio::sync::{Notify, broadcast, mpsc};

pub(crate) use self::outages::{ImpairmentReport, PassedOver};
use self::{log_limit::LogLimit, record::Record};
use crate::{
    clock::now,
    store::{lock, unix_time},
    types::{Attempt, BreakerState, Ending, ErrorKind, Event, Health, Metrics, Outage, RequestInfo, Status, Verdict},
};

/// The target of request and attempt spans, so that a log can leave them out.
pub(crate) const SPANS: &str = "understudy::spans";
const FAILOVER_LINES_A_SECOND: u32 = 3;
const ERROR_LINES_A_SECOND: u32 = 10;
/// How far a subscriber may fall behind.
const BACKLOG: usize = 4096;
/// How many alerts may wait for a slow webhook.
const ALERT_BACKLOG: usize = 64;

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
    /// It was answered by a target that is not among its route's first.
    pub is_from_backup: bool,
    pub passed_over: &'a dyn Fn() -> Vec<PassedOver<'a>>,
}

impl Finished<'_> {
    /// Whether its caller left before any answer began.
    fn was_given_up(&self) -> bool {
        self.ending == Ending::Abandoned && self.first_token.is_none()
    }

    /// Whether the providers left it without an answer.
    fn is_unanswered(&self) -> bool {
        use ErrorKind::{Cut, Deadline, OutcomeUnknown, Throttled, Unavailable};
        self.was_given_up() || matches!(self.error, Some(Cut | Deadline | OutcomeUnknown | Throttled | Unavailable))
    }
}

pub(crate) struct Telemetry {
    record: Mutex<Record>,
    events: OnceLock<broadcast::Sender<Event>>,
    alerts: OnceLock<mpsc::Sender<Event>>,
    /// Signalled when a provider's health or a model's breaker changes.
    pub health_changed: Notify,
    failover_lines: Mutex<LogLimit>,
    error_lines: Mutex<LogLimit>,
}

impl Telemetry {
    pub fn new() -> Self {
        Self {
            record: Record::new(unix_time()).into(),
            events: OnceLock::new(),
            alerts: OnceLock::new(),
            health_changed: Notify::new(),
            failover_lines: LogLimit::new(FAILOVER_LINES_A_SECOND).into(),
            error_lines: LogLimit::new(ERROR_LINES_A_SECOND).into(),
        }
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.events.get_or_init(|| broadcast::Sender::new(BACKLOG)).subscribe()
    }

    /// The events that an operator should hear of, for the first who asks. No flood of others can push them out.
    pub fn alerts(&self) -> mpsc::Receiver<Event> {
        let (sender, receiver) = mpsc::channel(ALERT_BACKLOG);
        let _ = self.alerts.set(sender);
        receiver
    }

    pub fn finished(&self, request: &Arc<RequestInfo>, finished: &Finished, now: Instant) {
        lock(&self.record).record_request(finished, now, unix_time());
        let Finished { ending, provider, error, attempts, duration, .. } = *finished;
        if let Some(events) = self.events.get().filter(|events| events.receiver_count() > 0) {
            let request = request.clone();
            let provider = provider.cloned();
            let _ = events.send(Event::RequestFinished {
                request,
                ending,
                provider,
                error,
                attempts: attempts.into(),
                duration,
            });
        }
        if let Some(error) = error {
            self.log_error(request, error, attempts, now);
        }
    }

    fn log_error(&self, request: &RequestInfo, error: ErrorKind, attempts: &[Attempt], now: Instant) {
        let Some(skipped) = lock(&self.error_lines).admit(now) else { return };
        let attempts: Vec<_> =
            attempts.iter().map(|attempt| format!("{}:{}", attempt.provider, attempt.verdict)).collect();
        tracing::warn!(
            request_id = request.id,
            route = &*request.route,
            tags = (!request.tags.is_empty()).then(|| tracing::field::debug(&request.tags)),
            error = error.as_str(),
            attempts = attempts.join(" "),
            skipped_lines = (skipped > 0).then_some(skipped),
            "request failed"
        );
    }

    pub fn emit(&self, event: Event) {
        lock(&self.record).record_event(&event, unix_time());
        if let Some(events) = self.events.get() {
            let _ = events.send(event.clone());
        }
        let is_alert = matches!(
            event,
            Event::OutageBegan(_) | Event::OutageEnded(_) | Event::StandbyFailed { .. } | Event::Budget { .. }
        );
        if is_alert && let Some(alerts) = self.alerts.get() {
            let _ = alerts.try_send(event.clone());
        }
        if matches!(event, Event::HealthChanged { .. } | Event::BreakerChanged { .. }) {
            self.health_changed.notify_one();
        }
        log(&event);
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
        let is_warning = lock(&self.failover_lines).admit(now).is_some();
        let request_id = &*request.id;
        let from = &**from;
        let to = &**to;
        let reason = record::reason_of(reason);
        if is_warning {
            tracing::warn!(from, to, reason, cause, request_id, "failover");
        } else {
            tracing::debug!(from, to, reason, cause, request_id, "failover");
        }
    }

    /// Returns the outages that begin or end, which are still to be emitted, and when the provider should report again.
    pub fn report_impairments(&self, mut report: ImpairmentReport) -> (Vec<Event>, Option<Instant>) {
        let outages = &mut lock(&self.record).outages;
        (outages.update(&mut report), outages.wake_at(report.provider, report.now))
    }

    /// Returns the outages that this ends, which are still to be emitted.
    pub fn on_provider_stopped(&self, provider: &str) -> Vec<Outage> {
        lock(&self.record).outages.forget(provider, now())
    }

    /// Adds what is known of requests to what the Providers know.
    pub fn fill_in(&self, status: &mut Status) {
        lock(&self.record).fill_in(status, now(), unix_time());
    }

    pub fn metrics(&self, status: &Status) -> Metrics {
        metrics::collect(status, &lock(&self.record))
    }
}

fn log(event: &Event) {
    match event {
        Event::HealthChanged { provider, health: health @ Health::Healthy, breaker, .. } => {
            tracing::info!(provider = &**provider, %health, %breaker, "health changed");
        }
        Event::HealthChanged { provider, health, breaker, reason } => {
            tracing::warn!(provider = &**provider, %health, %breaker, reason, "health changed");
        }
        Event::BreakerChanged { provider, model, breaker: BreakerState::Closed, .. } => {
            tracing::info!(provider = &**provider, model = &**model, "breaker closed");
        }
        Event::BreakerChanged { provider, model, cause, .. } => {
            tracing::warn!(provider = &**provider, model = &**model, cause = &**cause, "breaker opened");
        }
        Event::OutageEnded(outage) => tracing::info!("{outage}"),
        Event::StandbyFailed { provider, model, cause } => {
            tracing::warn!(provider = &**provider, model = &**model, cause = &**cause, "standby check failed");
        }
        Event::Stalled { provider, model, reason } => {
            tracing::warn!(provider = &**provider, model = &**model, "{reason}")
        }
        Event::Budget { provider, limit, is_spent } => {
            let state = if *is_spent { "spent" } else { "80% spent" };
            tracing::warn!(provider = provider.as_deref(), %limit, "a daily budget is {state}");
        }
        _ => {}
    }
}
