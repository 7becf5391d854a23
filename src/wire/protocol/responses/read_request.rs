//! Reads a Responses request into a conversation.

use crate::wire::{
    conversation::{
        Arguments, Call, Conversation, Effort, Format, Part, Role, Source, Tool, ToolChoice, ToolKind, ToolName,
        ToolResult,
    },
    json::{Node, escape},
    outgoing::{LeftOut, Unsupported, unsupported},
    protocol::{list, parts_of, read_other_tool},
    state::{self, Wrapped},
};

const TOOL_SEARCH: &str = "tool_search";

pub(crate) fn read_request<'a>(body: Node<'a>, left_out: &mut LeftOut) -> Result<Conversation<'a>, Unsupported> {
    let mut reader = Reader { conversation: Conversation::default(), left_out };
    reader.read_settings(body)?;
    reader.read_tools(body.get("tools"))?;
    reader.conversation.extend(Role::System, body.get("instructions").string().map(Part::text));
    match body.get("input").string() {
        Some(text) => reader.conversation.push(Role::User, Part::text(text)),
        None => list(body.get("input"))?.try_for_each(|item| reader.read_item(item))?,
    }
    reader.read_tool_choice(body.get("tool_choice"));
    Ok(reader.conversation)
}

/// An input item's type, which messages and references may leave out.
pub(crate) fn item_kind(item: Node<'_>) -> &str {
    match item.kind() {
        "" if item.get("role").exists() => "message",
        "" => "item_reference",
        kind => kind,
    }
}

struct Reader<'a, 'l> {
    conversation: Conversation<'a>,
    left_out: &'l mut LeftOut,
}

impl<'a> Reader<'a, '_> {
    fn read_settings(&mut self, body: Node<'a>) -> Result<(), Unsupported> {
        for (name, value) in body.fields().filter(|(_, value)| value.exists()) {
            let conversation = &mut self.conversation;
            match name {
                "max_output_tokens" => conversation.max_output_tokens = value.u64(),
                "temperature" => conversation.temperature = value.raw(),
                "top_p" => conversation.top_p = value.raw(),
                "stream" => conversation.is_stream = value.is_true(),
                "parallel_tool_calls" => conversation.is_serial = !value.is_true(),
                "reasoning" => self.read_reasoning(value),
                "text" => self.read_text(value)?,
                "background" if value.is_true() => return unsupported("`background`"),
                "top_logprobs" if value.u64() > Some(0) => return unsupported("`top_logprobs`"),
                "previous_response_id" => return Err(Unsupported::no_copy(value.text())),
                "conversation" | "prompt" => return unsupported(format!("`{name}`, which another provider holds")),
                // These are read elsewhere, are honoured by the gateway itself, or ask for nothing.
                "model" | "input" | "instructions" | "tools" | "tool_choice" | "store" | "include"
                | "stream_options" | "background" | "top_logprobs" => {}
                hint => self.left_out.note(hint),
            }
        }
        Ok(())
    }

    fn read_reasoning(&mut self, reasoning: Node<'a>) {
        for (name, value) in reasoning.fields().filter(|(_, value)| value.exists()) {
            match name {
                "effort" => self.conversation.effort = Effort::parse(value.text()),
                "summary" | "generate_summary" => self.conversation.shows_reasoning = true,
                hint => self.left_out.note(&format!("reasoning.{hint}")),
            }
        }
    }

    fn read_text(&mut self, text: Node<'a>) -> Result<(), Unsupported> {
        if text.get("verbosity").exists() {
            self.left_out.note("text.verbosity");
        }
        let format = text.get("format");
        self.conversation.format = match format.kind() {
            "" | "text" => Format::Text,
            "json_object" => Format::AnyJson,
            "json_schema" => Format::schema(format),
            _ => return unsupported("this `text.format`"),
        };
        Ok(())
    }

    fn read_tools(&mut self, tools: Node<'a>) -> Result<(), Unsupported> {
        for tool in list(tools)? {
            if tool.kind() != "namespace" {
                self.read_tool(tool)?;
                continue;
            }
            let first = self.conversation.tools.len();
            list(tool.get("tools"))?.try_for_each(|member| self.read_tool(member))?;
            let members = &mut self.conversation.tools[first..];
            let namespace = tool.get("name").text();
            members.iter_mut().for_each(|member| member.name.namespace = namespace);
            // No other protocol has a place for a namespace's description, so its first tool carries it.
            let about = tool.get("description").text();
            if let Some(member) = members.first_mut().filter(|_| !about.is_empty()) {
                member.description.to_mut().push_str(&format!(r"\n\nAbout the {namespace} tools: {about}"));
            }
        }
        Ok(())
    }

    fn read_tool(&mut self, tool: Node<'a>) -> Result<(), Unsupported> {
        let callers = tool.get("allowed_callers");
        if callers.exists() && callers.items().all(|caller| caller.text() != "direct") {
            return unsupported("a tool that only code may call");
        }
        let function = || Tool::function(tool, tool.get("parameters"));
        self.conversation.tools.push(match tool.kind() {
            "function" => function(),
            "custom" => Tool::custom(tool, tool.get("format")),
            TOOL_SEARCH if tool.get("execution").text() == "client" => {
                Tool { name: ToolName::plain(TOOL_SEARCH), kind: ToolKind::Search, ..function() }
            }
            _ => return read_other_tool(tool, &mut self.conversation),
        });
        Ok(())
    }

    fn read_tool_choice(&mut self, choice: Node<'a>) {
        let name_of = |tool: Node<'a>| tool.get("name").or(tool.get("type")).text();
        if choice.kind() == "allowed_tools" {
            let names: Vec<_> = choice.get("tools").items().map(name_of).collect();
            self.conversation.allow_only(&names, choice.get("mode").text());
        } else if choice.is_object() {
            self.conversation.tool_choice = ToolChoice::Tool(ToolName::plain(name_of(choice)));
        } else {
            self.conversation.tool_choice = ToolChoice::from_mode(choice.text());
        }
    }

    fn read_item(&mut self, item: Node<'a>) -> Result<(), Unsupported> {
        let name = || ToolName { namespace: item.get("namespace").text(), name: item.get("name").text().into() };
        let is_callers = || item.get("execution").text() == "client";
        match item_kind(item) {
            "message" => self.read_message(item)?,
            "reasoning" => self.read_reasoning_item(item),
            "function_call" => self.push_call(item, name(), Arguments::String(item.get("arguments").text())),
            "custom_tool_call" => self.push_call(item, name(), Arguments::custom(item.get("input").text())),
            "function_call_output" | "custom_tool_call_output" => {
                self.push_result(item, parts_of(item.get("output"), read_part)?);
            }
            "tool_search_call" if is_callers() => {
                let arguments = item.get("arguments").raw().filter(|raw| raw.starts_with('{')).unwrap_or("{}");
                self.push_call(item, ToolName::plain(TOOL_SEARCH), Arguments::Object(arguments.into()));
            }
            "tool_search_output" => {
                let found = self.load_tools(item.get("tools"))?;
                if is_callers() {
                    self.push_result(item, vec![Part::text(format!("These tools are now available: {found}."))]);
                }
            }
            "additional_tools" => self.read_tools(item.get("tools"))?,
            "compaction" => {
                let summary = state::open_summary(item.get("encrypted_content").text());
                let summary = summary.ok_or_else(Unsupported::foreign_compaction)?;
                self.conversation.push(Role::User, Part::summary(&escape(&summary)));
            }
            "compaction_trigger" => self.conversation.is_compaction = true,
            "configuration_update" if !item.get("tools").exists() => {
                self.read_reasoning(item.get("reasoning"));
                if item.get("text").exists() {
                    self.read_text(item.get("text"))?;
                }
            }
            "current_time_reminder" => {
                let reminder = format!("The time is {}.", item.get("current_time").text());
                self.conversation.push(Role::System, Part::text(reminder));
            }
            kind @ ("reasoning_deadline" | "mcp_list_tools") => self.left_out.note(&format!("input[].{kind}")),
            "item_reference" if item.get("id").text().starts_with("rs_") => self.left_out.note(LeftOut::REASONING),
            "item_reference" => return Err(Unsupported::no_copy(item.get("id").text())),
            "image_generation_call" | "computer_call_output" => {
                return unsupported("an image that a tool's item holds");
            }
            kind if kind.ends_with("_call") => self.conversation.push(Role::Assistant, Part::record(item)),
            kind if kind.ends_with("_call_output") => self.conversation.push(Role::User, Part::record(item)),
            _ => return unsupported("an input item of this type"),
        }
        Ok(())
    }

    fn read_message(&mut self, message: Node<'a>) -> Result<(), Unsupported> {
        let role = match message.get("role").text() {
            "system" | "developer" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            _ => return unsupported("a message with an unknown role"),
        };
        self.conversation.extend(role, parts_of(message.get("content"), read_part)?);
        Ok(())
    }

    fn read_reasoning_item(&mut self, item: Node<'a>) {
        let texts = item.get("summary").items().chain(item.get("content").items());
        let mut parts: Vec<_> = texts.map(|part| Part::Reasoning(part.get("text").text().into())).collect();
        parts.extend(Wrapped::part(item.get("encrypted_content").text()));
        if parts.is_empty() {
            self.left_out.note(LeftOut::REASONING);
        }
        self.conversation.extend(Role::Assistant, parts);
    }

    /// Adds the tools that a search has found, and lists their names.
    fn load_tools(&mut self, tools: Node<'a>) -> Result<String, Unsupported> {
        let first = self.conversation.tools.len();
        self.read_tools(tools)?;
        let found = &mut self.conversation.tools[first..];
        found.iter_mut().for_each(|tool| tool.is_deferred = false);
        Ok(found.iter().map(|tool| &*tool.name.name).collect::<Vec<_>>().join(", "))
    }

    fn push_call(&mut self, item: Node<'a>, tool: ToolName<'a>, arguments: Arguments<'a>) {
        let call = Call { id: item.get("call_id").text().into(), tool, arguments };
        self.conversation.push(Role::Assistant, Part::Call(call));
    }

    fn push_result(&mut self, item: Node<'a>, parts: Vec<Part<'a>>) {
        let result = ToolResult { call_id: item.get("call_id").text().into(), parts, is_error: false };
        self.conversation.push(Role::User, Part::Result(result));
    }
}

fn read_part<'a>(part: Node<'a>, parts: &mut Vec<Part<'a>>) -> Result<(), Unsupported> {
    parts.push(match part.kind() {
        "input_text" | "output_text" | "text" | "refusal" => {
            Part::text(part.get("text").or(part.get("refusal")).text())
        }
        "input_image" | "input_file" if part.get("file_id").exists() => return unsupported("a file id"),
        "input_image" => Part::Image(Source::from_url(part.get("image_url").text())),
        "input_file" => {
            let source = Source::from_url(part.get("file_data").or(part.get("file_url")).text());
            if matches!(source, Source::Url(_)) && part.get("file_data").exists() {
                return unsupported("a file without a media type");
            }
            Part::File { name: part.get("filename").string(), source }
        }
        _ => return unsupported("a content part of this type"),
    });
    Ok(())
}
