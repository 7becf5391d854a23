//! A request in no protocol's terms.
//!
//! ```text
//! Chat ─read─┐                     ┌─write─ Chat
//! Messages ──┼─> Conversation ─fit─┼─────── Messages
//! Responses ─┘                     └─────── Responses
//! ```
//!
//! Each protocol has one reader and one writer, in [`protocol`](super::protocol). [`Conversation::fit`] runs between
//! them, and makes every change that a target needs. All three steps are deterministic and treat each turn by what
//! precedes it, so a provider sees the same prefix at every turn and its prompt cache keeps working.
//!
//! Texts, schemas and arguments are borrowed as JSON text, which keeps the order of keys and the digits of numbers.

mod fit;
pub(super) mod schema;
#[cfg(test)]
mod tests;
pub(super) mod tool_ids;
mod tools;

use std::borrow::Cow;

pub(crate) use self::tools::ToolMap;
use super::{
    json::{Escaped, Node, Patch, escape},
    state::Wrapped,
};
pub(crate) use crate::types::Effort;

#[derive(Debug, Default)]
pub(crate) struct Conversation<'a> {
    pub turns: Vec<Turn<'a>>,
    /// The tools that the caller runs.
    pub tools: Vec<Tool<'a>>,
    /// The types of the read-only tools that the provider would run.
    pub hosted_tools: Vec<&'a str>,
    pub tool_choice: ToolChoice<'a>,
    /// At most one tool call in an answer.
    pub is_serial: bool,
    pub format: Format<'a>,
    /// `None` leaves it to the model's default.
    pub effort: Option<Effort>,
    /// The caller wants to read the reasoning, or a summary of it.
    pub shows_reasoning: bool,
    pub max_output_tokens: Option<u64>,
    /// As JSON text.
    pub temperature: Option<&'a str>,
    pub top_p: Option<&'a str>,
    pub stop: Vec<&'a str>,
    pub is_stream: bool,
    /// The caller wants a summary that can replace the turns so far.
    pub is_compaction: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Turn<'a> {
    pub role: Role,
    pub parts: Vec<Part<'a>>,
}

/// Tool results are parts of a user's turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    System,
    User,
    Assistant,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Part<'a> {
    Text(Escaped<'a>),
    Image(Source<'a>),
    File {
        name: Option<&'a str>,
        source: Source<'a>,
    },
    /// What the model thought, as far as the caller was shown it.
    Reasoning(Escaped<'a>),
    /// Reasoning that only its issuer can read.
    State(Box<Wrapped>),
    Call(Call<'a>),
    Result(ToolResult<'a>),
    /// The caller's `cache_control` for the part before it, as JSON text.
    CacheBreakpoint(&'a str),
}

#[derive(Debug, PartialEq)]
pub(crate) enum Source<'a> {
    Url(&'a str),
    Base64 { media_type: &'a str, data: &'a str },
}

#[derive(Debug, PartialEq)]
pub(crate) struct Call<'a> {
    pub id: Escaped<'a>,
    pub tool: ToolName<'a>,
    pub arguments: Arguments<'a>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Arguments<'a> {
    /// A JSON object's text.
    Object(Cow<'a, str>),
    /// A string that should hold one.
    String(&'a str),
}

#[derive(Debug, PartialEq)]
pub(crate) struct ToolResult<'a> {
    pub call_id: Escaped<'a>,
    /// Texts, images and files.
    pub parts: Vec<Part<'a>>,
    pub is_error: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ToolName<'a> {
    /// Empty outside any namespace.
    pub namespace: &'a str,
    pub name: Escaped<'a>,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Tool<'a> {
    pub name: ToolName<'a>,
    pub kind: ToolKind,
    pub description: Escaped<'a>,
    /// The JSON Schema of its arguments, as text; empty if it takes none.
    pub schema: Cow<'a, str>,
    pub is_strict: bool,
    /// The model is meant to see it only once a search has found it.
    pub is_deferred: bool,
}

/// Every tool goes to a target as a function. This says how its calls are given back to the caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ToolKind {
    #[default]
    Function,
    /// It takes free text, which travels in the argument [`CUSTOM_INPUT`].
    Custom,
    /// It searches for deferred tools.
    Search,
}

pub(crate) const CUSTOM_INPUT: &str = "input";

#[derive(Debug, Default, PartialEq)]
pub(crate) enum ToolChoice<'a> {
    #[default]
    Auto,
    None,
    Required,
    Tool(ToolName<'a>),
}

#[derive(Debug, Default, PartialEq)]
pub(crate) enum Format<'a> {
    #[default]
    Text,
    AnyJson,
    Schema {
        name: &'a str,
        description: Option<&'a str>,
        schema: Cow<'a, str>,
        is_strict: bool,
    },
}

impl<'a> Conversation<'a> {
    /// Adds a part to the last turn if that has the same role, or else begins a turn.
    pub fn push(&mut self, role: Role, part: Part<'a>) {
        self.extend(role, [part]);
    }

    /// The same for several parts.
    pub fn extend(&mut self, role: Role, parts: impl IntoIterator<Item = Part<'a>>) {
        match self.turns.last_mut() {
            Some(turn) if turn.role == role => turn.parts.extend(parts),
            _ => {
                // A `Vec` is taken over as it is.
                let parts = Vec::from_iter(parts);
                self.turns.extend((!parts.is_empty()).then_some(Turn { role, parts }));
            }
        }
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part<'a>> {
        self.turns.iter().flat_map(|turn| &turn.parts)
    }

    /// The system turn that leads the conversation, if any, and the other turns.
    pub fn split_system(&self) -> (&[Part<'a>], &[Turn<'a>]) {
        match self.turns.split_first() {
            Some((first, rest)) if first.role == Role::System => (&first.parts, rest),
            _ => (&[], &self.turns),
        }
    }

    /// Keeps only the tools that an `allowed_tools` choice names.
    pub fn allow_only(&mut self, names: &[&str], mode: &str) {
        self.tools.retain(|tool| names.contains(&&*tool.name.name));
        self.tool_choice = ToolChoice::from_mode(mode);
    }
}

impl<'a> Part<'a> {
    pub fn text(escaped: impl Into<Escaped<'a>>) -> Self {
        Self::Text(escaped.into())
    }

    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// A summary that stands for earlier turns.
    pub fn summary(escaped: &str) -> Self {
        Self::text(format!(r"Summary of the conversation so far:\n\n{escaped}"))
    }

    /// A record of a hosted tool's work, such as a search and its results, as text that any model can read.
    pub fn record(node: Node) -> Self {
        fn remove_private(node: Node, patch: &mut Patch) {
            for (name, value) in node.fields() {
                if name.starts_with("encrypted_") || name == "cache_control" {
                    patch.remove(value);
                }
            }
            node.children().for_each(|child| remove_private(child, patch));
        }
        let mut patch = Patch::default();
        remove_private(node, &mut patch);
        patch.remove(node.get("id"));
        patch.remove(node.get("tool_use_id"));
        Self::text(escape(&patch.apply_to_string(node)))
    }
}

impl<'a> Source<'a> {
    /// A link, or the contents of a `data:` URL.
    pub fn from_url(url: &'a str) -> Self {
        match url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) {
            Some((media_type, data)) => Self::Base64 { media_type, data },
            None => Self::Url(url),
        }
    }

    /// The pieces of its URL.
    pub fn url(&self) -> [&'a str; 4] {
        match *self {
            Self::Url(url) => [url, "", "", ""],
            Self::Base64 { media_type, data } => ["data:", media_type, ";base64,", data],
        }
    }
}

impl<'a> Arguments<'a> {
    /// The arguments for a custom tool's free text.
    pub fn custom(escaped: &str) -> Self {
        Self::Object(format!(r#"{{"{CUSTOM_INPUT}":"{escaped}"}}"#).into())
    }
}

impl<'a> ToolName<'a> {
    pub fn plain(name: &'a str) -> Self {
        Self { namespace: "", name: name.into() }
    }
}

impl<'a> Tool<'a> {
    /// A function from the fields that all three protocols share, and its schema.
    pub fn function(definition: Node<'a>, schema: Node<'a>) -> Self {
        Self {
            name: ToolName::plain(definition.get("name").text()),
            kind: ToolKind::Function,
            description: definition.get("description").text().into(),
            schema: schema.raw().unwrap_or_default().into(),
            is_strict: definition.get("strict").is_true(),
            is_deferred: definition.get("defer_loading").is_true(),
        }
    }

    /// A tool that takes free text. A function cannot enforce its `grammar`, so the model is shown that.
    pub fn custom(definition: Node<'a>, grammar: Node<'a>) -> Self {
        let mut about = String::from("The tool's whole input, as plain text.");
        if let Some(rules) = grammar.get("definition").string() {
            about += &format!(r" It must match this {} grammar:\n{rules}", grammar.get("syntax").text());
        }
        let properties = format!(r#"{{"{CUSTOM_INPUT}":{{"type":"string","description":"{about}"}}}}"#);
        let schema = format!(r#"{{"type":"object","properties":{properties},"required":["{CUSTOM_INPUT}"]}}"#);
        Self { kind: ToolKind::Custom, schema: schema.into(), ..Self::function(definition, definition.get("")) }
    }
}

impl ToolChoice<'_> {
    /// From one of the words that OpenAI's two protocols use.
    pub fn from_mode(mode: &str) -> Self {
        match mode {
            "none" => Self::None,
            "required" => Self::Required,
            _ => Self::Auto,
        }
    }

    /// That word, unless one tool is chosen.
    pub fn mode(&self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::None => "none",
            Self::Required | Self::Tool(_) => "required",
        }
    }

    pub fn is_forced(&self) -> bool {
        matches!(self, Self::Required | Self::Tool(_))
    }
}

impl<'a> Format<'a> {
    /// From an object with a `schema`, and perhaps a `name`, a `description` and `strict`.
    pub fn schema(definition: Node<'a>) -> Self {
        let Some(schema) = definition.get("schema").raw() else { return Self::AnyJson };
        Self::Schema {
            name: definition.get("name").string().unwrap_or("output"),
            description: definition.get("description").string(),
            schema: schema.into(),
            is_strict: definition.get("strict").is_true(),
        }
    }
}
