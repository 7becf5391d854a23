//! Writes an answer as a message, or as a message's events.

use bytes::Bytes;
use serde::de::Error;

use crate::{
    types::{FinishReason, Usage},
    wire::{
        Answer, Delta,
        json::{Object, Writer, arguments_object},
        sse,
        state::{NO_ISSUER, State},
    },
};

fn stop_reason(finish: Option<&FinishReason>) -> &'static str {
    match finish {
        Some(FinishReason::Length) => "max_tokens",
        Some(FinishReason::ContentFilter) => "refusal",
        Some(FinishReason::ToolCalls) => "tool_use",
        _ => "end_turn",
    }
}

fn write_usage(usage: &Usage, out: &mut Writer) {
    out.key("usage").object(|out| {
        out.key("input_tokens")
            .number(usage.input_tokens.saturating_sub(usage.cached_tokens + usage.cache_write_tokens));
        out.key("cache_read_input_tokens").number(usage.cached_tokens);
        out.key("cache_creation_input_tokens").number(usage.cache_write_tokens);
        out.key("output_tokens").number(usage.output_tokens);
    });
}

fn write_head(id: &str, model: &str, out: &mut Writer) {
    out.key("id").text(id);
    out.key("role").escaped("assistant");
    out.key("model").text(model);
    out.key("stop_sequence").raw("null");
}

fn write_thinking(thinking: &str, signature: &str, out: &mut Writer) {
    out.typed("thinking", |out| {
        out.key("thinking").text(thinking);
        out.key("signature").text(signature);
    });
}

fn write_tool_use(id: &str, name: &str, input: &str, out: &mut Writer) {
    out.typed("tool_use", |out| {
        out.key("id").text(id);
        out.key("name").text(name);
        out.key("input").raw(input);
    });
}

pub(crate) fn reply(answer: &Answer) -> serde_json::Result<Bytes> {
    // A call that the output cap cut short has no input to give, and the stop reason says so.
    let if_cut = (answer.finish == Some(FinishReason::Length)).then_some("{}");
    let inputs = answer.tool_calls.iter().map(|call| arguments_object(&call.arguments).or(if_cut));
    let inputs: Vec<_> =
        inputs.collect::<Option<_>>().ok_or_else(|| Error::custom("a tool call's arguments are not a JSON object"))?;
    let write_content = |out: &mut Writer| {
        let mut signatures = answer.signatures();
        if !answer.reasoning.is_empty() {
            write_thinking(&answer.reasoning, signatures.next().unwrap_or(NO_ISSUER), out);
        }
        signatures.for_each(|signature| write_thinking("", signature, out));
        if !(answer.text.is_empty() && answer.refusal.is_empty()) {
            out.typed("text", |out| out.key("text").text(&[&*answer.text, &answer.refusal].concat()));
        }
        for (call, input) in answer.tool_calls.iter().zip(inputs) {
            write_tool_use(&call.id, &call.name, input, out);
        }
    };
    let stop = if answer.refusal.is_empty() { stop_reason(answer.finish.as_ref()) } else { "refusal" };
    let message = Writer::to_string(|out| {
        out.typed("message", |out| {
            write_head(&answer.id, &answer.model, out);
            out.key("content").array(write_content);
            out.key("stop_reason").escaped(stop);
            write_usage(&answer.usage.unwrap_or_default(), out);
        });
    });
    Ok(message.into())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Block {
    Thinking,
    Text,
    /// A tool call, or thinking that has its signature.
    Other,
}

/// Writes deltas as the events of one stream. A call's arguments must follow it with nothing between.
#[derive(Debug, Default)]
pub(crate) struct Encoder {
    open: Option<Block>,
    /// The index of the open block, or of the next.
    index: u64,
    has_started: bool,
    has_refusal: bool,
    finish: Option<FinishReason>,
    usage: Usage,
}

impl Encoder {
    /// Carries on after `events`. Thinking that was cut off is closed, since no provider can sign it.
    pub fn resume(events: impl Iterator<Item = Object>, out: &mut Vec<u8>) -> Option<Self> {
        let mut encoder = Self::default();
        let mut can_close = true;
        for event in events {
            let kind_of = |name| event.child(name).and_then(|child| child.get::<String>("type")).unwrap_or_default();
            match event.get("type") {
                Some("message_start") => encoder.has_started = true,
                Some("content_block_start") => {
                    let kind = kind_of("content_block");
                    can_close = matches!(&*kind, "text" | "thinking" | "redacted_thinking");
                    encoder.index = event.get::<u32>("index")?.into();
                    encoder.open = Some(match &*kind {
                        "text" => Block::Text,
                        "thinking" => Block::Thinking,
                        _ => Block::Other,
                    });
                }
                Some("content_block_delta") if kind_of("delta") == "signature_delta" => {
                    encoder.open = Some(Block::Other)
                }
                Some("content_block_stop") => {
                    can_close = true;
                    encoder.open = None;
                    encoder.index += 1;
                }
                _ => {}
            }
        }
        if encoder.open != Some(Block::Text) {
            encoder.close_block(NO_ISSUER, out);
        }
        can_close.then_some(encoder)
    }

    pub fn encode(&mut self, delta: Delta, out: &mut Vec<u8>) {
        self.has_refusal |= matches!(delta, Delta::Refusal(_));
        match delta {
            Delta::Start { id, model } => self.start(&id, &model, out),
            Delta::Reasoning(text) => {
                self.open_thinking(out);
                self.write_delta("thinking_delta", "thinking", &text, out);
            }
            Delta::State(State::Signature(signature)) => {
                self.open_thinking(out);
                self.close_block(&signature, out);
            }
            Delta::Text(text) | Delta::Refusal(text) => {
                if self.open != Some(Block::Text) {
                    self.open_block(Block::Text, out, |out| out.raw(r#"{"type":"text","text":""}"#));
                }
                self.write_delta("text_delta", "text", &text, out);
            }
            Delta::Call { call, .. } => {
                self.open_block(Block::Other, out, |out| write_tool_use(&call.id, &call.name, "{}", out));
            }
            Delta::Arguments { text, .. } => self.write_delta("input_json_delta", "partial_json", &text, out),
            // These wait for the end, where the protocol wants both in one event.
            Delta::Finish(reason) => self.finish = Some(reason),
            Delta::Usage(usage) => self.usage = usage,
            Delta::State(_) | Delta::Summary(_) => {}
        }
    }

    pub fn end(&mut self, out: &mut Vec<u8>) {
        self.start("", "", out);
        self.close_block(NO_ISSUER, out);
        let stop = if self.has_refusal { "refusal" } else { stop_reason(self.finish.as_ref()) };
        sse::write_typed(out, "message_delta", |out| {
            out.key("delta").object(|out| {
                out.key("stop_reason").escaped(stop);
                out.key("stop_sequence").raw("null");
            });
            write_usage(&self.usage, out);
        });
        sse::write_typed(out, "message_stop", |_| {});
    }

    fn start(&mut self, id: &str, model: &str, out: &mut Vec<u8>) {
        if self.has_started {
            return;
        }
        self.has_started = true;
        sse::write_typed(out, "message_start", |out| {
            out.key("message").typed("message", |out| {
                write_head(id, model, out);
                out.key("content").raw("[]");
                out.key("stop_reason").raw("null");
                write_usage(&self.usage, out);
            });
        });
    }

    fn open_thinking(&mut self, out: &mut Vec<u8>) {
        if self.open != Some(Block::Thinking) {
            self.open_block(Block::Thinking, out, |out| write_thinking("", "", out));
        }
    }

    fn open_block(&mut self, block: Block, out: &mut Vec<u8>, write_empty: impl FnOnce(&mut Writer)) {
        self.start("", "", out);
        self.close_block(NO_ISSUER, out);
        self.open = Some(block);
        sse::write_typed(out, "content_block_start", |out| {
            out.key("index").number(self.index);
            write_empty(out.key("content_block"));
        });
    }

    fn write_delta(&self, kind: &str, field: &str, text: &str, out: &mut Vec<u8>) {
        sse::write_typed(out, "content_block_delta", |out| {
            out.key("index").number(self.index);
            out.key("delta").typed(kind, |out| out.key(field).text(text));
        });
    }

    /// Ends the open block, with `signature` if it is thinking.
    fn close_block(&mut self, signature: &str, out: &mut Vec<u8>) {
        let Some(block) = self.open.take() else { return };
        if block == Block::Thinking {
            self.write_delta("signature_delta", "signature", signature, out);
        }
        sse::write_typed(out, "content_block_stop", |out| out.key("index").number(self.index));
        self.index += 1;
    }
}
