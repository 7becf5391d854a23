//! What a model said, in no protocol's terms.

use serde::de::Error;
use serde_json::value::RawValue;

use super::Billing;
use crate::{
    types::{FinishReason, ToolCall, Usage},
    wire::json::{Raw, text},
};

/// Tool calls in one answer. Each step of one is looked up among them all.
const MAX_CALLS: usize = 4096;

/// Checks that an answer with `calls` may have another.
pub(crate) fn room_for_call(calls: usize) -> serde_json::Result<()> {
    (calls < MAX_CALLS).ok_or_else(|| Error::custom("it has too many tool calls"))
}

/// An answer's id or model, short enough to be repeated in every event.
pub(crate) fn label(value: Raw) -> serde_json::Result<String> {
    text(value).map(|label| label[..label.floor_char_boundary(256)].into())
}

/// One step of an answer. A plain reply is the same steps, all at once.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Delta {
    Start {
        id: String,
        model: String,
    },
    Text(String),
    Reasoning(String),
    Refusal(String),
    /// The id and name come with a call's first step, and its arguments in any number of steps.
    Tool {
        index: usize,
        call: ToolCall,
    },
    Finish(FinishReason),
    Usage(Usage),
}

impl Delta {
    /// Whether it only adds to a text, or to the arguments of a call that has begun.
    pub(crate) fn is_piece(&self) -> bool {
        match self {
            Self::Text(_) | Self::Reasoning(_) | Self::Refusal(_) => true,
            Self::Tool { call, .. } => call.id.is_empty() && call.name.is_empty() && !call.arguments.is_empty(),
            Self::Start { .. } | Self::Finish(_) | Self::Usage(_) => false,
        }
    }

    /// Another piece of what this is a piece of.
    pub(crate) fn with_piece(&self, piece: String) -> Self {
        match *self {
            Self::Reasoning(_) => Self::Reasoning(piece),
            Self::Refusal(_) => Self::Refusal(piece),
            Self::Tool { index, .. } => {
                Self::Tool { index, call: ToolCall { arguments: piece, ..ToolCall::default() } }
            }
            _ => Self::Text(piece),
        }
    }
}

/// The sum of some steps.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Answer {
    pub id: String,
    pub model: String,
    pub text: String,
    pub reasoning: String,
    pub refusal: String,
    pub tool_calls: Vec<ToolCall>,
    pub finish: Option<FinishReason>,
    pub usage: Option<Usage>,
}

impl Answer {
    pub fn add(&mut self, delta: &Delta) {
        match delta {
            Delta::Start { id, model } => (self.id, self.model) = (id.clone(), model.clone()),
            Delta::Text(text) => self.text += text,
            Delta::Reasoning(text) => self.reasoning += text,
            Delta::Refusal(text) => self.refusal += text,
            Delta::Tool { index, call } => match self.tool_calls.get_mut(*index) {
                Some(begun) => begun.arguments += &call.arguments,
                None => self.tool_calls.push(call.clone()),
            },
            Delta::Finish(reason) => self.finish = Some(reason.clone()),
            Delta::Usage(usage) => self.usage = Some(*usage),
        }
    }
}

impl Extend<Delta> for Answer {
    fn extend<I: IntoIterator<Item = Delta>>(&mut self, deltas: I) {
        for delta in deltas {
            match delta {
                Delta::Text(text) if self.text.is_empty() => self.text = text,
                delta => self.add(&delta),
            }
        }
    }
}

impl FromIterator<Delta> for Answer {
    fn from_iter<I: IntoIterator<Item = Delta>>(deltas: I) -> Self {
        let mut answer = Self::default();
        answer.extend(deltas);
        answer
    }
}

/// Of an event that is one piece of content and nothing else: that piece, and other values that change between events.
pub(crate) type Slots<'a> = [Option<&'a RawValue>; 3];

/// As much of a reply or a stream event as judging it takes.
#[derive(Debug, Default)]
pub(crate) struct Summary<'a> {
    /// Bytes of text, reasoning, refusal or tool call in it.
    pub content: usize,
    /// Choices that it finishes.
    pub finishes: u64,
    /// It is the protocol's end marker.
    pub is_end: bool,
    pub is_error: bool,
    /// It has what a plain reply must have.
    pub is_reply: bool,
    /// It is there for its usage alone.
    pub is_only_usage: bool,
    pub billing: Option<Billing>,
    pub slots: Slots<'a>,
    /// The id under which the provider keeps this answer.
    pub stored_id: Option<String>,
}
