//! Reads a Chat Completions request into a conversation.

use crate::wire::{
    conversation::{
        Arguments, Call, Conversation, Effort, Format, Part, Role, Source, Tool, ToolChoice, ToolName, ToolResult,
    },
    json::Node,
    outgoing::{LeftOut, Unsupported, unsupported},
    protocol::{list, parts_of},
    state::Wrapped,
};

pub(crate) fn read_request<'a>(body: Node<'a>, left_out: &mut LeftOut) -> Result<Conversation<'a>, Unsupported> {
    let mut conversation = Conversation::default();
    for (name, value) in body.fields().filter(|(_, value)| value.exists()) {
        match name {
            "messages" => list(value)?.try_for_each(|message| read_message(message, &mut conversation, left_out))?,
            "tools" => conversation.tools = list(value)?.map(read_tool).collect::<Result<_, _>>()?,
            "parallel_tool_calls" => conversation.is_serial = !value.is_true(),
            "response_format" => conversation.format = read_format(value)?,
            "reasoning_effort" => conversation.effort = Effort::parse(value.text()),
            "temperature" => conversation.temperature = value.raw(),
            "top_p" => conversation.top_p = value.raw(),
            "stop" => conversation.stop = [value].into_iter().chain(value.items()).filter_map(Node::string).collect(),
            "stream" => conversation.is_stream = value.is_true(),
            "n" if value.u64() > Some(1) => return unsupported("`n` above 1"),
            "logprobs" if value.is_true() => return unsupported("`logprobs`"),
            "logit_bias" if value.fields().next().is_some() => return unsupported("`logit_bias`"),
            "modalities" if value.items().any(|mode| mode.text() != "text") => return unsupported("`modalities`"),
            "audio" | "functions" | "function_call" | "grammar" | "json_schema" | "guided_json" | "guided_regex"
            | "guided_choice" | "guided_grammar" | "structured_outputs" => return unsupported(format!("`{name}`")),
            "web_search_options" => conversation.hosted_tools.push("web_search"),
            // These are read below, or ask for nothing.
            "model"
            | "max_tokens"
            | "max_completion_tokens"
            | "tool_choice"
            | "stream_options"
            | "n"
            | "logprobs"
            | "logit_bias"
            | "modalities" => {}
            hint => left_out.note(hint),
        }
    }
    conversation.max_output_tokens = body.get("max_completion_tokens").or(body.get("max_tokens")).u64();
    read_tool_choice(body.get("tool_choice"), &mut conversation);
    Ok(conversation)
}

fn read_format(format: Node<'_>) -> Result<Format<'_>, Unsupported> {
    match format.kind() {
        "text" => Ok(Format::Text),
        "json_object" => Ok(Format::AnyJson),
        "json_schema" => Ok(Format::schema(format.get("json_schema"))),
        _ => unsupported("this `response_format`"),
    }
}

/// The `function` or `custom` object of a tool, of a call to one, or of a choice of one.
fn definition(tool: Node) -> Node {
    tool.get("function").or(tool.get("custom"))
}

fn read_tool(tool: Node) -> Result<Tool, Unsupported> {
    let definition = definition(tool);
    match tool.kind() {
        _ if !definition.is_object() => unsupported("a tool that is not a function"),
        "custom" => Ok(Tool::custom(definition, definition.get("format").get("grammar"))),
        _ => Ok(Tool::function(definition, definition.get("parameters"))),
    }
}

fn read_tool_choice<'a>(choice: Node<'a>, conversation: &mut Conversation<'a>) {
    let name_of = |tool: Node<'a>| definition(tool).get("name").text();
    if choice.kind() == "allowed_tools" {
        let allowed = choice.get("allowed_tools");
        let names: Vec<_> = allowed.get("tools").items().map(name_of).collect();
        conversation.allow_only(&names, allowed.get("mode").text());
    } else if choice.is_object() {
        conversation.tool_choice = ToolChoice::Tool(ToolName::plain(name_of(choice)));
    } else {
        conversation.tool_choice = ToolChoice::from_mode(choice.text());
    }
}

fn read_message<'a>(
    message: Node<'a>,
    conversation: &mut Conversation<'a>,
    left_out: &mut LeftOut,
) -> Result<(), Unsupported> {
    if message.get("audio").or(message.get("function_call")).exists() {
        return unsupported("audio or `function_call` in a message");
    }
    let role = message.get("role").text();
    if role != "tool" && message.get("name").exists() {
        left_out.note("messages[].name");
    }
    let mut parts = parts_of(message.get("content"), read_part)?;
    match role {
        "system" | "developer" => conversation.extend(Role::System, parts),
        "user" => conversation.extend(Role::User, parts),
        "tool" => {
            let breakpoint = parts.extract_if(.., |part| matches!(part, Part::CacheBreakpoint(_))).last();
            let result = ToolResult { call_id: message.get("tool_call_id").text().into(), parts, is_error: false };
            conversation.push(Role::User, Part::Result(result));
            conversation.extend(Role::User, breakpoint);
        }
        "assistant" => {
            let reasoning = message.get("reasoning_content").or(message.get("reasoning")).string();
            let details = message.get("reasoning_details").items();
            conversation.extend(Role::Assistant, reasoning.map(|text| Part::Reasoning(text.into())));
            conversation.extend(Role::Assistant, details.filter_map(|one| Wrapped::part(one.get("data").text())));
            conversation.extend(Role::Assistant, parts);
            conversation.extend(Role::Assistant, message.get("refusal").string().map(Part::text));
            conversation.extend(Role::Assistant, message.get("tool_calls").items().map(read_call));
        }
        _ => return unsupported("a message with an unknown role"),
    }
    Ok(())
}

fn read_call(call: Node) -> Part {
    let definition = definition(call);
    let arguments = match (definition.get("input").string(), definition.get("arguments")) {
        (Some(input), _) => Arguments::custom(input),
        (None, object) if object.is_object() => Arguments::Object(object.raw().unwrap_or_default().into()),
        (None, string) => Arguments::String(string.text()),
    };
    let tool = ToolName::plain(definition.get("name").text());
    Part::Call(Call { id: call.get("id").text().into(), tool, arguments })
}

fn read_part<'a>(part: Node<'a>, parts: &mut Vec<Part<'a>>) -> Result<(), Unsupported> {
    let file = part.get("file");
    parts.push(match part.kind() {
        "text" | "refusal" => Part::text(part.get("text").or(part.get("refusal")).text()),
        "thinking" => Part::Reasoning(part.get("thinking").text().into()),
        "image_url" => {
            let image = part.get("image_url");
            Part::Image(Source::from_url(image.get("url").or(image).text()))
        }
        "file" => match Source::from_url(file.get("file_data").text()) {
            source @ Source::Base64 { .. } => Part::File { name: file.get("filename").string(), source },
            Source::Url(_) => return unsupported("a file id, or a file without a media type"),
        },
        "input_audio" => return unsupported("audio"),
        _ => return unsupported("a content part of this type"),
    });
    parts.extend(part.get("cache_control").raw().map(Part::CacheBreakpoint));
    Ok(())
}
