//! Fits the state in a request's history to one provider of the caller's own protocol.

use super::{Issuer, NO_ISSUER, Owner, open_summary};
use crate::{
    types::Api,
    wire::{
        conversation::Part,
        json::{Node, Patch, Writer, escape},
        outgoing::{LeftOut, Unsupported},
        protocol::responses::item_kind,
    },
};

/// The provider that a request goes to, as far as state is concerned.
#[derive(Clone, Copy)]
pub(crate) struct Recipient {
    pub issuer: Issuer,
    pub owns_unsealed: bool,
    /// False once it has refused state that we took for its own.
    pub takes_reasoning: bool,
}

impl Recipient {
    /// A history without any of these words needs no change.
    pub fn markers(self, api: Api) -> &'static [&'static str] {
        match api {
            Api::Embeddings => &[],
            Api::Messages if self.owns_unsealed && self.takes_reasoning => &[NO_ISSUER, r#""signature":"""#],
            _ if self.owns_unsealed && self.takes_reasoning => &[NO_ISSUER],
            _ => super::answer::markers(api),
        }
    }

    pub fn fit(self, api: Api, turns: Node, patch: &mut Patch, left_out: &mut LeftOut) -> Result<(), Unsupported> {
        let mut editor = Editor { recipient: self, patch, left_out };
        for turn in turns.items() {
            match api {
                Api::Chat => editor.chat_message(turn),
                Api::Messages => editor.message(turn)?,
                Api::Responses => editor.item(turn)?,
                Api::Embeddings => {}
            }
        }
        Ok(())
    }
}

struct Editor<'a> {
    recipient: Recipient,
    patch: &'a mut Patch,
    left_out: &'a mut LeftOut,
}

impl Editor<'_> {
    /// Takes the seal off `value` if it is the recipient's, and says whether it is.
    fn unseal(&mut self, value: Node) -> bool {
        let (owner, inner) = Owner::of(value.text());
        let is_own = match owner {
            Owner::Unsealed => self.recipient.owns_unsealed,
            Owner::Sealed(issuer) => issuer == self.recipient.issuer,
            Owner::Wrapped(_) | Owner::Nobody => false,
        };
        if is_own {
            self.patch.replace_string(value, inner);
        }
        is_own
    }

    /// Keeps `reasoning` only if its `state` is the recipient's.
    fn keep_if_own(&mut self, reasoning: Node, state: Node) {
        if !(self.recipient.takes_reasoning && self.unseal(state)) {
            self.patch.remove(reasoning);
            self.left_out.note(LeftOut::REASONING);
        }
    }

    /// Removes `container` if every item of `list` has been removed.
    fn remove_if_emptied(&mut self, container: Node, list: Node) {
        if list.items().next().is_some() && list.items().all(|item| self.patch.removes(item)) {
            self.patch.remove(container);
        }
    }

    fn chat_message(&mut self, message: Node) {
        let details = message.get("reasoning_details");
        for detail in details.items() {
            let state = detail.get("data").or(detail.get("signature"));
            if !state.text().is_empty() {
                self.keep_if_own(detail, state);
            }
        }
        self.remove_if_emptied(details, details);
        for extra in message.get("tool_calls").items().map(|call| call.get("extra_content")) {
            let signature = extra.get("google").get("thought_signature");
            if signature.exists() {
                self.keep_if_own(extra, signature);
            }
        }
    }

    fn message(&mut self, message: Node) -> Result<(), Unsupported> {
        for block in message.get("content").items() {
            match block.kind() {
                "thinking" => self.keep_if_own(block, block.get("signature")),
                "redacted_thinking" => self.keep_if_own(block, block.get("data")),
                "compaction" => self.compaction_block(block)?,
                _ => {}
            }
        }
        self.remove_if_emptied(message, message.get("content"));
        Ok(())
    }

    fn compaction_block(&mut self, block: Node) -> Result<(), Unsupported> {
        for state in [block.get("signature"), block.get("encrypted_content")] {
            if state.exists() && !self.unseal(state) {
                block.get("content").exists().ok_or_else(Unsupported::foreign_compaction)?;
                self.patch.remove(state);
                self.left_out.note(LeftOut::REASONING);
            }
        }
        Ok(())
    }

    fn item(&mut self, item: Node) -> Result<(), Unsupported> {
        let id = item.get("id");
        let encrypted = item.get("encrypted_content");
        let has_own_id = self.unseal(id);
        self.unseal(item.get("approval_request_id"));
        match item_kind(item) {
            "reasoning" if encrypted.or(id).exists() => self.keep_if_own(item, encrypted.or(id)),
            "item_reference" if id.text().starts_with("rs_") => self.keep_if_own(item, id),
            "item_reference" if has_own_id => return Ok(()),
            "item_reference" => return Err(Unsupported::no_copy(id.text())),
            "compaction" if let Some(summary) = open_summary(encrypted.text()) => {
                self.replace_by_summary(item, &summary)
            }
            "compaction" => self.unseal(encrypted).ok_or_else(Unsupported::foreign_compaction)?,
            // A hosted tool's call is refused without its id, and means nothing to another account with it.
            kind if kind.ends_with("_call") && id.exists() && !has_own_id && !item.get("call_id").exists() => {
                self.replace_by_message(item, "assistant", &Part::record(item));
            }
            _ => {}
        }
        // OpenAI refuses a call's id without the reasoning item that came with it.
        if id.exists() && !(has_own_id && self.recipient.takes_reasoning) {
            self.patch.remove(id);
            self.left_out.note("input[].id");
        }
        Ok(())
    }

    fn replace_by_summary(&mut self, item: Node, summary: &str) {
        self.replace_by_message(item, "user", &Part::summary(&escape(summary)));
    }

    fn replace_by_message(&mut self, item: Node, role: &str, text: &Part) {
        let message = Writer::to_string(|out| {
            out.typed("message", |out| {
                out.key("role").escaped(role);
                out.key("content").escaped(text.as_text().unwrap_or_default());
            });
        });
        self.patch.replace(item, message);
    }
}
