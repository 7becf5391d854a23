//! Errors in the caller's protocol, with the codes and phrases that its clients act on.

use bytes::Bytes;
use serde_json::{Value, json};

use crate::{
    types::{Api, Error, ErrorClass, Failure},
    wire::{json::to_json, sse},
};

/// Codex and the OpenAI SDKs know a full context by this code.
const CONTEXT_CODE: &str = "context_length_exceeded";
/// Claude Code compacts on the first of these phrases, and lowers its cap on the second.
const CONTEXT_PHRASES: [&str; 2] = ["prompt is too long", "exceed context limit"];

/// An error in the form that `api`'s clients expect.
pub(crate) fn error(api: Api, message: &str, code: &str, status: u16) -> Value {
    let kind = match (api, status) {
        (_, 401) => "authentication_error",
        (_, 429) => "rate_limit_error",
        (Api::Messages, 403) => "permission_error",
        (Api::Messages, 404) => "not_found_error",
        (Api::Messages, 413) => "request_too_large",
        (Api::Messages, 504) => "timeout_error",
        (Api::Messages, 500..) => "api_error",
        (_, 500..) => "server_error",
        _ => "invalid_request_error",
    };
    match api {
        Api::Messages => {
            json!({"type": "error", "error": {"type": kind, "message": message, "details": {"error_code": code}}})
        }
        _ => json!({"error": {"message": message, "type": kind, "param": null, "code": code}}),
    }
}

/// A provider's rejection as a body for a caller of `api`. It stays as it came if that caller's clients can act on it.
pub(crate) fn rejection_body(api: Api, providers_api: Api, failure: &Failure) -> Bytes {
    let own = failure.body.as_ref().filter(|_| api == providers_api);
    let tree: Value = own.map_or_default(|body| serde_json::from_slice(body).unwrap_or_default());
    let mut is_usable = tree["error"]["message"].is_string() && tree["type"] != "response.failed";
    let mut message = failure.said.clone().unwrap_or_else(|| failure.what.to_string());
    let mut code = failure.code.as_deref().unwrap_or(failure.verdict.as_str());
    if failure.class == Some(ErrorClass::ContextOverflow) {
        code = CONTEXT_CODE;
        if api != Api::Messages {
            is_usable &= tree["error"]["code"] == CONTEXT_CODE;
        } else if !CONTEXT_PHRASES.iter().any(|phrase| message.contains(phrase)) {
            is_usable = false;
            message = format!("{}: {message}", CONTEXT_PHRASES[0]);
        }
    }
    match own.filter(|_| is_usable) {
        Some(body) => body.clone(),
        None => to_json(&error(api, &message, code, failure.status.unwrap_or(400))),
    }
}

/// A request's error as JSON: the provider's own for a rejection, or else ours.
fn error_value(api: Api, failure: &Error) -> Value {
    let providers = failure.provider_body().and_then(|body| serde_json::from_slice::<Value>(body).ok());
    providers
        .filter(|body| body["error"].is_object())
        .unwrap_or_else(|| error(api, &failure.to_string(), failure.kind().as_str(), failure.http_status()))
}

/// A request's error as a whole body. Ours lists every attempt.
#[cfg(any(feature = "gateway", feature = "redis"))]
pub(crate) fn error_body(api: Api, failure: &Error) -> Bytes {
    failure.provider_body().cloned().unwrap_or_else(|| {
        let mut body = error_value(api, failure);
        body["error"]["attempts"] = json!(failure.attempts());
        to_json(&body)
    })
}

/// A request's error as the end of a stream, which makes clients raise it.
pub(crate) fn error_events(api: Api, failure: &Error) -> Bytes {
    let mut data = error_value(api, failure);
    let mut out = Vec::new();
    let mut write = |name: &str, data: &Value| sse::write(&mut out, name, |out| out.raw(&data.to_string()));
    match api {
        Api::Chat | Api::Embeddings => write("", &data),
        Api::Messages => write("error", &data),
        Api::Responses => {
            let error = data["error"].clone();
            // The specification has these fields at the top, and the SDKs look for `error`.
            data["type"] = json!("error");
            data["code"] = error["code"].clone();
            data["message"] = error["message"].clone();
            write("error", &data);
            // Codex reads only this one.
            let response = json!({"object": "response", "status": "failed", "output": [], "error": error});
            write("response.failed", &json!({"type": "response.failed", "response": response}));
        }
    }
    out.into()
}
