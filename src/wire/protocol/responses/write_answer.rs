//! Writes an answer as a response, or as a response's events.

use bytes::Bytes;

use crate::{
    types::{FinishReason, Usage},
    wire::{
        Delta,
        conversation::ToolKind,
        json::{Object, Writer, arguments_object},
        protocol::{AnswerOptions, CallStart},
        sse,
        state::{self, NO_ISSUER, State},
    },
};

pub(crate) fn reply(deltas: Vec<Delta>, options: AnswerOptions) -> Bytes {
    let mut encoder = Encoder::new(options);
    let mut events = Vec::new();
    deltas.into_iter().for_each(|delta| encoder.encode(delta, &mut events));
    encoder.close_item(&mut events);
    Writer::to_string(|out| encoder.write_response(encoder.final_status(), out)).into()
}

#[derive(Debug, PartialEq)]
enum Kind {
    Reasoning {
        encrypted: Option<String>,
    },
    Text,
    Refusal,
    Call(CallStart),
    Compaction,
    /// An item that another provider wrote. The text is its JSON.
    Verbatim,
}

/// One item of the output.
#[derive(Debug)]
struct Item {
    id: String,
    kind: Kind,
    /// Its text, summary or arguments so far.
    text: String,
    /// The event that adds its part has been written.
    has_part: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Added,
    Done,
}

impl Stage {
    fn name(self) -> &'static str {
        if self == Self::Added { "added" } else { "done" }
    }
}

impl Item {
    fn new(id: String, kind: Kind) -> Self {
        Self { id, kind, text: String::new(), has_part: false }
    }

    /// The stem of the events that stream its text, and the field that has the whole text in the last of them.
    fn text_events(&self) -> Option<(&'static str, &'static str)> {
        match &self.kind {
            Kind::Reasoning { .. } => Some(("response.reasoning_summary_text", "text")),
            Kind::Text => Some(("response.output_text", "text")),
            Kind::Refusal => Some(("response.refusal", "refusal")),
            Kind::Call(call) if call.kind == ToolKind::Function => {
                Some(("response.function_call_arguments", "arguments"))
            }
            Kind::Call(call) if call.kind == ToolKind::Custom => Some(("response.custom_tool_call_input", "input")),
            Kind::Call(_) | Kind::Compaction | Kind::Verbatim => None,
        }
    }

    /// For an item whose text is in a part: the stem of that part's events, and the field that numbers it.
    fn part_events(&self) -> Option<(&'static str, &'static str)> {
        match self.kind {
            Kind::Reasoning { .. } => Some(("response.reasoning_summary_part", "summary_index")),
            Kind::Text | Kind::Refusal => Some(("response.content_part", "content_index")),
            Kind::Call(_) | Kind::Compaction | Kind::Verbatim => None,
        }
    }

    fn write_part(&self, out: &mut Writer) {
        match self.kind {
            Kind::Text => out.typed("output_text", |out| {
                out.key("text").text(&self.text);
                out.raw(r#""annotations":[],"logprobs":[]"#);
            }),
            Kind::Refusal => out.typed("refusal", |out| out.key("refusal").text(&self.text)),
            _ => out.typed("summary_text", |out| out.key("text").text(&self.text)),
        }
    }

    fn write(&self, stage: Stage, out: &mut Writer) {
        if self.kind == Kind::Verbatim {
            return out.raw(&self.text);
        }
        let write_parts = |out: &mut Writer| {
            if !self.text.is_empty() {
                self.write_part(out);
            }
        };
        let status = if stage == Stage::Added { "in_progress" } else { "completed" };
        out.object(|out| {
            out.key("id").text(&self.id);
            match &self.kind {
                Kind::Reasoning { encrypted } => {
                    out.key("type").escaped("reasoning");
                    out.key("summary").array(write_parts);
                    if let Some(encrypted) = encrypted {
                        out.key("encrypted_content").text(encrypted);
                    }
                }
                Kind::Text | Kind::Refusal => {
                    out.raw(r#""type":"message","role":"assistant""#);
                    out.key("status").escaped(status);
                    out.key("content").array(write_parts);
                }
                Kind::Call(call) => {
                    write_call(call, &self.text, out);
                    out.key("status").escaped(status);
                }
                Kind::Compaction | Kind::Verbatim => {
                    out.key("type").escaped("compaction");
                    out.key("encrypted_content").text(&state::seal_summary(&self.text));
                }
            }
        });
    }
}

fn write_call(call: &CallStart, arguments: &str, out: &mut Writer) {
    out.key("call_id").text(&call.id);
    let (kind, field) = match call.kind {
        ToolKind::Function => ("function_call", "arguments"),
        ToolKind::Custom => ("custom_tool_call", "input"),
        ToolKind::Search => {
            out.raw(r#""type":"tool_search_call","execution":"client""#);
            // A line break would end the event, and in JSON it is only ever space.
            return out.key("arguments").raw(&arguments_object(arguments).unwrap_or("{}").replace(['\r', '\n'], ""));
        }
    };
    out.key("type").escaped(kind);
    out.key("name").text(&call.name);
    if !call.namespace.is_empty() {
        out.key("namespace").text(&call.namespace);
    }
    out.key(field).text(arguments);
}

/// Writes deltas as the events of one stream. A call's arguments must follow it with nothing between.
#[derive(Debug, Default)]
pub(crate) struct Encoder {
    options: AnswerOptions,
    /// The response's id, if another provider began it.
    resumed_id: Option<String>,
    /// Set once the stream has started.
    model: Option<String>,
    done: Vec<Item>,
    open: Option<Item>,
    sequence_number: u64,
    finish: Option<FinishReason>,
    usage: Usage,
}

impl Encoder {
    pub fn new(options: AnswerOptions) -> Self {
        Self { options, ..Self::default() }
    }

    /// Carries on after `events`. An open item is closed, unless it is a message whose only part is still open.
    pub fn resume(events: impl Iterator<Item = Object>, options: AnswerOptions, out: &mut Vec<u8>) -> Option<Self> {
        let mut encoder = Self::new(options);
        let mut is_text_open = false;
        for event in events {
            encoder.sequence_number =
                event.get::<u32>("sequence_number").map_or(encoder.sequence_number, u64::from) + 1;
            if let Some(response) = event.child("response") {
                encoder.resumed_id = response.get("id");
                encoder.model = Some(response.get("model").unwrap_or_default());
            }
            match (event.get("type").unwrap_or_default(), &mut encoder.open) {
                ("response.output_item.added", None) => {
                    let item = event.child("item")?;
                    let kind = match item.get("type")? {
                        "message" => Kind::Text,
                        "reasoning" => Kind::Reasoning { encrypted: None },
                        _ => Kind::Verbatim,
                    };
                    is_text_open = kind == Kind::Text;
                    encoder.open = Some(Item::new(item.get("id").unwrap_or_default(), kind));
                }
                ("response.output_item.added", Some(_)) => return None,
                ("response.output_item.done", _) => {
                    // A line break would end the event, and in JSON it is only ever space.
                    let text = event.text("item")?.replace(['\r', '\n'], "");
                    encoder.done.push(Item { text, ..Item::new(String::new(), Kind::Verbatim) });
                    encoder.open = None;
                }
                ("response.content_part.added", Some(item)) => item.has_part = true,
                ("response.output_text.done" | "response.content_part.done", _) => is_text_open = false,
                ("response.output_text.delta" | "response.reasoning_summary_text.delta", Some(item)) => {
                    item.text += &event.get::<String>("delta")?;
                }
                _ => {}
            }
        }
        if let Some(item) = encoder.open.as_mut().filter(|_| !is_text_open) {
            if item.kind == Kind::Verbatim {
                return None;
            }
            item.has_part = false;
            encoder.close_item(out);
        }
        Some(encoder)
    }

    pub fn encode(&mut self, delta: Delta, out: &mut Vec<u8>) {
        let reasoning = Kind::Reasoning { encrypted: None };
        match delta {
            Delta::Start { model, .. } => self.start(model, out),
            Delta::Text(text) => self.append_to(Kind::Text, &text, out),
            Delta::Refusal(text) => self.append_to(Kind::Refusal, &text, out),
            Delta::Reasoning(text) => self.append_to(reasoning, &text, out),
            Delta::Summary(text) => self.append_to(Kind::Compaction, &text, out),
            Delta::State(State::Signature(signature)) => {
                self.append_to(reasoning, "", out);
                if let Some(item) = &mut self.open {
                    item.kind = Kind::Reasoning { encrypted: Some(signature) };
                }
                self.close_item(out);
            }
            Delta::Call { call, .. } => self.open_item(Kind::Call(call), out),
            Delta::Arguments { text, .. } => self.append(&text, out),
            Delta::Finish(reason) => self.finish = Some(reason),
            Delta::Usage(usage) => self.usage = usage,
            Delta::State(_) => {}
        }
    }

    pub fn end(&mut self, out: &mut Vec<u8>) {
        self.start(String::new(), out);
        self.close_item(out);
        let status = self.final_status();
        self.lifecycle_event(&format!("response.{status}"), status, out);
    }

    /// No provider knows these ids, and their ending says so.
    fn id(&self, prefix: &str, number: usize) -> String {
        format!("{prefix}_{:032x}{number:x}_{NO_ISSUER}", self.options.nonce)
    }

    fn start(&mut self, model: String, out: &mut Vec<u8>) {
        if self.model.is_none() {
            self.model = Some(model);
            self.lifecycle_event("response.created", "in_progress", out);
            self.lifecycle_event("response.in_progress", "in_progress", out);
        }
    }

    fn open_item(&mut self, kind: Kind, out: &mut Vec<u8>) {
        self.start(String::new(), out);
        self.close_item(out);
        let prefix = match &kind {
            Kind::Reasoning { .. } => "rs",
            Kind::Text | Kind::Refusal => "msg",
            Kind::Call(call) if call.kind == ToolKind::Custom => "ctc",
            Kind::Call(call) if call.kind == ToolKind::Search => "tsc",
            Kind::Call(_) => "fc",
            Kind::Compaction | Kind::Verbatim => "cmp",
        };
        let item = Item::new(self.id(prefix, self.done.len()), kind);
        self.item_event(&item, Stage::Added, out);
        self.open = Some(item);
    }

    fn append_to(&mut self, kind: Kind, text: &str, out: &mut Vec<u8>) {
        if self.open.as_ref().is_none_or(|item| item.kind != kind) {
            self.open_item(kind, out);
        }
        self.append(text, out);
    }

    fn append(&mut self, text: &str, out: &mut Vec<u8>) {
        let Some(mut item) = self.open.take_if(|_| !text.is_empty()) else { return };
        if !std::mem::replace(&mut item.has_part, true) {
            self.part_event(&item, Stage::Added, out);
        }
        item.text += text;
        if let Some((stem, _)) = item.text_events() {
            self.text_event(&item, &[stem, ".delta"].concat(), out, |out| out.key("delta").text(text));
        }
        self.open = Some(item);
    }

    fn close_item(&mut self, out: &mut Vec<u8>) {
        let Some(item) = self.open.take() else { return };
        if let Some((stem, field)) = item.text_events().filter(|_| item.has_part) {
            self.text_event(&item, &[stem, ".done"].concat(), out, |out| out.key(field).text(&item.text));
            self.part_event(&item, Stage::Done, out);
        }
        self.item_event(&item, Stage::Done, out);
        self.done.push(item);
    }

    fn final_status(&self) -> &'static str {
        if self.incomplete_reason().is_some() { "incomplete" } else { "completed" }
    }

    fn incomplete_reason(&self) -> Option<&'static str> {
        match self.finish {
            Some(FinishReason::Length) => Some("max_output_tokens"),
            Some(FinishReason::ContentFilter) => Some("content_filter"),
            _ => None,
        }
    }

    fn write_response(&self, status: &str, out: &mut Writer) {
        out.object(|out| {
            out.key("id").text(&self.resumed_id.clone().unwrap_or_else(|| self.id("resp", 0)));
            out.key("object").escaped(if self.options.is_compaction { "response.compaction" } else { "response" });
            out.key("created_at").number(self.options.unix_time);
            out.key("model").text(self.model.as_deref().unwrap_or_default());
            out.key("status").escaped(status);
            out.key("output").array(|out| self.done.iter().for_each(|item| item.write(Stage::Done, out)));
            match self.incomplete_reason() {
                Some(reason) => out.key("incomplete_details").object(|out| out.key("reason").escaped(reason)),
                None => out.key("incomplete_details").raw("null"),
            }
            // SDKs demand these fields. Repeating the request's own would double the size of every answer.
            out.raw(r#""error":null,"tools":[],"tool_choice":"auto","parallel_tool_calls":true"#);
            if status != "in_progress" {
                out.key("usage").object(|out| write_usage(&self.usage, out));
            }
        });
    }

    fn lifecycle_event(&mut self, name: &str, status: &str, out: &mut Vec<u8>) {
        let response = Writer::to_string(|out| self.write_response(status, out));
        self.event(name, out, |out| out.key("response").raw(&response));
    }

    fn item_event(&mut self, item: &Item, stage: Stage, out: &mut Vec<u8>) {
        let index = self.done.len() as u64;
        self.event(&format!("response.output_item.{}", stage.name()), out, |out| {
            out.key("output_index").number(index);
            item.write(stage, out.key("item"));
        });
    }

    fn part_event(&mut self, item: &Item, stage: Stage, out: &mut Vec<u8>) {
        if let Some((stem, _)) = item.part_events() {
            self.text_event(item, &format!("{stem}.{}", stage.name()), out, |out| item.write_part(out.key("part")));
        }
    }

    fn text_event(&mut self, item: &Item, name: &str, out: &mut Vec<u8>, fields: impl FnOnce(&mut Writer)) {
        let index = self.done.len() as u64;
        self.event(name, out, |out| {
            out.key("item_id").text(&item.id);
            out.key("output_index").number(index);
            if let Some((_, part_index)) = item.part_events() {
                out.key(part_index).raw("0");
            }
            out.optional("logprobs", name.starts_with("response.output_text").then_some("[]"));
            fields(out);
        });
    }

    fn event(&mut self, name: &str, out: &mut Vec<u8>, fields: impl FnOnce(&mut Writer)) {
        sse::write_typed(out, name, |out| {
            out.key("sequence_number").number(self.sequence_number);
            fields(out);
        });
        self.sequence_number += 1;
    }
}

fn write_usage(usage: &Usage, out: &mut Writer) {
    out.key("input_tokens").number(usage.input_tokens);
    out.key("input_tokens_details").object(|out| {
        out.key("cached_tokens").number(usage.cached_tokens);
        out.key("cache_write_tokens").number(usage.cache_write_tokens);
    });
    out.key("output_tokens").number(usage.output_tokens);
    out.key("output_tokens_details").object(|out| out.key("reasoning_tokens").number(usage.reasoning_tokens));
    out.key("total_tokens").number(usage.total_tokens());
}
