//! The kinds of call that providers take.

use serde::{Deserialize, Serialize};

/// The family of APIs that a provider speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Protocol {
    /// Chat Completions, and perhaps embeddings and Responses.
    OpenAi,
    /// Messages.
    Anthropic,
    /// Responses and no Chat Completions, and perhaps embeddings.
    Responses,
}

/// One endpoint, with its own shape of request and reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Api {
    #[default]
    Chat,
    Messages,
    Embeddings,
    Responses,
}

impl Api {
    #[cfg(feature = "gateway")]
    pub const ALL: [Self; 4] = [Self::Chat, Self::Responses, Self::Messages, Self::Embeddings];

    /// Its path below a base URL.
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/chat/completions",
            Self::Messages => "/messages",
            Self::Embeddings => "/embeddings",
            Self::Responses => "/responses",
        }
    }
}
