//! A request's record: its attempts, its spans with OpenTelemetry's GenAI names, and how it ended.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::{Span, field::Empty, info_span};

use super::{RequestContext, in_flight::InFlight};
use crate::{
    actors::{
        catch_panic, now,
        provider::Permit,
        router::Route,
        shared::{RunningRequest, Shared},
    },
    api::ReplyMeta,
    policy::{RaceReason, request::Candidate},
    telemetry::{Finished, SPANS},
    types::{Api, Attempt, Cached, Ending, Error, ErrorKind, Failure, RequestInfo, Verdict},
    wire::Request,
};

/// A request that is dropped before [`finish`](Self::finish) counts as abandoned.
pub(super) struct RequestTrace {
    pub request: Arc<RequestInfo>,
    /// The attempts that have ended.
    pub attempts: Vec<Attempt>,
    route: Arc<Route>,
    /// The indexes of the targets that it may not use.
    ruled_out: BTreeSet<usize>,
    span: Span,
    arrived: Instant,
    queued: Option<Duration>,
    first_token: Option<Duration>,
    last_failure: Option<Departure>,
    is_finished: bool,
    running: RunningRequest,
}

/// Why a request leaves a provider.
struct Departure {
    provider: Arc<str>,
    /// `None` for a race.
    verdict: Option<Verdict>,
    cause: Cow<'static, str>,
}

fn operation(api: Api) -> &'static str {
    if api == Api::Embeddings { "embeddings" } else { "chat" }
}

impl RequestTrace {
    pub fn new(request: &Request, info: RequestInfo, context: &RequestContext, running: RunningRequest) -> Self {
        let span = info_span!(
            target: SPANS,
            parent: context.options.parent.as_ref().and_then(Span::id),
            "request",
            gen_ai.operation.name = operation(request.api),
            gen_ai.request.model = &*request.model,
            gen_ai.request.stream = request.is_stream,
            request.id = info.id,
            "error.type" = Empty,
            otel.status_code = Empty,
        );
        Self {
            request: info.into(),
            route: context.route.clone(),
            ruled_out: BTreeSet::new(),
            attempts: Vec::with_capacity(1),
            span,
            arrived: now(),
            queued: None,
            first_token: None,
            last_failure: None,
            is_finished: false,
            running,
        }
    }

    /// Records which targets the request may use, so that no other's outage counts it.
    pub fn on_candidates(&mut self, candidates: &[Candidate]) {
        if candidates.len() < self.route.targets.len() {
            let allowed: BTreeSet<_> = candidates.iter().map(|candidate| candidate.target).collect();
            self.ruled_out = (0..self.route.targets.len()).filter(|target| !allowed.contains(target)).collect();
        }
    }

    /// Records that an attempt starts, perhaps beside one that is `running`, and returns its span.
    pub fn on_attempt(&mut self, permit: &Permit, running: Option<&InFlight>, now: Instant) -> Span {
        self.queued.get_or_insert(now - self.arrived);
        let provider = permit.provider.settings();
        let departure = self.last_failure.take().or_else(|| running.map(Departure::of_race));
        if let Some(from) = departure.filter(|from| from.provider != provider.name) {
            let telemetry = &self.running.shared().telemetry;
            telemetry.failover(&from.provider, &provider.name, from.verdict, &from.cause, &self.request, now);
        }
        let operation = operation(permit.grant.api);
        let model = &*permit.grant.model;
        info_span!(
            target: SPANS,
            parent: &self.span,
            "attempt",
            otel.name = format!("{operation} {model}"),
            otel.kind = "client",
            gen_ai.operation.name = operation,
            gen_ai.provider.name = provider.preset.otel_name().unwrap_or(&provider.name),
            gen_ai.request.model = model,
            server.address = provider.url.host,
            server.port = i64::from(provider.url.port),
            understudy.provider = &*provider.name,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            gen_ai.usage.cache_read.input_tokens = Empty,
            understudy.verdict = Empty,
            "error.type" = Empty,
            otel.status_code = Empty,
        )
    }

    pub fn on_failure(&mut self, attempt: Attempt, failure: &Failure) {
        let provider = attempt.provider.clone();
        self.last_failure = Some(Departure { provider, verdict: Some(failure.verdict), cause: failure.what.clone() });
        self.attempts.push(attempt);
    }

    pub fn on_first_token(&mut self, now: Instant) {
        self.first_token = Some(now - self.arrived);
    }

    /// Moves all attempts into the description of the answer that the `last` one gave.
    pub fn take_meta(&mut self, last: Attempt) -> ReplyMeta {
        let mut meta = ReplyMeta::new(&last, std::mem::take(&mut self.attempts), None, &self.request);
        meta.attempts.push(last);
        meta
    }

    /// Reports how the request ended. Only the first report counts.
    pub fn finish(&mut self, result: Result<&ReplyMeta, &Error>) {
        if std::mem::replace(&mut self.is_finished, true) {
            return;
        }
        self.report(match result {
            Ok(meta) => {
                let is_rescued = meta.attempts.len() > 1 || meta.cached == Some(Cached::Stale);
                let ending = if is_rescued { Ending::Rescued } else { Ending::Answered };
                Finished { provider: Some(&meta.provider), ..ended(ending, &meta.attempts) }
            }
            Err(error) => {
                record_error(&self.span, error.kind().as_str());
                failed(error)
            }
        });
    }

    fn report(&self, finished: Finished) {
        let now = now();
        let requested = &self.request.route;
        let answer = finished
            .attempts
            .last()
            .filter(|attempt| finished.provider.is_some() && attempt.verdict == Verdict::Success);
        let finished = Finished {
            duration: now - self.arrived,
            queued: self.queued,
            first_token: self.first_token,
            is_from_backup: answer.is_some_and(|answer| self.route.is_backup(answer, requested)),
            passed_over: &|| self.route.passed_over(answer, requested, &self.ruled_out),
            ..finished
        };
        // A `tracing` subscriber that panics must not cost the caller its reply.
        catch_panic(|| self.running.shared().telemetry.finished(&self.request, &finished, now));
    }
}

impl Drop for RequestTrace {
    fn drop(&mut self) {
        if !self.is_finished {
            self.report(ended(Ending::Abandoned, &self.attempts));
        }
    }
}

impl Departure {
    fn of_race(original: &InFlight) -> Self {
        let cause = match original.race_reason() {
            RaceReason::Stall => "the model is stalled",
            RaceReason::Stranded => "the attempt was sent during a stall",
            RaceReason::Straggler | RaceReason::Hedge => "the attempt is late",
        };
        Self { provider: original.permit.provider.settings().name.clone(), verdict: None, cause: cause.into() }
    }
}

/// Reports a request that was refused before it had a task.
pub(in crate::actors) fn record_refusal(shared: &Shared, request: RequestInfo, error: &Error) {
    catch_panic(|| shared.telemetry.finished(&request.into(), &failed(error), now()));
}

pub(super) fn record_attempt(span: &Span, attempt: &Attempt) {
    if span.is_disabled() {
        return;
    }
    span.record("gen_ai.usage.input_tokens", attempt.usage.input_tokens as i64);
    span.record("gen_ai.usage.output_tokens", attempt.usage.output_tokens as i64);
    span.record("gen_ai.usage.cache_read.input_tokens", attempt.usage.cached_tokens as i64);
    span.record("understudy.verdict", attempt.verdict.as_str());
    if attempt.verdict.is_failure() {
        record_error(span, attempt.verdict.as_str());
    }
}

fn record_error(span: &Span, kind: &str) {
    span.record("error.type", kind).record("otel.status_code", "error");
}

fn failed(error: &Error) -> Finished<'_> {
    let is_own_fault =
        matches!(error.kind(), ErrorKind::InvalidRequest | ErrorKind::UnknownModel | ErrorKind::Rejected);
    let ending = if is_own_fault { Ending::Rejected } else { Ending::Lost };
    Finished { error: Some(error.kind()), ..ended(ending, error.attempts()) }
}

fn ended(ending: Ending, attempts: &[Attempt]) -> Finished<'_> {
    Finished {
        ending,
        provider: None,
        error: None,
        attempts,
        duration: Duration::ZERO,
        queued: None,
        first_token: None,
        is_from_backup: false,
        passed_over: &Vec::new,
    }
}
