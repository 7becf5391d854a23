//! What a call tells of itself: its spans, with OpenTelemetry's GenAI names, and its end.

use std::time::{Duration, Instant};

use tracing::{Span, field::Empty, info_span};

use super::Call;
use crate::{
    actors::{complete::Options, now, reply::Receipt},
    config::Endpoint,
    telemetry::{Finished, SPANS},
    types::{Api, Attempt, Cached, Ending, Error, ErrorKind},
    wire::Request,
};

/// A call's own timeline.
pub(super) struct Story {
    pub span: Span,
    arrived: Instant,
    queued: Option<Duration>,
    first_token: Option<Duration>,
    is_told: bool,
}

fn operation(api: Api) -> &'static str {
    if api == Api::Embeddings { "embeddings" } else { "chat" }
}

impl Story {
    pub fn new(request: &Request, options: &Options) -> Self {
        let span = info_span!(
            target: SPANS,
            parent: options.parent.as_ref().and_then(Span::id),
            "request",
            gen_ai.operation.name = operation(request.api),
            gen_ai.request.model = &*request.model,
            gen_ai.request.stream = request.is_stream,
            request.id = options.request_id(),
            "error.type" = Empty,
            otel.status_code = Empty,
        );
        Self { span, arrived: now(), queued: None, first_token: None, is_told: false }
    }

    /// Notes that a call begins, and gives its span.
    pub fn attempt(&mut self, api: Api, endpoint: &Endpoint, model: &str, now: Instant) -> Span {
        self.queued.get_or_insert(now - self.arrived);
        info_span!(
            target: SPANS,
            parent: &self.span,
            "attempt",
            otel.name = format!("{} {model}", operation(api)),
            otel.kind = "client",
            gen_ai.operation.name = operation(api),
            gen_ai.provider.name = endpoint.preset.otel_name().unwrap_or(&endpoint.name),
            gen_ai.request.model = model,
            server.address = endpoint.url.host,
            server.port = i64::from(endpoint.url.port),
            understudy.provider = &*endpoint.name,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            gen_ai.usage.cache_read.input_tokens = Empty,
            understudy.verdict = Empty,
            "error.type" = Empty,
            otel.status_code = Empty,
        )
    }

    pub fn is_told(&self) -> bool {
        self.is_told
    }

    pub fn note_first_token(&mut self, now: Instant) {
        self.first_token = Some(now - self.arrived);
    }
}

pub(super) fn record_attempt(span: &Span, attempt: &Attempt) {
    if !span.is_disabled() {
        span.record("gen_ai.usage.input_tokens", attempt.usage.input_tokens as i64);
        span.record("gen_ai.usage.output_tokens", attempt.usage.output_tokens as i64);
        span.record("gen_ai.usage.cache_read.input_tokens", attempt.usage.cached_tokens as i64);
        span.record("understudy.verdict", attempt.verdict.as_str());
        attempt.verdict.is_failure().then(|| record_error(span, attempt.verdict.as_str()));
    }
}

fn record_error(span: &Span, kind: &str) {
    span.record("error.type", kind).record("otel.status_code", "error");
}

/// The end of a request that was refused or has failed.
pub(in crate::actors) fn failed(error: &Error) -> Finished<'_> {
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
    }
}

impl Call {
    pub(super) fn tell_end(&mut self, end: Result<&Receipt, &Error>) {
        self.story.is_told = true;
        self.tell(match end {
            Ok(receipt) => {
                let is_rescued = receipt.attempts.len() > 1 || receipt.cached == Some(Cached::Stale);
                let ending = if is_rescued { Ending::Rescued } else { Ending::Answered };
                Finished { provider: Some(&receipt.provider), ..ended(ending, &receipt.attempts) }
            }
            Err(error) => {
                record_error(&self.story.span, error.kind().as_str());
                failed(error)
            }
        });
    }

    fn tell(&self, finished: Finished) {
        let Story { arrived, queued, first_token, .. } = self.story;
        self.home.shared.telemetry.finished(&Finished { duration: now() - arrived, queued, first_token, ..finished });
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if !self.story.is_told {
            self.tell(ended(Ending::Abandoned, &self.attempts));
        }
    }
}
