//! The stream that a provider owed us when it sent a plain reply.
//!
//! It is spliced from the reply's own JSON, so that signatures, citations and fields that we do not know all survive.

use bytes::Bytes;
use serde::de::Error;

use super::sse;
use crate::{
    types::Api,
    wire::json::{Edit, Fields, Object, joined, quoted, to_json},
};

pub(crate) fn as_stream(body: &[u8], api: Api) -> serde_json::Result<Bytes> {
    // A line break would end an event, and in JSON it is only ever space.
    let reply = Object::parse(body.iter().filter(|byte| !b"\r\n".contains(byte)).copied().collect())?;
    let mut out = Vec::new();
    match api {
        Api::Chat => chunks(&reply, &mut out)?,
        Api::Messages => message_events(&reply, &mut out)?,
        Api::Embeddings | Api::Responses => return Err(Error::custom("it is not a stream")),
    }
    Ok(out.into())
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
        sse::write(out, "", [&*edited(reply, &edits)]);
    };
    chunk(choices, None);
    reply.value("usage").into_iter().for_each(|usage| chunk("[]".into(), Some(usage)));
    sse::write(out, "", ["[DONE]"]);
    Ok(())
}

fn message_events(reply: &Object, out: &mut Vec<u8>) -> serde_json::Result<()> {
    let mut event = |kind: &str, fields: &[(&str, &str)]| {
        let data = fields.iter().fold(Fields::of_type(kind), |data, (name, value)| data.with(name, value));
        sse::write(out, kind, [&*data.end()]);
    };
    let opening = [("content", "[]"), ("stop_reason", "null")].map(|(name, empty)| (name, Some(empty.into())));
    event("message_start", &[("message", &edited(reply, &opening))]);
    for (index, block) in reply.items("content").enumerate() {
        let (index, block) = (index.to_string(), Object::parse(block)?);
        // Clients expect these fields to start empty and to come as changes.
        let (mut emptied, mut changes) = (Vec::new(), Vec::new());
        for (name, value) in block.texts() {
            let (empty, change) = match name {
                "text" | "thinking" | "signature" => {
                    ("\"\"", Fields::of_type(&format!("{name}_delta")).with(name, value))
                }
                "input" => ("{}", Fields::of_type("input_json_delta").with("partial_json", &quoted(value))),
                _ => continue,
            };
            emptied.push((name, Some(empty.into())));
            changes.push(change.end());
        }
        event("content_block_start", &[("index", &index), ("content_block", &edited(&block, &emptied))]);
        changes.iter().for_each(|change| event("content_block_delta", &[("index", &index), ("delta", change)]));
        event("content_block_stop", &[("index", &index)]);
    }
    let end = Fields::new().with("stop_reason", reply.text("stop_reason").unwrap_or(r#""end_turn""#));
    let end =
        ["stop_sequence", "stop_details"].iter().fold(end, |end, name| end.with_any(name, reply.text(name))).end();
    event("message_delta", &[("delta", &end), ("usage", reply.text("usage").unwrap_or(r#"{"output_tokens":0}"#))]);
    event("message_stop", &[]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::wire::{Answer, Decoder};

    /// The events, once it is clear that they add up to the reply.
    fn events(api: Api, reply: &Value) -> Vec<Value> {
        let (reply, mut plain, mut streamed) = (format!("{reply:#}"), Answer::default(), Answer::default());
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
        let (delta, second) = (&events[0]["choices"][0]["delta"], &events[0]["choices"][1]);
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
