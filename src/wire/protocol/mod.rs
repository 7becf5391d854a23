//! The three protocols. Each has a folder with one reader and one writer for requests, and the same for answers.
//!
//! This file dispatches on [`Api`]. `docs/architecture.md` lists the other places that tell protocols apart.

mod answer;
pub(crate) mod chat;
mod decoder;
mod errors;
mod fields;
mod messages;
pub(super) mod responses;
mod usage;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;

use self::fields::*;
pub(crate) use self::{
    answer::{Answer, CallNumbers, CallStart, Delta, Slots, Summary},
    decoder::Decoder,
    errors::*,
    usage::Billing,
};
use super::{
    conversation::Conversation,
    json::{Node, Object, Raw, Writer, parse},
    outgoing::{LeftOut, Profile, Unsupported, unsupported},
};
use crate::{config::Preset, types::Api};

pub(crate) const PROBE_TEXT: &str = "Health check: say OK";

/// The smallest real request, and then the same with no optional field, for a provider that rejects one of them.
pub(crate) fn probes(api: Api, model: &str, preset: &Preset) -> (Api, [Bytes; 2]) {
    let (api, prompt, options) = match api {
        Api::Embeddings => (api, format!(r#""input":"{PROBE_TEXT}""#), ""),
        Api::Responses => (api, format!(r#""input":"{PROBE_TEXT}""#), r#""max_output_tokens":16,"store":false"#),
        Api::Chat | Api::Messages => {
            (Api::Chat, format!(r#""messages":[{{"role":"user","content":"{PROBE_TEXT}"}}]"#), preset.probe)
        }
    };
    let required = format!(r#""model":{},{prompt}"#, json!(model));
    let separator = if options.is_empty() { "" } else { "," };
    (api, [format!("{{{required}{separator}{options}}}").into(), format!("{{{required}}}").into()])
}

pub(super) fn read_request<'a>(
    api: Api,
    body: Node<'a>,
    left_out: &mut LeftOut,
) -> Result<Conversation<'a>, Unsupported> {
    match api {
        Api::Chat => chat::read_request(body, left_out),
        Api::Messages => messages::read_request(body, left_out),
        Api::Responses => responses::read_request(body, left_out),
        Api::Embeddings => unsupported("embeddings in another form"),
    }
}

pub(super) fn write_request(
    conversation: &Conversation,
    target: &Profile,
    left_out: &mut LeftOut,
    out: &mut Writer,
) -> Result<(), Unsupported> {
    match target.api {
        Api::Chat => chat::write_request(conversation, target, out),
        Api::Messages => messages::write_request(conversation, target, left_out, out),
        Api::Responses => responses::write_request(conversation, target, left_out, out),
        Api::Embeddings => unsupported("a conversation as embeddings"),
    }
}

pub(super) fn summarize(api: Api, data: &[u8]) -> serde_json::Result<Summary<'_>> {
    match api {
        // Other protocols have no such marker, but servers that imitate them send it all the same.
        _ if data.trim_ascii() == b"[DONE]" => Ok(Summary { is_end: api == Api::Chat, ..Summary::default() }),
        Api::Chat => chat::summarize(data),
        Api::Messages => messages::summarize(data),
        Api::Responses => responses::summarize(data),
        Api::Embeddings => summarize_embeddings(data),
    }
}

/// What a whole reply says that it used.
pub(crate) fn billing_of(api: Api, reply: &[u8]) -> Option<Billing> {
    summarize(api, reply).ok()?.billing
}

fn summarize_embeddings(data: &[u8]) -> serde_json::Result<Summary<'_>> {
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

/// What writing an answer takes beside its deltas.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AnswerOptions {
    pub unix_time: u64,
    /// A random number, for the ids that Responses needs.
    pub nonce: u128,
    /// A Chat Completions stream ends with its usage.
    pub shows_usage: bool,
    /// The answer is to `/responses/compact`.
    pub is_compaction: bool,
}

/// Writes deltas as a stream.
#[derive(Debug)]
pub(crate) enum Encoder {
    Chat(chat::Encoder),
    Messages(messages::Encoder),
    Responses(responses::Encoder),
}

impl Encoder {
    pub fn new(api: Api, options: AnswerOptions) -> Self {
        match api {
            Api::Chat | Api::Embeddings => Self::Chat(chat::Encoder::new(options)),
            Api::Messages => Self::Messages(messages::Encoder::default()),
            Api::Responses => Self::Responses(responses::Encoder::new(options)),
        }
    }

    /// An encoder that carries on a stream of which the caller has been `sent` the start. `said` is the sum of those
    /// events. What cannot be carried on is closed in `out`. `None` if the stream ends in something that cannot be.
    pub fn resume(api: Api, sent: &[u8], said: &Answer, options: AnswerOptions, out: &mut Vec<u8>) -> Option<Self> {
        let events = super::sse::events(sent).filter(|event| !event.is_keep_alive());
        let mut events = events.filter_map(|event| Object::parse(Bytes::copy_from_slice(&event.data)).ok()).peekable();
        Some(match api {
            _ if events.peek().is_none() => Self::new(api, options),
            Api::Chat | Api::Embeddings => Self::Chat(chat::Encoder::resume(said, options)),
            Api::Messages => Self::Messages(messages::Encoder::resume(events, out)?),
            Api::Responses => Self::Responses(responses::Encoder::resume(events, options, out)?),
        })
    }

    pub fn encode(&mut self, delta: Delta, out: &mut Vec<u8>) {
        match self {
            Self::Chat(encoder) => encoder.encode(delta, out),
            Self::Messages(encoder) => encoder.encode(delta, out),
            Self::Responses(encoder) => encoder.encode(delta, out),
        }
    }

    pub fn end(&mut self, out: &mut Vec<u8>) {
        match self {
            Self::Chat(encoder) => encoder.end(out),
            Self::Messages(encoder) => encoder.end(out),
            Self::Responses(encoder) => encoder.end(out),
        }
    }
}

/// Writes deltas as a plain reply.
pub(crate) fn reply(api: Api, deltas: Vec<Delta>, options: AnswerOptions) -> serde_json::Result<Bytes> {
    match api {
        Api::Chat | Api::Embeddings => Ok(chat::reply(&deltas.into_iter().collect(), &options)),
        Api::Messages => messages::reply(&deltas.into_iter().collect()),
        Api::Responses => Ok(responses::reply(deltas, options)),
    }
}

/// The event that keeps a stream's client waiting. Some count only events, and not comments.
pub(crate) fn keep_alive(api: Api) -> Bytes {
    match api {
        Api::Chat | Api::Embeddings => super::sse::COMMENT,
        Api::Messages => Bytes::from_static(b"event: ping\ndata: {\"type\":\"ping\"}\n\n"),
        Api::Responses => Bytes::from_static(b"event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n"),
    }
}
