//! Translates an answer: decodes the provider's protocol, restores what fitting changed, and encodes the caller's.

use bytes::Bytes;
use serde::de::Error;

use super::{reader::MAX_EVENT_SIZE, sse};
use crate::{
    types::{Api, FinishReason},
    wire::{
        conversation::{CUSTOM_INPUT, ToolKind, ToolMap},
        json::{Tree, unescape},
        protocol::{self, AnswerOptions, CallStart, Decoder, Delta, Encoder},
        state::{Issuer, State, Wrapped},
    },
};

/// What a translated request leaves for the translation of its answer.
#[derive(Debug, Default)]
pub(crate) struct Translation {
    pub tools: ToolMap,
    pub issuer: Issuer,
    /// The answer's text is a summary, for a compaction item.
    pub is_summary: bool,
}

#[derive(Debug)]
pub(crate) struct Translator {
    caller: Api,
    options: AnswerOptions,
    decoder: Decoder,
    restorer: Restorer,
    encoder: Encoder,
}

impl Translator {
    pub fn new(provider: Api, caller: Api, translation: Translation, options: AnswerOptions) -> Self {
        let restorer = Restorer { translation, ..Restorer::default() };
        let decoder = Decoder::new(provider).joining_pieces();
        Self { caller, options, decoder, restorer, encoder: Encoder::new(caller, options) }
    }

    pub fn reply(mut self, body: &[u8]) -> serde_json::Result<Bytes> {
        let mut decoded = Vec::new();
        self.decoder.decode(body, &mut decoded)?;
        let mut deltas = Vec::new();
        decoded.into_iter().for_each(|delta| self.restorer.push(delta, &mut |delta| deltas.push(delta)));
        self.restorer.end(&mut |delta| deltas.push(delta))?;
        protocol::reply(self.caller, deltas, self.options)
    }

    /// What the caller gets for a run of whole events.
    pub fn events(&mut self, run: &[u8]) -> serde_json::Result<Bytes> {
        let mut decoded = Vec::new();
        self.decoder.decode_run(run, &mut decoded)?;
        if decoded.is_empty() && sse::events(run).any(|event| event.is_keep_alive()) {
            return Ok(protocol::keep_alive(self.caller));
        }
        let mut out = Vec::with_capacity(run.len() + 128);
        for delta in decoded {
            self.restorer.push(delta, &mut |delta| self.encoder.encode(delta, &mut out));
        }
        (self.retained() <= MAX_EVENT_SIZE).ok_or_else(|| serde_json::Error::custom("it is too long to translate"))?;
        Ok(out.into())
    }

    /// The events that close a whole stream.
    pub fn end(&mut self) -> serde_json::Result<Bytes> {
        let mut out = Vec::new();
        self.restorer.end(&mut |delta| self.encoder.encode(delta, &mut out))?;
        self.encoder.end(&mut out);
        Ok(out.into())
    }

    /// The bytes of the answer that it keeps in memory. The last event of a Responses stream repeats all of them.
    pub fn retained(&self) -> usize {
        let restorer = &self.restorer;
        if self.caller == Api::Responses {
            restorer.total_bytes
        } else {
            restorer.held_bytes + restorer.reasoning.len()
        }
    }
}

/// Gives tool calls their callers' names, wraps the provider's state, and keeps each call's deltas together.
///
/// Providers interleave parallel calls, and Messages and Responses cannot. So the first call streams as it comes, and
/// everything after it is held until the end. So is a call whose arguments must be unpacked.
#[derive(Debug, Default)]
struct Restorer {
    translation: Translation,
    /// The reasoning since the last piece of state.
    reasoning: String,
    /// For each call: its place in `held`, or `None` for the one that streams.
    calls: Vec<Option<usize>>,
    has_streamed_arguments: bool,
    held: Vec<Held>,
    summary: String,
    finish: Option<FinishReason>,
    held_bytes: usize,
    total_bytes: usize,
}

#[derive(Debug)]
enum Held {
    Call { index: usize, call: CallStart, arguments: String },
    Other(Delta),
}

impl Restorer {
    fn push(&mut self, delta: Delta, emit: &mut impl FnMut(Delta)) {
        let size = delta.size();
        self.total_bytes += size;
        match delta {
            Delta::Start { .. } | Delta::Usage(_) => emit(delta),
            Delta::Finish(reason) => self.finish = Some(reason),
            Delta::Text(text) if self.translation.is_summary => self.summary += &text,
            _ if self.translation.is_summary => {}
            Delta::Call { index, call } => self.begin_call(index, call, emit),
            Delta::Arguments { index, text } => match self.calls.get(index) {
                Some(Some(place)) if let Held::Call { arguments, .. } = &mut self.held[*place] => {
                    self.held_bytes += size;
                    *arguments += &text;
                }
                Some(None) => {
                    self.has_streamed_arguments = true;
                    emit(Delta::Arguments { index, text });
                }
                _ => {}
            },
            Delta::State(state) => {
                let text = std::mem::take(&mut self.reasoning);
                let sealed = Wrapped { issuer: self.translation.issuer, text, state }.seal();
                self.pass(Delta::State(State::Signature(sealed)), emit);
            }
            delta => {
                if let Delta::Reasoning(text) = &delta {
                    self.reasoning += text;
                }
                self.pass(delta, emit);
            }
        }
    }

    fn pass(&mut self, delta: Delta, emit: &mut impl FnMut(Delta)) {
        if self.calls.is_empty() {
            return emit(delta);
        }
        self.held_bytes += delta.size() + size_of::<Held>();
        self.held.push(Held::Other(delta));
    }

    fn begin_call(&mut self, index: usize, call: CallStart, emit: &mut impl FnMut(Delta)) {
        let call = self.translation.tools.restore(call);
        if self.calls.is_empty() && call.kind == ToolKind::Function {
            self.calls.push(None);
            emit(Delta::Call { index, call });
        } else {
            self.calls.push(Some(self.held.len()));
            self.held.push(Held::Call { index, call, arguments: String::new() });
        }
    }

    fn end(&mut self, emit: &mut impl FnMut(Delta)) -> serde_json::Result<()> {
        if self.translation.is_summary {
            // An empty summary would replace the conversation with nothing.
            (!self.summary.trim().is_empty()).ok_or_else(|| serde_json::Error::custom("the summary is empty"))?;
            emit(Delta::Summary(std::mem::take(&mut self.summary)));
        }
        if self.calls.first() == Some(&None) && !self.has_streamed_arguments {
            emit(Delta::Arguments { index: 0, text: "{}".into() });
        }
        for held in self.held.drain(..) {
            match held {
                Held::Other(delta) => emit(delta),
                Held::Call { index, call, arguments } => {
                    let text = callers_arguments(call.kind, arguments);
                    emit(Delta::Call { index, call });
                    emit(Delta::Arguments { index, text });
                }
            }
        }
        emit(Delta::Finish(match self.finish.take() {
            Some(reason @ (FinishReason::Length | FinishReason::ContentFilter)) => reason,
            _ if self.calls.is_empty() => FinishReason::Stop,
            _ => FinishReason::ToolCalls,
        }));
        Ok(())
    }
}

/// A function's arguments as the caller's tool takes them.
fn callers_arguments(kind: ToolKind, arguments: String) -> String {
    let free_text = || {
        let tree = Tree::parse(arguments.as_bytes()).ok()?;
        let only_field = tree.root().fields().next().map(|(_, value)| value)?;
        Some(unescape(tree.root().get(CUSTOM_INPUT).or(only_field).string()?).into_owned())
    };
    match kind {
        ToolKind::Custom => free_text().unwrap_or(arguments),
        _ if arguments.trim().is_empty() => "{}".into(),
        _ => arguments,
    }
}
