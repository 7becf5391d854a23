//! The changes that can get a refused request accepted.

use super::Api;

/// One change to how a request is sent to one model. None changes what the conversation says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Repair {
    /// Uses another endpoint, since the provider lacks this one.
    Avoid(Api),
    /// Sends requests with tools to Responses, where OpenAI's models take them together with reasoning.
    ToolsOnResponses,
    /// Has the model write a summary, since the provider lacks `/responses/compact`.
    Summarize,
    /// Sends our copy of a stored conversation, since the provider no longer has its own.
    SendHistory,
    /// Leaves out signatures and encrypted reasoning, since the provider cannot read them after all.
    DropState,
    /// Lowers the output cap: to the model's limit, or to the room that this prompt leaves.
    CapOutput { tokens: u64, is_model_limit: bool },
    /// Sends the output cap under this name.
    RenameCap(&'static str),
    /// Leaves out a hint: when it has this value, or without one whatever its value.
    Drop { path: &'static str, value: Option<Vec<u8>> },
    /// Leaves out the `refused` beta flags, from a request that has `asked` for just these.
    DropBetas { asked: Vec<String>, refused: Vec<String> },
    /// Sends the most portable form: of this request, or of all that are translated or have a history.
    Portable { is_for_all: bool },
}

impl Repair {
    /// Whether it says something about the model, and not only about one request.
    pub fn is_lasting(&self) -> bool {
        match self {
            Self::SendHistory | Self::DropState => false,
            Self::CapOutput { is_model_limit, .. } => *is_model_limit,
            Self::Portable { is_for_all } => *is_for_all,
            _ => true,
        }
    }
}
