//! The builders for what a request says to the model: its turns, its tools and its settings.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::json;

use super::{Complete, Conversation, Reply, conversation::Function};
use crate::types::{Effort, Turn};

/// Whether the model must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// It decides for itself.
    #[default]
    Auto,
    /// It must call none.
    None,
    /// It must call at least one.
    Required,
    /// It must call the tool with this name.
    Tool(String),
}

impl Complete {
    /// Adds a conversation's turns and tools.
    pub fn conversation(self, conversation: &Conversation) -> Self {
        let with_turns = conversation.turns().iter().fold(self, Self::turn);
        conversation.tools.iter().fold(with_turns, Self::function)
    }

    /// Adds a system turn. Like all turns and tools it is written for Chat Completions.
    pub fn system(self, text: impl AsRef<str>) -> Self {
        self.turn_of(&[("role", "system"), ("content", text.as_ref())])
    }

    /// Adds a user turn.
    pub fn user(self, text: impl Into<String>) -> Self {
        self.drafting(|draft| draft.begin_user_turn(text.into()))
    }

    /// Adds an assistant turn.
    pub fn assistant(self, text: impl AsRef<str>) -> Self {
        self.turn_of(&[("role", "assistant"), ("content", text.as_ref())])
    }

    /// Adds an earlier reply as an assistant turn, with its tool calls, its reasoning and its signatures.
    pub fn reply(self, reply: &Reply) -> Self {
        self.turn(&reply.into())
    }

    /// Adds the result of the tool call with this id.
    pub fn tool_result(self, id: impl AsRef<str>, result: impl AsRef<str>) -> Self {
        self.turn_of(&[("role", "tool"), ("tool_call_id", id.as_ref()), ("content", result.as_ref())])
    }

    /// Adds any turn, in the form of Chat Completions.
    pub fn message(self, message: impl Serialize) -> Self {
        self.drafting(|draft| {
            let message = draft.json("a message", &message);
            draft.turns().push(&[&message]);
        })
    }

    /// Adds an image to the last turn if that is the user's, or else as a user turn of its own.
    pub fn image_url(self, url: impl Into<String>) -> Self {
        self.drafting(|draft| draft.add_image(url.into()))
    }

    /// Adds an image from its bytes and a type such as `image/png`, as [`image_url`](Self::image_url) does.
    pub fn image(self, media_type: &str, bytes: impl AsRef<[u8]>) -> Self {
        self.image_url(format!("data:{media_type};base64,{}", BASE64_STANDARD.encode(bytes)))
    }

    /// Offers the model a function, whose `parameters` are a JSON Schema.
    pub fn tool(self, name: &str, description: &str, parameters: impl Serialize) -> Self {
        self.function(&Function { name: name.into(), description: description.into(), parameters, strict: false })
    }

    /// Says whether the model must call a tool.
    pub fn tool_choice(self, choice: ToolChoice) -> Self {
        let choice = match choice {
            ToolChoice::Auto => json!("auto"),
            ToolChoice::None => json!("none"),
            ToolChoice::Required => json!("required"),
            ToolChoice::Tool(name) => json!({"type": "function", "function": {"name": name}}),
        };
        self.chat_field("tool_choice", choice)
    }

    /// Ends the answer before any of these texts.
    pub fn stop(self, texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.chat_field("stop", texts.into_iter().map(Into::into).collect::<Vec<String>>())
    }

    /// Says how much the model should reason. A model that cannot is not told.
    pub fn effort(self, effort: Effort) -> Self {
        self.chat_field("reasoning_effort", effort.name())
    }

    /// Sets `temperature`.
    pub fn temperature(self, temperature: f64) -> Self {
        self.field("temperature", temperature)
    }

    /// Sets `top_p`.
    pub fn top_p(self, top_p: f64) -> Self {
        self.field("top_p", top_p)
    }

    /// Caps the answer's length.
    pub fn max_tokens(self, tokens: u32) -> Self {
        self.field("max_tokens", tokens)
    }

    /// Sets any top-level field.
    pub fn field(self, name: impl Into<String>, value: impl Serialize) -> Self {
        self.drafting(|draft| {
            let name = name.into();
            let value = draft.json(&name, &value);
            draft.fields.push((name, value));
        })
    }

    /// Sets a field that only Chat Completions has in this form.
    pub(super) fn chat_field(self, name: &str, value: impl Serialize) -> Self {
        self.field(name, value).drafting(|draft| draft.has_chat_fields = true)
    }

    pub(super) fn function(self, function: &Function<impl Serialize>) -> Self {
        self.drafting(|draft| {
            let function = draft.json("a tool", function);
            draft.tools.push(&[br#"{"type":"function","function":"#, &function, b"}"]);
        })
    }

    fn turn(self, turn: &Turn) -> Self {
        self.drafting(|draft| draft.turns().push_with(|out| crate::wire::chat::write_turn(turn, out)))
    }

    fn turn_of(self, fields: &[(&str, &str)]) -> Self {
        self.drafting(|draft| draft.turns().push_texts(fields))
    }
}
