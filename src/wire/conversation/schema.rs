//! JSON Schemas, as far as vendors differ on them.

use std::collections::HashSet;

use crate::wire::json::{Node, Patch, Tree, Writer};

const EMPTY_OBJECT: &str = r#"{"type":"object","properties":{}}"#;
const COMBINATORS: [&str; 3] = ["anyOf", "oneOf", "allOf"];
/// The keywords that every vendor takes.
const PORTABLE: [&str; 10] =
    ["type", "description", "properties", "required", "items", "enum", "anyOf", "$ref", "$defs", "definitions"];
/// Keywords that constrain nothing.
const ANNOTATIONS: [&str; 6] = ["$schema", "$id", "$comment", "title", "examples", "additionalProperties"];
const NEVER_STRICT: [&str; 8] =
    ["oneOf", "not", "if", "patternProperties", "propertyNames", "dependentSchemas", "contains", "uniqueItems"];
const NOT_STRICT_AT_ANTHROPIC: [&str; 8] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "maxItems"];

/// Whose rules for enforcing a schema apply.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Strictness {
    OpenAi,
    Anthropic,
}

/// A schema that had to be rewritten.
pub(super) struct Plain {
    pub schema: String,
    pub lost_constraints: bool,
}

/// A schema and every schema inside it. Property names and the values of `enum` or `default` are not schemas.
fn subschemas(root: Node) -> Vec<Node> {
    let mut found = vec![root];
    let mut visited = 0;
    while let Some(schema) = found.get(visited).copied() {
        visited += 1;
        for (keyword, value) in schema.fields() {
            match keyword {
                "properties" | "$defs" | "definitions" | "prefixItems" => found.extend(value.children()),
                "items" | "additionalProperties" if value.is_object() => found.push(value),
                keyword if COMBINATORS.contains(&keyword) => found.extend(value.items()),
                _ => {}
            }
        }
    }
    found
}

fn describes_object(schema: Node) -> bool {
    schema.get("properties").exists() || schema.get("type").raw().is_some_and(|kind| kind.contains(r#""object""#))
}

/// Whether the vendor can enforce this schema. It refuses a strict one that it cannot.
pub(crate) fn allows(schema: &str, strictness: Strictness) -> bool {
    let Ok(tree) = Tree::parse(schema.as_bytes()) else { return false };
    let is_allowed = |schema: Node| {
        let has_any = |keywords: &[&str]| schema.fields().any(|(keyword, _)| keywords.contains(&keyword));
        let is_open = describes_object(schema) && schema.get("additionalProperties").bool() != Some(false);
        let breaks_own_rules = match strictness {
            Strictness::OpenAi => {
                let required: HashSet<_> = schema.get("required").items().map(Node::text).collect();
                has_any(&["allOf"]) || schema.get("properties").fields().any(|(name, _)| !required.contains(name))
            }
            Strictness::Anthropic => {
                has_any(&NOT_STRICT_AT_ANTHROPIC)
                    || schema.get("minItems").u64() > Some(1)
                    || schema.get("$ref").text() == "#"
            }
        };
        !is_open && !has_any(&NEVER_STRICT) && !breaks_own_rules
    };
    describes_object(tree.root()) && subschemas(tree.root()).into_iter().all(is_allowed)
}

/// Forbids further properties wherever properties are listed. Whatever matches the result matches the original.
pub(super) fn with_closed_objects(schema: &str) -> String {
    let Ok(tree) = Tree::parse(schema.as_bytes()) else { return schema.into() };
    let mut patch = Patch::default();
    for schema in subschemas(tree.root()) {
        if schema.get("properties").exists() && !schema.get("additionalProperties").exists() {
            patch.set(schema, "additionalProperties", "false");
        }
    }
    patch.apply_to_string(tree.root())
}

/// The schema as one object, which every vendor demands of a tool's; `None` if it is one already.
pub(super) fn as_object(schema: &str) -> Option<Plain> {
    let tree = Tree::parse(schema.as_bytes()).ok().filter(|tree| tree.root().is_object());
    let Some(tree) = tree else { return Some(Plain { schema: EMPTY_OBJECT.into(), lost_constraints: false }) };
    let root = tree.root();
    let mut patch = Patch::default();
    if root.kind() != "object" {
        patch.set(root, "type", r#""object""#);
    }
    let branches: Vec<_> = COMBINATORS.iter().flat_map(|keyword| root.get(keyword).items()).collect();
    if !branches.is_empty() || !root.get("properties").exists() {
        patch.set(root, "properties", merged_properties(root, &branches));
        COMBINATORS.iter().for_each(|keyword| patch.remove(root.get(keyword)));
    }
    (!patch.is_empty()).then(|| Plain { schema: patch.apply_to_string(root), lost_constraints: !branches.is_empty() })
}

/// The properties of a schema and of its branches. Of two with one name, the first stays.
fn merged_properties(root: Node, branches: &[Node]) -> String {
    let mut seen = HashSet::new();
    let properties = [root].into_iter().chain(branches.iter().copied()).flat_map(|one| one.get("properties").fields());
    Writer::to_string(|out| {
        out.object(|out| {
            for (name, property) in properties.filter(|(name, _)| seen.insert(*name)) {
                out.optional(name, property.raw());
            }
        });
    })
}

/// The schema as one object with only the keywords that every vendor takes.
pub(super) fn portable(schema: &str) -> Option<Plain> {
    let mut plain = as_object(schema).unwrap_or_else(|| Plain { schema: schema.into(), lost_constraints: false });
    let tree = Tree::parse(plain.schema.as_bytes()).ok()?;
    let mut patch = Patch::default();
    for schema in subschemas(tree.root()) {
        for (keyword, value) in schema.fields().filter(|(keyword, _)| !PORTABLE.contains(keyword)) {
            plain.lost_constraints |= !ANNOTATIONS.contains(&keyword) || value.is_object();
            patch.remove(value);
        }
        if schema.kind() == "array" && !schema.get("items").exists() {
            patch.set(schema, "items", "{}");
        }
    }
    Some(Plain { schema: patch.apply_to_string(tree.root()), lost_constraints: plain.lost_constraints })
}
