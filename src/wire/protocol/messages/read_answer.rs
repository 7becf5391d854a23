//! Reads replies and stream events. Kinds of event and block that we do not know are passed over.

use serde::{Deserialize, de::Error};

use crate::{
    types::{FinishReason, ToolCall},
    wire::{
        Billing, Delta,
        json::{
            Raw, Text,
            bounded::{Bounded, items},
            parse, text,
        },
        protocol::answer::{Slots, Summary, label, room_for_call},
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
        content: frame.piece().map_or(0, |piece| piece.get().len().saturating_sub(2)),
        finishes: frame.stop_reason().is_some().into(),
        is_end: frame.kind() == "message_stop",
        is_error: frame.error.is_some() || frame.kind() == "error",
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
            out.extend([Delta::Finish(finish_reason(reason)?)]);
        }
        if let Some(billing) = frame.billing() {
            out.extend([Delta::Usage(self.billing.insert(billing.after(self.billing)).usage)]);
        }
        Ok(frame.slots())
    }

    fn block(&mut self, at: Option<u64>, block: &Block, out: &mut impl Extend<Delta>) -> serde_json::Result<()> {
        let (thought, said, fragment) = (text(block.thinking)?, text(block.text)?, text(block.partial_json)?);
        out.extend((!thought.is_empty()).then_some(Delta::Reasoning(thought)));
        out.extend((!said.is_empty()).then_some(Delta::Text(said)));
        if block.kind.as_ref().is_some_and(|kind| kind.0 == "tool_use") {
            room_for_call(self.calls.len())?;
            let call = ToolCall { id: text(block.id)?, name: text(block.name)?, arguments: String::new() };
            out.extend([Delta::Tool { index: self.calls.len(), call }]);
            self.calls.push((at, Some(block.input.map_or("{}", |input| input.get()).into())));
        } else if let Some(index) =
            self.calls.iter().rposition(|(block, _)| *block == at).filter(|_| !fragment.is_empty())
        {
            self.calls[index].1 = None;
            out.extend([Delta::Tool { index, call: ToolCall { arguments: fragment, ..ToolCall::default() } }]);
        }
        Ok(())
    }

    fn end_block(&mut self, at: Option<u64>, out: &mut impl Extend<Delta>) {
        if let Some(index) = self.calls.iter().rposition(|(block, _)| *block == at) {
            let whole = self.calls[index].1.take();
            out.extend(
                whole.map(|arguments| Delta::Tool { index, call: ToolCall { arguments, ..ToolCall::default() } }),
            );
        }
    }
}

fn finish_reason(reason: &str) -> serde_json::Result<FinishReason> {
    Ok(match reason {
        "max_tokens" | "model_context_window_exceeded" => FinishReason::Length,
        "tool_use" => FinishReason::ToolCalls,
        "refusal" => FinishReason::ContentFilter,
        "schema_enforcement_failed" => return Err(serde_json::Error::custom("the output broke its schema")),
        _ => FinishReason::Stop,
    })
}
