//! Writes a fitted conversation as a Responses request.

use crate::wire::{
    conversation::{Conversation, Effort, Format, Part, Role, Source, Tool, ToolChoice, ToolResult, Turn},
    json::Writer,
    outgoing::{Form, LeftOut, Profile, Unsupported, unsupported},
    protocol::{BLANK_LINE, FAILED_RESULT, file_name, write_arguments, write_result_text, write_schema_format},
    state::State,
};

/// OpenAI refuses a lower cap.
const MIN_CAP: u64 = 16;

pub(crate) fn write_request(
    conversation: &Conversation,
    target: &Profile,
    left_out: &mut LeftOut,
    out: &mut Writer,
) -> Result<(), Unsupported> {
    if !conversation.stop.is_empty() {
        return unsupported("stop sequences");
    }
    let (system, turns) = conversation.split_system();
    out.object(|out| {
        out.key("model").text(target.model);
        write_settings(conversation, target, left_out, out);
        if !conversation.tools.is_empty() {
            write_tools(conversation, out);
        }
        if !system.is_empty() {
            out.key("instructions").joined(system.iter().filter_map(Part::as_text), BLANK_LINE);
        }
        out.key("input").array(|out| turns.iter().for_each(|turn| write_turn(turn, out)));
    });
    Ok(())
}

fn write_settings(conversation: &Conversation, target: &Profile, left_out: &mut LeftOut, out: &mut Writer) {
    out.optional("stream", conversation.is_stream.then_some("true"));
    // The caller will send the whole history again, so the provider has no reason to keep it.
    out.key("store").bool(false);
    if let Some(cap) = conversation.max_output_tokens {
        out.key("max_output_tokens").number(cap.max(MIN_CAP));
    }
    let reasons = target.preset.model_reasons(target.model);
    let takes_sampling = reasons != Some(true) || conversation.effort == Some(Effort::None);
    for (name, value) in [("temperature", conversation.temperature), ("top_p", conversation.top_p)] {
        match value {
            Some(_) if !takes_sampling => left_out.note(name),
            value => out.optional(name, value),
        }
    }
    if reasons != Some(false) && target.form == Form::Usual {
        out.key("include").raw(r#"["reasoning.encrypted_content"]"#);
    }
    match conversation.effort {
        Some(_) if reasons == Some(false) => left_out.note("effort"),
        Some(effort) => out.key("reasoning").object(|out| {
            out.key("effort").escaped(effort.name());
            out.optional("summary", conversation.shows_reasoning.then_some(r#""auto""#));
        }),
        None => {}
    }
    match &conversation.format {
        Format::Text => {}
        Format::AnyJson => out.key("text").object(|out| out.key("format").typed("json_object", |_| {})),
        schema => out.key("text").object(|out| {
            out.key("format").typed("json_schema", |out| write_schema_format(schema, out));
        }),
    }
}

fn write_tools(conversation: &Conversation, out: &mut Writer) {
    out.key("tools").array(|out| conversation.tools.iter().for_each(|tool| write_tool(tool, out)));
    match &conversation.tool_choice {
        ToolChoice::Auto => {}
        ToolChoice::Tool(tool) => out.key("tool_choice").typed("function", |out| out.key("name").escaped(&tool.name)),
        choice => out.key("tool_choice").escaped(choice.mode()),
    }
    out.optional("parallel_tool_calls", conversation.is_serial.then_some("false"));
}

fn write_tool(tool: &Tool, out: &mut Writer) {
    out.typed("function", |out| {
        out.key("name").escaped(&tool.name.name);
        if !tool.description.is_empty() {
            out.key("description").escaped(&tool.description);
        }
        out.key("parameters").raw(&tool.schema);
        // Left unsaid, it would be strict, and optional arguments would become required.
        out.key("strict").bool(tool.is_strict);
    });
}

fn is_content(part: &Part) -> bool {
    matches!(part, Part::Text(_) | Part::Image(_) | Part::File { .. })
}

fn write_turn(turn: &Turn, out: &mut Writer) {
    for parts in turn.parts.chunk_by(|a, b| is_content(a) && is_content(b)) {
        match &parts[0] {
            Part::State(wrapped) if let State::Encrypted { id, content } = &wrapped.state => {
                write_reasoning(id, content, &wrapped.text, out);
            }
            Part::Call(call) => out.typed("function_call", |out| {
                out.key("call_id").escaped(&call.id);
                out.key("name").escaped(&call.tool.name);
                write_arguments(&call.arguments, out.key("arguments"));
            }),
            Part::Result(result) => write_result(result, out),
            part if is_content(part) => write_message(turn.role, parts, out),
            _ => {}
        }
    }
}

fn write_reasoning(id: &str, encrypted: &str, summary: &str, out: &mut Writer) {
    out.typed("reasoning", |out| {
        out.key("id").text(id);
        out.key("summary").array(|out| {
            if !summary.is_empty() {
                out.typed("summary_text", |out| out.key("text").text(summary));
            }
        });
        out.key("encrypted_content").text(encrypted);
    });
}

fn write_result(result: &ToolResult, out: &mut Writer) {
    out.typed("function_call_output", |out| {
        out.key("call_id").escaped(&result.call_id);
        if result.parts.iter().all(|part| part.as_text().is_some()) {
            return write_result_text(result, out.key("output"));
        }
        out.key("output").array(|out| {
            let failed = result.is_error.then(|| Part::text(FAILED_RESULT));
            failed.iter().chain(&result.parts).for_each(|part| write_input(part, out));
        });
    });
}

fn write_message(role: Role, parts: &[Part], out: &mut Writer) {
    out.typed("message", |out| {
        out.key("role").escaped(match role {
            Role::System => "developer",
            Role::User => "user",
            Role::Assistant => "assistant",
        });
        if role == Role::Assistant {
            out.key("content").joined(parts.iter().filter_map(Part::as_text), BLANK_LINE);
        } else {
            out.key("content").array(|out| parts.iter().for_each(|part| write_input(part, out)));
        }
    });
}

fn write_input(part: &Part, out: &mut Writer) {
    match part {
        Part::Text(text) => out.typed("input_text", |out| out.key("text").escaped(text)),
        Part::Image(source) => out.typed("input_image", |out| {
            out.key("image_url").joined(source.url(), "");
            out.key("detail").escaped("auto");
        }),
        Part::File { source: Source::Url(url), .. } => out.typed("input_file", |out| out.key("file_url").escaped(url)),
        Part::File { name, source } => out.typed("input_file", |out| {
            out.key("filename").escaped(file_name(*name));
            out.key("file_data").joined(source.url(), "");
        }),
        _ => {}
    }
}
