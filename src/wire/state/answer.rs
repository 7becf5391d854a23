//! Seals the state in an answer that stays in its protocol.

use super::Issuer;
use crate::{
    types::Api,
    wire::json::{Node, Patch},
};

/// An answer without any of these words has no state.
pub(crate) fn markers(api: Api) -> &'static [&'static str] {
    match api {
        Api::Chat => &["signature\"", "\"reasoning_details\""],
        Api::Messages => &["\"signature\"", "\"redacted_thinking\"", "\"encrypted_content\""],
        Api::Responses => &["id\""],
        Api::Embeddings => &[],
    }
}

/// Seals every value in a reply or an event that only `issuer` can read.
pub(crate) fn seal(api: Api, root: Node, issuer: Issuer, patch: &mut Patch) {
    let mut seal = |parent: Node, fields: &[&str]| {
        for value in fields.iter().map(|field| parent.get(field)).filter(|value| !value.text().is_empty()) {
            patch.replace_string(value, &issuer.seal(value.text()));
        }
    };
    match api {
        Api::Chat => {
            for message in root.get("choices").items().map(|choice| choice.get("delta").or(choice.get("message"))) {
                message.get("reasoning_details").items().for_each(|detail| seal(detail, &["signature", "data"]));
                for call in message.get("tool_calls").items() {
                    seal(call.get("extra_content").get("google"), &["thought_signature"]);
                }
            }
        }
        Api::Messages => {
            for block in root.get("content").items().chain([root.get("content_block"), root.get("delta")]) {
                match block.kind() {
                    "thinking" | "signature_delta" => seal(block, &["signature"]),
                    "redacted_thinking" => seal(block, &["data"]),
                    "compaction" | "compaction_delta" => seal(block, &["signature", "encrypted_content"]),
                    _ => {}
                }
            }
        }
        Api::Responses => {
            seal(root, &["item_id"]);
            for item in root.get("response").or(root).get("output").items().chain([root.get("item")]) {
                seal(item, &["id", "encrypted_content"]);
            }
        }
        Api::Embeddings => {}
    }
}
