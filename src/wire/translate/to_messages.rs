//! A Chat Completions request as a Messages request.

use super::view::{Content, View, inside};
use crate::{
    config::{Feature, ToolIds},
    wire::{
        Object,
        dialect::refuse_lacking,
        json::bounded::Bounded,
        json::{Fields, arguments_object, quoted},
        outgoing::{Changes, Unsupported, unsupported},
        tool_ids,
    },
};

/// Messages demands a cap. Every current model allows this one.
const DEFAULT_CAP: &str = "16384";

pub(crate) fn to_messages(body: &Object, model: &str, changes: &mut Changes) -> Result<String, Unsupported> {
    refuse_lacking(body, &[Feature::Choices, Feature::JsonMode, Feature::Logprobs, Feature::LogitBias])?;
    let (mut out, mut output_config) = (Fields::new(), Fields::new());
    for (name, value) in body.texts() {
        out = match name {
            "model" | "stream" => out.with(name, value),
            "messages" => conversation(out, value, changes)?,
            "tools" => out.with_list(name, &View::each_of(value)?.iter().map(tool).collect::<Result<Vec<_>, _>>()?),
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
                    return unsupported("this `response_format`");
                }
                out
            }
            "modalities" if !value.contains("audio") => out,
            "audio" | "modalities" | "functions" | "function_call" | "web_search_options" | "grammar"
            | "json_schema" | "guided_json" | "guided_regex" | "guided_choice" | "guided_grammar"
            | "structured_outputs" => return unsupported(format!("`{name}`")),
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

fn stop_sequences(stop: &str) -> Result<String, Unsupported> {
    let stop = if stop.starts_with('"') { format!("[{stop}]") } else { stop.into() };
    let is_blank = serde_json::from_str::<Bounded<String>>(&stop)?.iter().any(|stop| stop.trim().is_empty());
    if is_blank { unsupported("a `stop` that is only white space") } else { Ok(stop) }
}

/// Of a tool, a call to one, or a choice of one.
fn function_of<'a>(tool: &View<'a>) -> Result<View<'a>, Unsupported> {
    tool.get("function").map_or_else(|| unsupported("a tool that is not a function"), View::of)
}

fn tool(tool: &View) -> Result<String, Unsupported> {
    let function = function_of(tool)?;
    let schema = function.get("parameters").filter(|schema| *schema != "{}").unwrap_or(r#"{"type":"object"}"#);
    let named = Fields::new().with_any("name", function.get("name"));
    let described = named.with_any("description", function.get("description"));
    Ok(described.with("input_schema", schema).with_any("strict", function.get("strict")).end())
}

fn tool_choice(body: &Object) -> Result<Option<String>, Unsupported> {
    let is_serial = body.get("parallel_tool_calls") == Some(false);
    let choice = match body.text("tool_choice") {
        _ if body.raw("tools").is_none() => return Ok(None),
        None if !is_serial => return Ok(None),
        Some(r#""none""#) => return Ok(Some(Fields::of_type("none").end())),
        None | Some(r#""auto""#) => Fields::of_type("auto"),
        Some(r#""required""#) => Fields::of_type("any"),
        Some(named) => Fields::of_type("tool").with_any("name", function_of(&View::of(named)?)?.get("name")),
    };
    Ok(Some(choice.with_any("disable_parallel_tool_use", is_serial.then_some("true")).end()))
}

fn conversation(out: Fields, messages: &str, changes: &mut Changes) -> Result<Fields, Unsupported> {
    let (mut system, mut turns) = (Vec::new(), Vec::<(&str, Vec<String>)>::new());
    for message in View::each_of(messages)? {
        if message.has("audio") || message.has("function_call") {
            return unsupported("audio or `function_call` in a message");
        }
        for hint in ["name", "reasoning_content"].into_iter().filter(|hint| message.has(hint)) {
            changes.note(&format!("messages[].{hint}"));
        }
        let mut content = blocks(message.get("content"))?;
        let role = match &*message.string("role")? {
            "system" | "developer" => {
                system.append(&mut content);
                continue;
            }
            "user" => "user",
            "tool" => {
                let result = Fields::of_type("tool_result").with("tool_use_id", &id(&message, "tool_call_id")?);
                content = vec![result.with_any_list("content", &content).end()];
                "user"
            }
            "assistant" => {
                content.append(&mut blocks(message.get("refusal"))?);
                for call in View::each_of(message.get("tool_calls").unwrap_or("[]"))? {
                    content.push(tool_use(&call)?);
                }
                "assistant"
            }
            _ => return unsupported("a message with an unknown role"),
        };
        // All results of parallel calls must come in one turn, and a turn without content is rejected.
        match turns.last_mut() {
            Some((last, blocks)) if *last == role => blocks.append(&mut content),
            _ => turns.extend((!content.is_empty()).then_some((role, content))),
        }
    }
    // Messages would carry that turn on, where Chat Completions begins a new one.
    if turns.last().is_some_and(|(role, _)| *role == "assistant") {
        return unsupported("a conversation that ends in the assistant's turn");
    }
    let turn = |(role, blocks): (&str, Vec<String>)| {
        Fields::new().with_string("role", &[role], "").with_list("content", &blocks).end()
    };
    let turns: Vec<String> = turns.into_iter().map(turn).collect();
    Ok(out.with_any_list("system", &system).with_list("messages", &turns))
}

fn id(object: &View, name: &str) -> Result<String, Unsupported> {
    Ok(quoted(&tool_ids::fit(&object.string(name)?, ToolIds::WordCharacters)))
}

fn tool_use(call: &View) -> Result<String, Unsupported> {
    let function = function_of(call)?;
    let arguments = function.string("arguments")?;
    let input = arguments_object(&arguments)
        .map_or(unsupported("an earlier tool call whose arguments are not a JSON object"), Ok)?;
    Ok(Fields::of_type("tool_use")
        .with("id", &id(call, "id")?)
        .with_any("name", function.get("name"))
        .with("input", input)
        .end())
}

fn blocks(content: Option<&str>) -> Result<Vec<String>, Unsupported> {
    let text_block = |text: &str| (!is_blank(inside(text))).then(|| Fields::of_type("text").with("text", text));
    let parts = match Content::read(content)? {
        Content::Text(text) => return Ok(text_block(text).map(Fields::end).into_iter().collect()),
        Content::Parts(parts) => parts,
    };
    let mut blocks = Vec::new();
    for part in parts {
        let data = part.child("image_url")?.get("url").or(part.child("file")?.get("file_data"));
        let block = match (&*part.string("type")?, part.get("text").or(part.get("refusal")), data) {
            ("text" | "refusal", Some(text), _) => text_block(text),
            ("image_url", _, Some(url)) => Some(Fields::of_type("image").with("source", &source(url))),
            ("file", _, Some(data)) if data.starts_with("\"data:application") => {
                Some(Fields::of_type("document").with("source", &source(data)))
            }
            ("file", ..) => return unsupported("a file id, or a file that is not a PDF"),
            ("input_audio", ..) => return unsupported("audio"),
            _ => return unsupported("a content part of this type"),
        };
        blocks.extend(block.map(|block| block.with_any("cache_control", part.get("cache_control")).end()));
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
