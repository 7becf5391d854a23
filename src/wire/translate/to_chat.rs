//! A Messages request as a Chat Completions request.

use super::view::{Content, View, inside};
use crate::{
    config::{Preset, Reasoning},
    wire::{
        Object,
        json::{Fields, quoted},
        outgoing::{Changes, Unsupported, unsupported},
    },
};

/// Stands between texts that have to become one.
const BLANK_LINE: &str = r"\n\n";

/// A turn's content, sorted into what Chat Completions keeps apart. Texts are JSON text between its quotes.
#[derive(Default)]
struct Sorted<'a> {
    texts: Vec<&'a str>,
    /// Images and files, each with the number of texts before it.
    media: Vec<(usize, String)>,
    thoughts: Vec<&'a str>,
    calls: Vec<String>,
    results: Vec<String>,
}

pub(crate) fn to_chat(body: &Object, preset: &Preset, changes: &mut Changes) -> Result<String, Unsupported> {
    let mut out = Fields::new();
    for (name, value) in body.texts() {
        out = match name {
            "model" | "stream" | "max_tokens" | "temperature" | "top_p" => out.with(name, value),
            "stop_sequences" => out.with("stop", value),
            "messages" => out.with_list(name, &conversation(body.text("system"), value, preset, changes)?),
            "tools" => {
                let tools =
                    View::each_of(value)?.iter().map(|one| tool(one, changes)).collect::<Result<Vec<_>, _>>()?;
                out.with_any_list(name, &tools)
            }
            "tool_choice" if body.items("tools").next().is_none() => out,
            "tool_choice" => tool_choice(out, &View::of(value)?)?,
            "container" | "mcp_servers" | "inference_geo" => return unsupported(format!("`{name}`")),
            "system" | "thinking" | "output_config" | "output_format" => out,
            hint => {
                changes.note(hint);
                out
            }
        };
    }
    let config = body.child("output_config").unwrap_or_default();
    let format = config.child("format").or_else(|| body.child("output_format")).map(|format| {
        let schema = Fields::new().with("name", r#""output""#).with_any("schema", format.text("schema"));
        Fields::of_type("json_schema").with("json_schema", &schema.with("strict", "true").end()).end()
    });
    Ok(out.with_any("response_format", format).with_any("reasoning_effort", effort(body, &config, changes)).end())
}

fn effort(body: &Object, config: &Object, changes: &mut Changes) -> Option<&'static str> {
    let thinking = body.child("thinking");
    match (
        config.text("effort").map(inside),
        thinking.as_ref().and_then(|thinking| thinking.get::<u64>("budget_tokens")),
    ) {
        (Some("low"), _) | (None, Some(..4096)) => Some(r#""low""#),
        (Some("medium"), _) | (None, Some(..16384)) => Some(r#""medium""#),
        (None, None) => {
            thinking.inspect(|_| changes.note("thinking"));
            None
        }
        _ => Some(r#""high""#),
    }
}

fn note_cache_control(object: &View, changes: &mut Changes) {
    if object.has("cache_control") {
        changes.note("cache_control");
    }
}

fn tool(tool: &View, changes: &mut Changes) -> Result<String, Unsupported> {
    if !matches!(&*tool.string("type")?, "" | "custom") {
        return unsupported("a tool that Anthropic hosts or defines");
    }
    note_cache_control(tool, changes);
    let described = Fields::new().with_any("name", tool.get("name")).with_any("description", tool.get("description"));
    let function = described.with_any("parameters", tool.get("input_schema")).with_any("strict", tool.get("strict"));
    Ok(Fields::of_type("function").with("function", &function.end()).end())
}

fn tool_choice(out: Fields, choice: &View) -> Result<Fields, Unsupported> {
    let chosen = match &*choice.string("type")? {
        "tool" => Fields::of_type("function")
            .with("function", &Fields::new().with_any("name", choice.get("name")).end())
            .end(),
        "any" => quoted("required"),
        other => quoted(other),
    };
    let is_serial = choice.is_true("disable_parallel_tool_use");
    Ok(out.with("tool_choice", &chosen).with_any("parallel_tool_calls", is_serial.then_some("false")))
}

fn conversation(
    system: Option<&str>,
    messages: &str,
    preset: &Preset,
    changes: &mut Changes,
) -> Result<Vec<String>, Unsupported> {
    let mut turns = Vec::from_iter(system.map(|_| ("system".into(), system)));
    for turn in View::each_of(messages)? {
        turns.push((turn.string("role")?, turn.get("content")));
    }
    if turns.last().is_some_and(|(role, _)| role == "assistant") {
        return unsupported("a prefilled assistant turn");
    }
    let mut out = Vec::new();
    for (role, content) in turns {
        let mut sorted = Sorted::default();
        sort(content, &mut sorted, changes)?;
        out.append(&mut sorted.results);
        let Sorted { texts, media, thoughts, calls, .. } = sorted;
        let message = Fields::new().with("role", &quoted(&role));
        let mut message = match (texts.is_empty(), media.is_empty()) {
            (true, true) if calls.is_empty() => continue,
            (true, true) => message.with("content", "null"),
            (false, true) => message.with_string("content", &texts, BLANK_LINE),
            (_, false) => message.with_list("content", &parts(&texts, media)),
        };
        match preset.reasoning {
            _ if thoughts.is_empty() => {}
            Reasoning::RequiredWithToolCalls => {
                message = message.with_string("reasoning_content", &thoughts, BLANK_LINE)
            }
            _ => changes.note("messages[].thinking"),
        }
        out.push(message.with_any_list("tool_calls", &calls).end());
    }
    Ok(out)
}

/// Texts and media in their first order.
fn parts(texts: &[&str], media: Vec<(usize, String)>) -> Vec<String> {
    let text_part = |text: &&str| Fields::of_type("text").with_string("text", &[text], "").end();
    let (mut parts, mut taken) = (Vec::new(), 0);
    for (texts_before, part) in media {
        parts.extend(texts[taken..texts_before].iter().map(text_part).chain([part]));
        taken = texts_before;
    }
    parts.extend(texts[taken..].iter().map(text_part));
    parts
}

impl<'a> Sorted<'a> {
    fn add_text(&mut self, text: &'a str) {
        self.texts.push(inside(text));
    }

    fn add_media(&mut self, part: Fields) {
        self.media.push((self.texts.len(), part.end()));
    }
}

fn sort<'a>(content: Option<&'a str>, into: &mut Sorted<'a>, changes: &mut Changes) -> Result<(), Unsupported> {
    let blocks = match Content::read(content)? {
        Content::Text(text) => {
            into.add_text(text);
            return Ok(());
        }
        Content::Parts(blocks) => blocks,
    };
    for block in blocks {
        note_cache_control(&block, changes);
        match &*block.string("type")? {
            "thinking" | "redacted_thinking" => into.thoughts.push(inside(block.get("thinking").unwrap_or_default())),
            "tool_use" => into.calls.push(tool_call(&block)),
            "tool_result" => tool_result(&block, into, changes)?,
            _ => plain(&block, into)?,
        }
    }
    Ok(())
}

fn tool_call(tool_use: &View) -> String {
    let arguments = quoted(tool_use.get("input").unwrap_or("{}"));
    let function = Fields::new().with_any("name", tool_use.get("name")).with("arguments", &arguments);
    let call = Fields::new().with_any("id", tool_use.get("id")).with("type", r#""function""#);
    call.with("function", &function.end()).end()
}

/// A tool's message holds text only, so its images follow in the user's turn.
fn tool_result<'a>(result: &View<'a>, into: &mut Sorted<'a>, changes: &mut Changes) -> Result<(), Unsupported> {
    let mut own = Sorted::default();
    if result.is_true("is_error") {
        own.add_text(r#""The tool failed.""#);
    }
    match Content::read(result.get("content"))? {
        Content::Text(text) => own.add_text(text),
        Content::Parts(blocks) => {
            for block in blocks {
                note_cache_control(&block, changes);
                plain(&block, if block.string("type")? == "text" { &mut own } else { into })?;
            }
        }
    }
    let message = Fields::new().with("role", r#""tool""#).with_any("tool_call_id", result.get("tool_use_id"));
    into.results.push(message.with_string("content", &own.texts, BLANK_LINE).end());
    Ok(())
}

fn plain<'a>(block: &View<'a>, into: &mut Sorted<'a>) -> Result<(), Unsupported> {
    // On a text they are a list, of what an earlier answer cited.
    if block.child("citations").is_ok_and(|citations| citations.is_true("enabled")) {
        return unsupported("citations");
    }
    let (kind, source) = (block.string("type")?, block.child("source")?);
    if kind == "document" {
        ["title", "context"].into_iter().filter_map(|name| block.get(name)).for_each(|text| into.add_text(text));
    }
    let field = |name| source.get(name).unwrap_or(r#""""#);
    let inline = ["data:", inside(field("media_type")), ";base64,", inside(field("data"))];
    let image = |link: Fields| Fields::of_type("image_url").with("image_url", &link.end());
    match (&*kind, &*source.string("type")?) {
        ("text", _) => into.add_text(block.get("text").unwrap_or(r#""""#)),
        ("image", "base64") => into.add_media(image(Fields::new().with_string("url", &inline, ""))),
        ("image", "url") => into.add_media(image(Fields::new().with("url", field("url")))),
        ("document", "text") => into.add_text(field("data")),
        ("document", "base64") => {
            let file = Fields::new().with("filename", block.get("title").unwrap_or(r#""document.pdf""#));
            into.add_media(Fields::of_type("file").with("file", &file.with_string("file_data", &inline, "").end()));
        }
        ("image" | "document", _) => return unsupported("a file id, or a document by its link"),
        _ => return unsupported("a content block of this type"),
    }
    Ok(())
}
