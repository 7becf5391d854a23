//! What a model said, in no protocol's terms.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::de::Error;
use serde_json::value::RawValue;

use super::{Billing, Decoder, chat};
use crate::{
    types::{Api, FinishReason, ToolCall, Usage},
    wire::{
        conversation::ToolKind,
        json::{Raw, text},
        sse,
        state::State,
    },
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
    /// The provider's own record of the reasoning so far.
    State(State),
    /// A tool call begins. Calls are numbered from 0.
    Call {
        index: usize,
        call: CallStart,
    },
    /// More of that call's arguments.
    Arguments {
        index: usize,
        text: String,
    },
    /// A summary that replaces the conversation.
    Summary(String),
    Finish(FinishReason),
    Usage(Usage),
}

/// A tool call without its arguments.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct CallStart {
    pub id: String,
    /// Empty outside any namespace.
    pub namespace: String,
    pub name: String,
    pub kind: ToolKind,
}

impl CallStart {
    pub fn function(id: String, name: String) -> Self {
        Self { id, name, ..Self::default() }
    }
}

impl Delta {
    /// The text that it adds, if it only adds to a text or to a call's arguments.
    fn piece(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Reasoning(text) | Self::Refusal(text) | Self::Arguments { text, .. } => Some(text),
            _ => None,
        }
    }

    pub(super) fn is_piece(&self) -> bool {
        self.piece().is_some()
    }

    /// Another piece of what this is a piece of.
    pub(super) fn with_piece(&self, text: String) -> Self {
        match *self {
            Self::Reasoning(_) => Self::Reasoning(text),
            Self::Refusal(_) => Self::Refusal(text),
            Self::Arguments { index, .. } => Self::Arguments { index, text },
            _ => Self::Text(text),
        }
    }

    /// About the bytes that keeping it takes.
    pub fn size(&self) -> usize {
        match self {
            Self::State(State::Encrypted { content: text, .. })
            | Self::State(State::Signature(text) | State::Redacted(text) | State::ThoughtSignature(text)) => text.len(),
            Self::Call { call, .. } => call.id.len() + call.name.len(),
            _ => self.piece().map_or(0, str::len),
        }
    }
}

/// The sum of some deltas.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Answer {
    pub id: String,
    pub model: String,
    pub text: String,
    pub reasoning: String,
    pub refusal: String,
    /// Each with the length of `reasoning` when it came.
    pub states: Vec<(usize, State)>,
    /// Chat Completions' own place for state, which no delta carries.
    pub reasoning_details: Vec<serde_json::Value>,
    pub tool_calls: Vec<ToolCall>,
    /// One for each of `tool_calls`.
    pub tool_kinds: Vec<ToolKind>,
    pub finish: Option<FinishReason>,
    pub usage: Option<Usage>,
}

impl Answer {
    /// Decodes a plain reply.
    pub fn of_reply(api: Api, body: &[u8]) -> serde_json::Result<Self> {
        let mut answer = Self::default();
        Decoder::new(api).decode(body, &mut answer)?;
        if has_details(api, body) {
            chat::collect_reasoning_details(body, &mut answer.reasoning_details);
        }
        Ok(answer)
    }

    /// Keeps the `reasoning_details` in a run of a stream's events.
    pub fn collect_details_of_run(&mut self, api: Api, run: &[u8]) {
        if has_details(api, run) {
            sse::events(run)
                .for_each(|event| chat::collect_reasoning_details(&event.data, &mut self.reasoning_details));
        }
    }

    /// Drops the state so far, for when another provider writes the rest. That one must not be sent it as its own.
    pub fn forget_state(&mut self) {
        self.reasoning_details.clear();
        // An empty signature is nobody's, and keeps the reasoning so far apart from what the next one signs.
        self.states = vec![(self.reasoning.len(), State::Signature(String::new()))];
    }

    pub fn signatures(&self) -> impl Iterator<Item = &str> {
        self.states
            .iter()
            .filter_map(|(_, state)| if let State::Signature(signature) = state { Some(&**signature) } else { None })
    }

    pub fn add(&mut self, delta: &Delta) {
        match delta {
            Delta::Start { id, model } => {
                self.id.clone_from(id);
                self.model.clone_from(model);
            }
            Delta::Text(text) => self.text += text,
            Delta::Reasoning(text) => self.reasoning += text,
            Delta::Refusal(text) => self.refusal += text,
            Delta::State(state) => self.states.push((self.reasoning.len(), state.clone())),
            Delta::Call { call, .. } => {
                self.tool_calls.push(ToolCall {
                    id: call.id.clone(),
                    name: call.name.clone(),
                    arguments: String::new(),
                });
                self.tool_kinds.push(call.kind);
            }
            Delta::Arguments { index, text } => {
                if let Some(call) = self.tool_calls.get_mut(*index) {
                    call.arguments += text;
                }
            }
            Delta::Finish(reason) => self.finish = Some(reason.clone()),
            Delta::Usage(usage) => self.usage = Some(*usage),
            Delta::Summary(_) => {}
        }
    }
}

fn has_details(api: Api, json: &[u8]) -> bool {
    static DETAILS: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#""reasoning_details""#));
    api == Api::Chat && DETAILS.find(json).is_some()
}

/// Numbers a Chat Completions stream's tool calls from 0, also where `index` is missing or the same for all.
#[derive(Debug, Default)]
pub(crate) struct CallNumbers(Vec<KnownCall>);

#[derive(Debug)]
struct KnownCall {
    stated_index: Option<u64>,
    id: String,
    has_name: bool,
}

impl CallNumbers {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The number of the call that a fragment belongs to. It is `len()` for a fragment that begins a call.
    pub fn number(&mut self, stated_index: Option<u64>, id: &str, name: &str) -> serde_json::Result<usize> {
        let continues = |known: &KnownCall| match id {
            "" => {
                (name.is_empty() || !known.has_name) && (stated_index.is_none() || known.stated_index == stated_index)
            }
            id => known.stated_index == stated_index && known.id == id,
        };
        let number = self.0.iter().rposition(continues).unwrap_or(self.len());
        if number == self.len() {
            room_for_call(number)?;
            self.0.push(KnownCall { stated_index, id: id.into(), has_name: false });
        }
        self.0[number].has_name |= !name.is_empty();
        Ok(number)
    }

    pub fn id(&self, number: usize) -> &str {
        &self.0[number].id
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

/// As much of a reply or a stream event as classifying it takes.
#[derive(Debug, Default)]
pub(crate) struct Summary<'a> {
    /// Bytes of text, reasoning, refusal or tool call in it.
    pub content: usize,
    /// All of that content is reasoning.
    pub is_reasoning: bool,
    /// Choices that it finishes.
    pub finishes: u64,
    /// It is the protocol's end marker.
    pub is_end: bool,
    pub is_error: bool,
    /// Its finish reason is one that we do not know, which without content means failure.
    pub has_unknown_finish: bool,
    /// It has what a plain reply must have.
    pub is_reply: bool,
    /// It is there for its usage alone.
    pub is_only_usage: bool,
    pub billing: Option<Billing>,
    pub slots: Slots<'a>,
    /// The id under which the provider keeps this answer.
    pub stored_id: Option<String>,
}
