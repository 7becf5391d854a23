//! Changes to nested values of a [`Tree`](super::Tree). Whatever they do not touch is copied byte for byte.

use std::collections::BTreeMap;

use super::{Node, Writer};

#[derive(Default)]
pub(crate) struct Patch {
    /// By where the value starts.
    changes: BTreeMap<u32, Change>,
}

enum Change {
    Remove,
    Replace(String),
    AddFields(Vec<(&'static str, String)>),
}

impl Patch {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// Takes a field out of its object, or an item out of its array. An absent node stays absent.
    pub fn remove(&mut self, node: Node) {
        self.changes.extend(node.span().map(|span| (span.start, Change::Remove)));
    }

    pub fn removes(&self, node: Node) -> bool {
        matches!(node.span().and_then(|span| self.changes.get(&span.start)), Some(Change::Remove))
    }

    pub fn replace(&mut self, node: Node, json: impl Into<String>) {
        self.changes.extend(node.span().map(|span| (span.start, Change::Replace(json.into()))));
    }

    /// Replaces a value with a string, given escaped.
    pub fn replace_string(&mut self, node: Node, escaped: &str) {
        if node.string() != Some(escaped) {
            self.replace(node, ["\"", escaped, "\""].concat());
        }
    }

    /// Replaces or adds a field of an object.
    pub fn set(&mut self, object: Node, name: &'static str, json: impl Into<String>) {
        if object.get(name).span().is_some() {
            return self.replace(object.get(name), json);
        }
        let Some(span) = object.span().filter(|_| object.is_object()) else { return };
        if let Change::AddFields(fields) = self.changes.entry(span.start).or_insert(Change::AddFields(Vec::new())) {
            fields.push((name, json.into()));
        }
    }

    /// The JSON text of `node` with the changes made.
    pub fn apply(&self, node: Node) -> Vec<u8> {
        let mut out = Vec::with_capacity(node.source().len() + 64);
        self.write(node, &mut Writer::new(&mut out));
        out
    }

    pub fn apply_to_string(&self, node: Node) -> String {
        String::from_utf8_lossy_owned(self.apply(node))
    }

    fn write(&self, node: Node, out: &mut Writer) {
        let Some(span) = node.span() else { return };
        let added = match self.changes.get(&span.start) {
            Some(Change::Replace(json)) => return out.raw(json),
            Some(Change::AddFields(fields)) => &fields[..],
            _ if self.changes.range(span).next().is_none() => return out.raw(node.source()),
            _ => &[],
        };
        if node.is_array() {
            return out.array(|out| {
                node.items().filter(|item| !self.removes(*item)).for_each(|item| self.write(item, out));
            });
        }
        out.object(|out| {
            for (name, value) in node.fields().filter(|(_, value)| !self.removes(*value)) {
                self.write(value, out.key(name));
            }
            for (name, json) in added {
                out.key(name).raw(json);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Tree, *};

    #[test]
    fn only_the_containers_of_a_change_are_written_anew() {
        let tree = Tree::parse(br#"{"a": [1, {"b": 2}, {"c":  1.50}], "d": null, "e": {}}"#).unwrap();
        let root = tree.root();
        let items: Vec<_> = root.get("a").items().collect();
        let mut patch = Patch::default();
        patch.remove(items[0]);
        patch.remove(items[1].get("b"));
        patch.remove(root.get("absent"));
        patch.set(root, "d", "3");
        patch.set(root.get("e"), "f", "4");
        assert_eq!(patch.apply_to_string(root), r#"{"a":[{},{"c":  1.50}],"d":3,"e":{"f":4}}"#);
    }
}
