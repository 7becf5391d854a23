//! Writes an answer as a completion, or as a completion's chunks.

use bytes::Bytes;

use crate::{
    types::{FinishReason, ToolCall, Usage},
    wire::{
        Answer, Delta,
        json_text::{Fields, list, quoted},
        sse,
    },
};

fn message(answer: &Answer) -> Fields {
    let calls: Vec<String> = answer.tool_calls.iter().map(|call| tool_call(Fields::new(), call)).collect();
    let content = if answer.text.is_empty() && !calls.is_empty() { "null".into() } else { quoted(&answer.text) };
    Fields::new()
        .with("role", r#""assistant""#)
        .with("content", &content)
        .with_any("tool_calls", (!calls.is_empty()).then(|| list(&calls)))
}

/// An answer as an assistant's turn in a later request.
pub(crate) fn turn(answer: &Answer) -> Bytes {
    message(answer).end().into()
}

fn tool_call(fields: Fields, call: &ToolCall) -> String {
    let function = Fields::new().with("name", &quoted(&call.name)).with("arguments", &quoted(&call.arguments));
    fields.with("id", &quoted(&call.id)).with("type", r#""function""#).with("function", &function.end()).end()
}

fn head(id: &str, object: &str, created: u64, model: &str) -> Fields {
    Fields::new()
        .with("id", &quoted(id))
        .with("object", object)
        .with("created", &created.to_string())
        .with("model", &quoted(model))
}

fn choices(field: &str, content: &str, finish: Option<&FinishReason>) -> String {
    let finish = finish.map_or("null".into(), |reason| match reason {
        FinishReason::Stop => quoted("stop"),
        FinishReason::Length => quoted("length"),
        FinishReason::ToolCalls => quoted("tool_calls"),
        FinishReason::ContentFilter => quoted("content_filter"),
        FinishReason::Other(reason) => quoted(reason),
    });
    list(&[Fields::new().with("index", "0").with(field, content).with("finish_reason", &finish).end()])
}

fn counts(usage: &Usage) -> String {
    let Usage { input_tokens, cached_tokens, cache_write_tokens, output_tokens, reasoning_tokens } = usage;
    let of_input = format!(r#"{{"cached_tokens":{cached_tokens},"cache_write_tokens":{cache_write_tokens}}}"#);
    let totals = Fields::new()
        .with("prompt_tokens", &input_tokens.to_string())
        .with("completion_tokens", &output_tokens.to_string());
    let totals =
        totals.with("total_tokens", &usage.total_tokens().to_string()).with("prompt_tokens_details", &of_input);
    totals.with("completion_tokens_details", &format!(r#"{{"reasoning_tokens":{reasoning_tokens}}}"#)).end()
}

/// `created` is the Unix time.
pub(in crate::wire) fn reply(answer: &Answer, created: u64) -> Bytes {
    let if_any = |text: &str| (!text.is_empty()).then(|| quoted(text));
    let message = message(answer)
        .with_any("reasoning_content", if_any(&answer.reasoning))
        .with_any("refusal", if_any(&answer.refusal));
    let choices = choices("message", &message.end(), answer.finish.as_ref().or(Some(&FinishReason::Stop)));
    let head = head(&answer.id, r#""chat.completion""#, created, &answer.model);
    head.with("choices", &choices).with_any("usage", answer.usage.as_ref().map(counts)).end().into()
}

/// Writes steps as the events of one stream.
#[derive(Debug, Default)]
pub(crate) struct Encoder {
    /// The stream's id and model, once it has started.
    names: Option<(String, String)>,
    created: u64,
    shows_usage: bool,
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
        Self { names: Some((id, model)), ..self }
    }

    pub fn encode(&mut self, delta: Delta, out: &mut Vec<u8>) {
        let fields = Fields::new();
        let fields = match delta {
            Delta::Start { .. } if self.names.is_some() => return,
            Delta::Start { id, model } => {
                self.names = Some((id, model));
                fields.with("role", r#""assistant""#).with("content", r#""""#)
            }
            Delta::Text(text) => fields.with("content", &quoted(&text)),
            Delta::Reasoning(text) => fields.with("reasoning_content", &quoted(&text)),
            Delta::Refusal(text) => fields.with("refusal", &quoted(&text)),
            Delta::Tool { index, call } => {
                let (numbered, is_new) = (Fields::new().with("index", &index.to_string()), index >= self.calls);
                self.calls = self.calls.max(index + 1);
                let more = || Fields::new().with("arguments", &quoted(&call.arguments)).end();
                fields.with(
                    "tool_calls",
                    &list(&[if is_new {
                        tool_call(numbered, &call)
                    } else {
                        numbered.with("function", &more()).end()
                    }]),
                )
            }
            Delta::Finish(reason) => return self.chunk(&choices("delta", "{}", Some(&reason)), None, out),
            Delta::Usage(usage) => return self.usage = Some(usage),
        };
        self.chunk(&choices("delta", &fields.end(), None), None, out);
    }

    pub fn end(&mut self, out: &mut Vec<u8>) {
        if self.shows_usage && self.usage.is_some() {
            self.chunk("[]", self.usage.as_ref(), out);
        }
        sse::write(out, "", "[DONE]");
    }

    fn chunk(&self, choices: &str, usage: Option<&Usage>, out: &mut Vec<u8>) {
        let (id, model) = self.names.as_ref().map_or(("", ""), |(id, model)| (id, model));
        let head = head(id, r#""chat.completion.chunk""#, self.created, model);
        sse::write(out, "", &head.with("choices", choices).with_any("usage", usage.map(counts)).end());
    }
}
