//! Turns a plain reply into a stream, for a provider that ignored `stream`.
//!
//! It is spliced from the reply's own JSON, so that signatures, citations and fields that we do not know all survive.

use bytes::Bytes;
use serde::de::Error;

use super::sse;
use crate::{
    types::Api,
    wire::json::{Edit, Object, Writer, joined, to_json},
};

pub(crate) fn as_stream(body: &[u8], api: Api) -> serde_json::Result<Bytes> {
    // A line break would end an event, and in JSON it is only ever space.
    let reply = Object::parse(body.iter().filter(|byte| !b"\r\n".contains(byte)).copied().collect())?;
    let mut out = Vec::new();
    match api {
        Api::Chat => chunks(&reply, &mut out)?,
        Api::Messages => message_events(&reply, &mut out)?,
        Api::Responses => response_events(&reply, &mut out)?,
        Api::Embeddings => return Err(Error::custom("it is not a stream")),
    }
    Ok(out.into())
}

pub(crate) fn as_stream_without_usage(body: Bytes, api: Api) -> serde_json::Result<Bytes> {
    as_stream(&Object::parse(body)?.edited(&[("usage", None)]).concat(), api)
}

fn edited(object: &Object, edits: &[Edit]) -> String {
    String::from_utf8_lossy(&object.edited(edits).concat()).into()
}

/// The list of objects `name`, each with its edits and an `index`.
fn numbered(
    object: &Object,
    name: &str,
    edits_of: impl Fn(&Object) -> serde_json::Result<Vec<Edit<'static>>>,
) -> serde_json::Result<Bytes> {
    let mut items = Vec::new();
    for (index, item) in object.items(name).enumerate() {
        let item = Object::parse(item)?;
        items.push(edited(&item, &[edits_of(&item)?, vec![("index", Some(to_json(&index)))]].concat()));
    }
    Ok(joined(items.iter().map(String::as_bytes)))
}

fn chunks(reply: &Object, out: &mut Vec<u8>) -> serde_json::Result<()> {
    let choices = numbered(reply, "choices", |choice| {
        let message = Object::parse(choice.value("message").unwrap_or("{}".into()))?;
        let calls = message.raw("tool_calls").map(|_| numbered(&message, "tool_calls", |_| Ok(Vec::new())));
        let delta = edited(&message, &[("tool_calls", calls.transpose()?)]);
        let finish = choice.value("finish_reason").unwrap_or(to_json("stop"));
        Ok(vec![("message", None), ("delta", Some(delta.into())), ("finish_reason", Some(finish))])
    })?;
    let mut chunk = |choices, usage| {
        let edits = [("object", Some(to_json("chat.completion.chunk"))), ("choices", Some(choices)), ("usage", usage)];
        sse::write(out, "", |out| out.raw(&edited(reply, &edits)));
    };
    chunk(choices, None);
    if let Some(usage) = reply.value("usage") {
        chunk("[]".into(), Some(usage));
    }
    sse::write(out, "", |out| out.raw("[DONE]"));
    Ok(())
}

fn message_events(reply: &Object, out: &mut Vec<u8>) -> serde_json::Result<()> {
    let opening = [("content", "[]"), ("stop_reason", "null")].map(|(name, empty)| (name, Some(empty.into())));
    sse::write_typed(out, "message_start", |out| out.key("message").raw(&edited(reply, &opening)));
    for (index, block) in (0..).zip(reply.items("content")) {
        block_events(index, &Object::parse(block)?, out);
    }
    sse::write_typed(out, "message_delta", |out| {
        out.key("delta").object(|out| {
            out.key("stop_reason").raw(reply.text("stop_reason").unwrap_or(r#""end_turn""#));
            ["stop_sequence", "stop_details"].iter().for_each(|name| out.optional(name, reply.text(name)));
        });
        out.key("usage").raw(reply.text("usage").unwrap_or(r#"{"output_tokens":0}"#));
    });
    sse::write_typed(out, "message_stop", |_| {});
    Ok(())
}

fn block_events(index: u64, block: &Object, out: &mut Vec<u8>) {
    let mut event = |name: &str, fields: &dyn Fn(&mut Writer)| {
        sse::write_typed(out, name, |out| {
            out.key("index").number(index);
            fields(out);
        });
    };
    // Clients expect these fields to start empty and to come as deltas.
    let streamed = || block.texts().filter(|(name, _)| matches!(*name, "text" | "thinking" | "signature" | "input"));
    let empty = |name| Bytes::from(if name == "input" { "{}" } else { r#""""# });
    let emptied: Vec<_> = streamed().map(|(name, _)| (name, Some(empty(name)))).collect();
    event("content_block_start", &|out| out.key("content_block").raw(&edited(block, &emptied)));
    for (name, value) in streamed() {
        event("content_block_delta", &|out| match name {
            "input" => out.key("delta").typed("input_json_delta", |out| out.key("partial_json").text(value)),
            _ => out.key("delta").typed(&format!("{name}_delta"), |out| out.key(name).raw(value)),
        });
    }
    event("content_block_stop", &|_| {});
}

fn response_events(reply: &Object, out: &mut Vec<u8>) -> serde_json::Result<()> {
    let mut sequence_number = 0;
    let mut event = |name: &str, fields: &dyn Fn(&mut Writer)| {
        sse::write_typed(out, name, |out| {
            out.key("sequence_number").number(sequence_number);
            fields(out);
        });
        sequence_number += 1;
    };
    let opening = [("output", Some("[]".into())), ("status", Some(to_json("in_progress"))), ("usage", None)];
    event("response.created", &|out| out.key("response").raw(&edited(reply, &opening)));
    for (index, item) in (0..).zip(reply.items("output")) {
        let item = Object::parse(item)?;
        let is_message = item.raw("type") == Some(br#""message""#);
        let mut item_event = |name: &str, fields: &dyn Fn(&mut Writer)| {
            event(name, &|out| {
                out.key("output_index").number(index);
                out.optional("item_id", item.text("id"));
                fields(out);
            });
        };
        let emptied = Vec::from_iter(is_message.then(|| ("content", Some("[]".into()))));
        item_event("response.output_item.added", &|out| out.key("item").raw(&edited(&item, &emptied)));
        for (place, part) in (0..).zip(item.children("content").filter(|_| is_message)) {
            let mut part_event = |name: &str, field: &str, json: &str| {
                item_event(name, &|out| {
                    out.key("content_index").number(place);
                    out.key(field).raw(json);
                });
            };
            let emptied = Vec::from_iter(part.has("text").then(|| ("text", Some(to_json("")))));
            part_event("response.content_part.added", "part", &edited(&part, &emptied));
            match (part.text("text"), part.text("refusal")) {
                (Some(text), _) => part_event("response.output_text.delta", "delta", text),
                (None, Some(refusal)) => part_event("response.refusal.delta", "delta", refusal),
                (None, None) => {}
            }
        }
        item_event("response.output_item.done", &|out| out.key("item").raw(&edited(&item, &[])));
    }
    let is_incomplete = reply.raw("status") == Some(br#""incomplete""#);
    let name = if is_incomplete { "response.incomplete" } else { "response.completed" };
    event(name, &|out| out.key("response").raw(&edited(reply, &[])));
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::wire::{Answer, Decoder};

    /// The events, once it is clear that they add up to the reply.
    fn events(api: Api, reply: &Value) -> Vec<Value> {
        let reply = format!("{reply:#}");
        let mut plain = Answer::default();
        let mut streamed = Answer::default();
        let stream = as_stream(reply.as_bytes(), api).unwrap();
        Decoder::new(api).decode(reply.as_bytes(), &mut plain).unwrap();
        Decoder::new(api).decode_run(&stream, &mut streamed).unwrap();
        assert_eq!(plain, streamed);
        sse::events(&stream).filter_map(|event| serde_json::from_slice(&event.data).ok()).collect()
    }

    #[test]
    fn a_completion_keeps_every_choice_and_every_field() {
        let call = |id| json!({"id": id, "function": {"name": "f", "arguments": "{}"}, "thought_signature": "s"});
        let message = json!({"content": "a\nb", "annotations": [1], "tool_calls": [call("x"), call("y")]});
        let choices = json!([{"message": message, "finish_reason": "tool_calls"}, {"message": {"content": "c"}}]);
        let events = events(Api::Chat, &json!({"id": "r", "choices": choices, "usage": {"prompt_tokens": 3}}));
        let delta = &events[0]["choices"][0]["delta"];
        let second = &events[0]["choices"][1];
        assert_eq!([&delta["annotations"], &delta["tool_calls"][1]["thought_signature"]], [&json!([1]), &json!("s")]);
        assert_eq!(*second, json!({"index": 1, "delta": {"content": "c"}, "finish_reason": "stop"}));
        assert_eq!([&events[1]["choices"], &events[1]["usage"]["prompt_tokens"]], [&json!([]), &json!(3)]);
    }

    #[test]
    fn a_message_keeps_its_signature_its_blocks_and_its_reason() {
        let content = json!([
            {"type": "thinking", "thinking": "hm", "signature": "real"},
            {"type": "redacted_thinking", "data": "d"},
            {"type": "text", "text": "a\nb"},
            {"type": "tool_use", "id": "t", "name": "f", "input": {}},
        ]);
        let usage = json!({"input_tokens": 3, "output_tokens": 4});
        let events = events(Api::Messages, &json!({"content": content, "stop_reason": "pause_turn", "usage": usage}));
        let has = |field: &str, value: &Value| events.iter().any(|event| event[field] == *value);
        assert!(has("delta", &json!({"type": "signature_delta", "signature": "real"})));
        assert!(has("content_block", &content[1]) && has("delta", &json!({"stop_reason": "pause_turn"})));
    }
}
