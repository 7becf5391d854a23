//! The small changes that make a request acceptable to one vendor within its own protocol.

use bytes::Bytes;
use memchr::memmem;
use serde_json::Value;

use super::{
    json::{Edit, Object, Text, joined, to_json},
    outgoing::{Changes, Unsupported, unsupported},
    protocol::messages::OUR_SIGNATURE,
    tool_ids,
};
use crate::config::{Feature, Preset, Reasoning, ToolIds};

const CAPS: [&str; 2] = ["max_completion_tokens", "max_tokens"];
/// What Google accepts in place of a signature, for a call that another model made.
const UNSIGNED: &str = r#"{"google":{"thought_signature":"skip_thought_signature_validator"}}"#;

pub(crate) fn adapt_chat(
    body: &Object,
    preset: &'static Preset,
    model: &str,
    changes: &mut Changes,
) -> Result<(), Unsupported> {
    if preset.name.is_empty() {
        return Ok(());
    }
    refuse_lacking(body, preset.lacks)?;
    // A cap under the name that a vendor ignores would vanish.
    if let (Some(heeded), Some(cap)) = (preset.cap, CAPS.iter().find_map(|name| body.value(name))) {
        changes.edits.extend(CAPS.map(|name| (name, (name == heeded).then(|| cap.clone()))));
    }
    for (theirs, ours) in preset.renames {
        changes.edits.extend(body.value(theirs).into_iter().flat_map(|value| [(*theirs, None), (*ours, Some(value))]));
    }
    preset.leaves_out.iter().for_each(|name| changes.leave_out(body, name));
    if !preset.takes_stream_options {
        changes.edits.push(("stream_options", None));
    }
    if preset.has_gpt_rules {
        apply_gpt_rules(body, model, changes);
    }
    // Most conversations have nothing to change, and a search for a few words is far cheaper than reading them.
    let mentions =
        |word: &str| body.raw("messages").is_some_and(|messages| memmem::find(messages, word.as_bytes()).is_some());
    if ["\"developer\"", "\"tool_call", "\"reasoning", "\"cache_control\""].into_iter().any(mentions) {
        let messages = edit_each(body, "messages", |message| adapt_message(message, preset, changes));
        changes.edits.extend(messages.map(|messages| ("messages", Some(messages))));
    }
    Ok(())
}

pub(crate) fn refuse_lacking(body: &Object, lacking: &[Feature]) -> Result<(), Unsupported> {
    let format = || body.child("response_format").and_then(|format| format.get::<String>("type")).unwrap_or_default();
    let has_part = |test: &dyn Fn(&Object) -> bool| {
        body.children("messages").any(|turn| turn.children("content").any(|part| test(&part)))
    };
    let is_link = |part: &Object| {
        part.child("image_url").and_then(|image| Some(image.raw("url")?.starts_with(b"\"http"))) == Some(true)
    };
    for feature in lacking {
        let (is_needed, name) = match feature {
            Feature::Choices => (body.get::<u64>("n") > Some(1), "`n` above 1"),
            Feature::JsonMode => (format() == "json_object", "JSON mode without a schema"),
            Feature::JsonSchema => (format() == "json_schema", "a JSON schema"),
            Feature::ForcedTool => {
                (body.raw("tool_choice").is_some_and(|choice| choice != br#""auto""#), "a `tool_choice`")
            }
            Feature::Logprobs => (body.get("logprobs") == Some(true), "`logprobs`"),
            Feature::LogitBias => {
                (body.child("logit_bias").is_some_and(|bias| bias.fields().next().is_some()), "`logit_bias`")
            }
            Feature::Audio => (body.raw("audio").is_some() || has_part(&|part| part.has("input_audio")), "audio"),
            Feature::Files => (has_part(&|part| part.has("file")), "a file"),
            Feature::ImageLinks => (has_part(&is_link), "an image by its link"),
        };
        if is_needed {
            return unsupported(name);
        }
    }
    Ok(())
}

/// Names are all that we have to go by. One that we cannot place is left alone.
fn apply_gpt_rules(body: &Object, model: &str, changes: &mut Changes) {
    let number_after =
        |prefix: &str| model.strip_prefix(prefix)?.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
    let reasons = number_after("o").map(|_| true).or(number_after("gpt-").map(|version| (5..30).contains(&version)));
    match reasons {
        Some(true) if body.raw("reasoning_effort") != Some(br#""none""#) => {
            ["temperature", "top_p", "frequency_penalty", "presence_penalty"]
                .iter()
                .for_each(|name| changes.leave_out(body, name));
        }
        Some(false) => changes.leave_out(body, "reasoning_effort"),
        _ => {}
    }
    if body.get("n") == Some(1) {
        changes.edits.push(("n", None));
    }
}

fn adapt_message(message: &Object, preset: &Preset, changes: &mut Changes) -> Vec<Edit<'static>> {
    let mut edits = Vec::new();
    if !preset.takes_developer_role && message.raw("role") == Some(br#""developer""#) {
        edits.push(("role", Some(to_json("system"))));
    }
    let mut remove = |from: &Object, name: &'static str| {
        from.has(name).then(|| {
            changes.note(&format!("messages[].{name}"));
            (name, None)
        })
    };
    match preset.reasoning {
        Reasoning::Rejected => edits
            .extend(["reasoning_content", "reasoning_details"].into_iter().filter_map(|name| remove(message, name))),
        Reasoning::RequiredWithToolCalls
            if message.raw("tool_calls").is_some() && message.raw("reasoning_content").is_none() =>
        {
            edits.push(("reasoning_content", Some(message.value("reasoning").unwrap_or_else(|| to_json("")))));
        }
        _ => {}
    }
    if preset.reasoning == Reasoning::Rejected {
        let parts = edit_each(message, "content", |part| remove(part, "cache_control").into_iter().collect());
        edits.extend(parts.map(|parts| ("content", Some(parts))));
    }
    edits.extend(fitted_id(message, "tool_call_id", preset.tool_ids));
    let mut is_first = true;
    let calls = edit_each(message, "tool_calls", |call| {
        let signature = match (preset.signs_tool_calls, std::mem::take(&mut is_first)) {
            (true, true) if !call.has("extra_content") => Some(("extra_content", Some(UNSIGNED.into()))),
            _ if preset.reasoning == Reasoning::Rejected => remove(call, "extra_content"),
            _ => None,
        };
        fitted_id(call, "id", preset.tool_ids).into_iter().chain(signature).collect()
    });
    edits.extend(calls.map(|calls| ("tool_calls", Some(calls))));
    edits
}

fn fitted_id(object: &Object, name: &'static str, rule: ToolIds) -> Option<Edit<'static>> {
    let Text(id) = object.get(name)?;
    Some(tool_ids::fit(&id, rule)).filter(|fitted| *fitted != id).map(|fitted| (name, Some(to_json(&fitted))))
}

/// The list of objects `name` with each one's edits made; `None` if there are none, or if it is not such a list.
fn edit_each(object: &Object, name: &str, mut edits_of: impl FnMut(&Object) -> Vec<Edit<'static>>) -> Option<Bytes> {
    let mut is_changed = false;
    let edited = object.items(name).map(|item| {
        let edited =
            Object::parse(item.clone()).ok().map(|item| (edits_of(&item), item)).filter(|(edits, _)| !edits.is_empty());
        is_changed |= edited.is_some();
        edited.map_or(item, |(edits, item)| item.edited(&edits).concat().into())
    });
    let edited: Vec<Bytes> = edited.collect();
    is_changed.then(|| joined(edited.iter().map(|item| &**item)))
}

/// Takes out thinking that another vendor's model wrote, which Anthropic would reject for its signature.
pub(crate) fn unsign_foreign_thinking(body: &Object, changes: &mut Changes) {
    if body.raw("messages").is_none_or(|messages| memmem::find(messages, br#""signature""#).is_none()) {
        return;
    }
    let is_foreign = |block: &Bytes| {
        let signature = Object::parse(block.clone()).ok().and_then(|block| block.get::<Value>("signature"));
        signature.is_some_and(|signature| signature == OUR_SIGNATURE || signature == "")
    };
    let messages = edit_each(body, "messages", |message| {
        let (foreign, mut kept): (Vec<_>, Vec<_>) = message.items("content").partition(is_foreign);
        if kept.is_empty() {
            kept.push(r#"{"type":"text","text":"…"}"#.into());
        }
        (!foreign.is_empty())
            .then(|| ("content", Some(joined(kept.iter().map(|block| &**block)))))
            .into_iter()
            .collect()
    });
    if messages.is_some() {
        changes.edits.push(("messages", messages));
        changes.note("messages[].thinking");
    }
}
