//! A request for an answer: its headers become the message's options, and the reply becomes a body or a stream.

use actix::Addr;
use actix_web::{
    HttpResponse, HttpResponseBuilder,
    http::header::{self, HeaderMap, HeaderName, HeaderValue},
};
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, future::ready, stream};
use tokio::time::timeout;

use super::{
    auth::identity,
    keep_alive::{self, KeptAlive},
    respond::{ATTEMPTS, HttpError, JSON, PROVIDER, label_request_id},
    routes::Incoming,
};
use crate::{
    Attempt, Cached, Complete, Error, Priority, Router,
    api::ReplyForm,
    blocking,
    config::parse_duration,
    types::Api,
    wire::{self, protocol},
};

const COST: HeaderName = HeaderName::from_static("x-understudy-cost-usd");

pub(super) async fn answer(api: Api, mut incoming: Incoming) -> Result<HttpResponse, HttpError> {
    let body = incoming.body().await?;
    let (message, form) = blocking::run_sized(body.len(), move || Complete::parse(api, body)).await;
    let headers = incoming.request.headers();
    let message = with_options(message, headers)?.query(incoming.request.query_string());
    match form {
        ReplyForm::Plain => plain(incoming.router(), message).await,
        ReplyForm::Stream => {
            Box::pin(stream(incoming.router(), api, keep_alive::event_for(api, headers), message)).await
        }
    }
}

pub(super) async fn compact(mut incoming: Incoming) -> Result<HttpResponse, HttpError> {
    let message = Complete::from_responses_json(incoming.body().await?).compact();
    plain(incoming.router(), with_options(message, incoming.request.headers())?).await
}

async fn plain(router: &Addr<Router>, message: Complete) -> Result<HttpResponse, HttpError> {
    let reply = router.send(message).await??;
    let mut response = labelled(reply.provider(), reply.attempts(), reply.cached());
    if let Some(cost) = reply.cost().usd() {
        response.insert_header((COST, cost.as_dollars().to_string()));
    }
    Ok(response.insert_header(JSON).body(reply.bytes().clone()))
}

pub(super) async fn count_tokens(
    read: fn(Bytes) -> Complete,
    mut incoming: Incoming,
) -> Result<HttpResponse, HttpError> {
    let message = with_options(read(incoming.body().await?), incoming.request.headers())?;
    let count = incoming.router().send(message.count_tokens()).await??;
    Ok(HttpResponse::Ok()
        .insert_header(("x-understudy-estimated", count.is_estimate.to_string()))
        .json(serde_json::json!({"object": "response.input_tokens", "input_tokens": count.input_tokens})))
}

pub(super) fn with_options(mut message: Complete, headers: &HeaderMap) -> Result<Complete, Error> {
    for (name, value) in headers {
        let wrong = |expected: &str| Error::invalid(format!("`{name}` must be {expected}"));
        let text = || value.to_str().map(str::trim).map_err(|_| wrong("ASCII text"));
        message = match name.as_str() {
            "x-understudy-priority" => match &*text()?.to_lowercase() {
                "interactive" => message.priority(Priority::Interactive),
                "background" => message.priority(Priority::Background),
                _ => return Err(wrong("`interactive` or `background`")),
            },
            "x-understudy-deadline" => {
                message.deadline(parse_duration(text()?).ok_or_else(|| wrong("a duration such as `30s`"))?)
            }
            "x-understudy-affinity" => message.affinity(String::from_utf8_lossy(value.as_bytes())),
            "x-understudy-providers" => message.providers(text()?.split(',').filter(|name| !name.trim().is_empty())),
            "x-understudy-tags" => {
                let mut tags = text()?.split(',').filter(|tag| !tag.trim().is_empty());
                let add = |message: Complete, tag: &str| {
                    tag.split_once('=').map(|(name, value)| message.tag(name.trim(), value.trim()))
                };
                tags.try_fold(message, add).ok_or_else(|| wrong("a list such as `tenant=acme, feature=search`"))?
            }
            "cache-control" => {
                text()?.to_lowercase().split(',').fold(message, |message, directive| match directive.trim() {
                    "no-store" => message.skip_cache(),
                    "no-cache" | "max-age=0" => message.refresh_cache(),
                    _ => message,
                })
            }
            "authorization" | "x-api-key" | "api-key" => message.credential(identity(headers)),
            #[cfg(feature = "cli")]
            "traceparent" => message.header("traceparent", value).within(callers_trace(text()?)),
            name if wire::headers::is_forwarded(name) => message.header(name, value),
            _ => message,
        };
    }
    Ok(message)
}

/// A span that carries on the caller's trace, if traces are exported.
#[cfg(feature = "cli")]
fn callers_trace(traceparent: &str) -> tracing::Span {
    use opentelemetry::propagation::TextMapPropagator;
    let span = tracing::info_span!(target: crate::telemetry::SPANS, "gateway", otel.kind = "server");
    if !span.is_disabled() {
        let headers = std::collections::HashMap::from([("traceparent".to_owned(), traceparent.to_owned())]);
        let context = opentelemetry_sdk::propagation::TraceContextPropagator::new().extract(&headers);
        let _ = tracing_opentelemetry::OpenTelemetrySpanExt::set_parent(&span, context);
    }
    span
}

fn labelled(provider: &str, attempts: &[Attempt], cached: Option<Cached>) -> HttpResponseBuilder {
    let mut response = HttpResponse::Ok();
    response.insert_header((PROVIDER, provider)).insert_header((ATTEMPTS, attempts.len()));
    if let Some(attempt) = attempts.last().filter(|attempt| !attempt.left_out.is_empty()) {
        let names = attempt.left_out.join(", ").chars().filter(char::is_ascii).take(1024).collect::<String>();
        response.insert_header(("x-understudy-left-out", names));
    }
    label_request_id(&mut response, attempts.last());
    if let Some(cached) = cached {
        response.insert_header(("x-understudy-cache", if cached == Cached::Fresh { "fresh" } else { "stale" }));
    }
    response
}

async fn stream(
    router: &Addr<Router>,
    api: Api,
    keep_alive: Bytes,
    message: Complete,
) -> Result<HttpResponse, HttpError> {
    let mut asked = Box::pin(router.send(message.stream()).map(|delivered| delivered?));
    let Ok(begun) = timeout(keep_alive::INTERVAL, &mut asked).await else {
        // The status can no longer wait for the outcome, so an error will have to be an event.
        let rest = asked.map(move |begun| match begun {
            Ok(stream) => stream.into_sse().left_stream(),
            Err(error) => stream::once(ready(protocol::error_events(api, &error))).right_stream(),
        });
        return Ok(events(
            HttpResponse::Ok(),
            keep_alive.clone(),
            stream::once(ready(keep_alive)).chain(rest.flatten_stream()),
        ));
    };
    let stream = begun?;
    Ok(events(labelled(stream.provider(), stream.attempts(), stream.cached()), keep_alive, stream.into_sse()))
}

fn events(
    mut response: HttpResponseBuilder,
    keep_alive: Bytes,
    events: impl Stream<Item = Bytes> + Unpin + 'static,
) -> HttpResponse {
    response
        .insert_header((header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream")))
        .insert_header((header::CACHE_CONTROL, HeaderValue::from_static("no-cache")))
        // nginx would otherwise hold events back.
        .insert_header((HeaderName::from_static("x-accel-buffering"), HeaderValue::from_static("no")))
        .streaming(KeptAlive::new(events, keep_alive))
}
