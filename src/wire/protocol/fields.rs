//! The parts of a request that two or three protocols read or write alike.

use crate::wire::{
    conversation::{Arguments, Conversation, Format, Part, ToolResult},
    json::{Node, Writer},
    outgoing::{Unsupported, unsupported},
    side_effects::Effect,
};

/// Stands between texts that have to become one.
pub(super) const BLANK_LINE: &str = r"\n\n";
/// Leads a failed tool's result where the protocol has no flag for that.
pub(super) const FAILED_RESULT: &str = "The tool failed.";

/// The items of a list that may be absent.
pub(super) fn list(node: Node) -> Result<impl Iterator<Item = Node>, Unsupported> {
    if node.exists() && !node.is_array() {
        return unsupported("another value where a list belongs");
    }
    Ok(node.items())
}

/// Content that is a string, or a list of parts for `read_part`.
pub(super) fn parts_of<'a>(
    content: Node<'a>,
    mut read_part: impl FnMut(Node<'a>, &mut Vec<Part<'a>>) -> Result<(), Unsupported>,
) -> Result<Vec<Part<'a>>, Unsupported> {
    if let Some(text) = content.string() {
        return Ok(vec![Part::text(text)]);
    }
    let mut parts = Vec::new();
    list(content)?.try_for_each(|part| read_part(part, &mut parts))?;
    Ok(parts)
}

/// Notes a read-only hosted tool, which a target may go without. Any other tool that a vendor defines cannot travel.
pub(super) fn read_other_tool<'a>(tool: Node<'a>, conversation: &mut Conversation<'a>) -> Result<(), Unsupported> {
    if Effect::of(tool) != Effect::ReadOnly {
        return unsupported(format!("the tool `{}`, which its vendor hosts or defines", tool.kind()));
    }
    conversation.hosted_tools.push(tool.kind());
    Ok(())
}

pub(super) fn file_name(name: Option<&str>) -> &str {
    name.unwrap_or("document.pdf")
}

/// Writes a call's arguments as a string.
pub(super) fn write_arguments(arguments: &Arguments, out: &mut Writer) {
    match arguments {
        Arguments::Object(object) => out.text(object),
        Arguments::String("") => out.escaped("{}"),
        Arguments::String(escaped) => out.escaped(escaped),
    }
}

/// Writes a result's texts as one string.
pub(super) fn write_result_text(result: &ToolResult, out: &mut Writer) {
    let failed = result.is_error.then_some(FAILED_RESULT);
    out.joined(failed.into_iter().chain(result.parts.iter().filter_map(Part::as_text)), BLANK_LINE);
}

/// Writes the fields that describe a schema for the answer in OpenAI's two protocols.
pub(super) fn write_schema_format(format: &Format, out: &mut Writer) {
    if let Format::Schema { name, description, schema, is_strict } = format {
        out.key("name").escaped(name);
        if let Some(description) = description {
            out.key("description").escaped(description);
        }
        out.key("schema").raw(schema);
        out.key("strict").bool(*is_strict);
    }
}
