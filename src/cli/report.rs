//! `understudy report`.

use std::io::{self, Write};

use super::{CommandError, SettingsFile, terminal::table};
use crate::{Config, ConfigError, CostReport, Totals, Usd, store::Ledger, types::format_duration};

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    settings: SettingsFile,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
}

pub(super) fn run(Arguments { settings, json }: &Arguments) -> Result<(), CommandError> {
    let config = Config::from_file(&settings.path)?;
    let fix = "add `ledger = \"understudy.ledger\"` under `[budget]`; a running gateway also reports at `/report`";
    let path = config
        .ledger_path()
        .ok_or_else(|| config.locate(ConfigError::new("budget", "these settings keep no ledger").fix(fix)))?;
    let report = Ledger::report_from(&path)?
        .ok_or_else(|| CommandError::Other(format!("there is no ledger at `{}` yet", path.display())))?;
    let text =
        if *json { serde_json::to_string_pretty(&report).map_err(io::Error::from)? + "\n" } else { as_table(&report) };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn as_table(report: &CostReport) -> String {
    let heading = ["day (UTC)", "provider", "model", "requests", "tokens in", "cached", "out", "cost", "mean time"];
    let mut rows = vec![heading.map(String::from).to_vec()];
    rows.extend(report.rows.iter().map(|line| row([&line.day, &line.provider, &line.model], &line.totals)));
    rows.extend([row(["total", "", ""], &report.total), Vec::new()]);
    let parts =
        [("of which", "retries", &report.retries), ("", "races", &report.races), ("", "probes", &report.probes)];
    rows.extend(
        parts
            .into_iter()
            .chain([("saved by", "the cache", &report.cache_saved)])
            .map(|(a, b, totals)| row([a, b, ""], totals)),
    );
    let mut text = table(&rows, 3);
    if report.total.estimated_usd > Usd::ZERO {
        text += &format!(
            "\n{} of the total is an estimate, for calls that reported no usage.\n",
            report.total.estimated_usd
        );
    }
    text
}

fn row(labels: [&str; 3], totals: &Totals) -> Vec<String> {
    let cost = match (totals.unpriced_requests, totals.cost_usd) {
        (0, usd) => usd.to_string(),
        (_, Usd::ZERO) => "unpriced".into(),
        (unpriced, usd) => format!("{usd} + {unpriced} unpriced"),
    };
    let counts = [totals.requests, totals.usage.input_tokens, totals.usage.cached_tokens, totals.usage.output_tokens];
    labels
        .map(String::from)
        .into_iter()
        .chain(counts.map(|count| count.to_string()))
        .chain([cost, format_duration(totals.mean_latency())])
        .collect()
}
