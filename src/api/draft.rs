//! What a builder has added to a request, kept as JSON text so that a prompt is written once.

use super::ReplyForm;
use bytes::Bytes;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    types::{Api, Error},
    wire::{self, List, Object, Request},
};

#[derive(Clone, Default)]
pub(super) struct Draft {
    turns: List,
    /// The last turn, while it is the user's and may still get images.
    user_content: Option<Value>,
    pub tools: List,
    pub fields: Vec<(String, Bytes)>,
    /// One of `fields` has a form that only Chat Completions takes.
    pub has_chat_fields: bool,
    pub mistake: Option<String>,
}

impl Draft {
    /// The JSON text of a caller's value. If it has none, that is the request's mistake.
    pub fn json(&mut self, what: &str, value: &impl Serialize) -> Bytes {
        let written = serde_json::to_vec(value).map_err(|error| format!("{what} cannot be written as JSON: {error}"));
        written.map_err(|mistake| self.mistake = Some(mistake)).unwrap_or_default().into()
    }

    /// About its size in bytes.
    pub fn size(&self) -> usize {
        let text = |value: &Value| value.as_str().or(value["image_url"]["url"].as_str()).map_or(0, str::len);
        let last_turn = self.user_content.as_ref().map_or(0, |content| match content {
            Value::Array(parts) => parts.iter().map(text).sum(),
            _ => text(content),
        });
        self.turns.size() + last_turn + self.fields.iter().map(|(_, value)| value.len()).sum::<usize>()
    }

    /// The turns so far, for another to follow.
    pub fn turns(&mut self) -> &mut List {
        match self.user_content.take() {
            Some(Value::String(text)) => self.turns.push_texts(&[("role", "user"), ("content", &text)]),
            Some(parts) => self.turns.push(&[br#"{"role":"user","content":"#, &wire::to_json(&parts), b"}"]),
            None => {}
        }
        &mut self.turns
    }

    pub fn begin_user_turn(&mut self, text: String) {
        self.turns();
        self.user_content = Some(text.into());
    }

    pub fn add_image(&mut self, url: String) {
        let mut parts = match self.user_content.take() {
            Some(Value::Array(parts)) => parts,
            text => text.into_iter().map(|text| json!({"type": "text", "text": text})).collect(),
        };
        parts.push(json!({"type": "image_url", "image_url": {"url": url}}));
        self.user_content = Some(parts.into());
    }

    pub fn added_to(mut self, api: Api, base: Bytes, form: ReplyForm) -> Result<Bytes, Error> {
        let turns = std::mem::take(self.turns()).end();
        let tools = self.tools.end();
        if let Some(mistake) = self.mistake {
            return Err(Error::invalid(mistake));
        }
        if api != Api::Chat && (turns.is_some() || tools.is_some() || self.has_chat_fields) {
            return Err(Error::invalid(
                "turns, tools and typed settings can only be added to a Chat Completions request",
            ));
        }
        let base = Object::parse(base).map_err(Request::unreadable)?;
        let mut edits = Vec::from_iter((form == ReplyForm::Stream).then(|| ("stream", Some(wire::to_json(&true)))));
        edits.extend(self.fields.iter().map(|(name, value)| (&**name, Some(value.clone()))));
        for (name, list) in [("messages", turns), ("tools", tools)] {
            let set = self.fields.iter().rfind(|(field, _)| field == name).map(|(_, value)| &**value);
            edits.extend(list.map(|list| (name, Some(wire::extended(set.or(base.raw(name)), list)))));
        }
        let pieces = base.edited(&edits);
        drop(edits);
        Ok(joined_in_place(pieces))
    }
}

/// Joins pieces in the memory of the longest, since fresh pages for a large prompt cost as much as sending it.
fn joined_in_place(mut pieces: Vec<Bytes>) -> Bytes {
    let longest = (0..pieces.len()).max_by_key(|index| pieces[*index].len()).unwrap_or_default();
    let mut whole = pieces.get_mut(longest).map(std::mem::take).map_or_default(Vec::from);
    whole.splice(..0, pieces[..longest].concat());
    whole.extend(pieces[longest..].concat());
    whole.into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Complete;

    #[test]
    fn a_list_that_was_set_as_a_field_is_added_to() {
        let request = Complete::new("m").field("messages", [json!({"role": "first"})]).user("Hi");
        let turns = request.into_parts(ReplyForm::Plain).unwrap().0.object.get("messages");
        assert_eq!(turns, Some(json!([{"role": "first"}, {"role": "user", "content": "Hi"}])));
    }

    proptest! {
        #![proptest_config(crate::policy::seeded())]

        #[test]
        fn any_text_arrives_as_it_was_given_after_the_turns_of_the_base(text in "[\\x00-\\x7fé😀]{0,200}") {
            let request = Complete::from_json(r#"{"model": "m", "messages": [ {"role": "first"} ]}"#);
            let request = request.system(&text).user(&text).user(&text).image_url("u").assistant(&text);
            let (request, _) = request.tool_result(&text, &text).user(&text).into_parts(ReplyForm::Stream).unwrap();
            let parts = json!([{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": "u"}}]);
            let turns = json!([
                {"role": "first"},
                {"role": "system", "content": text},
                {"role": "user", "content": text},
                {"role": "user", "content": parts},
                {"role": "assistant", "content": text},
                {"role": "tool", "tool_call_id": text, "content": text},
                {"role": "user", "content": text},
            ]);
            let sent: Value = serde_json::from_slice(request.object.bytes()).unwrap();
            prop_assert_eq!(sent, json!({"model": "m", "messages": turns, "stream": true}));
        }
    }
}
