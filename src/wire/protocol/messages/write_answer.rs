//! Writes another protocol's answer as a message, or as a message's events.

use bytes::Bytes;
use serde::de::Error;
use serde_json::{Value, json};

use crate::{
    config::ToolIds,
    types::{FinishReason, Usage},
    wire::{
        Answer, Delta,
        json::{Fields, arguments_object, quoted},
        sse, tool_ids,
    },
};

/// Signs reasoning that no Anthropic model wrote, so that it can be taken out before one sees it.
pub(crate) const OUR_SIGNATURE: &str = "understudy";

fn stop_reason(finish: Option<&FinishReason>, has_calls: bool, has_refusal: bool) -> &'static str {
    match finish {
        Some(FinishReason::Length) => "max_tokens",
        Some(FinishReason::ContentFilter) => "refusal",
        _ if has_refusal => "refusal",
        _ if has_calls => "tool_use",
        _ => "end_turn",
    }
}

fn counts(usage: &Usage) -> String {
    let (read, written) = (usage.cached_tokens, usage.cache_write_tokens);
    let (fresh, output) = (usage.input_tokens.saturating_sub(read + written), usage.output_tokens);
    format!(
        r#"{{"input_tokens":{fresh},"cache_read_input_tokens":{read},"cache_creation_input_tokens":{written},"output_tokens":{output}}}"#
    )
}

fn message(id: &str, model: &str, content: &[String], stop_reason: Option<&str>, usage: &Usage) -> String {
    let head = Fields::new().with("id", &quoted(id)).with("type", r#""message""#).with("role", r#""assistant""#);
    let body = head
        .with("model", &quoted(model))
        .with_list("content", content)
        .with("stop_reason", &json!(stop_reason).to_string());
    body.with("stop_sequence", "null").with("usage", &counts(usage)).end()
}

fn tool_use(id: &str, name: &str, input: &str) -> String {
    let id = quoted(&tool_ids::fit(id, ToolIds::WordCharacters));
    Fields::of_type("tool_use").with("id", &id).with("name", &quoted(name)).with("input", input).end()
}

pub(crate) fn reply(answer: &Answer) -> serde_json::Result<Bytes> {
    let mut blocks = Vec::new();
    if !answer.reasoning.is_empty() {
        let thinking = Fields::of_type("thinking").with("thinking", &quoted(&answer.reasoning));
        blocks.push(thinking.with("signature", &quoted(OUR_SIGNATURE)).end());
    }
    if !(answer.text.is_empty() && answer.refusal.is_empty()) {
        blocks.push(Fields::of_type("text").with("text", &quoted(&[&*answer.text, &answer.refusal].concat())).end());
    }
    for call in &answer.tool_calls {
        // A call that the output cap cut short has no input to give, and the stop reason says so.
        let input = arguments_object(&call.arguments).or((answer.finish == Some(FinishReason::Length)).then_some("{}"));
        let input = input.ok_or_else(|| serde_json::Error::custom("a tool call's arguments are not a JSON object"))?;
        blocks.push(tool_use(&call.id, &call.name, input));
    }
    let stop = stop_reason(answer.finish.as_ref(), !answer.tool_calls.is_empty(), !answer.refusal.is_empty());
    Ok(message(&answer.id, &answer.model, &blocks, Some(stop), &answer.usage.unwrap_or_default()).into())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Open {
    Thinking,
    Text,
    Tool,
}

#[derive(Debug, Default)]
pub(crate) struct Encoder {
    open: Option<Open>,
    blocks: usize,
    /// The block of each tool call.
    calls: Vec<usize>,
    has_started: bool,
    has_refusal: bool,
    finish: Option<FinishReason>,
    usage: Usage,
}

fn event(out: &mut Vec<u8>, kind: &str, fields: impl FnOnce(Fields) -> Fields) {
    sse::write(out, kind, [&*fields(Fields::of_type(kind)).end()]);
}

fn change(out: &mut Vec<u8>, block: usize, kind: &str, field: &str, text: &str) {
    let delta = [r#","delta":{"type":""#, kind, r#"",""#, field, r#"":"#, &quoted(text), "}}"];
    let opening = [r#"{"type":"content_block_delta","index":"#, &block.to_string()];
    sse::write(out, "content_block_delta", opening.into_iter().chain(delta));
}

impl Encoder {
    pub fn encode(&mut self, delta: Delta, out: &mut Vec<u8>) {
        self.has_refusal |= matches!(delta, Delta::Refusal(_));
        match delta {
            Delta::Start { id, model } => self.start(&id, &model, out),
            Delta::Reasoning(text) => {
                let block = self.block(Open::Thinking, r#"{"type":"thinking","thinking":"","signature":""}"#, out);
                change(out, block, "thinking_delta", "thinking", &text);
            }
            Delta::Text(text) | Delta::Refusal(text) => {
                let block = self.block(Open::Text, r#"{"type":"text","text":""}"#, out);
                change(out, block, "text_delta", "text", &text);
            }
            Delta::Tool { index, call } => {
                if index >= self.calls.len() {
                    let block = self.block(Open::Tool, &tool_use(&call.id, &call.name, "{}"), out);
                    self.calls.push(block);
                }
                if let Some(block) = self.calls.get(index).filter(|_| !call.arguments.is_empty()) {
                    change(out, *block, "input_json_delta", "partial_json", &call.arguments);
                }
            }
            // These wait for the end, where the protocol wants both in one event.
            Delta::Finish(reason) => self.finish = Some(reason),
            Delta::Usage(usage) => self.usage = usage,
        }
    }

    pub fn end(&mut self, out: &mut Vec<u8>) {
        self.start("", "", out);
        self.close_block(out);
        let stop = stop_reason(self.finish.as_ref(), !self.calls.is_empty(), self.has_refusal);
        let delta: Value = json!({"stop_reason": stop, "stop_sequence": null});
        event(out, "message_delta", |fields| {
            fields.with("delta", &delta.to_string()).with("usage", &counts(&self.usage))
        });
        event(out, "message_stop", |fields| fields);
    }

    fn start(&mut self, id: &str, model: &str, out: &mut Vec<u8>) {
        if !std::mem::replace(&mut self.has_started, true) {
            event(out, "message_start", |fields| fields.with("message", &message(id, model, &[], None, &self.usage)));
        }
    }

    /// The index of the open block, which is a new one unless the last is of this kind and can go on.
    fn block(&mut self, kind: Open, empty: &str, out: &mut Vec<u8>) -> usize {
        if self.open != Some(kind) || kind == Open::Tool {
            self.close_block(out);
            event(out, "content_block_start", |fields| {
                fields.with("index", &self.blocks.to_string()).with("content_block", empty)
            });
            (self.open, self.blocks) = (Some(kind), self.blocks + 1);
        }
        self.blocks - 1
    }

    fn close_block(&mut self, out: &mut Vec<u8>) {
        let Some(kind) = self.open.take() else { return };
        if kind == Open::Thinking {
            change(out, self.blocks - 1, "signature_delta", "signature", OUR_SIGNATURE);
        }
        event(out, "content_block_stop", |fields| fields.with("index", &(self.blocks - 1).to_string()));
    }
}
