//! The same few operations for every API, so that the rest of the program need not know one from another.

mod answer;
pub(crate) mod chat;
mod decoder;
pub(super) mod messages;
mod responses;
mod usage;

use bytes::Bytes;
use serde::{Deserialize, de::Error};
use serde_json::{Value, json};

pub(crate) use self::{
    answer::{Answer, Delta, Slots, Summary},
    decoder::Decoder,
    usage::Billing,
};
use super::{
    json::{Raw, parse, to_json},
    sse,
};
use crate::{config::Preset, types::Api};

pub(crate) const PROBE_TEXT: &str = "Health check: say OK";

/// The smallest real call, and the API that it is written in.
pub(crate) fn probe(api: Api, model: &str, preset: &Preset) -> (Api, Bytes) {
    let (api, rest) = match api {
        Api::Embeddings => (api, format!(r#""input":"{PROBE_TEXT}""#)),
        Api::Responses => (api, format!(r#""input":"{PROBE_TEXT}","max_output_tokens":16,"store":false"#)),
        Api::Chat | Api::Messages => {
            (Api::Chat, format!(r#""messages":[{{"role":"user","content":"{PROBE_TEXT}"}}],{}"#, preset.probe))
        }
    };
    (api, format!(r#"{{"model":{},{rest}}}"#, json!(model)).into())
}

pub(crate) fn summarize(api: Api, data: &[u8]) -> serde_json::Result<Summary<'_>> {
    match api {
        // Other protocols have no such marker, but servers that imitate them send it all the same.
        _ if data.trim_ascii() == b"[DONE]" => Ok(Summary { is_end: api == Api::Chat, ..Summary::default() }),
        Api::Chat => chat::summarize(data),
        Api::Messages => messages::summarize(data),
        Api::Responses => responses::summarize(data),
        Api::Embeddings => {
            #[derive(Deserialize)]
            #[serde(bound = "'de: 'a")]
            struct Vectors<'a> {
                data: Option<Vec<serde::de::IgnoredAny>>,
                usage: Raw<'a>,
                error: Raw<'a>,
            }
            let Vectors { data, usage, error } = parse(data)?;
            let is_reply = data.is_some_and(|vectors| !vectors.is_empty());
            Ok(Summary { is_reply, is_error: error.is_some(), billing: Billing::read(usage), ..Summary::default() })
        }
    }
}

/// Writes steps as a stream, in one of the two APIs that can stand in for each other.
#[derive(Debug)]
pub(crate) enum Encoder {
    Chat(chat::Encoder),
    Messages(messages::Encoder),
}

impl Encoder {
    pub fn new(api: Api, unix_time: u64, shows_usage: bool) -> serde_json::Result<Self> {
        match api {
            Api::Chat => Ok(Self::Chat(chat::Encoder::new(unix_time, shows_usage))),
            Api::Messages => Ok(Self::Messages(Default::default())),
            Api::Embeddings | Api::Responses => Err(serde_json::Error::custom("it is not a stream")),
        }
    }

    pub fn encode(&mut self, delta: Delta, out: &mut Vec<u8>) {
        match self {
            Self::Chat(encoder) => encoder.encode(delta, out),
            Self::Messages(encoder) => encoder.encode(delta, out),
        }
    }

    pub fn end(&mut self, out: &mut Vec<u8>) {
        match self {
            Self::Chat(encoder) => encoder.end(out),
            Self::Messages(encoder) => encoder.end(out),
        }
    }
}

/// An answer as a plain reply.
pub(crate) fn reply(api: Api, answer: &Answer, unix_time: u64) -> serde_json::Result<Bytes> {
    if api == Api::Messages { messages::reply(answer) } else { Ok(chat::reply(answer, unix_time)) }
}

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

/// A request's error as a whole body: the provider's own for a rejection, or else ours with every attempt.
#[cfg(any(feature = "gateway", feature = "redis"))]
pub(crate) fn error_body(api: Api, failure: &crate::types::Error) -> Bytes {
    failure.provider_body().cloned().unwrap_or_else(|| {
        let mut body = error(api, &failure.to_string(), failure.kind().as_str(), failure.http_status());
        body["error"]["attempts"] = json!(failure.attempts());
        to_json(&body)
    })
}

/// An error as a stream's last event, which makes the official SDKs raise it.
pub(crate) fn error_event(api: Api, message: &str, code: &str, status: u16) -> Bytes {
    let (mut data, mut event) = (error(api, message, code, status), Vec::new());
    if api == Api::Responses {
        // The specification has these at the top, and the SDK looks for `error`.
        (data["type"], data["code"], data["message"]) = (json!("error"), json!(code), json!(message));
    }
    sse::write(&mut event, if api == Api::Chat { "" } else { "error" }, [&*data.to_string()]);
    event.into()
}
