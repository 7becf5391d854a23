//! The small changes that make a Chat Completions request acceptable to one vendor.

use super::{EditedBody, LeftOut, Unsupported, unsupported};
use crate::{
    config::{Feature, Preset, Reasoning, ToolIds},
    wire::{
        conversation::tool_ids,
        json::{Node, Object, Patch},
        protocol::chat::{PLACEHOLDER_SIGNATURE, extra_content},
    },
};

const CAPS: [&str; 2] = ["max_completion_tokens", "max_tokens"];
/// Messages without any of these words need no change.
pub(super) const MARKERS: [&str; 4] = ["\"developer\"", "\"tool_call", "\"reasoning", "\"cache_control\""];

pub(super) fn adapt_fields(draft: &mut EditedBody, preset: &'static Preset, model: &str) -> Result<(), Unsupported> {
    if preset.name.is_empty() {
        return Ok(());
    }
    refuse_lacking(&draft.body, preset.lacks)?;
    // A cap under the name that a vendor ignores would vanish.
    if let (Some(heeded), Some(cap)) = (preset.cap, CAPS.iter().find_map(|name| draft.body.value(name))) {
        draft.edits.extend(CAPS.map(|name| (name, (name == heeded).then(|| cap.clone()))));
    }
    for (usual, own) in preset.renames {
        if let Some(value) = draft.body.value(usual) {
            draft.edits.extend([(*usual, None), (*own, Some(value))]);
        }
    }
    preset.leaves_out.iter().for_each(|name| draft.leave_out(name));
    if !preset.takes_stream_options {
        draft.edits.push(("stream_options", None));
    }
    match preset.model_reasons(model) {
        Some(true) if draft.body.raw("reasoning_effort") != Some(br#""none""#) => {
            ["temperature", "top_p", "frequency_penalty", "presence_penalty"]
                .iter()
                .for_each(|name| draft.leave_out(name));
        }
        Some(false) => draft.leave_out("reasoning_effort"),
        _ => {}
    }
    if preset.has_gpt_rules && draft.body.get("n") == Some(1) {
        draft.edits.push(("n", None));
    }
    Ok(())
}

fn refuse_lacking(body: &Object, lacking: &[Feature]) -> Result<(), Unsupported> {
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

pub(super) fn adapt_message(message: Node, preset: &Preset, patch: &mut Patch, left_out: &mut LeftOut) {
    if !preset.takes_developer_role && message.get("role").text() == "developer" {
        patch.replace_string(message.get("role"), "system");
    }
    let calls = message.get("tool_calls");
    match preset.reasoning {
        Reasoning::Rejected => {
            let mut remove = |parent: Node, name: &str| {
                if parent.get(name).exists() {
                    left_out.note(&format!("messages[].{name}"));
                }
                patch.remove(parent.get(name));
            };
            remove(message, "reasoning_content");
            remove(message, "reasoning_details");
            message.get("content").items().for_each(|part| remove(part, "cache_control"));
            calls.items().for_each(|call| remove(call, "extra_content"));
        }
        Reasoning::RequiredWithToolCalls if calls.exists() && !message.get("reasoning_content").exists() => {
            patch.set(message, "reasoning_content", message.get("reasoning").raw().unwrap_or(r#""""#));
        }
        _ => {}
    }
    for id in calls.items().map(|call| call.get("id")).chain([message.get("tool_call_id")]) {
        if let Some(text) = id.string().filter(|_| preset.tool_ids != ToolIds::Any) {
            patch.replace_string(id, &tool_ids::fit(text, preset.tool_ids));
        }
    }
    if let Some(first) = calls.items().next().filter(|_| preset.signs_tool_calls) {
        let extra = first.get("extra_content");
        if !extra.exists() || patch.removes(extra) {
            patch.set(first, "extra_content", extra_content(PLACEHOLDER_SIGNATURE));
        }
    }
}
