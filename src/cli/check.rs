//! `understudy check`: do these settings work against the real providers, with the user's own keys?

use std::{
    io::{self, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use actix::Addr;
use futures_util::future::join_all;
use serde_json::json;

use super::{CommandError, SettingsFile, terminal::table};
use crate::{
    Complete, Embed, Error, Router, Understudy, Verdict,
    api::internal::PingProvider,
    config::{Budget, Config, ProviderSettings, RouteConfig, Settings},
    types::format_duration,
};

const DEADLINE: Duration = Duration::from_secs(60);
const UNREACHABLE: &str = "check `base_url`, and that the server is running";

pub(super) async fn run(file: &SettingsFile) -> Result<(), CommandError> {
    let Settings { mut config, providers, routes, .. } = Settings::new(file.load()?)?;
    // Each call must show one provider's own answer, whatever the budgets have left.
    config.retry.max_attempts = 1;
    config.cache = None;
    config.hedge = None;
    config.budget = Budget::default();
    config.queue.outage_wait = Duration::ZERO;
    config.health.probe = false;
    config.redis = None;
    config.providers.iter_mut().for_each(|provider| provider.daily_budget_usd = None);

    let trials = isolate_targets(&mut config, &providers);
    let router = Understudy::start(config)?.router();
    let mut rows = vec![["provider", "route", "model", "result"].map(String::from).to_vec()];
    let mut failures = 0;
    let each_provider = providers.iter().map(async |provider| {
        let mut results = Vec::new();
        let own = trials.iter().filter(|trial| trial.provider.eq_ignore_ascii_case(&provider.name));
        for trial in own {
            let names = [&*provider.name, &trial.route, &trial.model].map(String::from);
            results.push((names, try_model(&router, &provider.name, &trial.sent_as).await));
        }
        if results.is_empty() {
            results
                .push(([&provider.name, "any", "any"].map(String::from), try_reaching(&router, &provider.name).await));
        }
        results
    });
    for (names, result) in join_all(each_provider).await.into_iter().flatten() {
        failures += usize::from(result.is_err());
        rows.push(names.into_iter().chain([result.unwrap_or_else(|why| format!("FAILED, {why}"))]).collect());
    }
    io::stdout().write_all(table(&rows, 4).as_bytes())?;
    for (route, _) in routes.iter().filter(|(name, targets)| targets.len() == 1 && &***name != "*") {
        eprintln!("warning: the route `{route}` has no backup");
    }
    (failures == 0).ok_or_else(|| CommandError::Other(format!("{failures} of {} checks failed", rows.len() - 1)))
}

/// One target of one route, and the name under which it is reached alone.
struct Trial {
    provider: String,
    route: String,
    model: String,
    sent_as: String,
}

/// Gives each target of a `[[route]]` a route of its own, since another model of its provider could answer for it.
fn isolate_targets(config: &mut Config, providers: &[Arc<ProviderSettings>]) -> Vec<Trial> {
    let mut trials = Vec::new();
    for (index, provider) in config.providers.iter().enumerate() {
        for (route, model) in &provider.models {
            let route = route.trim().to_owned();
            trials.push(Trial {
                provider: providers[index].name.to_string(),
                sent_as: route.clone(),
                route,
                model: model.trim().into(),
            });
        }
    }
    for route in config.routes.clone() {
        let own_name = (!route.name.contains('*')).then_some(&route.name);
        for target in &route.targets {
            let Some(model) = target.model.as_ref().or(own_name) else { continue };
            let sent_as = format!("check {}: {}", trials.len(), route.name.replace('*', ""));
            config.routes.push(RouteConfig::new(&sent_as).target(target.clone().model(model)));
            trials.push(Trial {
                provider: target.provider.trim().into(),
                route: route.name.clone(),
                model: model.clone(),
                sent_as,
            });
        }
    }
    trials
}

/// With no model to ask for, all that can be learned is whether anybody is there.
async fn try_reaching(router: &Addr<Router>, provider: &str) -> Result<String, String> {
    let pinged = router.send(PingProvider(provider.into())).await.map_err(|error| error.to_string())?;
    pinged.map_err(|why| format!("{UNREACHABLE}: {why}"))?;
    Ok("reached, but not tried: it has no `models`".into())
}

/// A plain answer, then a stream that carries on a tool loop which another vendor began.
async fn try_model(router: &Addr<Router>, provider: &str, route: &str) -> Result<String, String> {
    let aimed = |request: Complete| request.providers([provider]).deadline(DEADLINE);
    let hello = || aimed(Complete::new(route).user("What time is it?").max_tokens(64));
    let began = Instant::now();
    if route.contains("embed") {
        router
            .send(Embed::new(route, ["Hello"]).with(aimed))
            .await
            .map_err(Error::from)
            .flatten()
            .map_err(|error| cause(&error))?;
        return Ok(format!("ok: embeddings in {}", format_duration(began.elapsed())));
    }
    router.send(hello()).await.map_err(Error::from).flatten().map_err(|error| cause(&error))?;
    let plain = format_duration(began.elapsed());

    let call = json!({"id": "functions.now:0", "type": "function", "function": {"name": "now", "arguments": "{}"}});
    let turn = hello()
        .message(json!({"role": "assistant", "content": null, "tool_calls": [call]}))
        .tool_result("functions.now:0", "noon");
    let streamed = async {
        let mut stream =
            router.send(turn.tool("now", "The time", json!({"type": "object", "properties": {}})).stream()).await??;
        while stream.next().await.transpose()?.is_some() {}
        Ok(())
    };
    streamed.await.map_err(|error| format!("on a streamed tool loop: {}", cause(&error)))?;
    Ok(format!("ok: answers in {plain}, and streams a tool loop"))
}

/// What went wrong, and the likely fix.
fn cause(error: &Error) -> String {
    let Some(attempt) = error.attempts().last() else { return error.to_string() };
    let message = attempt.message.as_deref().unwrap_or_default();
    let fix = match (attempt.verdict, attempt.status) {
        (_, None) if message.contains("certificate") => "set `ca_file` if its certificate is your own",
        (Verdict::Fault, None | Some(200..500)) => UNREACHABLE,
        (Verdict::Unusable, _) if message.contains("unknown model") => "check the name in `models`, and `base_url`",
        (Verdict::Unusable, _) => "check its key, and the account's credit and access",
        (Verdict::CannotServe | Verdict::CallersFault, _) => "a `preset`, `set` or `drop` may fix that",
        _ => "try again later",
    };
    format!("{fix}: {message}")
}
