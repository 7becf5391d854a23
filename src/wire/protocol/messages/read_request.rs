//! Reads a Messages request into a conversation.

use crate::wire::{
    conversation::{
        Arguments, Call, Conversation, Effort, Format, Part, Role, Source, Tool, ToolChoice, ToolName, ToolResult,
    },
    json::Node,
    outgoing::{LeftOut, Unsupported, unsupported},
    protocol::{list, parts_of, read_other_tool},
    state::Wrapped,
};

/// Claude Code leads its system text with this line, whose value changes with every request.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub(crate) fn read_request<'a>(body: Node<'a>, left_out: &mut LeftOut) -> Result<Conversation<'a>, Unsupported> {
    let mut reader = Reader { conversation: Conversation::default(), left_out };
    reader.read_settings(body)?;
    list(body.get("tools"))?.try_for_each(|tool| reader.read_tool(tool))?;
    reader.read_system(body.get("system"))?;
    let messages: Vec<_> = list(body.get("messages"))?.collect();
    let last_user = messages.iter().rposition(|message| message.get("role").text() == "user");
    for (index, message) in messages.iter().enumerate() {
        let is_cleared = message.get("clear_at").text() == "next_user_message" && Some(index) < last_user;
        if !is_cleared {
            reader.read_message(*message)?;
        }
    }
    if messages.last().is_some_and(|message| message.get("role").text() == "assistant") {
        return unsupported("a prefilled assistant turn");
    }
    Ok(reader.conversation)
}

struct Reader<'a, 'l> {
    conversation: Conversation<'a>,
    left_out: &'l mut LeftOut,
}

impl<'a> Reader<'a, '_> {
    fn read_settings(&mut self, body: Node<'a>) -> Result<(), Unsupported> {
        let conversation = &mut self.conversation;
        for (name, value) in body.fields().filter(|(_, value)| value.exists()) {
            match name {
                "max_tokens" => conversation.max_output_tokens = value.u64(),
                "temperature" => conversation.temperature = value.raw(),
                "top_p" => conversation.top_p = value.raw(),
                "stop_sequences" => conversation.stop = value.items().filter_map(Node::string).collect(),
                "stream" => conversation.is_stream = value.is_true(),
                "tool_choice" => {
                    conversation.is_serial = value.get("disable_parallel_tool_use").is_true();
                    conversation.tool_choice = match value.kind() {
                        "tool" => ToolChoice::Tool(ToolName::plain(value.get("name").text())),
                        "any" => ToolChoice::Required,
                        mode => ToolChoice::from_mode(mode),
                    };
                }
                "mcp_servers" if value.items().next().is_none() => {}
                "container" | "mcp_servers" | "inference_geo" | "thread" | "compaction" => {
                    return unsupported(format!("`{name}`"));
                }
                "model" | "messages" | "system" | "tools" | "thinking" | "output_config" | "output_format" => {}
                hint => self.left_out.note(hint),
            }
        }
        let config = body.get("output_config");
        let format = config.get("format").or(body.get("output_format"));
        if format.exists() {
            conversation.format = Format::schema(format);
        }
        if let Format::Schema { is_strict, .. } = &mut conversation.format {
            *is_strict = true;
        }
        let thinking = body.get("thinking");
        conversation.effort = effort(thinking, config);
        conversation.shows_reasoning =
            matches!(thinking.kind(), "enabled" | "adaptive") && thinking.get("display").text() != "omitted";
        Ok(())
    }

    fn read_tool(&mut self, tool: Node<'a>) -> Result<(), Unsupported> {
        if !matches!(tool.kind(), "" | "custom") {
            return read_other_tool(tool, &mut self.conversation);
        }
        let callers = tool.get("allowed_callers");
        if callers.exists() && callers.items().all(|caller| caller.text() != "direct") {
            return unsupported("a tool that only code may call");
        }
        if tool.get("input_examples").exists() {
            self.left_out.note("tools[].input_examples");
        }
        self.conversation.tools.push(Tool::function(tool, tool.get("input_schema")));
        Ok(())
    }

    fn read_system(&mut self, system: Node<'a>) -> Result<(), Unsupported> {
        for mut part in parts_of(system, |block, parts| self.read_block(block, parts))? {
            if let Part::Text(text) = &mut part
                && text.starts_with(BILLING_LINE)
            {
                *text = text.split_once(r"\n").map_or("", |(_, rest)| rest).to_owned().into();
                self.left_out.note("system[].billing_header");
            }
            self.conversation.push(Role::System, part);
        }
        Ok(())
    }

    fn read_message(&mut self, message: Node<'a>) -> Result<(), Unsupported> {
        let role = match message.get("role").text() {
            "system" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            _ => return unsupported("a message with an unknown role"),
        };
        if self.conversation.effort != Some(Effort::None) {
            let effort = Effort::parse(message.get("output_config").get("effort").text());
            self.conversation.effort = effort.or(self.conversation.effort);
        }
        let parts = parts_of(message.get("content"), |block, parts| self.read_block(block, parts))?;
        self.conversation.extend(role, parts);
        Ok(())
    }

    fn read_block(&mut self, block: Node<'a>, parts: &mut Vec<Part<'a>>) -> Result<(), Unsupported> {
        match block.kind() {
            "text" => parts.push(Part::text(block.get("text").text())),
            "image" => parts.push(Part::Image(read_source(block.get("source"))?)),
            "document" => self.read_document(block, parts)?,
            "search_result" => self.read_search_result(block, parts),
            "thinking" | "redacted_thinking" => {
                parts.push(Part::Reasoning(block.get("thinking").text().into()));
                parts.extend(Wrapped::part(block.get("signature").text()));
            }
            "tool_use" => parts.push(Part::Call(Call {
                id: block.get("id").text().into(),
                tool: ToolName::plain(block.get("name").text()),
                arguments: Arguments::Object(block.get("input").raw().unwrap_or("{}").into()),
            })),
            "tool_result" => {
                let mut content = parts_of(block.get("content"), |block, parts| self.read_block(block, parts))?;
                content.retain(|part| matches!(part, Part::Text(_) | Part::Image(_) | Part::File { .. }));
                let call_id = block.get("tool_use_id").text().into();
                parts.push(Part::Result(ToolResult {
                    call_id,
                    parts: content,
                    is_error: block.get("is_error").is_true(),
                }));
            }
            "tool_reference" => {
                let name = block.get("tool_name").text();
                self.load_tool(name);
                parts.push(Part::text(format!("The tool {name} is now available.")));
            }
            "tool_addition" | "tool_removal" => self.change_tools(block)?,
            "compaction" => self.compact(block, parts)?,
            "fallback" | "mcp_tool_listing" => self.left_out.note(&format!("messages[].{}", block.kind())),
            kind if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {
                let found = block.get("content").get("tool_references");
                found.items().for_each(|reference| self.load_tool(reference.get("tool_name").text()));
                parts.push(Part::record(block));
            }
            _ => return unsupported("a content block of this type"),
        }
        parts.extend(block.get("cache_control").raw().map(Part::CacheBreakpoint));
        Ok(())
    }

    fn read_document(&mut self, document: Node<'a>, parts: &mut Vec<Part<'a>>) -> Result<(), Unsupported> {
        if document.get("citations").get("enabled").is_true() {
            return unsupported("citations");
        }
        let title = document.get("title").string();
        parts.extend(title.into_iter().chain(document.get("context").string()).map(Part::text));
        let source = document.get("source");
        match source.kind() {
            "text" => parts.push(Part::text(source.get("data").text())),
            "content" => parts.extend(parts_of(source.get("content"), |block, parts| self.read_block(block, parts))?),
            _ => parts.push(Part::File { name: title, source: read_source(source)? }),
        }
        Ok(())
    }

    fn read_search_result(&mut self, result: Node<'a>, parts: &mut Vec<Part<'a>>) {
        if result.get("citations").get("enabled").is_true() {
            self.left_out.note("citations");
        }
        parts.push(Part::text(format!("{} ({})", result.get("title").text(), result.get("source").text())));
        parts.extend(result.get("content").items().map(|block| Part::text(block.get("text").text())));
    }

    fn load_tool(&mut self, name: &str) {
        for tool in self.conversation.tools.iter_mut().filter(|tool| tool.name.name == name) {
            tool.is_deferred = false;
        }
    }

    fn change_tools(&mut self, change: Node<'a>) -> Result<(), Unsupported> {
        let tool = change.get("tool");
        let name = tool.get("name").text();
        match (change.kind(), tool.kind()) {
            ("tool_addition", "tool_definition") => self.read_tool(tool.get("definition"))?,
            ("tool_addition", "tool_reference") => self.load_tool(name),
            ("tool_removal", "tool_reference") => self.conversation.tools.retain(|tool| tool.name.name != name),
            _ => return unsupported("a change to an MCP server's tools"),
        }
        Ok(())
    }

    /// Anthropic ignores everything before a compaction block, apart from the system text.
    fn compact(&mut self, block: Node<'a>, parts: &mut Vec<Part<'a>>) -> Result<(), Unsupported> {
        let Some(summary) = block.get("content").string() else {
            return (!block.get("encrypted_content").exists()).ok_or_else(Unsupported::foreign_compaction);
        };
        let system_turns = usize::from(!self.conversation.split_system().0.is_empty());
        self.conversation.turns.truncate(system_turns);
        parts.clear();
        self.conversation.push(Role::User, Part::summary(summary));
        block.get("tool_changes").items().try_for_each(|change| self.change_tools(change))
    }
}

fn effort(thinking: Node, config: Node) -> Option<Effort> {
    if thinking.kind() == "disabled" {
        return Some(Effort::None);
    }
    let by_budget = || match thinking.get("budget_tokens").u64() {
        Some(..4096) => Effort::Low,
        Some(16384..) => Effort::High,
        _ => Effort::Medium,
    };
    Effort::parse(config.get("effort").text()).or_else(|| thinking.exists().then(by_budget))
}

fn read_source(source: Node) -> Result<Source, Unsupported> {
    match source.kind() {
        "base64" => Ok(Source::Base64 { media_type: source.get("media_type").text(), data: source.get("data").text() }),
        "url" => Ok(Source::Url(source.get("url").text())),
        _ => unsupported("a file id"),
    }
}
