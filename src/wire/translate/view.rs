//! Looks into a request's nested objects without decoding their strings, which are nearly all of a prompt.

use std::borrow::Cow;

use crate::wire::{
    json_text::Text,
    outgoing::{Lacks, lacks},
    scan,
};

/// An object's names, and their values as JSON text.
#[derive(Default)]
pub(super) struct View<'a>(Vec<(Cow<'a, str>, &'a str)>);

/// The name and value of each member, in JSON text. An array's members have no name.
fn members(json: &str) -> Result<Vec<(&str, &str)>, Lacks> {
    let mut members = Vec::new();
    let scanned = scan::members(json.as_bytes(), &mut |name, value| {
        members.push((&json[name], &json[value]));
        Ok(())
    });
    scanned.map_or_else(|_| lacks("malformed JSON"), |()| Ok(members))
}

/// A JSON string's text between its quotes, escapes and all.
pub(super) fn inside(string: &str) -> &str {
    string.strip_prefix('"').and_then(|string| string.strip_suffix('"')).unwrap_or_default()
}

fn unescaped(string: &str) -> Result<Cow<'_, str>, Lacks> {
    Ok(if string.contains('\\') { serde_json::from_str::<Text>(string)?.0 } else { inside(string).into() })
}

impl<'a> View<'a> {
    pub fn of(object: &'a str) -> Result<Self, Lacks> {
        if !object.starts_with('{') {
            return lacks("another value where an object belongs");
        }
        let fields = members(object)?.into_iter().map(|(name, value)| Ok((unescaped(name)?, value)));
        fields.collect::<Result<_, _>>().map(Self)
    }

    pub fn each_of(list: &'a str) -> Result<Vec<Self>, Lacks> {
        if !list.starts_with('[') {
            return lacks("another value where a list belongs");
        }
        members(list)?.into_iter().map(|(_, item)| Self::of(item)).collect()
    }

    /// A field's JSON text, unless it is absent or null. Of a repeated field the last counts.
    pub fn get(&self, name: &str) -> Option<&'a str> {
        self.0.iter().rfind(|(field, _)| field == name).map(|(_, value)| *value).filter(|value| *value != "null")
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn is_true(&self, name: &str) -> bool {
        self.get(name) == Some("true")
    }

    /// What a string says, which is nothing if the field is absent.
    pub fn string(&self, name: &str) -> Result<Cow<'a, str>, Lacks> {
        match self.get(name) {
            Some(value) if !value.starts_with('"') => lacks(format!("a `{name}` that is not a string")),
            value => unescaped(value.unwrap_or_default()),
        }
    }

    /// A field that is an object, which is empty if the field is absent.
    pub fn child(&self, name: &str) -> Result<Self, Lacks> {
        self.get(name).map_or(Ok(Self::default()), Self::of)
    }
}

/// Content in either protocol: a string, or a list of parts.
pub(super) enum Content<'a> {
    /// As JSON text.
    Text(&'a str),
    Parts(Vec<View<'a>>),
}

impl<'a> Content<'a> {
    pub fn read(content: Option<&'a str>) -> Result<Self, Lacks> {
        match content {
            None => Ok(Self::Parts(Vec::new())),
            Some(text) if text.starts_with('"') => Ok(Self::Text(text)),
            Some(parts) => View::each_of(parts).map(Self::Parts),
        }
    }
}
