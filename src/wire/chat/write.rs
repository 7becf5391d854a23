//! Writes what we have to say ourselves: probes, and the events of a stream that we put together.

use bytes::Bytes;
use serde_json::{Value, json};

use crate::{
    types::{FinishReason, ToolCall, Usage},
    wire::{self, Answer, Delta, sse},
};

pub(crate) const PROBE_TEXT: &str = "Health check: say OK";

/// The smallest real call. Sixteen tokens is the lowest cap that reasoning models accept.
pub(crate) fn probe(model: &str) -> Bytes {
    wire::json(&json!({"model": model, "messages": [{"role": "user", "content": PROBE_TEXT}], "max_tokens": 16}))
}

/// An answer as an assistant's turn.
pub(crate) fn turn(answer: &Answer) -> Value {
    let is_only_calls = answer.text.is_empty() && !answer.tool_calls.is_empty();
    let mut turn = json!({"role": "assistant", "content": (!is_only_calls).then_some(&answer.text)});
    if !answer.tool_calls.is_empty() {
        turn["tool_calls"] = answer.tool_calls.iter().map(tool_call).collect();
    }
    turn
}

fn tool_call(call: &ToolCall) -> Value {
    json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
}

/// An answer as a plain reply. `created` is the Unix time.
pub(crate) fn reply(answer: &Answer, created: u64) -> Bytes {
    let mut message = turn(answer);
    for (name, text) in [("reasoning_content", &answer.reasoning), ("refusal", &answer.refusal)] {
        if !text.is_empty() {
            message[name] = json!(text);
        }
    }
    let finish = finish_reason(answer.finish.as_ref().unwrap_or(&FinishReason::Stop));
    wire::json(&json!({
        "id": answer.id,
        "object": "chat.completion",
        "created": created,
        "model": answer.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": answer.usage.as_ref().map(counts),
    }))
}

/// Writes steps as the events of one stream.
#[derive(Debug, Default)]
pub(crate) struct Encoder {
    id: String,
    model: String,
    created: u64,
    shows_usage: bool,
    has_started: bool,
    calls: usize,
    usage: Option<Usage>,
}

impl Encoder {
    /// `created` is the Unix time.
    pub fn new(created: u64, shows_usage: bool) -> Self {
        Self { created, shows_usage, ..Self::default() }
    }

    /// Goes on with a stream that the caller has seen the start of.
    pub fn resuming(self, id: String, model: String) -> Self {
        Self { id, model, has_started: true, ..self }
    }

    pub fn encode(&mut self, delta: Delta, out: &mut Vec<u8>) {
        let (delta, finish) = match delta {
            Delta::Start { .. } if self.has_started => return,
            Delta::Start { id, model } => {
                (self.id, self.model, self.has_started) = (id, model, true);
                (json!({"role": "assistant", "content": ""}), None)
            }
            Delta::Text(text) => (json!({"content": text}), None),
            Delta::Reasoning(text) => (json!({"reasoning_content": text}), None),
            Delta::Refusal(text) => (json!({"refusal": text}), None),
            Delta::Tool { index, call } if index < self.calls => {
                (json!({"tool_calls": [{"index": index, "function": {"arguments": call.arguments}}]}), None)
            }
            Delta::Tool { index, call } => {
                self.calls = index + 1;
                let mut call = tool_call(&call);
                call["index"] = index.into();
                (json!({"tool_calls": [call]}), None)
            }
            Delta::Finish(reason) => (json!({}), Some(finish_reason(&reason).to_owned())),
            Delta::Usage(usage) => return self.usage = Some(usage),
        };
        self.chunk(json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}), out);
    }

    pub fn end(&mut self, out: &mut Vec<u8>) {
        if let Some(usage) = self.usage.filter(|_| self.shows_usage) {
            self.chunk(json!({"choices": [], "usage": counts(&usage)}), out);
        }
        out.extend_from_slice(b"data: [DONE]\n\n");
    }

    fn chunk(&self, mut chunk: Value, out: &mut Vec<u8>) {
        (chunk["id"], chunk["object"]) = (json!(self.id), json!("chat.completion.chunk"));
        (chunk["created"], chunk["model"]) = (json!(self.created), json!(self.model));
        sse::write(out, "", &chunk);
    }
}

fn finish_reason(reason: &FinishReason) -> &str {
    match reason {
        FinishReason::Stop => "stop",
        FinishReason::Length => "length",
        FinishReason::ToolCalls => "tool_calls",
        FinishReason::ContentFilter => "content_filter",
        FinishReason::Other(reason) => reason,
    }
}

fn counts(usage: &Usage) -> Value {
    json!({
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens(),
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    })
}

/// An error as a reply's body, or as a stream's last event.
pub(crate) fn error(message: &str, code: &str, status: u16) -> Value {
    let kind = match status {
        401 => "authentication_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
}
