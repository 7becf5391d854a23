//! A history that an application keeps between requests.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_json::Value;

use crate::{
    types::{CustomRequest, Turn},
    wire::chat,
};

const FORMAT: u32 = 1;

/// The turns of a conversation, and the tools that it offers. It can go to any provider, and loses nothing on the way:
/// each reply keeps its reasoning, and the signatures that its provider wants back.
///
/// Its serde form has a `version`, and every later release reads it.
///
/// ```no_run
/// use understudy::{Complete, Conversation, Understudy};
///
/// # async fn run(system: Understudy) -> Result<(), Box<dyn std::error::Error>> {
/// let mut chat = Conversation::new().system("Be brief.").user("Why is the sky blue?");
/// let reply = system.complete(Complete::new("chat").conversation(&chat)).await?;
/// chat.push(&reply);
/// chat.push_user("And sunsets?");
/// let stored = serde_json::to_string(&chat)?;
/// # Ok(()) }
/// ```
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conversation {
    #[serde(deserialize_with = "known_format")]
    version: u32,
    turns: Vec<Turn>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) tools: Vec<Function>,
}

/// A tool, as the `function` of Chat Completions.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Function<P = Value> {
    pub name: String,
    pub description: String,
    pub parameters: P,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub strict: bool,
}

fn known_format<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        FORMAT => Ok(FORMAT),
        other => Err(D::Error::custom(format!("the conversation has format {other}, and this release reads {FORMAT}"))),
    }
}

impl Default for Conversation {
    fn default() -> Self {
        Self { version: FORMAT, turns: Vec::new(), tools: Vec::new() }
    }
}

impl Conversation {
    /// No turn yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a system turn.
    #[must_use]
    pub fn system(mut self, text: impl Into<String>) -> Self {
        self.push(Turn::system(text));
        self
    }

    /// Adds a user's turn.
    #[must_use]
    pub fn user(mut self, text: impl Into<String>) -> Self {
        self.push_user(text);
        self
    }

    /// Adds a [`Turn`], or a whole [`Reply`](crate::Reply).
    pub fn push(&mut self, turn: impl Into<Turn>) {
        self.turns.push(turn.into());
    }

    /// Adds a user's turn.
    pub fn push_user(&mut self, text: impl Into<String>) {
        self.push(Turn::user(text));
    }

    /// Adds the result of the tool call with this id.
    pub fn push_result(&mut self, call_id: impl Into<String>, text: impl Into<String>) {
        self.push(Turn::tool_result(call_id, text));
    }

    /// The turns so far.
    pub fn turns(&self) -> &[Turn] {
        &self.turns
    }

    /// The same, for removing old ones.
    pub fn turns_mut(&mut self) -> &mut Vec<Turn> {
        &mut self.turns
    }
}

// Prompts must not reach a log by way of `{:?}`.
impl fmt::Debug for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation").field("turns", &self.turns.len()).finish_non_exhaustive()
    }
}

impl CustomRequest {
    /// Its turns, whichever protocol the caller spoke. [`json`](Self::json) has its tools and everything else.
    pub fn turns(&self) -> Vec<Turn> {
        self.json()["messages"].as_array().into_iter().flatten().map(chat::read_turn).collect()
    }
}
