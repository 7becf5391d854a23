//! Finds what a request names that only one provider holds.

mod history;

pub(crate) use self::history::{History, Links, StoredTurn, final_response, is_our_id};
use super::{Object, json::bounded::Bounded};
use crate::types::Api;

/// Something kept at a provider, which `GET /{collection}/{id}` there would show.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Stored {
    /// `None` for what no provider can be asked about.
    pub collection: Option<&'static str>,
    pub id: String,
}

impl Stored {
    pub const RESPONSES: &str = "responses";

    pub fn response(id: String) -> Self {
        Self { collection: Some(Self::RESPONSES), id }
    }

    /// The first such thing in a request. Any others must be held by the same provider.
    pub(crate) fn named_in(api: Api, body: &Object) -> Option<Self> {
        let at = |collection, id| Self { collection: Some(collection), id };
        let id_of = |name| body.get(name).or_else(|| body.child(name)?.get("id"));
        let file = || {
            let turns = ["messages", "input"].into_iter().find(|name| body.mentions(name, &[r#""file_id""#]))?;
            // A tool's arguments may well have a `file_id` of their own, so only parts of content are looked at.
            let in_part = |part: &Object| {
                part.get("file_id").or_else(|| part.child("file").or_else(|| part.child("source"))?.get("file_id"))
            };
            let in_parts = |parent: &Object| parent.children("content").find_map(|part| in_part(&part));
            body.children(turns).find_map(|turn| {
                in_parts(&turn).or_else(|| turn.children("content").find_map(|result| in_parts(&result)))
            })
        };
        match api {
            Api::Embeddings => None,
            Api::Chat => file().map(|id| at("files", id)),
            Api::Messages => {
                file().map(|id| at("files", id)).or_else(|| id_of("container").map(|id| Self { collection: None, id }))
            }
            Api::Responses => {
                let in_tools = |name| {
                    if !body.mentions("tools", &[name]) {
                        return None;
                    }
                    body.children("tools")
                        .find_map(|tool| tool.get(name).or_else(|| tool.get::<Bounded<String>>(name)?.last().cloned()))
                };
                (id_of("conversation").map(|id| at("conversations", id)))
                    .or_else(|| file().map(|id| at("files", id)))
                    .or_else(|| in_tools("vector_store_ids").map(|id| at("vector_stores", id)))
                    .or_else(|| in_tools("container").map(|id| at("containers", id)))
                    .or_else(|| id_of("prompt").map(|id| Self { collection: None, id }))
            }
        }
    }

    /// Its path below a base URL, unless its id could lead anywhere else.
    pub fn path(&self) -> Option<String> {
        let is_plain = (1..=512).contains(&self.id.len())
            && self.id.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-=".contains(&b));
        is_plain.then_some(format!("/{}/{}", self.collection?, self.id))
    }
}
