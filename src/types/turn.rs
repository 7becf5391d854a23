//! One turn of a conversation, as an application keeps it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ToolCall;

/// One turn of a [`Conversation`](crate::Conversation). A [`Reply`](crate::Reply) converts into one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Turn {
    /// Instructions for the model.
    #[non_exhaustive]
    System {
        /// The instructions.
        text: String,
    },
    /// What the user said.
    #[non_exhaustive]
    User {
        /// The user's words.
        text: String,
        /// Links, or `data:` URLs.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        images: Vec<String>,
    },
    /// What a model answered.
    #[non_exhaustive]
    Assistant {
        /// What it wrote, or its refusal.
        text: String,
        /// Its reasoning, as far as its provider showed it.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        reasoning: String,
        /// The tools that it wants run.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<ToolCall>,
        /// What only its provider can read.
        #[serde(default, skip_serializing_if = "TurnState::is_empty")]
        state: TurnState,
    },
    /// The result of a tool call.
    #[non_exhaustive]
    Tool {
        /// The call's id.
        call_id: String,
        /// The result.
        text: String,
    },
}

impl Turn {
    /// A system turn.
    pub fn system(text: impl Into<String>) -> Self {
        Self::System { text: text.into() }
    }

    /// A user's turn.
    pub fn user(text: impl Into<String>) -> Self {
        Self::User { text: text.into(), images: Vec::new() }
    }

    /// A user's turn with images, each a link or a `data:` URL.
    pub fn user_with_images(text: impl Into<String>, urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::User { text: text.into(), images: urls.into_iter().map(Into::into).collect() }
    }

    /// An assistant's turn that you wrote. Push a real reply whole, so that it keeps its state.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::Assistant {
            text: text.into(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            state: TurnState::default(),
        }
    }

    /// The result of the tool call with this id.
    pub fn tool_result(call_id: impl Into<String>, text: impl Into<String>) -> Self {
        Self::Tool { call_id: call_id.into(), text: text.into() }
    }

    /// Its text, whatever its role.
    pub fn text(&self) -> &str {
        match self {
            Self::System { text }
            | Self::User { text, .. }
            | Self::Assistant { text, .. }
            | Self::Tool { text, .. } => text,
        }
    }
}

/// The signatures and encrypted reasoning of one answer. They go back to the provider that issued them, and to no other.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TurnState {
    /// As Chat Completions has them, each sealed with its issuer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) reasoning_details: Vec<Value>,
    /// Google's sealed signatures, for the first tool calls.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) call_signatures: Vec<String>,
    /// The indexes of the calls whose arguments are free text.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) custom_calls: Vec<usize>,
}

impl TurnState {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
