//! Lets a second model finish the text of a stream that broke off.

use serde_json::{Value, json};

use crate::{
    types::{Api, Usage},
    wire::{Answer, AnswerOptions, Decoder, Delta, Request, chat, extended, to_json},
};

/// A last user turn, because many models refuse a conversation that ends in their own.
const GO_ON: &str = "Your last message was cut off. Continue it from exactly where it stopped. \
    Do not repeat any of it, and do not mention the interruption.";
/// A shorter match is as likely to be chance as a repeat.
const MIN_REPEAT: usize = 8;
/// A fresh start that strays from the first text after this much is still a fresh start.
const MIN_RESTART: usize = 24;
/// How far back a repeat of the tail is looked for.
const TAIL: usize = 2000;

/// Rewrites the second model's stream as the rest of the first's.
#[derive(Debug)]
pub(crate) struct Continuation {
    decoder: Decoder,
    encoder: chat::Encoder,
    repeat: Option<Repeat>,
    /// What the streams before this one used.
    earlier: Usage,
}

impl Continuation {
    /// Whether half an answer to `request` could be finished by another model.
    pub fn is_possible(request: &Request) -> bool {
        let format = request.object.get::<Value>("response_format");
        request.api == Api::Chat
            && request.choices == 1
            && !request.has_side_effects()
            && request.object.raw("audio").is_none()
            && format.is_none_or(|format| format["type"] == "text")
    }

    /// The request for the rest of the stream that the caller has `seen`, unless that is more than plain text.
    pub fn begin(original: &Request, seen: &[u8], earlier: Usage, unix_time: u64) -> Option<(Request, Self)> {
        let mut said = Answer::default();
        Decoder::new(Api::Chat).decode_run(seen, &mut said).ok()?;
        if !said.tool_calls.is_empty() || !said.refusal.is_empty() || said.finish.is_some() {
            return None;
        }
        let turns = [json!({"role": "assistant", "content": said.text}), json!({"role": "user", "content": GO_ON})];
        let mut edits = Vec::new();
        if !said.text.trim().is_empty() {
            edits.push(("messages", Some(extended(original.object.raw("messages"), to_json(&turns)))));
        }
        // The caller's cap is for the whole answer.
        for name in ["max_tokens", "max_completion_tokens"] {
            let left = original.object.get::<u64>(name).map(|cap| cap.saturating_sub(earlier.output_tokens).max(1));
            edits.extend(left.map(|left| (name, Some(to_json(&left)))));
        }
        let options = AnswerOptions { unix_time, shows_usage: original.asks_for_usage(), ..AnswerOptions::default() };
        let encoder = chat::Encoder::new(options).resuming(&said.id, &said.model);
        let continuation =
            Self { decoder: Decoder::new(Api::Chat), encoder, repeat: Some(Repeat::of(said.text)), earlier };
        Some((original.with(&edits).ok()?, continuation))
    }

    /// What the caller gets for a run of the second stream's events.
    pub fn rewrite(&mut self, run: &[u8]) -> serde_json::Result<Vec<u8>> {
        let (mut deltas, mut out) = (Vec::new(), Vec::new());
        self.decoder.decode_run(run, &mut deltas)?;
        for delta in deltas {
            match (delta, &mut self.repeat) {
                (Delta::Text(text), Some(repeat)) => {
                    if repeat.is_settled_by(&text) {
                        self.release(&mut out);
                    }
                }
                (Delta::Start { .. } | Delta::Usage(_), _) => {}
                // Thoughts in the middle of a text would make no sense to the reader.
                (Delta::Reasoning(_), Some(repeat)) if !repeat.said.is_empty() => {}
                (delta, _) => {
                    self.release(&mut out);
                    self.encoder.encode(delta, &mut out);
                }
            }
        }
        Ok(out)
    }

    /// The end of the stream, given what its last part `used`.
    pub fn end(&mut self, mut used: Usage) -> Vec<u8> {
        let mut out = Vec::new();
        self.release(&mut out);
        used += self.earlier;
        self.encoder.encode(Delta::Usage(used), &mut out);
        self.encoder.end(&mut out);
        out
    }

    fn release(&mut self, out: &mut Vec<u8>) {
        if let Some(fresh) = self.repeat.take().map(Repeat::fresh).filter(|fresh| !fresh.is_empty()) {
            self.encoder.encode(Delta::Text(fresh), out);
        }
    }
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
                let (mut repeat, characters) = (Repeat::of(said.into()), second.chars().collect::<Vec<_>>());
                let mut pieces = characters.chunks(size).map(String::from_iter);
                pieces.by_ref().find(|piece| repeat.is_settled_by(piece));
                assert_eq!(repeat.fresh() + &pieces.collect::<String>(), fresh, "{second} in pieces of {size}");
            }
        }
    }
}
