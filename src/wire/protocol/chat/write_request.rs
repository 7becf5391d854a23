//! Writes a fitted conversation as a Chat Completions request.

use super::{PLACEHOLDER_SIGNATURE, extra_content};
use crate::{
    config::Reasoning,
    wire::{
        conversation::{Conversation, Effort, Format, Part, Role, Source, Tool, ToolChoice, Turn},
        json::{Writer, escape},
        outgoing::{Profile, Unsupported, unsupported},
        protocol::{BLANK_LINE, file_name, write_arguments, write_result_text, write_schema_format},
        state::State,
    },
};

pub(crate) fn write_request(
    conversation: &Conversation,
    target: &Profile,
    out: &mut Writer,
) -> Result<(), Unsupported> {
    if conversation.parts().any(|part| matches!(part, Part::File { source: Source::Url(_), .. })) {
        return unsupported("a document by its link");
    }
    out.object(|out| {
        out.key("model").text(target.model);
        write_settings(conversation, target, out);
        if !conversation.tools.is_empty() {
            write_tools(conversation, out);
        }
        out.key("messages").array(|out| conversation.turns.iter().for_each(|turn| write_turn(turn, target, out)));
    });
    Ok(())
}

fn write_settings(conversation: &Conversation, target: &Profile, out: &mut Writer) {
    out.optional("stream", conversation.is_stream.then_some("true"));
    if let Some(cap) = conversation.max_output_tokens {
        out.key("max_tokens").number(cap);
    }
    out.optional("temperature", conversation.temperature);
    out.optional("top_p", conversation.top_p);
    if !conversation.stop.is_empty() {
        out.key("stop").array(|out| conversation.stop.iter().for_each(|stop| out.escaped(stop)));
    }
    if let Some(effort) = conversation.effort {
        let highest = if target.preset.has_gpt_rules { Effort::XHigh } else { Effort::High };
        out.key("reasoning_effort").escaped(effort.min(highest).name());
    }
    match &conversation.format {
        Format::Text => {}
        Format::AnyJson => out.key("response_format").typed("json_object", |_| {}),
        schema => out.key("response_format").typed("json_schema", |out| {
            out.key("json_schema").object(|out| write_schema_format(schema, out));
        }),
    }
}

fn write_tools(conversation: &Conversation, out: &mut Writer) {
    out.key("tools").array(|out| conversation.tools.iter().for_each(|tool| write_tool(tool, out)));
    match &conversation.tool_choice {
        ToolChoice::Auto => {}
        ToolChoice::Tool(tool) => out.key("tool_choice").typed("function", |out| {
            out.key("function").object(|out| out.key("name").escaped(&tool.name));
        }),
        choice => out.key("tool_choice").escaped(choice.mode()),
    }
    out.optional("parallel_tool_calls", conversation.is_serial.then_some("false"));
}

fn write_tool(tool: &Tool, out: &mut Writer) {
    out.typed("function", |out| {
        out.key("function").object(|out| {
            out.key("name").escaped(&tool.name.name);
            if !tool.description.is_empty() {
                out.key("description").escaped(&tool.description);
            }
            out.key("parameters").raw(&tool.schema);
            out.optional("strict", tool.is_strict.then_some("true"));
        });
    });
}

fn write_turn(turn: &Turn, target: &Profile, out: &mut Writer) {
    for part in &turn.parts {
        if let Part::Result(result) = part {
            out.object(|out| {
                out.key("role").escaped("tool");
                out.key("tool_call_id").escaped(&result.call_id);
                write_result_text(result, out.key("content"));
            });
        }
    }
    let content = turn.parts.iter().filter(|part| matches!(part, Part::Text(_) | Part::Image(_) | Part::File { .. }));
    let has_calls = turn.parts.iter().any(|part| matches!(part, Part::Call(_)));
    if content.clone().next().is_none() && !has_calls {
        return;
    }
    out.object(|out| {
        out.key("role").escaped(match turn.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
        });
        write_content(content, out.key("content"));
        if has_calls {
            write_calls(turn, target, out);
        }
    });
}

fn write_content<'a>(parts: impl Iterator<Item = &'a Part<'a>> + Clone, out: &mut Writer) {
    if parts.clone().next().is_none() {
        out.raw("null");
    } else if parts.clone().all(|part| part.as_text().is_some()) {
        out.joined(parts.filter_map(Part::as_text), BLANK_LINE);
    } else {
        out.array(|out| parts.for_each(|part| write_part(part, out)));
    }
}

fn write_part(part: &Part, out: &mut Writer) {
    match part {
        Part::Text(text) => out.typed("text", |out| out.key("text").escaped(text)),
        Part::Image(source) => out.typed("image_url", |out| {
            out.key("image_url").object(|out| out.key("url").joined(source.url(), ""));
        }),
        Part::File { name, source } => out.typed("file", |out| {
            out.key("file").object(|out| {
                out.key("filename").escaped(file_name(*name));
                out.key("file_data").joined(source.url(), "");
            });
        }),
        _ => {}
    }
}

/// The calls of `turn`, with the reasoning or the signature that some vendors demand beside them.
fn write_calls(turn: &Turn, target: &Profile, out: &mut Writer) {
    let mut reasoning = Vec::new();
    let mut signature = None;
    for part in &turn.parts {
        match part {
            Part::Reasoning(text) => reasoning.push(&**text),
            Part::State(wrapped) if let State::ThoughtSignature(own) = &wrapped.state => {
                signature.get_or_insert_with(|| escape(own));
            }
            _ => {}
        }
    }
    if target.preset.reasoning == Reasoning::RequiredWithToolCalls {
        out.key("reasoning_content").joined(reasoning, BLANK_LINE);
    }
    let placeholder = target.preset.signs_tool_calls.then_some(PLACEHOLDER_SIGNATURE);
    // Only the first of parallel calls is signed.
    let mut extra = signature.as_deref().or(placeholder).map(extra_content);
    out.key("tool_calls").array(|out| {
        for part in &turn.parts {
            let Part::Call(call) = part else { continue };
            out.typed("function", |out| {
                out.key("id").escaped(&call.id);
                out.key("function").object(|out| {
                    out.key("name").escaped(&call.tool.name);
                    write_arguments(&call.arguments, out.key("arguments"));
                });
                out.optional("extra_content", extra.take().as_deref());
            });
        }
    });
}
