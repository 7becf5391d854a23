//! Lets a second model finish a stream that broke off, so that the caller gets one well-formed answer.

use serde_json::{Value, json};

use crate::{
    types::{Api, Usage},
    wire::{
        Answer, AnswerOptions, Decoder, Delta, Edit, Request, extended,
        protocol::Encoder,
        state::{Owner, State},
        to_json,
    },
};

/// A last user turn, because many models refuse a conversation that ends in their own.
const CONTINUE_PROMPT: &str = "Your last message was cut off. Continue it from exactly where it stopped. \
    Do not repeat any of it, and do not mention the interruption.";
/// A shorter match is as likely to be chance as a repeat.
const MIN_REPEAT: usize = 8;
/// A fresh start that strays from the first text after this much is still a fresh start.
const MIN_RESTART: usize = 24;
/// How far back a repeat of the tail is looked for.
const TAIL: usize = 2000;

/// The smallest output cap that every protocol accepts.
const MIN_OUTPUT_CAP: u64 = 16;

/// Rewrites the second model's stream as the rest of the first's.
#[derive(Debug)]
pub(crate) struct Continuation {
    api: Api,
    decoder: Decoder,
    encoder: Encoder,
    /// Events that are written and not yet passed on.
    out: Vec<u8>,
    repeat: Option<Repeat>,
    /// The first model has written some of the text.
    is_mid_text: bool,
    /// Tool calls and the finish wait for the end, since encoders need each call in one piece.
    deferred: Vec<Delta>,
    /// What the earlier models add to the answer's usage.
    pub earlier: Usage,
}

impl Continuation {
    /// Whether an answer to `request` is of a kind that another model could finish.
    pub fn is_possible(request: &Request) -> bool {
        request.choices == 1 && request.object.raw("audio").is_none()
    }

    /// The request for the rest of a stream of which the caller has been `sent` the start, which `used` these tokens.
    /// `None` if that is more than reasoning and plain text.
    pub fn begin(original: &Request, sent: &[u8], used: Usage, options: AnswerOptions) -> Option<(Request, Self)> {
        let mut said = Answer::default();
        Decoder::new(original.api).decode_run(sent, &mut said).ok()?;
        let is_mid_text = !said.text.trim().is_empty();
        let is_mid_json = is_mid_text && original.wants_structured_output();
        if is_mid_json || !said.tool_calls.is_empty() || !said.refusal.is_empty() || said.finish.is_some() {
            return None;
        }
        let request =
            if is_mid_text { original.with(&continuing(original, &said.text, used)).ok()? } else { original.clone() };
        let earlier = match original.api {
            _ if !is_mid_text => Usage::default(),
            Api::Chat => used,
            // Agents read the input tokens as the size of their context, so those are not added up.
            _ => Usage::new(0, used.output_tokens),
        };
        let mut out = Vec::new();
        let continuation = Self {
            api: original.api,
            decoder: Decoder::new(original.api),
            encoder: Encoder::resume(original.api, sent, &said, options, &mut out)?,
            out,
            repeat: is_mid_text.then(|| Repeat::of(said.text)),
            is_mid_text,
            deferred: Vec::new(),
            earlier,
        };
        Some((request, continuation))
    }

    /// What the caller gets for a run of the second stream's events.
    pub fn rewrite(&mut self, run: &[u8]) -> serde_json::Result<Vec<u8>> {
        let mut deltas = Vec::new();
        self.decoder.decode_run(run, &mut deltas)?;
        for delta in deltas.into_iter().chain(wrapped_state(self.api, run)) {
            match (delta, &mut self.repeat) {
                (Delta::Text(text), Some(repeat)) => {
                    if repeat.is_settled_by(&text) {
                        self.release_text();
                    }
                }
                (Delta::Usage(_), _) => {}
                // Reasoning in the middle of a text would make no sense to the reader.
                (Delta::Reasoning(_) | Delta::State(_), _) if self.is_mid_text => {}
                (delta @ (Delta::Call { .. } | Delta::Arguments { .. } | Delta::Finish(_)), _) => {
                    self.deferred.push(delta)
                }
                (delta, _) => self.encoder.encode(delta, &mut self.out),
            }
        }
        Ok(std::mem::take(&mut self.out))
    }

    /// The end of the stream, given what its last part `used`.
    pub fn end(&mut self, mut used: Usage) -> Vec<u8> {
        self.release_text();
        self.deferred.sort_by_key(|delta| match delta {
            Delta::Call { index, .. } | Delta::Arguments { index, .. } => *index,
            _ => usize::MAX,
        });
        used += self.earlier;
        for delta in self.deferred.drain(..).chain([Delta::Usage(used)]) {
            self.encoder.encode(delta, &mut self.out);
        }
        self.encoder.end(&mut self.out);
        std::mem::take(&mut self.out)
    }

    fn release_text(&mut self) {
        if let Some(fresh) = self.repeat.take().map(Repeat::fresh).filter(|fresh| !fresh.is_empty()) {
            self.encoder.encode(Delta::Text(fresh), &mut self.out);
        }
    }
}

/// The state of another protocol that a run of Chat Completions carries, which its decoder passes over.
fn wrapped_state(api: Api, run: &[u8]) -> Vec<Delta> {
    let mut answer = Answer::default();
    answer.collect_details_of_run(api, run);
    let values = answer.reasoning_details.iter().filter_map(|detail| detail["data"].as_str());
    let wrapped = values.filter(|value| matches!(Owner::of(value).0, Owner::Wrapped(_)));
    wrapped.map(|value| Delta::State(State::Signature(value.into()))).collect()
}

/// The edits that ask for the rest of `text`. The two turns have the same form in all three protocols.
fn continuing(original: &Request, text: &str, used: Usage) -> Vec<Edit<'static>> {
    let body = &original.object;
    let field = if original.api == Api::Responses { "input" } else { "messages" };
    let added = to_json(&json!([{"role": "assistant", "content": text}, {"role": "user", "content": CONTINUE_PROMPT}]));
    let turns = match body.get::<String>(field) {
        Some(prompt) => extended(Some(&to_json(&json!([{"role": "user", "content": prompt}]))), added),
        None => extended(body.raw(field), added),
    };
    let mut edits = vec![(field, Some(turns))];
    // The caller's cap is for the whole answer. Anthropic needs it to stay above the budget for thinking.
    let thinking_budget = body.get::<Value>("thinking").and_then(|thinking| thinking["budget_tokens"].as_u64());
    let min_cap = thinking_budget.map_or(MIN_OUTPUT_CAP, |budget| budget.saturating_add(1));
    for name in ["max_tokens", "max_completion_tokens", "max_output_tokens"] {
        if let Some(cap) = body.get::<u64>(name) {
            edits.push((name, Some(to_json(&cap.saturating_sub(used.output_tokens).max(min_cap.min(cap))))));
        }
    }
    edits
}

/// Holds the second model's first words for as long as they may be a repeat.
#[derive(Debug)]
struct Repeat {
    said: String,
    held: String,
    /// The places in `said` at which everything held so far is found.
    starts: Vec<usize>,
    /// How much of `held` is known to be a repeat.
    repeated: usize,
}

impl Repeat {
    fn of(said: String) -> Self {
        let tail = said.len().saturating_sub(TAIL).max(1)..said.len().saturating_sub(MIN_REPEAT - 1);
        let starts = std::iter::once(0).chain(tail).filter(|start| said.is_char_boundary(*start)).collect();
        Self { said, held: String::new(), starts, repeated: 0 }
    }

    fn is_settled_by(&mut self, text: &str) -> bool {
        let before = self.held.len();
        self.held += text;
        self.starts.retain(|start| {
            let expected = &self.said[start + before..];
            let same = expected.chars().zip(text.chars()).take_while(|(a, b)| a == b);
            let same: usize = same.map(|(character, _)| character.len_utf8()).sum();
            if same == expected.len() || (*start == 0 && before + same >= MIN_RESTART) {
                self.repeated = self.repeated.max(before + same);
            }
            same == text.len() && same < expected.len()
        });
        self.starts.is_empty()
    }

    fn fresh(mut self) -> String {
        self.held.split_off(self.repeated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_is_dropped_however_it_is_split() {
        let said = "The quick brown fox jumps over the lazy dög and ";
        for (second, fresh) in [
            ("runs away.", "runs away."),
            ("The quick brown fox jumps over the lazy dög and runs away.", "runs away."),
            ("the lazy dög and runs away.", "runs away."),
            ("the cat, too.", "the cat, too."),
            ("The end.", "The end."),
            ("and again.", "and again."),
            ("The quick brown fox jumps over the fence.", "fence."),
            ("over the", "over the"),
        ] {
            for size in [1, 3, 100] {
                let mut repeat = Repeat::of(said.into());
                let characters = second.chars().collect::<Vec<_>>();
                let mut pieces = characters.chunks(size).map(String::from_iter);
                pieces.by_ref().find(|piece| repeat.is_settled_by(piece));
                assert_eq!(repeat.fresh() + &pieces.collect::<String>(), fresh, "{second} in pieces of {size}");
            }
        }
    }
}
