//! Writes a fitted conversation as a Messages request.

use crate::wire::{
    conversation::{Arguments, Conversation, Effort, Format, Part, Role, Source, Tool, ToolChoice, Turn},
    json::{Writer, is_blank},
    outgoing::{LeftOut, Profile, Unsupported, unsupported},
    state::State,
};

/// Messages demands a cap. Every current model allows this one.
const DEFAULT_CAP: u64 = 16_384;
const MIN_THINKING_BUDGET: u64 = 1024;
const BREAKPOINT: &str = r#"{"type":"ephemeral"}"#;

pub(crate) fn write_request(
    conversation: &Conversation,
    target: &Profile,
    left_out: &mut LeftOut,
    out: &mut Writer,
) -> Result<(), Unsupported> {
    refuse_unsupported(conversation)?;
    let has_breakpoints = conversation.parts().any(|part| matches!(part, Part::CacheBreakpoint(_)));
    // Other vendors cache by themselves. Without breakpoints, each turn of an agent would be paid for in full.
    let breakpoint = (target.caches_explicitly() && !has_breakpoints).then_some(BREAKPOINT);
    let (system, turns) = conversation.split_system();
    out.object(|out| {
        out.key("model").text(target.model);
        write_settings(conversation, Generation::of(target.model), left_out, out);
        // At the top, it stands for a breakpoint on the last block, so the turns themselves never change.
        out.optional("cache_control", breakpoint);
        if !conversation.tools.is_empty() {
            out.key("tools").array(|out| conversation.tools.iter().for_each(|tool| write_tool(tool, out)));
            write_tool_choice(conversation, out);
        }
        if !system.is_empty() {
            write_blocks(system, breakpoint, out.key("system"));
        }
        out.key("messages").array(|out| turns.iter().for_each(|turn| write_turn(turn, out)));
    });
    Ok(())
}

fn refuse_unsupported(conversation: &Conversation) -> Result<(), Unsupported> {
    if conversation.format == Format::AnyJson {
        return unsupported("JSON mode without a schema");
    }
    if conversation.stop.iter().any(|stop| is_blank(stop)) {
        return unsupported("a `stop` that is only white space");
    }
    let is_other_file = |part: &Part| match part {
        Part::File { source: Source::Base64 { media_type, .. }, .. } => !media_type.ends_with("/pdf"),
        _ => false,
    };
    if conversation.parts().any(is_other_file) {
        return unsupported("a file that is not a PDF");
    }
    Ok(())
}

/// What a model's name says about the settings that it takes.
#[derive(Clone, Copy, PartialEq)]
enum Generation {
    /// Claude up to 4.5: sampling, and thinking with a budget.
    Budgeted,
    /// Claude 4.6: sampling, and adaptive thinking with an effort.
    Transitional,
    /// Later Claude models: adaptive thinking with an effort, and no sampling.
    Adaptive,
    /// Another vendor's model.
    Other,
}

impl Generation {
    fn of(model: &str) -> Self {
        let Some((_, name)) = model.split_once("claude") else { return Self::Other };
        let short_numbers = name.split(|c: char| !c.is_ascii_digit()).filter(|digits| digits.len() <= 2);
        let mut numbers = short_numbers.filter_map(|digits| digits.parse::<u8>().ok());
        match (numbers.next(), numbers.next().unwrap_or(0)) {
            (Some(..4), _) | (Some(4), ..6) => Self::Budgeted,
            (Some(4), 6) => Self::Transitional,
            _ => Self::Adaptive,
        }
    }
}

fn write_settings(conversation: &Conversation, generation: Generation, left_out: &mut LeftOut, out: &mut Writer) {
    let cap = conversation.max_output_tokens.unwrap_or(DEFAULT_CAP);
    out.key("max_tokens").number(cap);
    out.optional("stream", conversation.is_stream.then_some("true"));
    if !conversation.stop.is_empty() {
        out.key("stop_sequences").array(|out| conversation.stop.iter().for_each(|stop| out.escaped(stop)));
    }
    let thinking = thinking(conversation, generation, cap);
    out.optional("thinking", thinking.as_deref());
    let is_thinking = thinking.is_some() && conversation.effort > Some(Effort::None);
    if generation == Generation::Adaptive || is_thinking {
        leave_out_sampling(conversation, left_out);
    } else {
        write_sampling(conversation, left_out, out);
    }

    let effort = conversation.effort.filter(|_| generation != Generation::Budgeted);
    if conversation.effort.is_some() && effort.is_none() && thinking.is_none() {
        left_out.note("effort");
    }
    if effort.is_some() || conversation.format != Format::Text {
        out.key("output_config").object(|out| {
            if let Some(effort) = effort {
                out.key("effort").escaped(effort.max(Effort::Low).name());
            }
            if let Format::Schema { schema, .. } = &conversation.format {
                out.key("format").typed("json_schema", |out| out.key("schema").raw(schema));
            }
        });
    }
}

/// The value of `thinking` for the conversation's effort, where the model can be told.
fn thinking(conversation: &Conversation, generation: Generation, cap: u64) -> Option<String> {
    match (conversation.effort?, generation) {
        (_, Generation::Other) | (Effort::Minimal, _) => None,
        (Effort::None, _) => Some(r#"{"type":"disabled"}"#.into()),
        _ if conversation.tool_choice.is_forced() => None,
        (effort, Generation::Budgeted) => {
            let wanted = match effort {
                Effort::Low => 2048,
                Effort::Medium => 8192,
                _ => 24_576,
            };
            let budget = wanted.min(cap / 2);
            let may_think = budget >= MIN_THINKING_BUDGET && !continues_a_foreign_turn(conversation);
            may_think.then(|| format!(r#"{{"type":"enabled","budget_tokens":{budget}}}"#))
        }
        _ => Some(r#"{"type":"adaptive"}"#.into()),
    }
}

/// Whether a tool loop is under way that has none of this provider's thinking. Older models then refuse to think.
fn continues_a_foreign_turn(conversation: &Conversation) -> bool {
    let last = conversation.turns.iter().rfind(|turn| turn.role == Role::Assistant);
    last.is_some_and(|turn| {
        turn.parts.iter().any(|part| matches!(part, Part::Call(_))) && !matches!(turn.parts[0], Part::State(_))
    })
}

/// Claude takes one of the two at most, and a temperature up to 1.
fn leave_out_sampling(conversation: &Conversation, left_out: &mut LeftOut) {
    if conversation.temperature.is_some() {
        left_out.note("temperature");
    }
    if conversation.top_p.is_some() {
        left_out.note("top_p");
    }
}

fn write_sampling(conversation: &Conversation, left_out: &mut LeftOut, out: &mut Writer) {
    match conversation.temperature {
        Some(temperature) if temperature.parse().is_ok_and(|value: f64| value > 1.0) => out.key("temperature").raw("1"),
        temperature => out.optional("temperature", temperature),
    }
    match conversation.top_p {
        Some(_) if conversation.temperature.is_some() => left_out.note("top_p"),
        top_p => out.optional("top_p", top_p),
    }
}

fn write_tool(tool: &Tool, out: &mut Writer) {
    out.object(|out| {
        out.key("name").escaped(&tool.name.name);
        if !tool.description.is_empty() {
            out.key("description").escaped(&tool.description);
        }
        out.key("input_schema").raw(&tool.schema);
        out.optional("strict", tool.is_strict.then_some("true"));
    });
}

fn write_tool_choice(conversation: &Conversation, out: &mut Writer) {
    let kind = match conversation.tool_choice {
        ToolChoice::Auto if !conversation.is_serial => return,
        ToolChoice::None => return out.key("tool_choice").typed("none", |_| {}),
        ToolChoice::Auto => "auto",
        ToolChoice::Required => "any",
        ToolChoice::Tool(_) => "tool",
    };
    out.key("tool_choice").typed(kind, |out| {
        if let ToolChoice::Tool(tool) = &conversation.tool_choice {
            out.key("name").escaped(&tool.name);
        }
        out.optional("disable_parallel_tool_use", conversation.is_serial.then_some("true"));
    });
}

fn write_turn(turn: &Turn, out: &mut Writer) {
    out.object(|out| {
        out.key("role").escaped(if turn.role == Role::Assistant { "assistant" } else { "user" });
        write_blocks(&turn.parts, None, out.key("content"));
    });
}

/// Writes each part as a block, with the breakpoint that follows it. The last block gets `last_breakpoint`.
fn write_blocks(parts: &[Part], last_breakpoint: Option<&str>, out: &mut Writer) {
    out.array(|out| {
        for (index, part) in parts.iter().enumerate() {
            let breakpoint = match parts.get(index + 1) {
                Some(Part::CacheBreakpoint(own)) => Some(*own),
                Some(_) => None,
                None => last_breakpoint,
            };
            write_block(part, breakpoint, out);
        }
    });
}

fn write_block(part: &Part, breakpoint: Option<&str>, out: &mut Writer) {
    let mut block = |kind: &str, fields: &dyn Fn(&mut Writer)| {
        out.typed(kind, |out| {
            fields(out);
            out.optional("cache_control", breakpoint);
        });
    };
    match part {
        Part::Text(text) if !is_blank(text) => block("text", &|out| out.key("text").escaped(text)),
        Part::Image(source) => block("image", &|out| write_source(source, out)),
        Part::File { source, .. } => block("document", &|out| write_source(source, out)),
        Part::State(wrapped) => match &wrapped.state {
            State::Signature(signature) => block("thinking", &|out| {
                out.key("thinking").text(&wrapped.text);
                out.key("signature").text(signature);
            }),
            State::Redacted(data) => block("redacted_thinking", &|out| out.key("data").text(data)),
            _ => {}
        },
        Part::Call(call) => block("tool_use", &|out| {
            out.key("id").escaped(&call.id);
            out.key("name").escaped(&call.tool.name);
            out.key("input").raw(if let Arguments::Object(object) = &call.arguments { object } else { "{}" });
        }),
        Part::Result(result) => block("tool_result", &|out| {
            out.key("tool_use_id").escaped(&result.call_id);
            out.optional("is_error", result.is_error.then_some("true"));
            if !result.parts.iter().all(|part| part.as_text().is_some_and(is_blank)) {
                write_blocks(&result.parts, None, out.key("content"));
            }
        }),
        Part::Text(_) | Part::Reasoning(_) | Part::CacheBreakpoint(_) => {}
    }
}

fn write_source(source: &Source, out: &mut Writer) {
    match source {
        Source::Url(url) => out.key("source").typed("url", |out| out.key("url").escaped(url)),
        Source::Base64 { media_type, data } => out.key("source").typed("base64", |out| {
            out.key("media_type").escaped(media_type);
            out.key("data").escaped(data);
        }),
    }
}
