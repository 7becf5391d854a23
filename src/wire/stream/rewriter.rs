//! Changes to an answer that stays in its protocol: sealing its state, and putting a stand-in's in standard form.

use bytes::Bytes;
use memchr::memmem;

use super::sse;
use crate::{
    types::Api,
    wire::{
        json::{Node, Patch, Tree, Writer},
        protocol::CallNumbers,
        state::{self, Issuer},
    },
};

/// A Chat Completions answer without any of these words is in standard form.
const NONSTANDARD_MARKERS: [&str; 3] = [r#""tool_calls""#, r#""content":["#, r#""content": ["#];

#[derive(Debug)]
pub(crate) struct Rewriter {
    api: Api,
    /// Set if the provider's state needs a seal.
    issuer: Option<Issuer>,
    /// Set if the answer is a stand-in's, in Chat Completions.
    standardizer: Option<Standardizer>,
}

impl Rewriter {
    /// `standardizes` is the random number for any ids that it must make up.
    pub fn new(api: Api, issuer: Option<Issuer>, standardizes: Option<u128>) -> Self {
        let standardizer = standardizes.map(|nonce| Standardizer { nonce, ..Standardizer::default() });
        Self { api, issuer, standardizer }
    }

    pub fn reply(&mut self, body: Bytes) -> Bytes {
        self.rewrite(&body).map_or(body, Bytes::from)
    }

    /// What the caller gets for a run of whole events. Those that need no change pass as they came.
    pub fn events(&mut self, run: Bytes) -> Bytes {
        if !self.may_change(&run) {
            return run;
        }
        let mut out = Vec::with_capacity(run.len() + 128);
        for event in sse::events(&run) {
            match self.rewrite(&event.data) {
                Some(data) => {
                    // A line break would end the event, and in JSON it is only ever space.
                    let data = data.replace('\n', "");
                    sse::write(&mut out, &String::from_utf8_lossy(event.name), |out| out.raw(&data));
                }
                None => out.extend_from_slice(event.raw),
            }
        }
        out.into()
    }

    fn may_change(&self, json: &[u8]) -> bool {
        let has_any = |words: &[&str]| words.iter().any(|word| memmem::find(json, word.as_bytes()).is_some());
        let may_be_nonstandard = |standardizer: &Standardizer| standardizer.has_calls || has_any(&NONSTANDARD_MARKERS);
        (self.issuer.is_some() && has_any(state::answer::markers(self.api)))
            || self.standardizer.as_ref().is_some_and(may_be_nonstandard)
    }

    fn rewrite(&mut self, json: &[u8]) -> Option<String> {
        if !self.may_change(json) {
            return None;
        }
        let tree = Tree::parse(json).ok()?;
        let mut patch = Patch::default();
        if let Some(issuer) = self.issuer {
            state::answer::seal(self.api, tree.root(), issuer, &mut patch);
        }
        if let Some(standardizer) = &mut self.standardizer {
            let mut choices = tree.root().get("choices").items();
            if let Some(choice) = choices.find(|choice| choice.get("index").u64().unwrap_or(0) == 0) {
                standardizer.choice(choice, &mut patch);
            }
        }
        (!patch.is_empty()).then(|| patch.apply_to_string(tree.root()))
    }
}

/// Gives an OpenAI client what it relies on: content as a string, and tool calls with numbers, ids and types.
#[derive(Debug, Default)]
struct Standardizer {
    nonce: u128,
    numbers: CallNumbers,
    has_calls: bool,
}

impl Standardizer {
    fn choice(&mut self, choice: Node, patch: &mut Patch) {
        let message = choice.get("delta").or(choice.get("message"));
        if message.get("content").is_array() {
            flatten_content(message, patch);
        }
        for (place, call) in message.get("tool_calls").items().enumerate() {
            self.has_calls = true;
            if choice.get("delta").exists() {
                self.streamed_call(call, patch);
            } else {
                self.complete_call(call, place, patch);
            }
            let arguments = call.get("function").get("arguments");
            if let Some(object) = arguments.raw().filter(|_| arguments.is_object()) {
                patch.replace(arguments, Writer::to_string(|out| out.text(object)));
            }
        }
        if self.has_calls && choice.get("finish_reason").text() == "stop" {
            patch.replace_string(choice.get("finish_reason"), "tool_calls");
        }
    }

    fn streamed_call(&mut self, call: Node, patch: &mut Patch) {
        let stated = call.get("index").u64();
        let known = self.numbers.len();
        let Ok(number) = self.numbers.number(stated, call.get("id").text(), call.get("function").get("name").text())
        else {
            return;
        };
        if stated != Some(number as u64) {
            patch.set(call, "index", number.to_string());
        }
        if number == known {
            self.complete_call(call, number, patch);
        }
    }

    fn complete_call(&self, call: Node, number: usize, patch: &mut Patch) {
        if call.get("id").text().is_empty() {
            patch.set(call, "id", format!(r#""call_{:016x}{number}""#, self.nonce as u64));
        }
        if !call.get("type").exists() {
            patch.set(call, "type", r#""function""#);
        }
    }
}

/// Mistral's content is a list of text and thinking parts.
fn flatten_content(message: Node, patch: &mut Patch) {
    let parts = message.get("content").items();
    if parts.clone().any(|part| !matches!(part.kind(), "text" | "thinking" | "reference")) {
        return;
    }
    let joined =
        |texts: Vec<Node>| Writer::to_string(|out| out.joined(texts.iter().map(|one| one.get("text").text()), ""));
    let thoughts: Vec<_> = parts.clone().flat_map(|part| part.get("thinking").items()).collect();
    if !thoughts.is_empty() {
        patch.set(message, "reasoning_content", joined(thoughts));
    }
    patch.set(message, "content", joined(parts.collect()));
}
