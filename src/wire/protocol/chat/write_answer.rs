//! Writes an answer as a completion, or as a completion's chunks.

use bytes::Bytes;

use crate::{
    types::{FinishReason, Usage},
    wire::{Answer, Delta, conversation::ToolKind, json::Writer, protocol::AnswerOptions, sse, state::State},
};

fn write_message(answer: &Answer, out: &mut Writer) {
    out.key("role").escaped("assistant");
    if answer.text.is_empty() && !answer.tool_calls.is_empty() {
        out.key("content").raw("null");
    } else {
        out.key("content").text(&answer.text);
    }
    if !answer.tool_calls.is_empty() {
        out.key("tool_calls").array(|out| {
            for (call, kind) in answer.tool_calls.iter().zip(&answer.tool_kinds) {
                out.object(|out| write_call(*kind, &call.id, &call.name, &call.arguments, out));
            }
        });
    }
}

/// A call's `type`, which also names the object that describes it, and the field for its arguments.
fn call_fields(kind: ToolKind) -> (&'static str, &'static str) {
    if kind == ToolKind::Custom { ("custom", "input") } else { ("function", "arguments") }
}

pub(super) fn write_call(kind: ToolKind, id: &str, name: &str, arguments: &str, out: &mut Writer) {
    let (kind, arguments_field) = call_fields(kind);
    out.key("id").text(id);
    out.key("type").escaped(kind);
    out.key(kind).object(|out| {
        out.key("name").text(name);
        out.key(arguments_field).text(arguments);
    });
}

/// Chat Completions has no standard place for a signature. This is OpenRouter's, which many clients send back.
fn write_signature(index: usize, signature: &str, out: &mut Writer) {
    out.typed("reasoning.encrypted", |out| {
        out.key("index").number(index as u64);
        out.key("data").text(signature);
    });
}

fn write_head(id: &str, object: &str, created: u64, model: &str, out: &mut Writer) {
    out.key("id").text(id);
    out.key("object").escaped(object);
    out.key("created").number(created);
    out.key("model").text(model);
}

fn finish_reason(reason: &FinishReason) -> &'static str {
    match reason {
        FinishReason::Stop | FinishReason::Other(_) => "stop",
        FinishReason::Length => "length",
        FinishReason::ToolCalls => "tool_calls",
        FinishReason::ContentFilter => "content_filter",
    }
}

fn write_usage(usage: &Usage, out: &mut Writer) {
    out.key("usage").object(|out| {
        out.key("prompt_tokens").number(usage.input_tokens);
        out.key("completion_tokens").number(usage.output_tokens);
        out.key("total_tokens").number(usage.total_tokens());
        out.key("prompt_tokens_details").object(|out| {
            out.key("cached_tokens").number(usage.cached_tokens);
            out.key("cache_write_tokens").number(usage.cache_write_tokens);
        });
        out.key("completion_tokens_details").object(|out| out.key("reasoning_tokens").number(usage.reasoning_tokens));
    });
}

pub(crate) fn reply(answer: &Answer, options: &AnswerOptions) -> Bytes {
    let write_choice = |out: &mut Writer| {
        out.key("index").number(0);
        out.key("message").object(|out| {
            write_message(answer, out);
            for (field, text) in [("reasoning_content", &answer.reasoning), ("refusal", &answer.refusal)] {
                if !text.is_empty() {
                    out.key(field).text(text);
                }
            }
            if answer.signatures().next().is_some() {
                out.key("reasoning_details").array(|out| {
                    answer.signatures().enumerate().for_each(|(index, one)| write_signature(index, one, out));
                });
            }
        });
        out.key("finish_reason").escaped(answer.finish.as_ref().map_or("stop", finish_reason));
    };
    let completion = Writer::to_string(|out| {
        out.object(|out| {
            write_head(&answer.id, "chat.completion", options.unix_time, &answer.model, out);
            out.key("choices").array(|out| out.object(write_choice));
            if let Some(usage) = &answer.usage {
                write_usage(usage, out);
            }
        });
    });
    completion.into()
}

/// Writes deltas as the events of one stream.
#[derive(Debug, Default)]
pub(crate) struct Encoder {
    options: AnswerOptions,
    /// The fields that every chunk begins with, as JSON text.
    head: String,
    has_started: bool,
    tool_kinds: Vec<ToolKind>,
    signatures: usize,
    usage: Option<Usage>,
}

impl Encoder {
    pub fn new(options: AnswerOptions) -> Self {
        let mut encoder = Self { options, ..Self::default() };
        encoder.set_head("", "");
        encoder
    }

    /// Carries on a stream in which `said` has been sent.
    pub fn resume(said: &Answer, options: AnswerOptions) -> Self {
        let mut encoder = Self { options, has_started: true, signatures: said.signatures().count(), ..Self::default() };
        encoder.set_head(&said.id, &said.model);
        encoder
    }

    fn set_head(&mut self, id: &str, model: &str) {
        self.head =
            Writer::to_string(|out| write_head(id, "chat.completion.chunk", self.options.unix_time, model, out));
    }

    pub fn encode(&mut self, delta: Delta, out: &mut Vec<u8>) {
        match delta {
            Delta::Start { id, model } if !self.has_started => {
                self.has_started = true;
                self.set_head(&id, &model);
                self.chunk(None, out, |out| out.raw(r#""role":"assistant","content":"""#));
            }
            Delta::Text(text) => self.chunk(None, out, |out| out.key("content").text(&text)),
            Delta::Reasoning(text) => self.chunk(None, out, |out| out.key("reasoning_content").text(&text)),
            Delta::Refusal(text) => self.chunk(None, out, |out| out.key("refusal").text(&text)),
            Delta::State(State::Signature(signature)) => {
                self.chunk(None, out, |out| {
                    out.key("reasoning_details").array(|out| write_signature(self.signatures, &signature, out));
                });
                self.signatures += 1;
            }
            Delta::Call { index, call } => {
                self.tool_kinds.push(call.kind);
                self.call_chunk(index, out, |out| write_call(call.kind, &call.id, &call.name, "", out));
            }
            Delta::Arguments { index, text } => {
                let (kind, field) = call_fields(self.tool_kinds.get(index).copied().unwrap_or_default());
                self.call_chunk(index, out, |out| out.key(kind).object(|out| out.key(field).text(&text)));
            }
            Delta::Finish(reason) => self.chunk(Some(finish_reason(&reason)), out, |_| {}),
            Delta::Usage(usage) => self.usage = Some(usage),
            Delta::Start { .. } | Delta::State(_) | Delta::Summary(_) => {}
        }
    }

    pub fn end(&mut self, out: &mut Vec<u8>) {
        if let Some(usage) = self.usage.filter(|_| self.options.shows_usage) {
            self.event(out, |out| {
                out.key("choices").raw("[]");
                write_usage(&usage, out);
            });
        }
        sse::write(out, "", |out| out.raw("[DONE]"));
    }

    fn call_chunk(&self, index: usize, out: &mut Vec<u8>, fields: impl FnOnce(&mut Writer)) {
        self.chunk(None, out, |out| {
            out.key("tool_calls").array(|out| {
                out.object(|out| {
                    out.key("index").number(index as u64);
                    fields(out);
                });
            });
        });
    }

    fn chunk(&self, finish: Option<&str>, out: &mut Vec<u8>, delta: impl FnOnce(&mut Writer)) {
        let write_choice = |out: &mut Writer| {
            out.key("index").raw("0");
            out.key("delta").object(delta);
            match finish {
                Some(reason) => out.key("finish_reason").escaped(reason),
                None => out.key("finish_reason").raw("null"),
            }
        };
        self.event(out, |out| out.key("choices").array(|out| out.object(write_choice)));
    }

    fn event(&self, out: &mut Vec<u8>, fields: impl FnOnce(&mut Writer)) {
        sse::write(out, "", |out| {
            out.object(|out| {
                out.raw(&self.head);
                fields(out);
            });
        });
    }
}
