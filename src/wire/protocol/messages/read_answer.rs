//! Reads replies and stream events. Kinds of event and block that we do not know are passed over.

use serde::Deserialize;

use crate::{
    types::FinishReason,
    wire::{
        Billing, Delta,
        json::{
            Raw, Text,
            bounded::{Bounded, items},
            parse, text,
        },
        protocol::answer::{CallStart, Slots, Summary, label, room_for_call},
        state::State,
    },
};

/// A reply, or any event.
#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Frame<'a> {
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
    id: Raw<'a>,
    model: Raw<'a>,
    content: Option<Bounded<Block<'a>>>,
    stop_reason: Option<Text<'a>>,
    usage: Raw<'a>,
    error: Raw<'a>,
    message: Option<Box<Frame<'a>>>,
    index: Option<u64>,
    content_block: Option<Block<'a>>,
    delta: Option<Block<'a>>,
}

/// A block of content, or a change to one or to the message.
#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Block<'a> {
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
    text: Raw<'a>,
    thinking: Raw<'a>,
    signature: Raw<'a>,
    data: Raw<'a>,
    partial_json: Raw<'a>,
    id: Raw<'a>,
    name: Raw<'a>,
    input: Raw<'a>,
    stop_reason: Option<Text<'a>>,
}

impl<'a> Frame<'a> {
    fn kind(&self) -> &str {
        self.kind.as_ref().map_or("", |kind| &kind.0)
    }

    fn stop_reason(&self) -> Option<&str> {
        self.stop_reason.as_ref().or_else(|| self.delta.as_ref()?.stop_reason.as_ref()).map(|reason| &*reason.0)
    }

    fn billing(&self) -> Option<Billing> {
        let early = || Billing::read(self.message.as_ref()?.usage).map(|billing| Billing { is_early: true, ..billing });
        Billing::read(self.usage).or_else(early)
    }

    fn piece(&self) -> Raw<'a> {
        let block = self.delta.as_ref().or(self.content_block.as_ref())?;
        block.text.or(block.thinking).or(block.partial_json).or(block.name)
    }

    /// Whether it shows that the model is thinking, even if the thoughts are hidden.
    fn is_thinking(&self) -> bool {
        let kind = self.delta.as_ref().or(self.content_block.as_ref()).and_then(|block| block.kind.as_ref());
        kind.is_some_and(|kind| matches!(&*kind.0, "thinking_delta" | "signature_delta" | "redacted_thinking"))
    }

    fn slots(&self) -> Slots<'a> {
        let is_plain = self.kind() == "content_block_delta"
            && self.content_block.is_none()
            && self.stop_reason().is_none()
            && self.billing().is_none();
        [self.piece().filter(|piece| is_plain && piece.get().starts_with('"')), None, None]
    }
}

pub(crate) fn summarize(data: &[u8]) -> serde_json::Result<Summary<'_>> {
    let frame: Frame = parse(data)?;
    Ok(Summary {
        content: frame.piece().map_or(0, |piece| piece.get().len().saturating_sub(2)).max(frame.is_thinking().into()),
        is_reasoning: frame.is_thinking(),
        finishes: frame.stop_reason().is_some().into(),
        is_end: frame.kind() == "message_stop",
        is_error: frame.error.is_some() || frame.kind() == "error" || frame.stop_reason().is_some_and(means_failure),
        is_reply: frame.content.is_some(),
        billing: frame.billing(),
        slots: frame.slots(),
        ..Summary::default()
    })
}

#[derive(Debug, Default)]
pub(crate) struct Decoder {
    /// For each tool call: its block's index, and the arguments to give if no fragment of them comes.
    calls: Vec<(Option<u64>, Option<String>)>,
    /// The open block's signature so far.
    signature: String,
    billing: Option<Billing>,
}

impl Decoder {
    pub fn decode<'a>(&mut self, data: &'a [u8], out: &mut impl Extend<Delta>) -> serde_json::Result<Slots<'a>> {
        let frame: Frame = parse(data)?;
        if let Some(message) = frame.message.as_deref().or(frame.content.as_ref().map(|_| &frame)) {
            out.extend([Delta::Start { id: label(message.id)?, model: label(message.model)? }]);
        }
        for (index, block) in (0..).zip(items(&frame.content)) {
            self.block(Some(index), block, out)?;
            self.end_block(Some(index), out);
        }
        for block in frame.content_block.iter().chain(&frame.delta) {
            self.block(frame.index, block, out)?;
        }
        if frame.kind() == "content_block_stop" {
            self.end_block(frame.index, out);
        }
        if let Some(reason) = frame.stop_reason() {
            out.extend([Delta::Finish(finish_reason(reason))]);
        }
        if let Some(billing) = frame.billing() {
            out.extend([Delta::Usage(self.billing.insert(billing.after(self.billing)).usage)]);
        }
        Ok(frame.slots())
    }

    fn block(&mut self, at: Option<u64>, block: &Block, out: &mut impl Extend<Delta>) -> serde_json::Result<()> {
        let thought = text(block.thinking)?;
        let said = text(block.text)?;
        let fragment = text(block.partial_json)?;
        out.extend((!thought.is_empty()).then_some(Delta::Reasoning(thought)));
        out.extend((!said.is_empty()).then_some(Delta::Text(said)));
        match block.kind.as_ref().map_or("", |kind| &kind.0) {
            "thinking" | "signature_delta" => self.signature += &text(block.signature)?,
            "redacted_thinking" => out.extend([Delta::State(State::Redacted(text(block.data)?))]),
            "tool_use" => {
                room_for_call(self.calls.len())?;
                let call = CallStart::function(text(block.id)?, text(block.name)?);
                out.extend([Delta::Call { index: self.calls.len(), call }]);
                self.calls.push((at, Some(block.input.map_or("{}", |input| input.get()).into())));
            }
            _ if let Some(index) = self.call_at(at).filter(|_| !fragment.is_empty()) => {
                self.calls[index].1 = None;
                out.extend([Delta::Arguments { index, text: fragment }]);
            }
            _ => {}
        }
        Ok(())
    }

    fn call_at(&self, at: Option<u64>) -> Option<usize> {
        self.calls.iter().rposition(|(block, _)| *block == at)
    }

    fn end_block(&mut self, at: Option<u64>, out: &mut impl Extend<Delta>) {
        if !self.signature.is_empty() {
            out.extend([Delta::State(State::Signature(std::mem::take(&mut self.signature)))]);
        }
        if let Some(index) = self.call_at(at) {
            out.extend(self.calls[index].1.take().map(|text| Delta::Arguments { index, text }));
        }
    }
}

/// Such as `schema_enforcement_failed`, whose output must be thrown away.
fn means_failure(reason: &str) -> bool {
    reason.contains("fail") || reason.contains("error")
}

fn finish_reason(reason: &str) -> FinishReason {
    match reason {
        "max_tokens" | "model_context_window_exceeded" | "server_timeout" => FinishReason::Length,
        "tool_use" => FinishReason::ToolCalls,
        "refusal" => FinishReason::ContentFilter,
        _ => FinishReason::Stop,
    }
}
