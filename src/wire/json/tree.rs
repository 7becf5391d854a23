//! An index of every value in a JSON text, built in one pass. Values stay as the text that they came in.

use std::range::Range;

use serde::de::Error;

use super::{
    Object,
    scan::{self, ScanError},
    unescape, utf8,
};

/// Deeper values are not indexed, which bounds the recursion of everything that walks a tree.
const MAX_DEPTH: usize = 64;
/// Bounds the index to 48 MB, however small the values are.
const MAX_VALUES: usize = 2_000_000;
/// Marks the absence of a child or sibling.
const NONE: u32 = u32::MAX;

pub(crate) struct Tree<'a> {
    text: &'a str,
    /// Children come before their parent, so the root is last.
    entries: Vec<Entry>,
    has_escaped_names: bool,
}

struct Entry {
    name: Range<u32>,
    span: Range<u32>,
    first_child: u32,
    next_sibling: u32,
}

impl<'a> Tree<'a> {
    pub fn parse(bytes: &'a [u8]) -> serde_json::Result<Self> {
        Self::parse_to_depth(bytes, MAX_DEPTH)
    }

    /// Indexes only the values that are within `max_depth` containers.
    pub fn parse_to_depth(bytes: &'a [u8], max_depth: usize) -> serde_json::Result<Self> {
        Self::build(bytes, max_depth, &[])
    }

    /// The tree of an object, whose long strings need not be read again.
    pub fn of(object: &'a Object) -> serde_json::Result<Self> {
        Self::build(object.bytes(), MAX_DEPTH, &object.long_strings)
    }

    fn build(bytes: &'a [u8], max_depth: usize, checked: &[std::ops::Range<usize>]) -> serde_json::Result<Self> {
        let text = utf8(bytes)?;
        u32::try_from(text.len()).map_err(Error::custom)?;
        let narrow = |range: std::ops::Range<usize>| Range::from(range.start as u32..range.end as u32);
        let mut entries: Vec<Entry> = Vec::with_capacity((text.len() / 64).clamp(16, 4096));
        let mut has_escaped_names = false;
        // For each depth, the first and the last value seen in the container that is open there.
        let mut first = [NONE; MAX_DEPTH + 2];
        let mut last = [NONE; MAX_DEPTH + 2];
        let scanned = scan::values(bytes, checked, |scan::Value { depth, name, span }| {
            if depth > max_depth.min(MAX_DEPTH) {
                return Ok(());
            }
            let index = entries.len() as u32;
            match entries.get_mut(last[depth] as usize) {
                Some(sibling) => sibling.next_sibling = index,
                None => first[depth] = index,
            }
            last[depth] = index;
            last[depth + 1] = NONE;
            has_escaped_names |= bytes[name.clone()].contains(&b'\\');
            let first_child = std::mem::replace(&mut first[depth + 1], NONE);
            entries.push(Entry { name: narrow(name), span: narrow(span), first_child, next_sibling: NONE });
            (entries.len() <= MAX_VALUES).ok_or(ScanError::Unwanted)
        });
        match scanned {
            Ok(()) => Ok(Self { text, entries, has_escaped_names }),
            Err(ScanError::Malformed) => Err(Error::custom("it is malformed")),
            Err(_) => Err(Error::custom("it has too many values")),
        }
    }

    pub fn root(&self) -> Node<'_> {
        Node { tree: self, entry: self.entries.last() }
    }

    fn slice(&self, range: Range<u32>) -> &'a str {
        &self.text[range.start as usize..range.end as usize]
    }
}

/// A value in a tree, or the absence of one. Asking an absent node for a field gives another absent node.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    tree: &'a Tree<'a>,
    entry: Option<&'a Entry>,
}

impl<'a> Node<'a> {
    /// The field `name`, which is absent if it is null. Of a repeated field the last counts, as it does for providers.
    pub fn get(self, name: &str) -> Self {
        let is_named = |field: &str| field == name || (self.tree.has_escaped_names && unescape(field) == name);
        let found = self.fields().filter(|(field, _)| is_named(field)).last();
        Self { entry: found.and_then(|(_, node)| node.entry), ..self }
    }

    /// This node, or `other` if it is absent.
    pub fn or(self, other: Self) -> Self {
        if self.exists() { self } else { other }
    }

    /// Its JSON text, unless it is absent or null.
    pub fn raw(self) -> Option<&'a str> {
        Some(self.source()).filter(|raw| !matches!(*raw, "" | "null"))
    }

    pub fn exists(self) -> bool {
        self.raw().is_some()
    }

    /// A string's contents, still escaped.
    pub fn string(self) -> Option<&'a str> {
        let source = self.source();
        source.starts_with('"').then(|| &source[1..source.len() - 1])
    }

    /// The same, or empty if it is not a string.
    pub fn text(self) -> &'a str {
        self.string().unwrap_or_default()
    }

    /// An object's `type`.
    pub fn kind(self) -> &'a str {
        self.get("type").text()
    }

    pub fn bool(self) -> Option<bool> {
        self.source().parse().ok()
    }

    pub fn is_true(self) -> bool {
        self.bool() == Some(true)
    }

    pub fn u64(self) -> Option<u64> {
        self.source().parse().ok()
    }

    pub fn is_object(self) -> bool {
        self.source().starts_with('{')
    }

    pub fn is_array(self) -> bool {
        self.source().starts_with('[')
    }

    /// An array's items. Anything else has none.
    pub fn items(self) -> impl Iterator<Item = Self> + Clone {
        let is_array = self.is_array();
        self.children().filter(move |_| is_array)
    }

    /// An object's fields with their escaped names. Anything else has none.
    pub fn fields(self) -> impl Iterator<Item = (&'a str, Self)> + Clone {
        self.children().map_while(|child| Some((child.name()?, child)))
    }

    pub fn children(self) -> impl Iterator<Item = Self> + Clone {
        let at = move |index: u32| self.tree.entries.get(index as usize);
        let first = self.entry.and_then(|entry| at(entry.first_child));
        std::iter::successors(first, move |entry| at(entry.next_sibling))
            .map(move |entry| Self { entry: Some(entry), ..self })
    }

    pub(super) fn source(self) -> &'a str {
        self.entry.map_or("", |entry| self.tree.slice(entry.span))
    }

    /// Its escaped name, if it is a field.
    fn name(self) -> Option<&'a str> {
        let quoted = self.entry?.name;
        (quoted.end > quoted.start).then(|| self.tree.slice((quoted.start + 1..quoted.end - 1).into()))
    }

    /// Where it is in the text. No two values start at the same place.
    pub(super) fn span(self) -> Option<Range<u32>> {
        self.entry.map(|entry| entry.span)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_found_as_a_provider_finds_them() {
        let tree = Tree::parse(br#" {"a": [1, {"b": "x\n"}, []], "c": null, "d": 1, "\u0064": 2.50} "#).unwrap();
        let root = tree.root();
        let items: Vec<_> = root.get("a").items().filter_map(Node::raw).collect();
        assert_eq!(items, ["1", r#"{"b": "x\n"}"#, "[]"]);
        assert_eq!(root.get("a").items().nth(1).unwrap().get("b").text(), r"x\n");
        assert_eq!(root.get("d").raw(), Some("2.50"));
        assert!(!root.get("c").exists() && !root.get("a").get("b").get("c").exists());
    }

    #[test]
    fn an_objects_tree_is_that_of_its_text() {
        let long = r#"x\"]"#.repeat(200);
        let text = format!(r#"{{"a": ["{long}", "b", {{"c": "{long}"}}], "d": "{long}"}}"#);
        let object = Object::parse(text.clone().into()).unwrap();
        let spans = |tree: Tree| Vec::from_iter(tree.entries.iter().map(|entry| (entry.name, entry.span)));
        assert_eq!(spans(Tree::of(&object).unwrap()), spans(Tree::parse(text.as_bytes()).unwrap()));
    }

    #[test]
    fn depth_and_size_are_bounded() {
        let deep = "[".repeat(1000) + &"]".repeat(1000);
        let tree = Tree::parse(deep.as_bytes()).unwrap();
        assert_eq!(std::iter::successors(Some(tree.root()), |node| node.items().next()).count(), MAX_DEPTH + 1);
        assert!(Tree::parse(format!("[{}0]", "0,".repeat(MAX_VALUES)).as_bytes()).is_err());
    }
}
