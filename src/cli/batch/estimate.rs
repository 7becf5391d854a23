//! `--dry-run`: what a batch would cost and how long it would take, if each route's first provider answered it all.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use super::Input;
use crate::{
    Config, Cost, Error, Totals, Usage,
    api::JobRequest,
    cli::{CommandError, terminal::table},
    config::Settings,
    policy::provider::output::DEFAULT_OUTPUT_TOKENS,
    store::Prices,
    types::format_duration,
    wire::Request,
};

/// Bad lines beyond this many are only counted.
const MAX_SHOWN: u64 = 10;

pub(super) fn print(input: &Input, config: Config) -> Result<(), CommandError> {
    let settings = Arc::new(Settings::new(config)?);
    let now = Instant::now();
    let mut bad = 0;
    let mut prices: Vec<_> =
        settings.providers.iter().map(|provider| Prices::new(settings.clone(), provider.clone())).collect();
    let mut totals = BTreeMap::<(usize, Arc<str>), Totals>::new();
    for line in input.lines()? {
        let line = line?;
        let request =
            line.text.and_then(|text| JobRequest::from_line(text).1).and_then(|job| Request::parse(job.api, job.body));
        match request.and_then(|request| Ok((first_choice(&settings, &request)?, request))) {
            Ok(((provider, model), request)) => {
                let usage = Usage::new(request.input_tokens, request.output_cap.unwrap_or(DEFAULT_OUTPUT_TOKENS));
                let cost = prices[provider].tariff(&model, now).price(&usage).map_or(Cost::Unpriced, Cost::Estimated);
                *totals.entry((provider, model)).or_default() += Totals::of_call(usage, cost, Duration::ZERO);
            }
            Err(error) => {
                bad += 1;
                if bad <= MAX_SHOWN {
                    eprintln!("line {}: {error}", line.number);
                }
            }
        }
    }

    let mut rows = vec![
        ["provider", "model", "requests", "tokens in", "tokens out", "cost", "time at its limits"]
            .map(String::from)
            .to_vec(),
    ];
    for ((provider, model), totals) in &totals {
        let provider = &settings.providers[*provider];
        let usage = totals.usage;
        let limits = provider.model_limits.get(&**model).into_iter().chain([&provider.limits]);
        let needs = limits.flat_map(|limits| [(totals.requests, limits.rpm), (usage.total_tokens(), limits.tpm)]);
        let minutes = needs.filter_map(|(needed, limit)| Some(needed as f64 / limit? as f64)).reduce(f64::max);
        let time = minutes
            .and_then(|minutes| Duration::try_from_secs_f64(minutes * 60.0).ok())
            .map_or("no limit set".into(), format_duration);
        let cost = if totals.unpriced_requests > 0 { "unpriced".into() } else { totals.cost_usd.to_string() };
        let counts = [totals.requests, usage.input_tokens, usage.output_tokens].map(|count| count.to_string());
        rows.push(
            [provider.name.to_string(), model.to_string()].into_iter().chain(counts).chain([cost, time]).collect(),
        );
    }
    let method = format!(
        "These are estimates: a token for four bytes in, and each request's cap out ({DEFAULT_OUTPUT_TOKENS} without one)."
    );
    writeln!(io::stdout(), "{}\n{method}", table(&rows, 2))?;
    (bad == 0).ok_or_else(|| CommandError::Other(format!("{bad} of {} lines cannot be sent", input.requests)))
}

fn first_choice(settings: &Settings, request: &Request) -> Result<(usize, Arc<str>), Error> {
    let targets = settings.routes.get(&request.model).into_iter().flatten();
    let able = targets.filter(|target| settings.providers[target.provider].api_for(request.api).is_some());
    let first = able.min_by_key(|target| target.priority);
    let first = first.ok_or_else(|| Error::invalid(format!("no provider serves the model `{}`", request.model)))?;
    Ok((first.provider, first.model.clone().unwrap_or_else(|| request.model.clone())))
}
