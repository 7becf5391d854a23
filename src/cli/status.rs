//! `understudy status`: a running gateway's `/status`, for people.

use std::{
    io::{self, IsTerminal, Write},
    net::Ipv4Addr,
    time::Duration,
};

use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use super::{CommandError, SettingsFile, terminal::table};
use crate::{Usd, types::format_duration};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The gateway, such as http://127.0.0.1:4000, with its key in UNDERSTUDY_KEY; by default the one in the settings
    #[arg(long)]
    url: Option<String>,
    /// Show it again every second
    #[arg(long)]
    watch: bool,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: SettingsFile,
}

pub(super) async fn run(arguments: &Arguments) -> Result<(), CommandError> {
    let (url, key) = gateway(arguments)?;
    let client = awc::Client::builder().disable_redirects().finish();
    let mut out = io::stdout();
    loop {
        let request = key
            .iter()
            .fold(client.get(format!("{url}/status")), |request, key| request.bearer_auth(key.expose_secret()));
        let answer = async {
            let mut response = request.send().await.map_err(|error| error.to_string())?;
            response.status().is_success().ok_or(format!("it answered {}", response.status()))?;
            response.json::<Value>().limit(64 << 20).await.map_err(|error| error.to_string())
        };
        let answer = answer.await.map_err(|why: String| CommandError::Other(format!("no status from {url}: {why}")));
        if arguments.watch && !arguments.json && out.is_terminal() {
            write!(out, "\x1b[H\x1b[2J")?;
        }
        match answer {
            Ok(status) if arguments.json => writeln!(out, "{status}")?,
            Ok(status) => write!(out, "{}", describe(&status))?,
            Err(failure) if arguments.watch => eprintln!("{failure}"),
            Err(failure) => return Err(failure),
        }
        if !arguments.watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn gateway(arguments: &Arguments) -> Result<(String, Option<SecretString>), CommandError> {
    if let Some(url) = &arguments.url {
        return Ok((url.trim().trim_end_matches('/').into(), std::env::var("UNDERSTUDY_KEY").ok().map(Into::into)));
    }
    let config = arguments.settings.load()?;
    let key = config
        .server
        .api_key_env
        .as_ref()
        .map(|variable| config.key_from("server.api_key_env", variable))
        .transpose()?;
    let mut address = config.server.listen;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    Ok((format!("http://{address}"), key))
}

fn describe(status: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let time = |value: &Value| {
        value.as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).map(format_duration)
    };
    let heading = ["provider", "health", "for", "breaker", "success", "p50", "running", "waiting", "today", "why"];
    let row = |provider: &Value| {
        let next_probe = time(&provider["next_probe_seconds"]).map_or_default(|time| format!("; next probe in {time}"));
        vec![
            text(&provider["name"]),
            text(&provider["health"]),
            time(&provider["health_for_seconds"]).unwrap_or_default(),
            text(&provider["breaker"]),
            provider["success_rate"].as_f64().map_or("-".into(), |rate| format!("{:.0}%", rate * 100.0)),
            time(&provider["latency_seconds"]["p50"]).unwrap_or("-".into()),
            provider["in_flight"].to_string(),
            provider["queued"].to_string(),
            Usd::from_dollars(provider["cost_today_usd"].as_f64().unwrap_or_default()).to_string(),
            text(&provider["reason"]) + &next_probe,
        ]
    };
    let rows: Vec<_> = [heading.map(String::from).into()]
        .into_iter()
        .chain(status["providers"].as_array().into_iter().flatten().map(row))
        .collect();
    let [answered, rescued, lost] =
        ["answered", "rescued", "lost"].map(|ending| status["requests"][ending].as_u64().unwrap_or(0));
    let troubles =
        [&status["ledger_error"], &status["redis"]["trouble"]].into_iter().filter(|trouble| trouble.is_string());
    let troubles: Vec<_> = troubles.map(|trouble| vec![text(trouble)]).collect();
    format!(
        "{}\n{answered} answered at once, {rescued} rescued by failover, {lost} lost\n{}",
        table(&rows, heading.len()),
        table(&troubles, 1)
    )
}
