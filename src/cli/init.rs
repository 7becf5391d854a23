//! `understudy init`: a first settings file, from the keys at hand and the local servers named.

use std::{fs::File, io::Write, time::Duration};

use serde_json::{Value, json};

use super::{CommandError, SettingsFile};
use crate::{Config, ProviderConfig, config::PRESETS};

/// Vendors' inexpensive models. For the others the user must name one.
const MODELS: [(&str, &str); 3] =
    [("openai", "gpt-6-luna"), ("anthropic", "claude-haiku-5-5"), ("deepseek", "deepseek-flash")];

const HEAD: &str = "\
# Providers are tried in this order. A request names a route, here `chat`, and `models` gives each provider's own
# name for it. `understudy check` tries them all, and `understudy schema` describes every setting.
";

pub(super) async fn run(file: &SettingsFile, servers: &[String]) -> Result<(), CommandError> {
    let variables = file.with_variables(Config::new())?;
    let mut tables = Vec::new();
    for (number, url) in (1..).zip(servers) {
        tables.push(local(&format!("local-{number}"), url).await?);
    }
    for preset in
        PRESETS.iter().filter(|preset| preset.key_env.is_some_and(|name| variables.key_from("", name).is_ok()))
    {
        let lead = format!(
            "[[provider]]\npreset = {} # its key is in {}\n",
            json!(preset.name),
            preset.key_env.unwrap_or_default()
        );
        tables.push(match MODELS.iter().find(|(name, _)| *name == preset.name) {
            Some((_, model)) => format!("{lead}models = {{ chat = {} }}\n", json!(model)),
            None => {
                let url = if preset.url.is_empty() { "base_url = \"YOUR URL\"\n" } else { "" };
                format!("Fill this in to use it:\n{lead}{url}models = {{ chat = \"ITS MODEL\" }}")
                    .lines()
                    .map(|line| format!("# {line}\n"))
                    .collect()
            }
        });
    }
    if tables.is_empty() {
        let fix = "set one such as OPENAI_API_KEY, or name a local server: understudy init http://localhost:8080/v1";
        return Err(CommandError::Usage(format!("no provider's key is in the environment; {fix}")));
    }
    let mut new = File::create_new(&file.path)
        .map_err(|error| CommandError::Usage(format!("`{}` is left alone: {error}", file.path.display())))?;
    write!(new, "{HEAD}\n{}", tables.join("\n"))?;
    eprintln!("Wrote {}. Next: understudy check", file.path.display());
    Ok(())
}

/// Asks the server what it is and what it serves.
async fn local(name: &str, given: &str) -> Result<String, CommandError> {
    let given = given.trim().trim_end_matches('/');
    let url = if given.contains("://") { given.into() } else { format!("http://{given}") };
    let url = if url.matches('/').count() == 2 { url + "/v1" } else { url };
    Config::new().provider(ProviderConfig::new(name, &url)).validate()?;
    let client = awc::Client::builder().timeout(Duration::from_secs(2)).disable_redirects().finish();
    let listed = async { client.get(format!("{url}/models")).send().await.ok()?.json::<Value>().await.ok() };
    let first = &listed.await.unwrap_or_default()["data"][0];
    let preset = match first["owned_by"].as_str() {
        Some("llamacpp") => "preset = \"llama.cpp\"\n",
        Some("vllm") => "preset = \"vllm\"\n",
        _ => "",
    };
    let models = match first["id"].as_str() {
        Some(model) => format!("models = {{ chat = {} }}", json!(model)),
        None => {
            eprintln!("warning: {url} listed no models; is it running?");
            "# It did not list its models, so it gets any name unchanged.".into()
        }
    };
    Ok(format!("[[provider]]\nname = {}\n{preset}base_url = {}\n{models}\n", json!(name), json!(url)))
}
