//! An application's own turns, as the messages of Chat Completions.

use serde_json::Value;

use super::{extra_content, write_answer::write_call};
use crate::{
    types::{ToolCall, Turn, TurnState},
    wire::{
        conversation::ToolKind,
        json::{Writer, escape},
    },
};

pub(crate) fn write_turn(turn: &Turn, out: &mut Writer) {
    out.object(|out| match turn {
        Turn::System { text } => write_text("system", text, out),
        Turn::User { text, images } if images.is_empty() => write_text("user", text, out),
        Turn::User { text, images } => {
            out.key("role").escaped("user");
            out.key("content").array(|out| write_parts(text, images, out));
        }
        Turn::Tool { call_id, text } => {
            write_text("tool", text, out);
            out.key("tool_call_id").text(call_id);
        }
        Turn::Assistant { text, reasoning, tool_calls, state } => {
            if text.is_empty() && !tool_calls.is_empty() {
                out.raw(r#""role":"assistant","content":null"#);
            } else {
                write_text("assistant", text, out);
            }
            if !reasoning.is_empty() {
                out.key("reasoning_content").text(reasoning);
            }
            if !state.reasoning_details.is_empty() {
                let details = state.reasoning_details.iter().map(Value::to_string);
                out.key("reasoning_details").array(|out| details.for_each(|detail| out.raw(&detail)));
            }
            if !tool_calls.is_empty() {
                out.key("tool_calls").array(|out| write_calls(tool_calls, state, out));
            }
        }
    });
}

fn write_text(role: &str, text: &str, out: &mut Writer) {
    out.key("role").escaped(role);
    out.key("content").text(text);
}

fn write_parts(text: &str, images: &[String], out: &mut Writer) {
    if !text.is_empty() {
        out.typed("text", |out| out.key("text").text(text));
    }
    for url in images {
        out.typed("image_url", |out| out.key("image_url").object(|out| out.key("url").text(url)));
    }
}

fn write_calls(calls: &[ToolCall], state: &TurnState, out: &mut Writer) {
    for (index, call) in calls.iter().enumerate() {
        let kind = if state.custom_calls.contains(&index) { ToolKind::Custom } else { ToolKind::Function };
        let extra = state.call_signatures.get(index).map(|signature| extra_content(&escape(signature)));
        out.object(|out| {
            write_call(kind, &call.id, &call.name, &call.arguments, out);
            out.optional("extra_content", extra.as_deref());
        });
    }
}

/// A message as a turn, without its state and without parts other than texts and images.
pub(crate) fn read_turn(message: &Value) -> Turn {
    let string = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let parts = message["content"].as_array().map_or(&[][..], Vec::as_slice);
    let texts: Vec<_> =
        message["content"].as_str().into_iter().chain(parts.iter().filter_map(|part| part["text"].as_str())).collect();
    let text = texts.join("\n\n");
    match message["role"].as_str() {
        Some("system" | "developer") => Turn::system(text),
        Some("tool") => Turn::tool_result(string(&message["tool_call_id"]), text),
        Some("assistant") => {
            let read_call = |call: &Value| ToolCall {
                id: string(&call["id"]),
                name: string(&call["function"]["name"]),
                arguments: string(&call["function"]["arguments"]),
            };
            let tool_calls = message["tool_calls"].as_array().into_iter().flatten().map(read_call).collect();
            Turn::Assistant {
                text,
                reasoning: string(&message["reasoning_content"]),
                tool_calls,
                state: TurnState::default(),
            }
        }
        _ => Turn::user_with_images(text, parts.iter().filter_map(|part| part["image_url"]["url"].as_str())),
    }
}

/// Adds the `reasoning_details` of a reply or an event to `details`. A stream sends the text of each in fragments.
pub(crate) fn collect_reasoning_details(data: &[u8], details: &mut Vec<Value>) {
    let mut data: Value = serde_json::from_slice(data).unwrap_or_default();
    let Some(choice) = data.pointer_mut("/choices/0").filter(|choice| choice["index"].as_u64().unwrap_or(0) == 0)
    else {
        return;
    };
    let path = if choice["delta"].is_object() { "/delta/reasoning_details" } else { "/message/reasoning_details" };
    let Some(Value::Array(fragments)) = choice.pointer_mut(path).map(Value::take) else { return };
    for fragment in fragments {
        let continues = |last: &&mut Value| {
            path.starts_with("/delta")
                && last["data"].is_null()
                && ["type", "index"].iter().all(|name| last[name] == fragment[name])
        };
        match details.last_mut().filter(continues) {
            Some(last) => append(last, fragment),
            None => details.push(fragment),
        }
    }
}

fn append(detail: &mut Value, fragment: Value) {
    let (Value::Object(detail), Value::Object(fragment)) = (detail, fragment) else { return };
    for (name, value) in fragment {
        match (&*name, detail.get_mut(&name), &value) {
            ("text" | "summary", Some(Value::String(text)), Value::String(more)) => *text += more,
            (_, Some(_), Value::Null) => {}
            _ => drop(detail.insert(name, value)),
        }
    }
}
