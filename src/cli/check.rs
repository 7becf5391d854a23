//! `understudy check`: do these settings work against the real providers, with the user's own keys?

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use actix::Addr;
use futures_util::future::join_all;
use serde_json::json;

use super::{CommandError, SettingsFile, terminal::table};
use crate::{
    Complete, Embed, Error, Router, Understudy, Verdict,
    api::internal::PingProvider,
    config::{Budget, Settings},
    types::format_duration,
};

const DEADLINE: Duration = Duration::from_secs(60);
const UNREACHABLE: &str = "check `base_url`, and that the server is running";

pub(super) async fn run(file: &SettingsFile) -> Result<(), CommandError> {
    let Settings { mut config, providers, .. } = Settings::new(file.load()?)?;
    // Each call must show one provider's own answer, whatever the budgets have left.
    config.retry.max_attempts = 1;
    config.cache = None;
    config.hedge = None;
    config.budget = Budget::default();
    config.queue.outage_wait = Duration::ZERO;
    config.health.probe = false;
    config.redis = None;
    config.providers.iter_mut().for_each(|provider| provider.daily_budget_usd = None);

    let router = Understudy::start(config)?.router();
    let mut rows = vec![["provider", "route", "model", "result"].map(String::from).to_vec()];
    let mut failures = 0;
    let each_provider = providers.iter().map(async |provider| {
        let mut results = Vec::new();
        for (route, model) in &provider.models {
            results.push((
                [&provider.name, route, model].map(ToString::to_string),
                try_model(&router, &provider.name, route).await,
            ));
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
    let serving = |route| {
        providers.iter().filter(|provider| provider.models.is_empty() || provider.models.contains_key(route)).count()
    };
    for route in providers.iter().flat_map(|provider| provider.models.keys()).filter(|route| serving(*route) == 1) {
        eprintln!("warning: the route `{route}` has no backup");
    }
    (failures == 0).ok_or_else(|| CommandError::Other(format!("{failures} of {} checks failed", rows.len() - 1)))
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
