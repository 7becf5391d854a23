//! Reads a request's body within its bounds of size, time and memory.

use std::time::Duration;

use actix_web::{HttpRequest, http::header, web::Payload};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::time::{Instant, timeout_at};

use super::respond::HttpError;
use crate::store::MemoryBudget;

/// A body has this long, and a second more for each `SLOWEST_RATE` bytes that have come.
const GRACE: Duration = Duration::from_secs(30);
const SLOWEST_RATE: usize = 16 << 10;
/// A stated length is only believed up to this many times the bytes that have come.
const TRUST: usize = 32;

pub(super) async fn read(
    request: &HttpRequest,
    payload: &mut Payload,
    limit: usize,
    budget: &MemoryBudget,
) -> Result<Bytes, HttpError> {
    let stated =
        request.headers().get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
    if stated.is_some_and(|stated| stated > limit) {
        return Err(too_large(limit));
    }
    if request.headers().get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
        return Err(HttpError::new(415, "unsupported_encoding", "send the body without a `Content-Encoding`"));
    }
    let began = Instant::now();
    let mut memory = budget.permit();
    let mut body = Vec::new();
    loop {
        let deadline = began + GRACE + Duration::from_secs((body.len() / SLOWEST_RATE) as u64);
        let chunk = match timeout_at(deadline, payload.next()).await {
            Ok(Some(Ok(chunk))) if body.is_empty() && Some(chunk.len()) == stated => return Ok(chunk),
            Ok(Some(Ok(chunk))) => chunk,
            Ok(None) => return Ok(body.into()),
            Ok(Some(Err(_))) => return Err(broke_off()),
            Err(_) => return Err(HttpError::new(408, "request_timeout", "the body came too slowly")),
        };
        if body.len() + chunk.len() > limit {
            return Err(too_large(limit));
        }
        if !memory.grow(chunk.len()) {
            return Err(MemoryBudget::full().into());
        }
        if let Some(stated) = stated.filter(|_| body.len() + chunk.len() > body.capacity()) {
            body.reserve_exact(stated.min((body.len() + chunk.len()) * TRUST).saturating_sub(body.len()));
        }
        body.extend_from_slice(&chunk);
    }
}

pub(super) fn too_large(limit: usize) -> HttpError {
    HttpError::new(413, "request_too_large", format!("the body is larger than `max_body` ({limit} bytes)"))
}

pub(super) fn broke_off() -> HttpError {
    HttpError::new(400, "invalid_request", "the body broke off")
}
