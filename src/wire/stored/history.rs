//! Our copy of a stored Responses conversation, and the request that carries it to a provider which does not hold it.

use std::collections::HashMap;

use bytes::Bytes;

use crate::{
    types::{Api, Issuer},
    wire::{
        Object, Request,
        json::{Tree, Writer, joined, to_json},
        protocol::responses::item_kind,
        request::estimate_tokens,
        sse,
        state::Owner,
    },
};

/// The earlier responses and items that a request names in place of sending them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Links {
    pub previous: Option<String>,
    pub items: Vec<String>,
}

impl Links {
    pub(in crate::wire) fn named_in(api: Api, body: &Object) -> Option<Self> {
        if api != Api::Responses {
            return None;
        }
        let items = body.raw("input").filter(|_| body.mentions("input", &[r#""id""#]));
        let tree = items.and_then(|items| Tree::parse_to_depth(items, 2).ok());
        let references =
            tree.iter().flat_map(|tree| tree.root().items()).filter(|item| item_kind(*item) == "item_reference");
        let links = Self {
            previous: body.get("previous_response_id"),
            items: references.map(|reference| reference.get("id").text().into()).collect(),
        };
        (links.previous.is_some() || !links.items.is_empty()).then_some(links)
    }
}

/// Whether we made this id up for a translated answer, so that no provider knows it.
pub(crate) fn is_our_id(id: &str) -> bool {
    Owner::of(id).0 == Owner::Nobody
}

/// The response in the event that ends a Responses stream, if `run` ends with that.
pub(crate) fn final_response(run: &[u8]) -> Option<Bytes> {
    let last = sse::events(run).filter(|event| event.data.trim_ascii_start().starts_with(b"{")).last()?;
    Object::parse(Bytes::copy_from_slice(&last.data)).ok()?.value("response")
}

/// One request's input and its response, as one JSON object. Redis may hold it, so its form is fixed: format 1.
#[derive(Clone, Debug)]
pub(crate) struct StoredTurn(Object);

impl StoredTurn {
    /// `None` for a response that has not ended. `holder` is the provider that has stored it too, if any has.
    pub fn new(request: &Request, response: &Object, holder: Option<Issuer>) -> Option<Self> {
        if matches!(response.get("status"), Some("queued" | "in_progress")) {
            return None;
        }
        let mut previous = request.object.value("previous_response_id");
        let input = match &request.history {
            // A server that gives every response the same id has just replaced the turn that this one builds on.
            Some(history) if previous.as_deref() == response.raw("id") => {
                previous = None;
                history.inlined(&request.object).ok()?.items("input").collect()
            }
            Some(history) => history.resolved_input(&request.object),
            None => input_items(&request.object).collect(),
        };
        let fields = [
            ("previous", previous),
            ("holder", holder.map(|holder| to_json(&holder))),
            ("input", Some(joined(input.iter().map(|item| &**item)))),
            ("response", Some(response.bytes().clone())),
        ];
        Self::read(Object::parse(r#"{"format":1}"#.into()).ok()?.edited(&fields).concat().into())
    }

    pub fn read(bytes: Bytes) -> Option<Self> {
        Object::parse(bytes).ok().filter(|turn| turn.get("format") == Some(1)).map(Self)
    }

    pub fn bytes(&self) -> &Bytes {
        self.0.bytes()
    }

    pub fn previous(&self) -> Option<String> {
        self.0.get("previous")
    }

    pub fn holder(&self) -> Option<Issuer> {
        self.0.get("holder")
    }

    pub fn response(&self) -> Object {
        self.0.child("response").unwrap_or_default()
    }

    pub fn input(&self) -> &[u8] {
        self.0.raw("input").unwrap_or(b"[]")
    }

    /// The items of the output that have an id, by that id.
    pub fn output_by_id(&self) -> Vec<(String, Bytes)> {
        self.response().children("output").filter_map(|item| Some((item.get("id")?, item.bytes().clone()))).collect()
    }
}

/// The items of a request's `input`, which may be one text.
fn input_items(body: &Object) -> impl Iterator<Item = Bytes> {
    let text = body.text("input").filter(|input| input.starts_with('"'));
    let message = text.map(|text| {
        Writer::to_string(|out| {
            out.typed("message", |out| {
                out.key("role").escaped("user");
                out.key("content").raw(text);
            });
        })
    });
    message.map(Bytes::from).into_iter().chain(body.items("input"))
}

/// Everything that a request's [`Links`] stand for.
#[derive(Debug, Default)]
pub(crate) struct History {
    /// The provider that holds all of it, if one does.
    pub holder: Option<Issuer>,
    /// The turns that `previous_response_id` leads back through, oldest first.
    earlier: Vec<StoredTurn>,
    /// The turns whose output the request refers to.
    referenced: Vec<StoredTurn>,
}

impl History {
    pub fn new(earlier: Vec<StoredTurn>, referenced: Vec<StoredTurn>) -> Self {
        let mut holders = earlier.last().into_iter().chain(&referenced).map(StoredTurn::holder);
        let first = holders.next().flatten();
        Self { holder: first.filter(|_| holders.all(|holder| holder == first)), earlier, referenced }
    }

    pub(in crate::wire) fn inputs(&self) -> impl Iterator<Item = &[u8]> {
        self.earlier.iter().map(StoredTurn::input)
    }

    pub(in crate::wire) fn estimate_tokens(&self) -> u64 {
        self.inputs().map(estimate_tokens).sum()
    }

    /// The request with the whole conversation in its `input`.
    pub(in crate::wire) fn inlined(&self, body: &Object) -> serde_json::Result<Object> {
        let mut items = Vec::new();
        for turn in &self.earlier {
            items.extend(turn.0.items("input"));
            items.extend(turn.response().items("output"));
        }
        items.extend(self.resolved_input(body));
        let input = joined(items.iter().map(|item| &**item));
        Object::parse(body.edited(&[("previous_response_id", None), ("input", Some(input))]).concat().into())
    }

    /// The request's own items, with each reference replaced by our copy if there is one.
    fn resolved_input(&self, body: &Object) -> Vec<Bytes> {
        let copies: HashMap<String, Bytes> = self.referenced.iter().flat_map(StoredTurn::output_by_id).collect();
        let copy_of = |item: &Bytes| {
            let tree = Tree::parse_to_depth(item, 1).ok().filter(|tree| item_kind(tree.root()) == "item_reference")?;
            copies.get(tree.root().get("id").text()).cloned()
        };
        input_items(body).map(|item| copy_of(&item).unwrap_or(item)).collect()
    }
}
