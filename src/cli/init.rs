//! `understudy init`: a first settings file, from the keys at hand and the local servers named.

use std::{fs::File, io::Write};

use serde_json::{Value, json};

use super::{CommandError, SettingsFile, fetch::Server};
use crate::{
    Config,
    config::{PRESETS, Preset},
};

/// Vendors' inexpensive models. For the others the user must name one.
const MODELS: [(&str, &str); 3] =
    [("openai", "gpt-6-luna"), ("anthropic", "claude-haiku-5-5"), ("deepseek", "deepseek-flash")];

const HEAD: &str = "\
# Providers are tried in this order. A request names a route, here `chat`, and `models` gives each provider's own
# name for it. `understudy check` tries them all, and `understudy schema` describes every setting.
";

/// The names that each agent sends, and the vendor that takes them as they are.
const AGENTS: [(&str, &str, &str); 2] = [("Claude Code", "claude-*", "anthropic"), ("Codex", "gpt-*", "openai")];
const AGENT_SETUP: &str = r#"
To put Claude Code behind it:
  ANTHROPIC_BASE_URL=http://127.0.0.1:4000 ANTHROPIC_API_KEY=any claude
To put Codex behind it:
  codex -c model_provider=understudy -c 'model_providers.understudy={name="Understudy",base_url="http://127.0.0.1:4000/v1"}'"#;

/// One `[[provider]]` table.
struct Table {
    name: String,
    /// Its model for `chat`, if one is known.
    model: Option<String>,
    text: String,
}

pub(super) async fn run(file: &SettingsFile, servers: &[String]) -> Result<(), CommandError> {
    let variables = file.with_variables(Config::new())?;
    let mut tables = Vec::new();
    for (number, url) in (1..).zip(servers) {
        tables.push(local(format!("local-{number}"), url).await?);
    }
    let has_key = |preset: &&Preset| preset.key_env.is_some_and(|name| variables.key_from("", name).is_ok());
    tables.extend(PRESETS.iter().filter(has_key).map(hosted));
    if tables.is_empty() {
        let fix = "set one such as OPENAI_API_KEY, or name a local server: understudy init http://localhost:8080/v1";
        return Err(CommandError::Usage(format!("no provider's key is in the environment; {fix}")));
    }
    let routes = agent_routes(&tables);
    let texts: Vec<_> = tables.iter().map(|table| &*table.text).chain(routes.iter().map(String::as_str)).collect();
    let mut new = File::create_new(&file.path)
        .map_err(|error| CommandError::Usage(format!("`{}` is left alone: {error}", file.path.display())))?;
    write!(new, "{HEAD}\n{}", texts.join("\n"))?;
    eprintln!("Wrote {}. Next: understudy check, and then understudy serve", file.path.display());
    if !routes.is_empty() {
        eprintln!("{AGENT_SETUP}");
    }
    Ok(())
}

fn hosted(preset: &Preset) -> Table {
    let variable = preset.key_env.unwrap_or_default();
    let lead = format!("[[provider]]\npreset = {} # its key is in {variable}\n", json!(preset.name));
    let model = MODELS.iter().find(|(name, _)| *name == preset.name).map(|(_, model)| model.to_string());
    let text = match &model {
        Some(model) => format!("{lead}models = {{ chat = {} }}\n", json!(model)),
        None => {
            let place = match preset.url {
                "" => "base_url = \"YOUR URL\"\n",
                url if url.contains("REGION") => "region = \"YOUR REGION\"\n",
                _ => "",
            };
            let draft = format!("Fill this in to use it:\n{lead}{place}models = {{ chat = \"ITS MODEL\" }}");
            draft.lines().map(|line| format!("# {line}\n")).collect()
        }
    };
    Table { name: preset.name.into(), model, text }
}

/// A route for each agent: first to its own vendor, with the model that it asks for, and then to every other provider.
fn agent_routes(tables: &[Table]) -> Vec<String> {
    let route = |(agent, pattern, vendor): (&str, &str, &str)| {
        let mut usable: Vec<_> = tables.iter().filter_map(|table| Some((&table.name, table.model.as_ref()?))).collect();
        usable.sort_by_key(|(name, _)| *name != vendor);
        let line = |(name, model): (&String, &String)| {
            let model = if name == vendor { String::new() } else { format!(", model = {}", json!(model)) };
            format!("  {{ provider = {}{model} }},\n", json!(name))
        };
        let targets: String = usable.into_iter().map(line).collect();
        let advice = "Give each backup a model that is strong enough for your work.";
        (!targets.is_empty()).then(|| {
            format!("# For {agent}. {advice}\n[[route]]\nname = {}\ntargets = [\n{targets}]\n", json!(pattern))
        })
    };
    AGENTS.into_iter().filter_map(route).collect()
}

/// Asks the server what it is and what it serves.
async fn local(name: String, given: &str) -> Result<Table, CommandError> {
    let given = given.trim().trim_end_matches('/');
    let url = if given.contains("://") { given.into() } else { format!("http://{given}") };
    let url = if url.matches('/').count() == 2 { url + "/v1" } else { url };
    let listed = Server::new(&url, None)?.get("/models").await;
    let first = listed.as_ref().map_or(&Value::Null, |list| &list["data"][0]);
    let preset = match first["owned_by"].as_str() {
        Some("llamacpp") => "preset = \"llama.cpp\"\n",
        Some("vllm") => "preset = \"vllm\"\n",
        _ => "",
    };
    let model = first["id"].as_str().map(String::from);
    let models = match &model {
        Some(model) => format!("models = {{ chat = {} }}", json!(model)),
        None => {
            eprintln!(
                "warning: {url} listed no models: {}",
                listed.as_ref().err().map_or("its list is empty", |why| why)
            );
            "# It did not list its models, so it gets any name unchanged.".into()
        }
    };
    let text = format!("[[provider]]\nname = {}\n{preset}base_url = {}\n{models}\n", json!(name), json!(url));
    Ok(Table { name, model, text })
}
