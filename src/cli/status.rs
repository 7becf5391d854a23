//! `understudy status`: a running gateway's `/status`, for people.

use std::{
    io::{self, IsTerminal, Write},
    net::Ipv4Addr,
    time::Duration,
};

use secrecy::SecretString;
use serde_json::Value;

use super::{CommandError, SettingsFile, fetch::Server, terminal::table};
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
    let gateway = Server::new(&url, key.as_ref())?;
    let mut out = io::stdout();
    loop {
        let answer =
            gateway.get("/status").await.map_err(|why| CommandError::Other(format!("no status from {url}: {why}")));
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
    // The admin key also shows the providers' own words.
    let server = &config.server;
    let admin_key = server.admin_key_env.as_ref().and_then(|variable| config.key_from("", variable).ok());
    let key = match (admin_key, &server.api_key_env) {
        (None, Some(variable)) => Some(config.key_from("server.api_key_env", variable)?),
        (key, _) => key,
    };
    let mut address = config.server.listen;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    Ok((format!("http://{address}"), key))
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn time(value: &Value) -> Option<String> {
    Duration::try_from_secs_f64(value.as_f64()?).ok().map(format_duration)
}

fn dollars(value: &Value) -> String {
    value.as_f64().map_or("unpriced".into(), |dollars| Usd::from_dollars(dollars).to_string())
}

fn describe(status: &Value) -> String {
    let heading = ["provider", "health", "for", "breaker", "success", "p50", "running", "waiting", "today", "why"];
    let mut description = listing(&heading, &status["providers"], provider_row);
    let count = |name: &str| status["requests"][name].as_u64().unwrap_or(0);
    description += &format!(
        "\n{} answered ({} by a backup), {} lost, {} given up by their callers, {} rejected\n",
        count("answered") + count("rescued"),
        count("from_backup"),
        count("lost"),
        count("given_up"),
        count("rejected"),
    );
    if !status["outages"][0].is_null() {
        let heading =
            ["outage at", "model", "began (UTC)", "lasted", "elsewhere", "lost", "longest wait", "extra cost", "cause"];
        description += "\n";
        description += &listing(&heading, &status["outages"], outage_row);
    }
    let warnings = [
        (status["is_stopping"] == true).then(|| "The gateway is stopping.".into()),
        (status["is_over_budget"] == true).then(|| "The daily budget is spent.".into()),
        status["ledger_error"].as_str().map(String::from),
        status["redis"]["trouble"].as_str().map(String::from),
    ];
    let warnings: Vec<_> = warnings.into_iter().flatten().map(|warning| vec![warning]).collect();
    description + &table(&warnings, 1)
}

fn listing(heading: &[&str], items: &Value, row: fn(&Value) -> Vec<String>) -> String {
    let mut rows = vec![heading.iter().map(ToString::to_string).collect()];
    rows.extend(items.as_array().into_iter().flatten().map(row));
    table(&rows, heading.len())
}

fn provider_row(provider: &Value) -> Vec<String> {
    let next_probe = time(&provider["next_probe_seconds"]).map_or_default(|time| format!("; next probe in {time}"));
    let over_budget = if provider["is_over_budget"] == true { "its budget is spent. " } else { "" };
    let is_unpriced = provider["cost_today_usd"] == 0.0 && provider["unpriced_requests"] != 0;
    vec![
        text(&provider["name"]),
        if provider["is_untried"] == true { "not tried yet".into() } else { text(&provider["health"]) },
        time(&provider["health_for_seconds"]).unwrap_or_default(),
        text(&provider["breaker"]),
        provider["success_rate"].as_f64().map_or("-".into(), |rate| format!("{:.0}%", rate * 100.0)),
        time(&provider["latency_seconds"]["p50"]).unwrap_or("-".into()),
        provider["in_flight"].to_string(),
        provider["queued"].to_string(),
        dollars(if is_unpriced { &Value::Null } else { &provider["cost_today_usd"] }),
        format!("{over_budget}{}{next_probe}", text(&provider["reason"])),
    ]
}

fn outage_row(outage: &Value) -> Vec<String> {
    let began = outage["began"].as_i64().and_then(|second| jiff::Timestamp::from_second(second).ok());
    let so_far = if outage["ended"].is_null() { " so far" } else { "" };
    vec![
        text(&outage["provider"]),
        outage["model"].as_str().unwrap_or("all").into(),
        began.map_or_default(|began| began.strftime("%F %T").to_string()),
        time(&outage["seconds"]).unwrap_or_default() + so_far,
        outage["answered_elsewhere"].to_string(),
        outage["lost"].to_string(),
        time(&outage["longest_wait_seconds"]).unwrap_or_default(),
        dollars(&outage["extra_cost_usd"]),
        text(&outage["cause"]),
    ]
}
