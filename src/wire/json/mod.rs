//! Reading and writing JSON as text, so that values which we only pass on are never taken apart.

pub(super) mod bounded;
mod object;
mod patch;
pub(super) mod scan;
mod tree;
mod writer;

use std::{borrow::Cow, fmt, str::Utf8Chunk};

use bytes::Bytes;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, Visitor},
};
use serde_json::value::RawValue;

pub(crate) use self::{
    object::{Edit, Object},
    patch::Patch,
    tree::{Node, Tree},
    writer::Writer,
};

/// JSON text for values that always have one, such as strings and `json!` trees.
pub(crate) fn to_json(value: &(impl Serialize + ?Sized)) -> Bytes {
    serde_json::to_vec(value).unwrap_or_default().into()
}

/// Reads JSON that may borrow from `bytes`.
pub(crate) fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> serde_json::Result<T> {
    // One vectorised check here spares serde_json a slower one for each value.
    serde_json::from_str(utf8(bytes)?)
}

pub(crate) fn utf8(bytes: &[u8]) -> serde_json::Result<&str> {
    simdutf8::basic::from_utf8(bytes).map_err(|_| serde_json::Error::custom("it is not UTF-8"))
}

/// A string that is only copied if it has escapes.
#[derive(Deserialize)]
pub(crate) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// A value as the JSON text that it came in, unless it is absent or null.
pub(crate) type Raw<'a> = Option<&'a RawValue>;

/// A string's contents; empty for anything else.
pub(crate) fn text(value: Raw) -> serde_json::Result<String> {
    value
        .map(|value| value.get().as_bytes())
        .filter(|value| value.starts_with(b"\""))
        .map_or(Ok(String::new()), unquoted)
}

/// A checked JSON string's contents. Half of a surrogate pair, which a cap or a chunk can leave, becomes U+FFFD.
pub(crate) fn unquoted(string: &[u8]) -> serde_json::Result<String> {
    serde_json::Deserializer::from_slice(string).deserialize_bytes(Mended)
}

struct Mended;

impl Visitor<'_> for Mended {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        // A surrogate comes as three bytes, each invalid by itself, and the first is 0xED.
        let mended =
            |chunk: Utf8Chunk<'_>| [chunk.valid(), if chunk.invalid() == [0xED] { "\u{fffd}" } else { "" }].concat();
        Ok(utf8(bytes).map_or_else(|_| bytes.utf8_chunks().map(mended).collect(), Into::into))
    }
}

/// A string as JSON has it between its quotes. Prompts stay in this form, so they are never decoded.
pub(crate) type Escaped<'a> = Cow<'a, str>;

pub(crate) fn escape(text: &str) -> String {
    let mut quoted = json_escape_simd::escape(text);
    quoted.pop();
    quoted.remove(0);
    quoted
}

pub(crate) fn unescape(escaped: &str) -> Cow<'_, str> {
    if !escaped.contains('\\') {
        return escaped.into();
    }
    unquoted(["\"", escaped, "\""].concat().as_bytes()).unwrap_or_default().into()
}

/// Whether an escaped string is only white space.
pub(crate) fn is_blank(mut escaped: &str) -> bool {
    while let Some(rest) = ["\\n", "\\r", "\\t"].iter().find_map(|space| escaped.trim_start().strip_prefix(space)) {
        escaped = rest;
    }
    escaped.trim_start().is_empty()
}

/// A JSON list in the making.
#[derive(Clone, Default)]
pub(crate) struct List(Vec<u8>);

impl List {
    /// The length of its text so far.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Adds the item whose JSON text these pieces make.
    pub fn push(&mut self, pieces: &[&[u8]]) {
        self.0.push(if self.0.is_empty() { b'[' } else { b',' });
        pieces.iter().for_each(|piece| self.0.extend_from_slice(piece));
    }

    /// Adds the item that `write` makes.
    pub fn push_with(&mut self, write: impl FnOnce(&mut Writer)) {
        self.push(&[]);
        write(&mut Writer::new(&mut self.0));
    }

    /// Adds an object whose values are strings. The names must need no escapes.
    pub fn push_texts(&mut self, fields: &[(&str, &str)]) {
        self.push(&[b"{"]);
        for (index, (name, text)) in fields.iter().enumerate() {
            [if index == 0 { "\"" } else { ",\"" }, name, "\":"]
                .iter()
                .for_each(|piece| self.0.extend(piece.as_bytes()));
            json_escape_simd::escape_into(text, &mut self.0);
        }
        self.0.push(b'}');
    }

    /// The list, unless it is empty.
    pub fn end(mut self) -> Option<Bytes> {
        self.0.push(b']');
        (self.0.len() > 1).then(|| self.0.into())
    }
}

/// A list of JSON texts.
pub(crate) fn joined<'a>(items: impl Iterator<Item = &'a [u8]>) -> Bytes {
    let mut list = List::default();
    items.for_each(|item| list.push(&[item]));
    list.end().unwrap_or("[]".into())
}

/// The items of `own`, if it is a list, and then those of `more`, which must have some.
pub(crate) fn extended(own: Option<&[u8]>, more: Bytes) -> Bytes {
    match own.and_then(|own| own.strip_circumfix(b"[", b"]")).filter(|own| !own.trim_ascii().is_empty()) {
        Some(own) => [b"[", own, b",", &more[1..]].concat().into(),
        None => more,
    }
}

/// A tool call's arguments, if they are a JSON object or stand for an empty one.
pub(crate) fn arguments_object(arguments: &str) -> Option<&str> {
    match arguments.trim() {
        "" | "null" => Some("{}"),
        text => serde_json::from_str::<&RawValue>(text).ok().map(RawValue::get).filter(|value| value.starts_with('{')),
    }
}
