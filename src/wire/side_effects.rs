//! Finds the tools in a request whose use a second attempt could repeat.

use memchr::memmem;

use super::json::{Node, Object, Tree};
use crate::types::Api;

/// What can come of offering a tool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    /// The caller runs it, so the provider only names the call.
    None,
    /// The provider runs it, and nothing outside the answer changes.
    ReadOnly,
    /// The provider runs it, and it may change something. Any type that we do not know counts as this.
    SideEffects,
}

/// Types as the `openai` and `anthropic` SDKs list them. Anthropic's end in a date, so prefixes are matched.
const RUN_BY_CALLER: [&str; 5] = ["function", "custom", "namespace", "local_shell", "apply_patch"];
const RUN_BY_CALLER_PREFIXES: [&str; 6] =
    ["bash_2", "text_editor_2", "computer", "memory_2", "wait_2", "browser_toolset_"];
const READ_ONLY: [&str; 5] = ["file_search", "x_search", "clock", "video_read", "image_generation"];
const READ_ONLY_PREFIXES: [&str; 4] = ["web_search", "web_fetch", "tool_search", "advisor_2"];

impl Effect {
    pub fn of(tool: Node) -> Self {
        let kind = tool.kind();
        let begins_with = |prefixes: &[&str]| prefixes.iter().any(|prefix| kind.starts_with(prefix));
        match kind {
            "" => Self::None,
            "tool_search" | "video_read" if tool.get("execution").text() == "client" => Self::None,
            "shell" if matches!(tool.get("environment").kind(), "" | "local") => Self::None,
            _ if RUN_BY_CALLER.contains(&kind) || begins_with(&RUN_BY_CALLER_PREFIXES) => Self::None,
            _ if READ_ONLY.contains(&kind) || begins_with(&READ_ONLY_PREFIXES) => Self::ReadOnly,
            _ => Self::SideEffects,
        }
    }
}

/// What a request's tools amount to, wherever it offers them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tools {
    /// The types of those that have side effects.
    pub with_side_effects: Vec<String>,
    /// There is more than plain functions in `tools`, which servers that imitate Responses may ignore.
    pub go_beyond_functions: bool,
}

/// Deep enough for a tool's `environment` in a namespace in an item of the input.
const DEPTH: usize = 7;
/// A history without any of these words offers no tool.
const INPUT_MARKERS: [&str; 2] = [r#""tools""#, r#""mcp_approval_response""#];
const MESSAGES_MARKERS: [&str; 1] = [r#""tool_addition""#];

impl Tools {
    pub(super) fn of(api: Api, body: &Object) -> Self {
        let mut tools = Self::default();
        if body.items("mcp_servers").next().is_some() {
            tools.add_side_effect("mcp");
        }
        if let Some(list) = body.raw("tools") {
            tools.scan(list, |tools, root| tools.add_list(root));
        }
        if body.mentions("input", &INPUT_MARKERS) {
            tools.add_turns(body.raw("input").unwrap_or_default());
        }
        if api == Api::Messages && body.mentions("messages", &MESSAGES_MARKERS) {
            tools.add_turns(body.raw("messages").unwrap_or_default());
        }
        tools
    }

    /// Adds the tools that these input items offer.
    pub fn add_items(&mut self, items: &[u8]) {
        if INPUT_MARKERS.iter().any(|word| memmem::find(items, word.as_bytes()).is_some()) {
            self.add_turns(items);
        }
    }

    fn add_turns(&mut self, turns: &[u8]) {
        self.scan(turns, |tools, root| root.items().for_each(|turn| tools.add_turn(turn)));
    }

    fn scan(&mut self, json: &[u8], add: impl FnOnce(&mut Self, Node)) {
        match Tree::parse_to_depth(json, DEPTH) {
            Ok(tree) => add(self, tree.root()),
            Err(_) => self.add_side_effect("unreadable"),
        }
    }

    fn add_turn(&mut self, turn: Node) {
        match turn.kind() {
            "mcp_approval_response" => self.add_side_effect("mcp"),
            // This lists what a server once had, and offers nothing.
            "mcp_list_tools" => {}
            _ if turn.get("tools").exists() => {
                self.go_beyond_functions = true;
                turn.get("tools").children().filter(|list| list.is_array()).for_each(|list| self.add_list(list));
                self.add_list(turn.get("tools"));
            }
            _ => {}
        }
        for block in turn.get("content").items() {
            for change in [block].into_iter().chain(block.get("tool_changes").items()) {
                self.add_tool(change.get("tool").get("definition"));
            }
        }
    }

    fn add_list(&mut self, list: Node) {
        list.items().for_each(|tool| self.add_tool(tool));
    }

    fn add_tool(&mut self, tool: Node) {
        self.go_beyond_functions |= !matches!(tool.kind(), "" | "function");
        if Effect::of(tool) == Effect::SideEffects {
            self.add_side_effect(tool.kind());
        }
        if tool.kind() == "namespace" {
            self.add_list(tool.get("tools"));
        }
    }

    fn add_side_effect(&mut self, kind: &str) {
        if self.with_side_effects.last().is_none_or(|last| last != kind) {
            self.with_side_effects.push(kind.into());
        }
    }
}
