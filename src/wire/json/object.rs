//! A JSON object's top-level fields, found once and changed by splicing.

use std::ops::Range;

use bytes::Bytes;
use memchr::memmem::Finder;
use serde::{
    Deserialize,
    de::{Error, IgnoredAny},
};

use super::{
    Writer, parse,
    scan::{self, MAX_CONTAINERS, ScanError},
    to_json, utf8,
};

const MAX_FIELDS: usize = 256;
/// Most of a prompt's bytes are in strings of at least this length.
const LONG_STRING: usize = 256;
/// How much of a long string's end is searched. It holds a whole seal.
const SEARCHED_END: usize = 32;

/// A field's new value as JSON text, or `None` to remove it.
pub(crate) type Edit<'a> = (&'a str, Option<Bytes>);

#[derive(Clone, Debug)]
enum Name {
    At(Range<usize>),
    Unescaped(String),
}

impl Name {
    fn read(text: &str, quoted: Range<usize>) -> Option<Self> {
        match text.get(quoted.clone()).filter(|name| !name.is_empty())? {
            name if name.contains('\\') => serde_json::from_str(name).ok().map(Self::Unescaped),
            _ => Some(Self::At(quoted.start + 1..quoted.end - 1)),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Object {
    bytes: Bytes,
    fields: Vec<(Name, Range<usize>)>,
    /// The spans of long strings at any depth, in order. Searches and later scans pass over them.
    pub(super) long_strings: Vec<Range<usize>>,
}

impl Object {
    /// Checks the whole text, without recursion. A repeated field is refused, since readers disagree on which counts.
    pub fn parse(bytes: Bytes) -> serde_json::Result<Self> {
        let bytes = if bytes.starts_with("\u{feff}".as_bytes()) { bytes.slice(3..) } else { bytes };
        let text = utf8(&bytes)?;
        let mut fields = Vec::with_capacity(8);
        let mut long_strings = Vec::new();
        let scanned = scan::values(&bytes, &[], |scan::Value { depth, name, span }| {
            if span.len() >= LONG_STRING && bytes[span.start] == b'"' {
                long_strings.push(span.clone());
            }
            if depth == 1 {
                fields.push((Name::read(text, name).ok_or(ScanError::Unwanted)?, span));
            }
            (fields.len() <= MAX_FIELDS).ok_or(ScanError::Unwanted)
        });
        let refusal = match scanned {
            // The parser can say what is wrong, and where.
            Err(ScanError::Malformed) => {
                return Err(parse::<IgnoredAny>(&bytes).err().unwrap_or(Error::custom("it is malformed")));
            }
            Err(ScanError::TooManyContainers) => format!("it has more than {MAX_CONTAINERS} objects and arrays"),
            _ if !text.trim_ascii_start().starts_with('{') => "it does not begin with `{`".into(),
            _ if fields.len() > MAX_FIELDS => format!("it has more than {MAX_FIELDS} top-level fields"),
            Err(ScanError::Unwanted) => "a field's name is not Unicode".into(),
            Ok(()) => return Self { bytes, fields, long_strings }.without_repeats(),
        };
        Err(Error::custom(refusal))
    }

    /// The object that `write` makes, which need not be scanned. Each of its fields must begin with [`Writer::key`].
    pub fn written<E>(capacity: usize, write: impl FnOnce(&mut Writer) -> Result<(), E>) -> Result<Self, E> {
        let mut bytes = Vec::with_capacity(capacity);
        let mut writer = Writer::new(&mut bytes);
        writer.names = Some(Vec::new());
        write(&mut writer)?;
        let names = writer.names.unwrap_or_default();
        // A value lies between its name's `":` and the next name's `,"`.
        let ends = names.iter().skip(1).map(|next| next.start - 2).chain([bytes.len() - 1]);
        let fields = names.iter().zip(ends).map(|(name, end)| (Name::At(name.clone()), name.end + 2..end)).collect();
        let object = Self { bytes: bytes.into(), fields, long_strings: Vec::new() };
        debug_assert!(Self::parse(object.bytes.clone()).ok().is_none_or(|parsed| parsed.fields().eq(object.fields())));
        Ok(object)
    }

    fn without_repeats(self) -> serde_json::Result<Self> {
        let names = || self.fields().map(|(name, _)| name);
        let repeated = names().enumerate().find(|(index, name)| names().take(*index).any(|earlier| earlier == *name));
        match repeated.map(|(_, name)| String::from_utf8_lossy(name)) {
            Some(name) => Err(Error::custom(format_args!("the field {name:?} appears twice"))),
            None => Ok(self),
        }
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Each field's name and JSON text.
    pub fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.fields.iter().map(|(name, value)| match name {
            Name::At(at) => (&self.bytes[at.clone()], &self.bytes[value.clone()]),
            Name::Unescaped(name) => (name.as_bytes(), &self.bytes[value.clone()]),
        })
    }

    /// A field's JSON text, unless it is absent or null.
    pub fn raw(&self, name: &str) -> Option<&[u8]> {
        self.fields().find(|(field, value)| *field == name.as_bytes() && *value != b"null").map(|(_, value)| value)
    }

    /// A field's value, if it has this type.
    pub fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Option<T> {
        parse(self.raw(name)?).ok()
    }

    pub fn has(&self, name: &str) -> bool {
        self.fields().any(|(field, _)| field == name.as_bytes())
    }

    /// Whether a field's JSON text has any of these words. One is sure to be found only in a name, in a short string or
    /// at the end of a long one.
    pub fn mentions(&self, name: &str, words: &[&str]) -> bool {
        let Some(field) = self.raw(name).and_then(|value| self.bytes.subslice_range(value)) else { return false };
        let is_within = |string: &&Range<usize>| field.contains(&string.start);
        words.iter().map(Finder::new).any(|word| {
            let mut from = field.start;
            for string in self.long_strings.iter().filter(is_within) {
                if word.find(&self.bytes[from..string.start]).is_some() {
                    return true;
                }
                from = string.end - SEARCHED_END;
            }
            word.find(&self.bytes[from..field.end]).is_some()
        })
    }

    /// The same as `raw`, to keep.
    pub fn value(&self, name: &str) -> Option<Bytes> {
        self.raw(name).map(|value| self.bytes.slice_ref(value))
    }

    /// The same as `raw`, as a string.
    pub fn text(&self, name: &str) -> Option<&str> {
        simdutf8::basic::from_utf8(self.raw(name)?).ok()
    }

    /// Each field's name and JSON text as strings, without those that are null.
    pub fn texts(&self) -> impl Iterator<Item = (&str, &str)> {
        let text = |bytes| simdutf8::basic::from_utf8(bytes).ok();
        self.fields().filter_map(move |(name, value)| text(name).zip(text(value).filter(|value| *value != "null")))
    }

    /// A field that is an object.
    pub fn child(&self, name: &str) -> Option<Self> {
        Self::parse(self.value(name)?).ok()
    }

    /// The items of a field that is an array. One too long to be all objects has none for us.
    pub fn items(&self, name: &str) -> impl Iterator<Item = Bytes> {
        let array = self.raw(name).filter(|value| value.starts_with(b"[")).unwrap_or_default();
        let mut items = Vec::new();
        let scanned = scan::members(array, &mut |_, item| {
            items.push(item);
            (items.len() <= MAX_CONTAINERS).ok_or(ScanError::Unwanted)
        });
        scanned.unwrap_or_else(|_| items.clear());
        items.into_iter().map(|item| self.bytes.slice_ref(&array[item]))
    }

    /// Those of them that are objects.
    pub fn children(&self, name: &str) -> impl Iterator<Item = Self> {
        self.items(name).filter(|item| item.starts_with(b"{")).filter_map(|item| Self::parse(item).ok())
    }

    /// The object with `edits` made, in pieces that share its memory. Of two edits to a field the later counts.
    pub fn edited(&self, edits: &[Edit]) -> Vec<Bytes> {
        let edit_of = |name: &[u8]| edits.iter().rev().find(|(edited, _)| edited.as_bytes() == name);
        let mut pieces = Vec::with_capacity(2 * edits.len() + 2);
        let inside = memchr::memchr(b'{', &self.bytes).map_or(0, |brace| brace + 1);
        // Bytes before `copied` are dealt with, and the current field begins at `start`, with its comma.
        let mut copied = 0;
        let mut start = inside;
        let mut kept = 0;
        for ((name, _), (_, value)) in self.fields().zip(&self.fields) {
            let edit = edit_of(name).map(|(_, new)| new);
            if let Some(None) = edit {
                pieces.push(self.bytes.slice(copied..start));
                copied = value.end;
            } else {
                if kept == 0 && start != inside {
                    copied = start + memchr::memchr(b',', &self.bytes[start..]).map_or(0, |comma| comma + 1);
                }
                if let Some(Some(new)) = edit {
                    pieces.extend([self.bytes.slice(copied..value.start), new.clone()]);
                    copied = value.end;
                }
                kept += 1;
            }
            start = value.end;
        }
        for edit @ (name, value) in edits {
            let is_last = edit_of(name.as_bytes()).is_some_and(|last| std::ptr::eq(last, edit));
            if let (Some(value), true) = (value, is_last && !self.has(name)) {
                let comma: &[u8] = if kept == 0 { b"" } else { b"," };
                pieces.extend([
                    self.bytes.slice(copied..start),
                    [comma, &to_json(name), b":"].concat().into(),
                    value.clone(),
                ]);
                copied = start;
                kept += 1;
            }
        }
        pieces.push(self.bytes.slice(copied..));
        pieces.retain(|piece| !piece.is_empty());
        pieces
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Map, Value};

    use super::*;

    fn edited(text: &str, edits: &[Edit]) -> String {
        String::from_utf8(Object::parse(Bytes::copy_from_slice(text.as_bytes())).unwrap().edited(edits).concat())
            .unwrap()
    }

    #[test]
    fn only_the_edited_bytes_change() {
        let text = r#" { "x" : {"model": 1.50}, "mod\u0065l" :  "a" , "n":1e400 } "#;
        assert_eq!(edited(text, &[("model", Some(to_json("b")))]), text.replace(r#""a""#, r#""b""#));
        assert_eq!(edited("\u{feff}{}", &[]), "{}");
    }

    #[test]
    fn a_repeated_field_is_refused_however_it_is_spelt() {
        let error = Object::parse(r#"{"model":"a","mod\u0065l":"b"}"#.into()).unwrap_err();
        assert!(error.to_string().contains(r#""model" appears twice"#), "{error}");
    }

    #[test]
    fn a_word_is_found_between_long_strings_and_at_their_ends_but_only_in_its_field() {
        let long = "x".repeat(LONG_STRING);
        let text =
            format!(r#"{{"a":["{long}",{{"name":"{long}_understudy_0123abcd_w"}},"{long}","last"],"b":"other"}}"#);
        let object = Object::parse(text.into()).unwrap();
        for word in [r#""name""#, "understudy", r#""last""#] {
            assert!(object.mentions("a", &["absent", word]), "{word}");
        }
        assert!(!object.mentions("a", &["other"]) && !object.mentions("b", &["last"]) && !object.mentions("c", &["x"]));
    }

    #[test]
    fn each_refusal_names_its_cause() {
        let fields = |count| format!("{{{}}}", Vec::from_iter((0..count).map(|n| format!(r#""{n}":0"#))).join(","));
        assert!(Object::parse(fields(MAX_FIELDS).into()).is_ok());
        for (text, cause) in [
            (fields(MAX_FIELDS + 1).into_bytes(), "256 top-level fields"),
            ([br#"{"a":"#, &[b'['; MAX_CONTAINERS][..]].concat(), "250000 objects and arrays"),
            (b"{\n\"a\": 1,}".into(), "line 2 column 8"),
            (b"[1]".into(), "begin with `{`"),
            (b"[]".into(), "begin with `{`"),
            (b"{\"a\":\"\xff\"}".into(), "UTF-8"),
            (br#"{"\ud800":1}"#.into(), "not Unicode"),
        ] {
            let error = Object::parse(text.into()).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::policy::seeded())]

        #[test]
        fn splicing_agrees_with_editing_a_tree(
            fields in prop::collection::btree_map("[a-d,{]", "[a,}\"]{0,3}", 0..6),
            edits in prop::collection::vec(("[a-d,{]", prop::option::of(0..9u8)), 0..6),
            is_pretty: bool,
        ) {
            let text = if is_pretty { serde_json::to_string_pretty(&fields) } else { serde_json::to_string(&fields) }.unwrap();
            let mut tree: Map<String, Value> = serde_json::from_str(&text).unwrap();
            for (name, value) in &edits {
                match value {
                    Some(value) => tree.insert(name.clone(), (*value).into()),
                    None => tree.remove(name),
                };
            }
            let edits: Vec<Edit> = edits.iter().map(|(name, value)| (name.as_str(), value.map(|value| to_json(&value)))).collect();
            let spliced = edited(&text, &edits);
            prop_assert!(Object::parse(spliced.clone().into()).is_ok());
            prop_assert_eq!(serde_json::from_str::<Map<_, _>>(&spliced).unwrap(), tree);
        }
    }
}
