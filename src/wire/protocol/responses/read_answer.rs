//! Reads replies and stream events. Kinds of event and item that we do not know are passed over.

use serde::Deserialize;

use crate::{
    types::FinishReason,
    wire::{
        Billing, Delta,
        conversation::ToolKind,
        json::{
            Raw, Text,
            bounded::{Bounded, items},
            parse, text,
        },
        protocol::answer::{CallStart, Slots, Summary, label, room_for_call},
        state::State,
    },
};

/// A response, or any event.
#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Frame<'a> {
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
    id: Raw<'a>,
    model: Raw<'a>,
    status: Option<Text<'a>>,
    incomplete_details: Raw<'a>,
    output: Raw<'a>,
    usage: Raw<'a>,
    service_tier: Raw<'a>,
    error: Raw<'a>,
    response: Option<Box<Frame<'a>>>,
    output_index: Option<u64>,
    item: Raw<'a>,
    delta: Raw<'a>,
    sequence_number: Raw<'a>,
    obfuscation: Raw<'a>,
}

/// An item of the output, or a part of one.
#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Item<'a> {
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
    id: Raw<'a>,
    content: Option<Bounded<Item<'a>>>,
    summary: Option<Bounded<Item<'a>>>,
    encrypted_content: Raw<'a>,
    text: Raw<'a>,
    refusal: Raw<'a>,
    call_id: Raw<'a>,
    name: Raw<'a>,
    arguments: Raw<'a>,
    input: Raw<'a>,
    action: Raw<'a>,
}

fn word<'a>(text: &'a Option<Text>) -> &'a str {
    text.as_ref().map_or("", |text| &text.0)
}

impl Item<'_> {
    /// Opening a page and looking in it are free.
    fn is_web_search(&self) -> bool {
        let action = self.action.and_then(|action| serde_json::from_str::<Item>(action.get()).ok());
        word(&self.kind) == "web_search_call" && action.is_none_or(|action| word(&action.kind) == "search")
    }
}

impl<'a> Frame<'a> {
    fn is_last(&self) -> bool {
        matches!(word(&self.kind), "response.completed" | "response.incomplete")
    }

    fn has_reasoning_item(&self) -> bool {
        let item = self.item.and_then(|item| serde_json::from_str::<Item>(item.get()).ok());
        item.is_some_and(|item| word(&item.kind) == "reasoning")
    }

    fn billing(&self) -> Option<Billing> {
        let mut billing = Billing::read(self.usage)?.in_tier(self.service_tier);
        let searched = self.output.filter(|output| output.get().contains("_search_call"));
        let output: Option<Bounded<Item>> = searched.and_then(|output| serde_json::from_str(output.get()).ok());
        let count = |is_billed: fn(&&Item) -> bool| {
            items(&output).iter().filter(is_billed).count().try_into().unwrap_or(u16::MAX)
        };
        billing.surcharges.web_searches = count(|item| item.is_web_search());
        billing.surcharges.file_searches = count(|item| word(&item.kind) == "file_search_call");
        Some(billing)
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
    // A finished item may be hidden reasoning or a hosted tool's work, which is as much progress as text is.
    let is_item = word(&frame.kind) == "response.output_item.done";
    Ok(Summary {
        content: frame.piece().map_or(usize::from(is_item), |piece| piece.get().len() - 2),
        is_reasoning: if is_item { frame.has_reasoning_item() } else { word(&frame.kind).contains("reasoning") },
        is_end: frame.is_last(),
        is_error: response.error.is_some()
            || matches!(word(&response.status), "failed" | "cancelled")
            || matches!(word(&frame.kind), "error" | "response.failed"),
        is_reply: frame.output.is_some(),
        billing: response.billing(),
        stored_id: text(response.id).ok().filter(|id| !id.is_empty()),
        slots: frame.slots(),
        ..Summary::default()
    })
}

/// Servers differ in where they put content: in deltas, in finished items, or only in the last event. The decoder
/// takes each piece from the first of these that has it.
#[derive(Debug, Default)]
pub(crate) struct Decoder {
    has_started: bool,
    has_finished_items: bool,
    /// Whether deltas have brought text, or reasoning, since the last finished item.
    has_streamed_text: bool,
    has_streamed_reasoning: bool,
    calls: Vec<OpenCall>,
}

#[derive(Debug)]
struct OpenCall {
    output_index: Option<u64>,
    id: String,
    has_arguments: bool,
}

impl Decoder {
    pub fn decode<'a>(&mut self, data: &'a [u8], out: &mut impl Extend<Delta>) -> serde_json::Result<Slots<'a>> {
        let frame: Frame = parse(data)?;
        let response = frame.response.as_deref().unwrap_or(&frame);
        if !self.has_started && (frame.response.is_some() || frame.output.is_some()) {
            self.has_started = true;
            out.extend([Delta::Start { id: label(response.id)?, model: label(response.model)? }]);
        }
        let delta = text(frame.delta)?;
        if !delta.is_empty() {
            out.extend(self.piece(word(&frame.kind), frame.output_index, delta));
        }
        match (word(&frame.kind), frame.item) {
            ("response.output_item.added", Some(item)) => {
                self.begin_call(&serde_json::from_str(item.get())?, frame.output_index, out)?;
            }
            ("response.output_item.done", Some(item)) => {
                self.finish_item(&serde_json::from_str(item.get())?, frame.output_index, out)?;
                self.has_finished_items = true;
                self.has_streamed_text = false;
                self.has_streamed_reasoning = false;
            }
            _ => {}
        }
        if frame.is_last() || frame.output.is_some() {
            self.finish(response, out)?;
        }
        Ok(frame.slots())
    }

    fn piece(&mut self, event: &str, output_index: Option<u64>, text: String) -> Option<Delta> {
        match event {
            "response.output_text.delta" | "response.refusal.delta" => {
                self.has_streamed_text = true;
                Some(if event.contains("refusal") { Delta::Refusal(text) } else { Delta::Text(text) })
            }
            "response.reasoning_text.delta" | "response.reasoning_summary_text.delta" => {
                self.has_streamed_reasoning = true;
                Some(Delta::Reasoning(text))
            }
            "response.function_call_arguments.delta" | "response.custom_tool_call_input.delta" => {
                let is_its_call = |call: &OpenCall| output_index.is_none() || call.output_index == output_index;
                let index = self.calls.iter().rposition(is_its_call)?;
                self.calls[index].has_arguments = true;
                Some(Delta::Arguments { index, text })
            }
            _ => None,
        }
    }

    /// The number of the call that `item` is, if it is one. A call that is new begins here.
    fn begin_call(
        &mut self,
        item: &Item,
        output_index: Option<u64>,
        out: &mut impl Extend<Delta>,
    ) -> serde_json::Result<Option<usize>> {
        let kind = match word(&item.kind) {
            "function_call" => ToolKind::Function,
            "custom_tool_call" => ToolKind::Custom,
            _ => return Ok(None),
        };
        let id = text(item.call_id)?;
        let is_known = |call: &OpenCall| match (call.output_index, output_index) {
            (Some(known), Some(stated)) => known == stated,
            _ => call.id == id,
        };
        if let Some(index) = self.calls.iter().rposition(is_known) {
            return Ok(Some(index));
        }
        let index = self.calls.len();
        room_for_call(index)?;
        self.calls.push(OpenCall { output_index, id: id.clone(), has_arguments: false });
        out.extend([Delta::Call { index, call: CallStart { kind, ..CallStart::function(id, text(item.name)?) } }]);
        Ok(Some(index))
    }

    /// Gives whatever of a whole item the deltas have not.
    fn finish_item(
        &mut self,
        item: &Item,
        output_index: Option<u64>,
        out: &mut impl Extend<Delta>,
    ) -> serde_json::Result<()> {
        if let Some(index) = self.begin_call(item, output_index, out)? {
            let text = text(item.arguments.or(item.input))?;
            if !self.calls[index].has_arguments && !text.is_empty() {
                self.calls[index].has_arguments = true;
                out.extend([Delta::Arguments { index, text }]);
            }
        }
        for part in items(&item.summary).iter().chain(items(&item.content)) {
            let text = text(part.text.or(part.refusal))?;
            out.extend(match word(&part.kind) {
                _ if text.is_empty() => None,
                "output_text" if !self.has_streamed_text => Some(Delta::Text(text)),
                "refusal" if !self.has_streamed_text => Some(Delta::Refusal(text)),
                "reasoning_text" | "summary_text" if !self.has_streamed_reasoning => Some(Delta::Reasoning(text)),
                _ => None,
            });
        }
        let content = text(item.encrypted_content)?;
        if word(&item.kind) == "reasoning" && !content.is_empty() {
            out.extend([Delta::State(State::Encrypted { id: text(item.id)?, content })]);
        }
        Ok(())
    }

    fn finish(&mut self, response: &Frame, out: &mut impl Extend<Delta>) -> serde_json::Result<()> {
        if let Some(output) = response.output.filter(|_| !self.has_finished_items) {
            for (index, item) in (0..).zip(&*serde_json::from_str::<Bounded<Item>>(output.get())?) {
                self.finish_item(item, Some(index), out)?;
            }
        }
        let is_filtered = response.incomplete_details.is_some_and(|details| details.get().contains("content_filter"));
        out.extend([Delta::Finish(match word(&response.status) {
            "incomplete" if is_filtered => FinishReason::ContentFilter,
            "incomplete" => FinishReason::Length,
            "completed" | "" if !self.calls.is_empty() => FinishReason::ToolCalls,
            "completed" | "" => FinishReason::Stop,
            other => FinishReason::Other(other.into()),
        })]);
        out.extend(Billing::read(response.usage).map(|billing| Delta::Usage(billing.usage)));
        Ok(())
    }
}
