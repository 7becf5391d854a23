//! Reads OpenAI's Responses. They pass between providers that speak them, and are never translated.

use serde::Deserialize;

use crate::{
    types::{FinishReason, ToolCall},
    wire::{
        Billing, Delta,
        json::{
            Raw, Text,
            bounded::{Bounded, items},
            parse, text,
        },
        protocol::answer::{Slots, Summary},
    },
};

/// A response, any event, or an item or part of the output.
#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Frame<'a> {
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
    id: Raw<'a>,
    model: Raw<'a>,
    status: Option<Text<'a>>,
    output: Raw<'a>,
    usage: Raw<'a>,
    error: Raw<'a>,
    response: Option<Box<Frame<'a>>>,
    item: Raw<'a>,
    delta: Raw<'a>,
    sequence_number: Raw<'a>,
    obfuscation: Raw<'a>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Item<'a> {
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
    content: Option<Bounded<Item<'a>>>,
    summary: Option<Bounded<Item<'a>>>,
    text: Raw<'a>,
    refusal: Raw<'a>,
    call_id: Raw<'a>,
    name: Raw<'a>,
    arguments: Raw<'a>,
}

fn word<'a>(text: &'a Option<Text>) -> &'a str {
    text.as_ref().map_or("", |text| &text.0)
}

impl<'a> Frame<'a> {
    fn is_last(&self) -> bool {
        matches!(word(&self.kind), "response.completed" | "response.incomplete")
    }

    fn piece(&self) -> Raw<'a> {
        self.delta.filter(|delta| delta.get().starts_with('"'))
    }

    fn slots(&self) -> Slots<'a> {
        let is_plain = self.item.or(self.output).or(self.usage).is_none() && self.response.is_none();
        [
            self.piece().filter(|_| is_plain),
            self.sequence_number.filter(|number| number.get().bytes().all(|byte| byte.is_ascii_digit())),
            self.obfuscation.filter(|padding| padding.get().starts_with('"')),
        ]
    }
}

pub(crate) fn summarize(data: &[u8]) -> serde_json::Result<Summary<'_>> {
    let frame: Frame = parse(data)?;
    let response = frame.response.as_deref().unwrap_or(&frame);
    Ok(Summary {
        // A finished item may be a hosted tool's work, which is as much a part of the answer as text is.
        content: frame
            .piece()
            .map_or(usize::from(word(&frame.kind) == "response.output_item.done"), |piece| piece.get().len() - 2),
        is_end: frame.is_last(),
        is_error: response.error.is_some()
            || word(&response.status) == "failed"
            || matches!(word(&frame.kind), "error" | "response.failed"),
        is_reply: frame.output.is_some(),
        billing: Billing::read(response.usage),
        stored_id: text(response.id).ok().filter(|id| !id.is_empty()),
        slots: frame.slots(),
        ..Summary::default()
    })
}

#[derive(Debug, Default)]
pub(crate) struct Decoder {
    calls: usize,
}

impl Decoder {
    pub fn decode<'a>(&mut self, data: &'a [u8], out: &mut impl Extend<Delta>) -> serde_json::Result<Slots<'a>> {
        let frame: Frame = parse(data)?;
        let (response, delta) = (frame.response.as_deref().unwrap_or(&frame), text(frame.delta)?);
        match word(&frame.kind) {
            "response.output_text.delta" => out.extend([Delta::Text(delta)]),
            "response.refusal.delta" => out.extend([Delta::Refusal(delta)]),
            "response.reasoning_text.delta" | "response.reasoning_summary_text.delta" => {
                out.extend([Delta::Reasoning(delta)])
            }
            "response.function_call_arguments.delta" if self.calls > 0 => {
                out.extend([Delta::Tool {
                    index: self.calls - 1,
                    call: ToolCall { arguments: delta, ..ToolCall::default() },
                }]);
            }
            "response.output_item.added" => {
                frame.item.map_or(Ok(()), |item| self.item(&serde_json::from_str(item.get())?, out))?
            }
            _ => {}
        }
        if word(&frame.kind) == "response.created" || frame.output.is_some() {
            out.extend([Delta::Start { id: text(response.id)?, model: text(response.model)? }]);
        }
        if let Some(output) = frame.output {
            serde_json::from_str::<Bounded<Item>>(output.get())?.iter().try_for_each(|item| self.item(item, out))?;
        }
        if frame.is_last() || frame.output.is_some() {
            out.extend([Delta::Finish(match word(&response.status) {
                "incomplete" => FinishReason::Length,
                "completed" | "" if self.calls > 0 => FinishReason::ToolCalls,
                "completed" | "" => FinishReason::Stop,
                other => FinishReason::Other(other.into()),
            })]);
            out.extend(Billing::read(response.usage).map(|billing| Delta::Usage(billing.usage)));
        }
        Ok(frame.slots())
    }

    fn item(&mut self, item: &Item, out: &mut impl Extend<Delta>) -> serde_json::Result<()> {
        match word(&item.kind) {
            "output_text" => out.extend([Delta::Text(text(item.text)?)]),
            "refusal" => out.extend([Delta::Refusal(text(item.refusal)?)]),
            "reasoning_text" | "summary_text" => out.extend([Delta::Reasoning(text(item.text)?)]),
            "function_call" => {
                let call =
                    ToolCall { id: text(item.call_id)?, name: text(item.name)?, arguments: text(item.arguments)? };
                out.extend([Delta::Tool { index: self.calls, call }]);
                self.calls += 1;
            }
            _ => {}
        }
        items(&item.content).iter().chain(items(&item.summary)).try_for_each(|part| self.item(part, out))
    }
}
