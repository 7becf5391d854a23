//! The ways in which a fake provider can answer, or fail to.

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use serde_json::{Value, json};

use super::Received;
use crate::{
    types::{Api, FinishReason, ToolCall, Usage},
    wire::{
        self, AnswerOptions, Delta, Object, State,
        protocol::{self, CallStart, Encoder},
    },
};

/// What a [`FakeProvider`](super::FakeProvider) does with one request.
#[derive(Clone, Debug, Default)]
pub struct Behaviour {
    content: Content,
    reasoning: Option<String>,
    /// They follow the text.
    tool_calls: Vec<ToolCall>,
    headers: Vec<(String, String)>,
    usage: Option<Usage>,
    pub(super) delay: Duration,
    pub(super) pace: Duration,
    pub(super) is_byte_by_byte: bool,
    /// How it breaks off, and after how many words or events.
    break_off: Option<(usize, AfterBody)>,
}

#[derive(Clone, Debug, Default)]
enum Content {
    #[default]
    Greeting,
    Text(String),
    Body(u16, Bytes),
    Events(Vec<Bytes>),
    Wire(Vec<Bytes>, AfterBody),
}

/// What follows the last byte written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum AfterBody {
    KeepAlive,
    Close,
    Hang,
}

impl Behaviour {
    /// The signature of all [`reasoning`](Self::reasoning).
    pub const SIGNATURE: &str = "c2lnbmVkIGJ5IGEgZmFrZQ";

    fn of(content: Content) -> Self {
        Self { content, ..Self::default() }
    }

    /// Answers "Hello from NAME".
    pub fn healthy() -> Self {
        Self::default()
    }

    /// Answers with this text: whole, or word by word if a stream is asked for.
    pub fn answer(text: impl Into<String>) -> Self {
        Self::of(Content::Text(text.into()))
    }

    /// Answers with a call to the function `name`.
    pub fn tool_call(name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self::answer("").and_tool_call(name, arguments)
    }

    /// Adds a call to the function `name`, after the text and beside any other call.
    pub fn and_tool_call(mut self, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        let id = format!("call_{}", self.tool_calls.len() + 1);
        self.tool_calls.push(ToolCall { id, name: name.into(), arguments: arguments.into() });
        self
    }

    /// Reasons with this text first, and signs that with [`SIGNATURE`](Self::SIGNATURE) in the protocol's place for it.
    pub fn reasoning(self, text: impl Into<String>) -> Self {
        Self { reasoning: Some(text.into()), ..self }
    }

    /// Answers with this status and an error in OpenAI's form.
    pub fn error(status: u16, message: &str) -> Self {
        Self::body(
            status,
            wire::to_json(&json!({"error": {"message": message, "type": null, "param": null, "code": null}})),
        )
    }

    /// Answers 429 with this `Retry-After`.
    pub fn throttle(retry_after: Duration) -> Self {
        Self::error(429, "rate limit reached").header("retry-after-ms", retry_after.as_millis().to_string())
    }

    /// Answers with this status and these very bytes, as JSON unless a `content-type` header says otherwise.
    pub fn body(status: u16, body: impl Into<Bytes>) -> Self {
        Self::of(Content::Body(status, body.into()))
    }

    /// Answers with an event stream made of these chunks.
    pub fn events(chunks: impl IntoIterator<Item = impl Into<Bytes>>) -> Self {
        Self::of(Content::Events(chunks.into_iter().map(Into::into).collect()))
    }

    /// Writes these pieces to the socket as they are, status line and all.
    pub fn wire(pieces: impl IntoIterator<Item = impl Into<Bytes>>) -> Self {
        Self::of(Content::Wire(pieces.into_iter().map(Into::into).collect(), AfterBody::KeepAlive))
    }

    /// Takes the request and says nothing, for ever.
    pub fn hang() -> Self {
        Self::of(Content::Wire(Vec::new(), AfterBody::Hang))
    }

    /// Takes the request and closes the connection.
    pub fn disconnect() -> Self {
        Self::of(Content::Wire(Vec::new(), AfterBody::Close))
    }

    /// Adds a response header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into().to_lowercase(), value.into()));
        self
    }

    /// Reports this usage, in place of a token for four bytes in and for each word out.
    pub fn usage(self, input_tokens: u64, output_tokens: u64) -> Self {
        Self { usage: Some(Usage::new(input_tokens, output_tokens)), ..self }
    }

    /// Waits this long before the first byte.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Waits this long between events.
    pub fn pace(self, pace: Duration) -> Self {
        Self { pace, ..self }
    }

    /// Writes one byte at a time.
    pub fn byte_by_byte(self) -> Self {
        Self { is_byte_by_byte: true, ..self }
    }

    /// Closes the connection after this many words, chunks or pieces. A plain reply is cut in half.
    pub fn cut_after(self, count: usize) -> Self {
        Self { break_off: Some((count, AfterBody::Close)), ..self }
    }

    /// Falls silent after this many words, chunks or pieces. A plain reply stops halfway.
    pub fn hang_after(self, count: usize) -> Self {
        Self { break_off: Some((count, AfterBody::Hang)), ..self }
    }

    /// The writes that answer `request`.
    pub(super) fn render(&self, request: &Received, greeting: &str) -> (Vec<Bytes>, AfterBody) {
        match &self.content {
            Content::Wire(pieces, ending) => self.broken_off(pieces.clone(), 0, *ending),
            Content::Body(status, body) => self.plain(*status, body.clone()),
            Content::Events(chunks) => self.stream(chunks.clone(), 0),
            _ if request.is_ping() => self.plain(200, r#"{"object":"list","data":[]}"#.into()),
            _ if request.path.contains(Api::Embeddings.path()) => self.plain(200, embeddings(request)),
            Content::Greeting => self.completion(request, greeting),
            Content::Text(text) => self.completion(request, text),
        }
    }

    /// The reasoning, the words of `text`, and each tool call with its arguments in two halves.
    fn deltas(&self, text: &str) -> Vec<Delta> {
        let mut deltas = Vec::new();
        if let Some(reasoning) = &self.reasoning {
            deltas.push(Delta::Reasoning(reasoning.clone()));
            deltas.push(Delta::State(State::Signature(Self::SIGNATURE.into())));
        }
        deltas.extend(text.split_inclusive(' ').map(|word| Delta::Text(word.into())));
        for (index, call) in self.tool_calls.iter().enumerate() {
            let (first, second) = call.arguments.split_at(call.arguments.floor_char_boundary(call.arguments.len() / 2));
            deltas.push(Delta::Call { index, call: CallStart::function(call.id.clone(), call.name.clone()) });
            deltas.extend([first, second].map(|half| Delta::Arguments { index, text: half.into() }));
        }
        deltas
    }

    fn completion(&self, request: &Received, text: &str) -> (Vec<Bytes>, AfterBody) {
        let content = self.deltas(text);
        let finish = if self.tool_calls.is_empty() { FinishReason::Stop } else { FinishReason::ToolCalls };
        let asked = Object::parse(request.body.clone()).unwrap_or_default();
        let usage = self.usage.unwrap_or(Usage::new(request.body.len() as u64 / 4, content.len() as u64));
        let start = Delta::Start { id: "fake-1".into(), model: asked.get("model").unwrap_or_default() };
        let deltas = [start].into_iter().chain(content).chain([Delta::Finish(finish), Delta::Usage(usage)]);
        let api = [Api::Messages, Api::Responses]
            .into_iter()
            .find(|api| request.path.contains(api.path()))
            .unwrap_or_default();
        let shows_usage = asked.get::<Value>("stream_options").is_some_and(|options| options["include_usage"] == true);
        let options = AnswerOptions { unix_time: 1, nonce: rand::random(), shows_usage, is_compaction: false };
        if asked.get("stream") != Some(true) {
            return self.plain(200, protocol::reply(api, deltas.collect(), options).unwrap_or_default());
        }
        let mut encoder = Encoder::new(api, options);
        let mut events: Vec<Vec<u8>> = Vec::new();
        for delta in deltas {
            encoder.encode(delta, events.push_mut(Vec::new()));
        }
        encoder.end(events.push_mut(Vec::new()));
        self.stream(events.into_iter().filter(|event| !event.is_empty()).map(Bytes::from).collect(), 1)
    }

    fn head(&self, status: u16, kind: &str, framing: &str) -> String {
        let own: String = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let kind = if own.contains("content-type:") { String::new() } else { format!("content-type: {kind}\r\n") };
        format!("HTTP/1.1 {status} Fake\r\n{kind}{own}{framing}\r\n\r\n")
    }

    fn plain(&self, status: u16, body: Bytes) -> (Vec<Bytes>, AfterBody) {
        let head = self.head(status, "application/json", &format!("content-length: {}", body.len()));
        let (sent, ending) =
            self.break_off.map_or((body.len(), AfterBody::KeepAlive), |(_, ending)| (body.len() / 2, ending));
        (vec![[head.as_bytes(), &body[..sent]].concat().into()], ending)
    }

    /// The first `opening` events hold no words.
    fn stream(&self, events: Vec<Bytes>, opening: usize) -> (Vec<Bytes>, AfterBody) {
        let chunk = |data: &[u8]| Bytes::from([format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat());
        let head = Bytes::from(self.head(200, "text/event-stream", "transfer-encoding: chunked"));
        let writes = [head].into_iter().chain(events.iter().map(|event| chunk(event))).chain([chunk(b"")]);
        self.broken_off(writes.collect(), 1 + opening, AfterBody::KeepAlive)
    }

    fn broken_off(&self, mut writes: Vec<Bytes>, uncounted: usize, ending: AfterBody) -> (Vec<Bytes>, AfterBody) {
        let Some((count, ending)) = self.break_off else { return (writes, ending) };
        writes.truncate(uncounted.saturating_add(count));
        (writes, ending)
    }
}

/// A vector for each input, which depends on that input alone.
fn embeddings(request: &Received) -> Bytes {
    let asked = request.json();
    let inputs = asked["input"].as_array().map_or(std::slice::from_ref(&asked["input"]), Vec::as_slice);
    let vector = |(index, input): (usize, &Value)| {
        let hash = digest(&SHA256, input.to_string().as_bytes());
        let embedding: Vec<_> = hash.as_ref()[..8].iter().map(|byte| f64::from(*byte) / 128.0 - 1.0).collect();
        json!({"object": "embedding", "index": index, "embedding": embedding})
    };
    let data: Vec<_> = inputs.iter().enumerate().map(vector).collect();
    let tokens = request.body.len() / 4;
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    wire::to_json(&json!({"object": "list", "model": asked["model"], "data": data, "usage": usage}))
}
