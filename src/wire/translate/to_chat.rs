//! A Messages request as a Chat Completions request.

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{Content, inside};
use crate::{
    config::{Preset, Reasoning},
    wire::{
        Object,
        json_text::{Fields, Raw, Text, quoted},
        outgoing::{Changes, Lacks, lacks},
    },
};

/// Stands between texts that have to become one.
const BLANK_LINE: &str = r"\n\n";

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Turn<'a> {
    role: Text<'a>,
    content: Raw<'a>,
}

/// A block of content, a tool, or a choice of one.
#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Block<'a> {
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
    text: Raw<'a>,
    thinking: Raw<'a>,
    source: Option<Source<'a>>,
    title: Raw<'a>,
    context: Raw<'a>,
    citations: Option<Value>,
    id: Raw<'a>,
    name: Raw<'a>,
    input: Raw<'a>,
    tool_use_id: Raw<'a>,
    content: Raw<'a>,
    is_error: Option<bool>,
    description: Raw<'a>,
    input_schema: Raw<'a>,
    strict: Raw<'a>,
    disable_parallel_tool_use: Option<bool>,
    cache_control: Raw<'a>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Source<'a> {
    #[serde(rename = "type")]
    kind: Text<'a>,
    media_type: Raw<'a>,
    data: Raw<'a>,
    url: Raw<'a>,
}

impl Block<'_> {
    fn kind(&self) -> &str {
        self.kind.as_ref().map_or("", |kind| &kind.0)
    }
}

fn raw(value: Raw<'_>) -> Option<&str> {
    value.map(RawValue::get)
}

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

pub(in crate::wire) fn to_chat(body: &Object, preset: &Preset, changes: &mut Changes) -> Result<String, Lacks> {
    let mut out = Fields::new();
    for (name, value) in body.texts() {
        out = match name {
            "model" | "stream" | "max_tokens" | "temperature" | "top_p" => out.with(name, value),
            "stop_sequences" => out.with("stop", value),
            "messages" => out.with_list(name, &conversation(body.get("system"), value, preset, changes)?),
            "tools" => {
                let tools = serde_json::from_str::<Vec<Block>>(value)?
                    .iter()
                    .map(|one| tool(one, changes))
                    .collect::<Result<Vec<_>, _>>()?;
                out.with_any_list(name, &tools)
            }
            "tool_choice" => tool_choice(out, &serde_json::from_str(value)?),
            "container" | "mcp_servers" | "inference_geo" => return lacks(format!("`{name}`")),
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

fn tool(tool: &Block, changes: &mut Changes) -> Result<String, Lacks> {
    if !matches!(tool.kind(), "" | "custom") {
        return lacks("a tool that Anthropic hosts or defines");
    }
    tool.cache_control.inspect(|_| changes.note("cache_control"));
    let described = Fields::new().with_any("name", raw(tool.name)).with_any("description", raw(tool.description));
    let function = described.with_any("parameters", raw(tool.input_schema)).with_any("strict", raw(tool.strict));
    Ok(Fields::of_type("function").with("function", &function.end()).end())
}

fn tool_choice(out: Fields, choice: &Block) -> Fields {
    let chosen = match choice.kind() {
        "tool" => {
            Fields::of_type("function").with("function", &Fields::new().with_any("name", raw(choice.name)).end()).end()
        }
        "any" => quoted("required"),
        other => quoted(other),
    };
    out.with("tool_choice", &chosen)
        .with_any("parallel_tool_calls", (choice.disable_parallel_tool_use == Some(true)).then_some("false"))
}

fn conversation(system: Raw, messages: &str, preset: &Preset, changes: &mut Changes) -> Result<Vec<String>, Lacks> {
    let turns: Vec<Turn> = serde_json::from_str(messages)?;
    if turns.last().is_some_and(|turn| turn.role.0 == "assistant") {
        return lacks("a prefilled assistant turn");
    }
    let system = system.map(|_| Turn { role: Text("system".into()), content: system });
    let mut out = Vec::new();
    for turn in system.iter().chain(&turns) {
        let mut sorted = Sorted::default();
        sort(turn.content, &mut sorted, changes)?;
        out.append(&mut sorted.results);
        let Sorted { texts, media, thoughts, calls, .. } = sorted;
        let message = Fields::new().with("role", &quoted(&turn.role.0));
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

fn sort<'a>(content: Raw<'a>, into: &mut Sorted<'a>, changes: &mut Changes) -> Result<(), Lacks> {
    let blocks = match Content::<Block>::read(content)? {
        Content::Text(text) => {
            into.add_text(text);
            return Ok(());
        }
        Content::Parts(blocks) => blocks,
    };
    for block in blocks {
        block.cache_control.inspect(|_| changes.note("cache_control"));
        match block.kind() {
            "thinking" | "redacted_thinking" => into.thoughts.push(inside(raw(block.thinking).unwrap_or_default())),
            "tool_use" => {
                let function = Fields::new()
                    .with_any("name", raw(block.name))
                    .with("arguments", &quoted(raw(block.input).unwrap_or("{}")));
                into.calls.push(
                    Fields::new()
                        .with_any("id", raw(block.id))
                        .with("type", r#""function""#)
                        .with("function", &function.end())
                        .end(),
                );
            }
            "tool_result" => tool_result(&block, into, changes)?,
            _ => plain(&block, into)?,
        }
    }
    Ok(())
}

/// A tool's message holds text only, so its images follow in the user's turn.
fn tool_result<'a>(result: &Block<'a>, into: &mut Sorted<'a>, changes: &mut Changes) -> Result<(), Lacks> {
    let mut own = Sorted::default();
    if result.is_error == Some(true) {
        own.add_text(r#""The tool failed.""#);
    }
    match Content::<Block>::read(result.content)? {
        Content::Text(text) => own.add_text(text),
        Content::Parts(blocks) => {
            for block in blocks {
                block.cache_control.inspect(|_| changes.note("cache_control"));
                plain(&block, if block.kind() == "text" { &mut own } else { into })?;
            }
        }
    }
    let message = Fields::new().with("role", r#""tool""#).with_any("tool_call_id", raw(result.tool_use_id));
    into.results.push(message.with_string("content", &own.texts, BLANK_LINE).end());
    Ok(())
}

fn plain<'a>(block: &Block<'a>, into: &mut Sorted<'a>) -> Result<(), Lacks> {
    if block.citations.as_ref().is_some_and(|citations| citations["enabled"] == true) {
        return lacks("citations");
    }
    if block.kind() == "document" {
        [block.title, block.context].into_iter().filter_map(raw).for_each(|text| into.add_text(text));
    }
    let source = block.source.as_ref();
    let field = |pick: fn(&Source<'a>) -> Raw<'a>| source.and_then(pick).map_or(r#""""#, RawValue::get);
    let inline = ["data:", inside(field(|source| source.media_type)), ";base64,", inside(field(|source| source.data))];
    let image = |link: Fields| Fields::of_type("image_url").with("image_url", &link.end());
    match (block.kind(), source.map_or("", |source| &source.kind.0)) {
        ("text", _) => into.add_text(raw(block.text).unwrap_or(r#""""#)),
        ("image", "base64") => into.add_media(image(Fields::new().with_string("url", &inline, ""))),
        ("image", "url") => into.add_media(image(Fields::new().with("url", field(|source| source.url)))),
        ("document", "text") => into.add_text(field(|source| source.data)),
        ("document", "base64") => {
            let file = Fields::new().with("filename", raw(block.title).unwrap_or(r#""document.pdf""#)).with_string(
                "file_data",
                &inline,
                "",
            );
            into.add_media(Fields::of_type("file").with("file", &file.end()));
        }
        ("image" | "document", _) => return lacks("a file id, or a document by its link"),
        _ => return lacks("a content block of this type"),
    }
    Ok(())
}
