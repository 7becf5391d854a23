//! `understudy check`: do these settings work against the real providers, with the user's own keys?

mod tool_loop;

use std::{
    io::{self, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use actix::Addr;
use futures_util::future::join_all;

use self::tool_loop::{CALLERS, ToolLoop};
use super::{CommandError, SettingsFile, terminal::table};
use crate::{
    Complete, Embed, Error, Router, Understudy, Verdict,
    api::internal::PingProvider,
    config::{Budget, Config, Settings, TargetSettings},
    types::{format_duration, one_line},
};

const DEADLINE: Duration = Duration::from_secs(120);
const UNREACHABLE: &str = "check `base_url`, and that the server is running";

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Also try this model name, which a pattern would pass on as it came
    #[arg(long = "model", short, value_name = "NAME")]
    models: Vec<String>,
    #[command(flatten)]
    settings: SettingsFile,
}

/// One target of one route.
struct Trial {
    route: Arc<str>,
    /// Its index in the route.
    target: usize,
    provider: Arc<str>,
    model: Arc<str>,
}

/// A success in a few words, or what went wrong.
type Finding = Result<String, String>;

pub(super) async fn run(arguments: &Arguments) -> Result<(), CommandError> {
    let settings = Settings::new(arguments.settings.load()?)?;
    let routes = trials_by_route(&settings, &arguments.models)?;
    let router = Understudy::start(without_safety_nets(settings.config.clone()))?.router();
    let mut report = Report::default();
    for trials in &routes {
        try_route(&router, trials, &mut report).await;
    }
    let is_untried = |name: &&Arc<str>| routes.iter().flatten().all(|trial| trial.provider != **name);
    for name in settings.providers.iter().map(|provider| &provider.name).filter(is_untried) {
        report.add_model([name, "any", "any"], try_reaching(&router, name).await);
    }
    io::stdout().write_all(report.text().as_bytes())?;
    for (route, _) in settings.routes.iter().filter(|(name, targets)| targets.len() == 1 && &***name != "*") {
        eprintln!("warning: the route `{}` has no backup", one_line(route));
    }
    let Report { failures, checks, .. } = report;
    (failures == 0).ok_or_else(|| CommandError::Other(format!("{failures} of {checks} checks failed")))
}

/// Each call must show one provider's own answer, whatever the budgets have left.
fn without_safety_nets(mut config: Config) -> Config {
    config.retry.max_attempts = 1;
    config.cache = None;
    config.hedge = None;
    config.budget = Budget::default();
    config.queue.outage_wait = Duration::ZERO;
    config.health.probe = false;
    config.redis = None;
    config.alerts = Default::default();
    for provider in &mut config.providers {
        provider.daily_budget_usd = None;
    }
    config
}

/// The targets whose model is known, best first. A pattern is sent as its own name, which it matches.
fn trials_by_route(settings: &Settings, extra_names: &[String]) -> Result<Vec<Vec<Trial>>, CommandError> {
    let mut routes: Vec<_> = settings.routes.iter().map(|(name, targets)| (name.clone(), targets)).collect();
    for name in extra_names {
        let unknown = || CommandError::Usage(format!("no route takes the model `{}`", one_line(name)));
        routes.push((name.as_str().into(), settings.routes.get(name).ok_or_else(unknown)?));
    }
    let trials = |(route, targets): (Arc<str>, &Vec<TargetSettings>)| {
        let own_name = Some(&route).filter(|name| !name.contains('*'));
        let trial = |(index, target): (usize, &TargetSettings)| {
            let model = target.model.as_ref().or(own_name)?.clone();
            let provider = settings.providers[target.provider].name.clone();
            Some(Trial { route: route.clone(), target: index, provider, model })
        };
        let mut trials: Vec<_> = targets.iter().enumerate().filter_map(trial).collect();
        trials.sort_by_key(|trial| targets[trial.target].priority);
        trials
    };
    Ok(routes.into_iter().map(trials).collect())
}

impl Trial {
    /// The request, for this target alone. It keeps its place in the route, which decides what it is sent.
    fn aim(&self, mut request: Complete) -> Complete {
        request.options.target = Some(self.target);
        request.deadline(DEADLINE)
    }

    fn is_for_embeddings(&self) -> bool {
        self.route.contains("embed") || self.model.contains("embed")
    }
}

/// Asks each target for a plain answer. Then the first begins a tool loop in each protocol, and each carries it on.
async fn try_route(router: &Addr<Router>, trials: &[Trial], report: &mut Report) {
    let mut answering = Vec::new();
    for (trial, finding) in trials.iter().zip(join_all(trials.iter().map(|trial| try_model(router, trial))).await) {
        if finding.is_ok() && !trial.is_for_embeddings() {
            answering.push(trial);
        }
        report.add_model([&trial.provider, &trial.route, &trial.model], finding);
    }
    let Some(first) = answering.first() else { return };
    let mut loops = Vec::new();
    for (_, api) in CALLERS {
        loops.push(ToolLoop::begin(api, router, first).await);
    }
    let carry_on = async |trial: &&Trial| {
        let mut findings = Vec::new();
        for tool_loop in &loops {
            findings.push(tool_loop.carry_on(router, trial).await.map_err(|error| cause(&error)));
        }
        findings
    };
    for (trial, findings) in answering.iter().zip(join_all(answering.iter().map(carry_on)).await) {
        report.add_stand_in(trial, findings);
    }
}

/// With no model to ask for, all that can be learned is whether anybody is there.
async fn try_reaching(router: &Addr<Router>, provider: &str) -> Finding {
    let pinged = router.send(PingProvider(provider.into())).await.map_err(|error| error.to_string())?;
    pinged.map_err(|why| format!("{UNREACHABLE}: {why}"))?;
    Ok("reached, but not tried: name one of its models with `--model`".into())
}

async fn try_model(router: &Addr<Router>, trial: &Trial) -> Finding {
    let began = Instant::now();
    let asked = async {
        if trial.is_for_embeddings() {
            router.send(Embed::new(&trial.route, ["Hello"]).with(|request| trial.aim(request))).await??;
            Ok("embeddings")
        } else {
            router.send(trial.aim(Complete::new(&trial.route).user("What time is it?").max_tokens(64))).await??;
            Ok("answers")
        }
    };
    let what = asked.await.map_err(|error| cause(&error))?;
    Ok(format!("ok: {what} in {}", format_duration(began.elapsed())))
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

#[derive(Default)]
struct Report {
    models: Vec<Vec<String>>,
    stand_ins: Vec<Vec<String>>,
    /// One line for each "NO" among the stand-ins.
    reasons: Vec<Vec<String>>,
    checks: usize,
    failures: usize,
}

impl Report {
    fn count(&mut self, finding: &Finding) {
        self.checks += 1;
        self.failures += usize::from(finding.is_err());
    }

    fn add_model(&mut self, names: [&str; 3], finding: Finding) {
        self.count(&finding);
        let result = finding.unwrap_or_else(|why| format!("FAILED, {why}"));
        self.models.push(names.map(String::from).into_iter().chain([result]).collect());
    }

    /// `findings` are in the order of [`CALLERS`].
    fn add_stand_in(&mut self, trial: &Trial, findings: Vec<Finding>) {
        let Trial { route, provider, model, .. } = trial;
        let mut row = vec![route.to_string(), provider.to_string(), model.to_string()];
        for ((caller, _), finding) in CALLERS.into_iter().zip(findings) {
            self.count(&finding);
            if let Err(why) = &finding {
                self.reasons.push(vec![format!("{provider} ({model}) failed a {caller} caller of `{route}`; {why}")]);
            }
            row.push(finding.unwrap_or("NO".into()));
        }
        self.stand_ins.push(row);
    }

    fn text(&self) -> String {
        let with_heading = |heading: &[&str], rows: &[Vec<String>]| {
            let heading: Vec<_> = heading.iter().map(ToString::to_string).collect();
            table(&[std::slice::from_ref(&heading), rows].concat(), heading.len())
        };
        let mut text = with_heading(&["provider", "route", "model", "result"], &self.models);
        if !self.stand_ins.is_empty() {
            let heading = [["route", "provider", "model"], CALLERS.map(|(name, _)| name)].concat();
            text += "\nWho can carry on a streamed tool loop with reasoning, for each kind of caller:\n";
            text += &with_heading(&heading, &self.stand_ins);
        }
        text + &table(&self.reasons, 1)
    }
}
