//! Looks into a request's nested objects without decoding their strings, which are nearly all of a prompt.

use std::borrow::Cow;

use crate::wire::{
    json::MAX_FIELDS,
    json::Text,
    json::scan::{self, MAX_CONTAINERS, ScanError},
    outgoing::{Unsupported, unsupported},
};

/// An object's names, and their values as JSON text.
#[derive(Default)]
pub(crate) struct View<'a>(Vec<(Cow<'a, str>, &'a str)>);

/// Up to `most` members, each read from its name and value in JSON text. An array's members have no name.
fn members<'a, T>(
    json: &'a str,
    most: usize,
    read: impl Fn(&'a str, &'a str) -> Result<T, Unsupported>,
) -> Result<Vec<T>, Unsupported> {
    let (mut members, mut refusal) = (Vec::new(), None);
    let scanned = scan::members(json.as_bytes(), &mut |name, value| {
        let member =
            if members.len() < most { read(&json[name], &json[value]) } else { unsupported("so large an object") };
        member
            .map(|member| members.push(member))
            .map_err(|lacks| refusal = Some(lacks))
            .map_err(|()| ScanError::Unwanted)
    });
    scanned.map_or_else(|_| refusal.map_or_else(|| unsupported("malformed JSON"), Err), |()| Ok(members))
}

/// A JSON string's text between its quotes, escapes and all.
pub(crate) fn inside(string: &str) -> &str {
    string.strip_circumfix('"', '"').unwrap_or_default()
}

fn unescaped(string: &str) -> Result<Cow<'_, str>, Unsupported> {
    Ok(if string.contains('\\') { serde_json::from_str::<Text>(string)?.0 } else { inside(string).into() })
}

impl<'a> View<'a> {
    pub fn of(object: &'a str) -> Result<Self, Unsupported> {
        if !object.starts_with('{') {
            return unsupported("another value where an object belongs");
        }
        members(object, MAX_FIELDS, |name, value| Ok((unescaped(name)?, value))).map(Self)
    }

    pub fn each_of(list: &'a str) -> Result<Vec<Self>, Unsupported> {
        if !list.starts_with('[') {
            return unsupported("another value where a list belongs");
        }
        members(list, MAX_CONTAINERS, |_, item| Self::of(item))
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
    pub fn string(&self, name: &str) -> Result<Cow<'a, str>, Unsupported> {
        match self.get(name) {
            Some(value) if !value.starts_with('"') => unsupported(format!("a `{name}` that is not a string")),
            value => unescaped(value.unwrap_or_default()),
        }
    }

    /// A field that is an object, which is empty if the field is absent.
    pub fn child(&self, name: &str) -> Result<Self, Unsupported> {
        self.get(name).map_or(Ok(Self::default()), Self::of)
    }
}

/// Content in either protocol: a string, or a list of parts.
pub(crate) enum Content<'a> {
    /// As JSON text.
    Text(&'a str),
    Parts(Vec<View<'a>>),
}

impl<'a> Content<'a> {
    pub fn read(content: Option<&'a str>) -> Result<Self, Unsupported> {
        match content {
            None => Ok(Self::Parts(Vec::new())),
            Some(text) if text.starts_with('"') => Ok(Self::Text(text)),
            Some(parts) => View::each_of(parts).map(Self::Parts),
        }
    }
}
