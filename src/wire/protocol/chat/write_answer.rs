//! Writes an answer as a completion, or as a completion's chunks.

use bytes::Bytes;

use crate::{
    types::{FinishReason, ToolCall, Usage},
    wire::{
        Answer, Delta,
        json::{Fields, quoted},
        sse,
    },
};

fn message(answer: &Answer) -> Fields {
    let calls: Vec<String> = answer.tool_calls.iter().map(|call| tool_call(Fields::new(), call)).collect();
    let content = if answer.text.is_empty() && !calls.is_empty() { "null".into() } else { quoted(&answer.text) };
    Fields::new().with("role", r#""assistant""#).with("content", &content).with_any_list("tool_calls", &calls)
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

fn finish_reason(reason: &FinishReason) -> String {
    quoted(match reason {
        FinishReason::Stop => "stop",
        FinishReason::Length => "length",
        FinishReason::ToolCalls => "tool_calls",
        FinishReason::ContentFilter => "content_filter",
        FinishReason::Other(reason) => reason,
    })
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
pub(crate) fn reply(answer: &Answer, created: u64) -> Bytes {
    let if_any = |text: &str| (!text.is_empty()).then(|| quoted(text));
    let message = message(answer)
        .with_any("reasoning_content", if_any(&answer.reasoning))
        .with_any("refusal", if_any(&answer.refusal));
    let finish = finish_reason(answer.finish.as_ref().unwrap_or(&FinishReason::Stop));
    let choice = Fields::new().with("index", "0").with("message", &message.end()).with("finish_reason", &finish);
    let head = head(&answer.id, r#""chat.completion""#, created, &answer.model);
    head.with_list("choices", &[choice.end()]).with_any("usage", answer.usage.as_ref().map(counts)).end().into()
}

/// Writes steps as the events of one stream.
#[derive(Debug, Default)]
pub(crate) struct Encoder {
    /// How every chunk begins, up to its `choices`.
    opening: String,
    has_started: bool,
    created: u64,
    shows_usage: bool,
    calls: usize,
    usage: Option<Usage>,
}

fn opening(id: &str, created: u64, model: &str) -> String {
    head(id, r#""chat.completion.chunk""#, created, model).up_to("choices")
}

impl Encoder {
    /// `created` is the Unix time.
    pub fn new(created: u64, shows_usage: bool) -> Self {
        Self { opening: opening("", created, ""), created, shows_usage, ..Self::default() }
    }

    /// Goes on with a stream that the caller has seen the start of.
    pub fn resuming(self, id: &str, model: &str) -> Self {
        Self { opening: opening(id, self.created, model), has_started: true, ..self }
    }

    pub fn encode(&mut self, delta: Delta, out: &mut Vec<u8>) {
        let (fields, last_value) = match delta {
            Delta::Start { .. } if self.has_started => return,
            Delta::Start { id, model } => {
                (self.opening, self.has_started) = (opening(&id, self.created, &model), true);
                (r#""role":"assistant","content":"#, quoted(""))
            }
            Delta::Text(text) => (r#""content":"#, quoted(&text)),
            Delta::Reasoning(text) => (r#""reasoning_content":"#, quoted(&text)),
            Delta::Refusal(text) => (r#""refusal":"#, quoted(&text)),
            Delta::Tool { index, call } => (r#""tool_calls":"#, ["[", &self.call(index, &call), "]"].concat()),
            Delta::Finish(reason) => return self.chunk(["", ""], &finish_reason(&reason), out),
            Delta::Usage(usage) => return self.usage = Some(usage),
        };
        self.chunk([fields, &last_value], "null", out);
    }

    pub fn end(&mut self, out: &mut Vec<u8>) {
        if let Some(usage) = self.usage.filter(|_| self.shows_usage) {
            sse::write(out, "", [&self.opening, r#"[],"usage":"#, &counts(&usage), "}"]);
        }
        sse::write(out, "", ["[DONE]"]);
    }

    fn call(&mut self, index: usize, call: &ToolCall) -> String {
        let numbered = Fields::new().with("index", &index.to_string());
        if index < self.calls {
            return numbered.with("function", &Fields::new().with("arguments", &quoted(&call.arguments)).end()).end();
        }
        self.calls = index + 1;
        tool_call(numbered, call)
    }

    fn chunk(&self, [fields, last_value]: [&str; 2], finish: &str, out: &mut Vec<u8>) {
        let choice = [r#"[{"index":0,"delta":{"#, fields, last_value, r#"},"finish_reason":"#, finish, "}]}"];
        sse::write(out, "", [&*self.opening].into_iter().chain(choice));
    }
}
