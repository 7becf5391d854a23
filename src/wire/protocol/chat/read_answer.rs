//! Reads replies and stream events, which share one shape, as leniently as the many servers that write them need.

use serde::Deserialize;
use serde_json::value::RawValue;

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
        protocol::answer::{CallNumbers, CallStart, Slots, Summary, label},
        state::State,
    },
};

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Completion<'a> {
    id: Raw<'a>,
    model: Raw<'a>,
    choices: Option<Bounded<Choice<'a>>>,
    usage: Raw<'a>,
    service_tier: Raw<'a>,
    error: Raw<'a>,
    x_groq: Option<Groq<'a>>,
    obfuscation: Raw<'a>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Groq<'a> {
    usage: Raw<'a>,
    error: Raw<'a>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Choice<'a> {
    index: Option<u64>,
    delta: Option<Message<'a>>,
    message: Option<Message<'a>>,
    finish_reason: Option<Text<'a>>,
    error: Raw<'a>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Message<'a> {
    content: Raw<'a>,
    reasoning_content: Raw<'a>,
    reasoning: Raw<'a>,
    reasoning_details: Raw<'a>,
    refusal: Raw<'a>,
    audio: Raw<'a>,
    images: Raw<'a>,
    function_call: Raw<'a>,
    tool_calls: Option<Bounded<Call<'a>>>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Call<'a> {
    index: Option<u64>,
    id: Raw<'a>,
    function: Option<Function<'a>>,
    custom: Option<Function<'a>>,
    extra_content: Raw<'a>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Function<'a> {
    name: Raw<'a>,
    #[serde(alias = "input")]
    arguments: Raw<'a>,
}

/// Mistral's content is a list of these.
#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Part<'a> {
    text: Raw<'a>,
    thinking: Option<Bounded<Part<'a>>>,
}

impl<'a> Completion<'a> {
    fn billing(&self) -> Option<Billing> {
        let billing = Billing::read(self.usage.or(self.x_groq.as_ref().and_then(|groq| groq.usage)))?;
        Some(billing.in_tier(self.service_tier))
    }

    fn choices(&self) -> &[Choice<'a>] {
        items(&self.choices)
    }

    fn pieces(&self) -> impl Iterator<Item = &'a RawValue> {
        self.choices().iter().filter_map(Choice::message).flat_map(Message::pieces)
    }

    fn slots(&self, billing: Option<&Billing>) -> Slots<'a> {
        let is_plain = billing.is_none() && self.choices().iter().all(|choice| choice.finish().is_none());
        let mut pieces = self.pieces();
        let only = pieces.next().filter(|_| is_plain && pieces.next().is_none());
        [only.filter(is_string), self.obfuscation.filter(is_string), None]
    }
}

impl<'a> Choice<'a> {
    fn message(&self) -> Option<&Message<'a>> {
        self.delta.as_ref().or(self.message.as_ref())
    }

    fn finish(&self) -> Option<&str> {
        self.finish_reason.as_ref().map(|reason| &*reason.0).filter(|reason| !reason.is_empty())
    }
}

impl<'a> Message<'a> {
    fn reasoning(&self) -> impl Iterator<Item = &'a RawValue> {
        let fields = [self.reasoning_content, self.reasoning, self.reasoning_details];
        fields.into_iter().flatten().filter(|piece| piece.get().len() > 2)
    }

    /// Every value that is content and is not empty.
    fn pieces(&self) -> impl Iterator<Item = &'a RawValue> {
        let calls = items(&self.tool_calls).iter();
        let of_calls = calls.flat_map(|call| {
            let function = call.function.as_ref().or(call.custom.as_ref());
            [function.and_then(|function| function.arguments), function.and_then(|function| function.name), call.id]
        });
        let own = [self.content, self.refusal, self.audio, self.images, self.function_call];
        own.into_iter().chain(of_calls).flatten().filter(|piece| piece.get().len() > 2).chain(self.reasoning())
    }
}

fn is_string(value: &&RawValue) -> bool {
    value.get().starts_with('"')
}

pub(crate) fn summarize(data: &[u8]) -> serde_json::Result<Summary<'_>> {
    let completion: Completion = parse(data)?;
    let choices = completion.choices();
    let has_failed = |choice: &Choice| choice.error.is_some() || choice.finish().is_some_and(means_failure);
    let length = |piece: &RawValue| piece.get().len() - 2;
    let content = completion.pieces().map(length).sum();
    let reasoning: usize = choices.iter().filter_map(Choice::message).flat_map(Message::reasoning).map(length).sum();
    let billing = completion.billing();
    Ok(Summary {
        content,
        is_reasoning: reasoning > 0 && reasoning == content,
        finishes: choices.iter().filter_map(Choice::finish).count() as u64,
        is_error: completion.error.is_some()
            || completion.x_groq.as_ref().is_some_and(|groq| groq.error.is_some())
            || choices.iter().any(has_failed),
        has_unknown_finish: choices.iter().filter_map(Choice::finish).any(|reason| finish_reason(reason).is_none()),
        is_reply: choices.iter().any(|choice| choice.message.is_some() || choice.finish().is_some()),
        is_only_usage: choices.is_empty() && completion.usage.is_some(),
        slots: completion.slots(billing.as_ref()),
        billing,
        ..Summary::default()
    })
}

fn mentions(reason: &str, words: &[&str]) -> bool {
    let reason = reason.to_ascii_lowercase();
    words.iter().any(|word| reason.contains(word))
}

/// Vendors invent finish reasons freely, so this goes by the words in them.
fn means_failure(reason: &str) -> bool {
    const WORDS: [&str; 11] = [
        "error",
        "fail",
        "malformed",
        "abort",
        "cancel",
        "timeout",
        "insufficient",
        "unexpected",
        "overload",
        "interrupt",
        "invalid",
    ];
    reason != "stop" && mentions(reason, &WORDS)
}

/// `None` for a reason that we do not know.
fn finish_reason(reason: &str) -> Option<FinishReason> {
    Some(match reason {
        "stop" => FinishReason::Stop,
        _ if mentions(reason, &["filter", "safety", "recitation", "prohibited", "blocklist", "spii", "refusal"]) => {
            FinishReason::ContentFilter
        }
        _ if mentions(reason, &["tool_call", "tool_use", "function_call"]) => FinishReason::ToolCalls,
        _ if mentions(reason, &["length", "max_token", "context"]) => FinishReason::Length,
        _ if mentions(reason, &["stop", "eos", "end", "complete"]) => FinishReason::Other(reason.into()),
        _ => return None,
    })
}

/// Turns a reply, or a stream's events one by one, into the deltas of its first choice.
#[derive(Debug, Default)]
pub(crate) struct Decoder {
    /// The answer's id, once it has started.
    id: Option<String>,
    numbers: CallNumbers,
    /// For each of `numbers`, its index among the calls that have begun. An id that comes by itself begins none.
    indexes: Vec<Option<usize>>,
    calls: usize,
}

impl Decoder {
    pub fn decode<'a>(&mut self, data: &'a [u8], out: &mut impl Extend<Delta>) -> serde_json::Result<Slots<'a>> {
        let completion: Completion = parse(data)?;
        for choice in completion.choices().iter().filter(|choice| choice.index.unwrap_or(0) == 0).take(1) {
            if self.id.is_none() {
                out.extend([Delta::Start {
                    id: self.id.insert(label(completion.id)?).clone(),
                    model: label(completion.model)?,
                }]);
            }
            choice.message().into_iter().try_for_each(|message| self.message(message, out))?;
            out.extend(choice.finish().map(|reason| Delta::Finish(self.finish_reason(reason))));
        }
        let billing = completion.billing();
        out.extend(billing.map(|billing| Delta::Usage(billing.usage)));
        Ok(completion.slots(billing.as_ref()))
    }

    fn message(&mut self, message: &Message, out: &mut impl Extend<Delta>) -> serde_json::Result<()> {
        let mut say = |kind: fn(String) -> Delta, text: String| out.extend((!text.is_empty()).then(|| kind(text)));
        let reasoning = message.reasoning_content.filter(|reasoning| reasoning.get().len() > 2).or(message.reasoning);
        say(Delta::Reasoning, text(reasoning)?);
        if message.content.is_some_and(|content| !content.get().starts_with(['"', '['])) {
            return Err(serde::de::Error::custom("its content is neither a text nor a list"));
        }
        say(Delta::Text, text(message.content)?);
        if let Some(parts) = message.content.filter(|content| content.get().starts_with('[')) {
            for part in &*serde_json::from_str::<Bounded<Part>>(parts.get())? {
                say(
                    Delta::Reasoning,
                    items(&part.thinking).iter().map(|part| text(part.text)).collect::<Result<_, _>>()?,
                );
                say(Delta::Text, text(part.text)?);
            }
        }
        say(Delta::Refusal, text(message.refusal)?);
        items(&message.tool_calls).iter().try_for_each(|call| self.call(call, out))
    }

    fn call(&mut self, call: &Call, out: &mut impl Extend<Delta>) -> serde_json::Result<()> {
        let function = call.function.as_ref().or(call.custom.as_ref());
        let name = text(function.and_then(|function| function.name))?;
        let arguments = match function.and_then(|function| function.arguments) {
            Some(object) if !is_string(&object) => object.get().into(),
            arguments => text(arguments)?,
        };
        let number = self.numbers.number(call.index, &text(call.id)?, &name)?;
        self.indexes.resize(self.numbers.len(), None);
        out.extend(call.extra_content.and_then(thought_signature));
        if self.indexes[number].is_none() && !(name.is_empty() && arguments.is_empty()) {
            let index = self.calls;
            self.calls += 1;
            self.indexes[number] = Some(index);
            // A result can only be paired with a call that has an id.
            let id = match self.numbers.id(number) {
                "" => format!("{}_{index}", self.id.as_deref().unwrap_or_default()),
                id => id.into(),
            };
            let kind = if call.custom.is_some() { ToolKind::Custom } else { ToolKind::Function };
            out.extend([Delta::Call { index, call: CallStart { kind, ..CallStart::function(id, name) } }]);
        }
        if let Some(index) = self.indexes[number].filter(|_| !arguments.is_empty()) {
            out.extend([Delta::Arguments { index, text: arguments }]);
        }
        Ok(())
    }

    fn finish_reason(&self, reason: &str) -> FinishReason {
        match finish_reason(reason) {
            Some(FinishReason::Stop) if self.calls > 0 => FinishReason::ToolCalls,
            known => known.unwrap_or_else(|| FinishReason::Other(reason.into())),
        }
    }
}

fn thought_signature(extra_content: &RawValue) -> Option<Delta> {
    let extra: serde_json::Value = serde_json::from_str(extra_content.get()).ok()?;
    Some(Delta::State(State::ThoughtSignature(extra["google"]["thought_signature"].as_str()?.into())))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        types::{Usage, Usd},
        wire::Answer,
    };

    #[test]
    fn every_vendors_usage_is_counted_the_same_way() {
        let billing = |usage| summarize(json!({"usage": usage}).to_string().as_bytes()).unwrap().billing.unwrap();
        let xai = billing(
            json!({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 45, "cost_in_usd_ticks": 2_500_000_000u64}),
        );
        assert_eq!(xai, Billing { cost: Some(Usd::from_dollars(0.25)), ..Billing::of(Usage::new(10, 35)) });
        let deepseek = billing(json!({"prompt_tokens": 10, "completion_tokens": 5, "prompt_cache_hit_tokens": 8}));
        assert_eq!(deepseek.usage, Usage { cached_tokens: 8, ..Usage::new(10, 5) });
        assert_eq!(billing(json!({"prompt_tokens": 1, "cost": 0.5})).cost, Some(Usd::from_dollars(0.5)));
    }

    #[test]
    fn odd_streams_add_up_to_the_right_answer() {
        let call = |id, name, arguments| json!({"tool_calls": [{"id": id, "function": {"name": name, "arguments": arguments}}]});
        let parts =
            json!({"content": [{"type": "thinking", "thinking": [{"text": "hm"}]}, {"type": "text", "text": "hi"}]});
        let mut decoder = Decoder::default();
        let mut answer = Answer::default();
        for (delta, finish) in [
            (parts, None),
            (call("a", "f", "{"), None),
            (call("", "", "}"), None),
            (json!({"reasoning_content": "", "reasoning": "m"}), None),
            (call("b", "", ""), None),
            (call("", "g", "[]"), Some("stop")),
        ] {
            let event = json!({"choices": [{"delta": delta, "finish_reason": finish}]}).to_string();
            decoder.decode(event.as_bytes(), &mut answer).unwrap();
        }
        let calls: Vec<_> =
            answer.tool_calls.iter().map(|call| format!("{} {}{}", call.id, call.name, call.arguments)).collect();
        assert_eq!(calls, ["a f{}", "b g[]"]);
        assert_eq!((&*answer.reasoning, &*answer.text, answer.finish), ("hmm", "hi", Some(FinishReason::ToolCalls)));
    }
}
