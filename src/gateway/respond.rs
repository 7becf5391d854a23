//! Errors, as HTTP in the form that the caller's SDK expects.

use std::{borrow::Cow, time::Duration};

use actix_web::{
    HttpResponse, HttpResponseBuilder,
    http::{
        StatusCode,
        header::{self, HeaderName, HeaderValue},
    },
};

use crate::{
    Attempt, Error, ErrorKind,
    types::Api,
    wire::{self, headers::REQUEST_ID, protocol},
};

pub(super) const JSON: (HeaderName, HeaderValue) = (header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
pub(super) const PROVIDER: HeaderName = HeaderName::from_static("x-understudy-provider");
pub(super) const ATTEMPTS: HeaderName = HeaderName::from_static("x-understudy-attempts");

/// Anthropic's SDK would sleep for any `Retry-After`, however long. OpenAI's gives up beyond this.
const MAX_USEFUL_WAIT: Duration = Duration::from_secs(120);

/// Why a request gets no answer.
pub(super) enum HttpError {
    /// It did not get as far as being a message.
    Refused {
        status: u16,
        code: &'static str,
        message: Cow<'static, str>,
    },
    Failed(Error),
}

impl From<Error> for HttpError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<actix::MailboxError> for HttpError {
    fn from(error: actix::MailboxError) -> Self {
        Self::Failed(error.into())
    }
}

impl HttpError {
    pub fn new(status: u16, code: &'static str, message: impl Into<Cow<'static, str>>) -> Self {
        Self::Refused { status, code, message: message.into() }
    }

    pub fn into_response(self, api: Api) -> HttpResponse {
        match self {
            Self::Refused { status, code, message } => {
                let mut response = with_status(status);
                if status == 401 {
                    response.insert_header((header::WWW_AUTHENTICATE, "Bearer"));
                }
                // Its body may be unread, and reading on would be work for nothing.
                response.force_close().body(wire::to_json(&protocol::error(api, &message, code, status)))
            }
            Self::Failed(error) => failed(api, &error),
        }
    }
}

/// The protocol whose form of error the callers of `path` expect.
pub(super) fn api_of(path: &str) -> Api {
    if path.starts_with("/v1/messages") { Api::Messages } else { Api::Chat }
}

fn with_status(status: u16) -> HttpResponseBuilder {
    let mut response = HttpResponse::build(StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY));
    response.insert_header(JSON).insert_header((header::X_CONTENT_TYPE_OPTIONS, "nosniff"));
    response
}

/// Gives the provider's id for the request, under the names that both vendors' SDKs read.
pub(super) fn label_request_id(response: &mut HttpResponseBuilder, attempt: Option<&Attempt>) {
    if let Some(id) = attempt.and_then(|attempt| HeaderValue::from_str(attempt.request_id.as_ref()?).ok()) {
        response.insert_header((HeaderName::from_static("request-id"), id.clone())).insert_header((REQUEST_ID, id));
    }
}

/// Overrides an SDK's own rule only where that would be wrong. An agent's retries outlast ours, and cost the providers
/// nothing while their breakers are open.
fn should_retry(error: &Error) -> Option<bool> {
    match error.kind() {
        // Another replica may do better.
        ErrorKind::ShuttingDown | ErrorKind::Overloaded => Some(true),
        _ if !error.is_retryable() || error.retry_after() > Some(MAX_USEFUL_WAIT) => Some(false),
        _ => None,
    }
}

fn failed(api: Api, error: &Error) -> HttpResponse {
    let status = error.http_status();
    let kind = error.kind();
    let mut response = with_status(status);
    if let Some(should_retry) = should_retry(error) {
        response.insert_header(("x-should-retry", should_retry.to_string()));
    }
    label_request_id(&mut response, error.source_attempt());
    response.insert_header((ATTEMPTS, error.attempts().len()));
    if let Some(wait) = error
        .retry_after()
        .map(|wait| wait.as_secs_f64().ceil() as u64)
        .or((status >= 503 && error.is_retryable()).then_some(1))
    {
        response.insert_header((header::RETRY_AFTER, wait));
    }
    if let (ErrorKind::Rejected, Some(attempt)) = (kind, error.source_attempt()) {
        response.insert_header((PROVIDER, &*attempt.provider));
    }
    if kind == ErrorKind::ShuttingDown {
        response.force_close();
    }
    response.body(protocol::error_body(api, error))
}
