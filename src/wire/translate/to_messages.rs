//! A Chat Completions request as a Messages request.

use serde::Deserialize;

use super::{Content, inside};
use crate::{
    config::{Feature, ToolIds},
    wire::{
        Object,
        dialect::refuse_lacking,
        json_text::{Fields, Raw, Text, arguments_object, quoted, text},
        outgoing::{Changes, Lacks, lacks},
        tool_ids,
    },
};

/// Messages demands a cap. Every current model allows this one.
const DEFAULT_CAP: &str = "16384";

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Message<'a> {
    role: Text<'a>,
    content: Raw<'a>,
    refusal: Raw<'a>,
    tool_calls: Option<Vec<Tool<'a>>>,
    tool_call_id: Raw<'a>,
    name: Raw<'a>,
    reasoning_content: Raw<'a>,
    audio: Raw<'a>,
    function_call: Raw<'a>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Part<'a> {
    #[serde(rename = "type")]
    kind: Text<'a>,
    text: Raw<'a>,
    refusal: Raw<'a>,
    image_url: Option<Source<'a>>,
    file: Option<Source<'a>>,
    cache_control: Raw<'a>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Source<'a> {
    url: Raw<'a>,
    file_data: Raw<'a>,
}

/// A tool, a call to one, or a choice of one.
#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Tool<'a> {
    id: Raw<'a>,
    function: Option<Function<'a>>,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Function<'a> {
    name: Raw<'a>,
    description: Raw<'a>,
    parameters: Raw<'a>,
    strict: Raw<'a>,
    arguments: Raw<'a>,
}

impl<'a> Tool<'a> {
    fn function(&self) -> Result<&Function<'a>, Lacks> {
        self.function.as_ref().map_or(lacks("a tool that is not a function"), Ok)
    }
}

pub(in crate::wire) fn to_messages(body: &Object, model: &str, changes: &mut Changes) -> Result<String, Lacks> {
    refuse_lacking(body, &[Feature::Choices, Feature::JsonMode, Feature::Logprobs, Feature::LogitBias])?;
    let (mut out, mut output_config) = (Fields::new(), Fields::new());
    for (name, value) in body.texts() {
        out = match name {
            "model" | "stream" => out.with(name, value),
            "messages" => conversation(out, value, changes)?,
            "tools" => {
                let tools: Vec<Tool> = serde_json::from_str(value)?;
                out.with_list(name, &tools.iter().map(tool).collect::<Result<Vec<_>, _>>()?)
            }
            "stop" => out.with("stop_sequences", &stop_sequences(value)?),
            "temperature" if takes_sampling(model) => {
                out.with(name, if serde_json::from_str::<f64>(value)? > 1.0 { "1" } else { value })
            }
            "top_p" if takes_sampling(model) && body.raw("temperature").is_none() => out.with(name, value),
            "reasoning_effort" => {
                output_config = output_config
                    .with("effort", if matches!(inside(value), "none" | "minimal") { r#""low""# } else { value });
                out
            }
            "response_format" => {
                let schema = body.child(name).and_then(|format| format.child("json_schema"));
                if let Some((_, schema)) =
                    schema.as_ref().and_then(|schema| schema.texts().find(|(name, _)| *name == "schema"))
                {
                    output_config =
                        output_config.with("format", &Fields::of_type("json_schema").with("schema", schema).end());
                } else if !value.contains(r#""text""#) {
                    return lacks("this `response_format`");
                }
                out
            }
            "modalities" if !value.contains("audio") => out,
            "audio" | "modalities" | "functions" | "function_call" | "web_search_options" | "grammar"
            | "json_schema" | "guided_json" | "guided_regex" | "guided_choice" | "guided_grammar"
            | "structured_outputs" => return lacks(format!("`{name}`")),
            // These are dealt with below, or have just been found to ask for nothing.
            "max_tokens"
            | "max_completion_tokens"
            | "tool_choice"
            | "parallel_tool_calls"
            | "stream_options"
            | "n"
            | "logprobs"
            | "logit_bias" => out,
            hint => {
                changes.note(hint);
                out
            }
        };
    }
    let cap = body.text("max_completion_tokens").or(body.text("max_tokens")).unwrap_or(DEFAULT_CAP);
    let output_config = Some(output_config.end()).filter(|config| config != "{}");
    Ok(out
        .with("max_tokens", cap)
        .with_any("tool_choice", tool_choice(body)?)
        .with_any("output_config", output_config)
        .end())
}

/// Claude rejects sampling fields from 4.7 on. Other models behind this protocol take them.
fn takes_sampling(model: &str) -> bool {
    let Some((_, name)) = model.split_once("claude") else { return true };
    let mut numbers = name
        .split(|c: char| !c.is_ascii_digit())
        .filter(|n| (1..=2).contains(&n.len()))
        .filter_map(|n| n.parse::<u8>().ok());
    numbers.next().is_some_and(|major| (major, numbers.next().unwrap_or(0)) < (4, 7))
}

fn stop_sequences(stop: &str) -> Result<String, Lacks> {
    let stop = if stop.starts_with('"') { format!("[{stop}]") } else { stop.into() };
    let is_blank = serde_json::from_str::<Vec<String>>(&stop)?.iter().any(|stop| stop.trim().is_empty());
    if is_blank { lacks("a `stop` that is only white space") } else { Ok(stop) }
}

fn tool(tool: &Tool) -> Result<String, Lacks> {
    let function = tool.function()?;
    let schema = function.parameters.map(|schema| schema.get()).filter(|schema| *schema != "{}");
    let described = Fields::new()
        .with_any("name", function.name.map(|raw| raw.get()))
        .with_any("description", function.description.map(|raw| raw.get()));
    Ok(described
        .with("input_schema", schema.unwrap_or(r#"{"type":"object"}"#))
        .with_any("strict", function.strict.map(|raw| raw.get()))
        .end())
}

fn tool_choice(body: &Object) -> Result<Option<String>, Lacks> {
    let is_serial = body.get("parallel_tool_calls") == Some(false);
    let choice = match body.text("tool_choice") {
        _ if body.raw("tools").is_none() => return Ok(None),
        None if !is_serial => return Ok(None),
        Some(r#""none""#) => return Ok(Some(Fields::of_type("none").end())),
        None | Some(r#""auto""#) => Fields::of_type("auto"),
        Some(r#""required""#) => Fields::of_type("any"),
        Some(named) => Fields::of_type("tool")
            .with_any("name", serde_json::from_str::<Tool>(named)?.function()?.name.map(|raw| raw.get())),
    };
    Ok(Some(choice.with_any("disable_parallel_tool_use", is_serial.then_some("true")).end()))
}

fn conversation(out: Fields, messages: &str, changes: &mut Changes) -> Result<Fields, Lacks> {
    let (mut system, mut turns) = (Vec::new(), Vec::<(&str, Vec<String>)>::new());
    for message in serde_json::from_str::<Vec<Message>>(messages)? {
        if message.audio.or(message.function_call).is_some() {
            return lacks("audio or `function_call` in a message");
        }
        for (name, value) in
            [("messages[].name", message.name), ("messages[].reasoning_content", message.reasoning_content)]
        {
            value.inspect(|_| changes.note(name));
        }
        let mut content = blocks(message.content)?;
        let role = match &*message.role.0 {
            "system" | "developer" => {
                system.append(&mut content);
                continue;
            }
            "user" => "user",
            "tool" => {
                let result = Fields::of_type("tool_result").with("tool_use_id", &id(message.tool_call_id)?);
                content = vec![result.with_any_list("content", &content).end()];
                "user"
            }
            "assistant" => {
                content.append(&mut blocks(message.refusal)?);
                message
                    .tool_calls
                    .iter()
                    .flatten()
                    .try_for_each(|call| tool_use(call).map(|block| content.push(block)))?;
                "assistant"
            }
            _ => return lacks("a message with an unknown role"),
        };
        // All results of parallel calls must come in one turn, and a turn without content is rejected.
        match turns.last_mut() {
            Some((last, blocks)) if *last == role => blocks.append(&mut content),
            _ => turns.extend((!content.is_empty()).then_some((role, content))),
        }
    }
    // Messages would carry that turn on, where Chat Completions begins a new one.
    if turns.last().is_some_and(|(role, _)| *role == "assistant") {
        return lacks("a conversation that ends in the assistant's turn");
    }
    let turn = |(role, blocks): (&str, Vec<String>)| {
        Fields::new().with_string("role", &[role], "").with_list("content", &blocks).end()
    };
    let turns: Vec<String> = turns.into_iter().map(turn).collect();
    Ok(out.with_any_list("system", &system).with_list("messages", &turns))
}

fn id(id: Raw) -> Result<String, Lacks> {
    Ok(quoted(&tool_ids::fit(&text(id)?, ToolIds::WordCharacters)))
}

fn tool_use(call: &Tool) -> Result<String, Lacks> {
    let function = call.function()?;
    let arguments = text(function.arguments)?;
    let input =
        arguments_object(&arguments).map_or(lacks("an earlier tool call whose arguments are not a JSON object"), Ok)?;
    Ok(Fields::of_type("tool_use")
        .with("id", &id(call.id)?)
        .with_any("name", function.name.map(|raw| raw.get()))
        .with("input", input)
        .end())
}

fn blocks(content: Raw) -> Result<Vec<String>, Lacks> {
    let text_block = |text: &str| (!is_blank(inside(text))).then(|| Fields::of_type("text").with("text", text));
    let parts = match Content::<Part>::read(content)? {
        Content::Text(text) => return Ok(text_block(text).map(Fields::end).into_iter().collect()),
        Content::Parts(parts) => parts,
    };
    let mut blocks = Vec::new();
    for part in parts {
        let data = part.image_url.or(part.file).and_then(|source| source.url.or(source.file_data)).map(|raw| raw.get());
        let block = match (&*part.kind.0, part.text.or(part.refusal), data) {
            ("text" | "refusal", Some(text), _) => text_block(text.get()),
            ("image_url", _, Some(url)) => Some(Fields::of_type("image").with("source", &source(url))),
            ("file", _, Some(data)) if data.starts_with("\"data:application") => {
                Some(Fields::of_type("document").with("source", &source(data)))
            }
            ("file", ..) => return lacks("a file id, or a file that is not a PDF"),
            ("input_audio", ..) => return lacks("audio"),
            _ => return lacks("a content part of this type"),
        };
        blocks
            .extend(block.map(|block| block.with_any("cache_control", part.cache_control.map(|raw| raw.get())).end()));
    }
    Ok(blocks)
}

/// Messages rejects a text that is only white space. `text` is still escaped.
fn is_blank(mut text: &str) -> bool {
    while let Some(rest) = ["\\n", "\\r", "\\t"].iter().find_map(|escape| text.trim_start().strip_prefix(escape)) {
        text = rest;
    }
    text.trim_start().is_empty()
}

fn source(url: &str) -> String {
    match inside(url).strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) {
        Some((kind, data)) => {
            Fields::of_type("base64").with_string("media_type", &[kind], "").with_string("data", &[data], "")
        }
        None => Fields::of_type("url").with("url", url),
    }
    .end()
}
