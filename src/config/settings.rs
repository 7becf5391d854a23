//! Settings once they are checked, with variables read and defaults filled in.

use std::{sync::Arc, time::Duration};

use secrecy::{ExposeSecret, SecretString};

use super::{
    Config, ConfigError, HedgeAfter, Limits, ProviderSettings, RouteMap, Server, TargetSettings, Timeouts,
    alerts::Webhook,
    error::{KEYS_STAY_OUT, looks_like_a_key},
    key, routes,
};

/// Longer times would overflow the clock's arithmetic, and nobody means them.
const MAX_DURATION: Duration = Duration::from_hours(24 * 366);

#[derive(Debug)]
pub(crate) struct Settings {
    pub config: Config,
    pub providers: Vec<Arc<ProviderSettings>>,
    pub routes: RouteMap<Vec<TargetSettings>>,
    pub webhook: Option<Webhook>,
    /// The list prices to use in place of the built-in ones.
    pub price_table: Option<Arc<genai_prices::Calculator>>,
}

impl Settings {
    pub fn new(config: Config) -> Result<Self, ConfigError> {
        let providers = check_sections(&config).and_then(|()| providers(&config));
        let providers = providers.map_err(|error| config.locate(error))?;
        let price_table = price_table(&config).map_err(|error| config.locate(error))?;
        let routes = routes::check(&config, &providers).map_err(|error| config.locate(error))?;
        let webhook = Webhook::new(&config).map_err(|error| config.locate(error))?;
        Ok(Self { config, providers, routes, webhook, price_table })
    }

    /// Refuses a change to anything that is set up once, so that no reload is ever half applied.
    pub fn check_change_from(&self, old: &Self) -> Result<(), ConfigError> {
        let new_config = &self.config;
        let old_config = &old.config;
        let shared = |settings: &Self| {
            let each = settings
                .providers
                .iter()
                .map(|one| (one.name.clone(), one.limits.clone(), one.model_limits.clone(), one.daily_budget));
            settings.config.redis.as_ref().map(|_| (each.collect::<Vec<_>>(), settings.config.budget.daily_usd))
        };
        let changes = [
            (
                "server",
                "`[server]`",
                Server { drain: old_config.server.drain, ..new_config.server.clone() } != old_config.server,
            ),
            ("cache", "`[cache]`", new_config.cache != old_config.cache),
            ("conversations", "`[conversations]`", new_config.conversations != old_config.conversations),
            ("redis", "`[redis]`", new_config.redis != old_config.redis),
            ("queue.max_buffered", "`max_buffered`", new_config.queue.max_buffered != old_config.queue.max_buffered),
            ("budget", "whether and where a ledger is kept", new_config.ledger_path() != old_config.ledger_path()),
            (
                "provider",
                "the providers' names, order, limits or budgets while Redis shares them",
                shared(self) != shared(old),
            ),
        ];
        changes.into_iter().find(|(.., is_changed)| *is_changed).map_or(Ok(()), |(setting, what, _)| {
            Err(new_config.locate(ConfigError::new(setting, format!("changing {what} takes a restart"))))
        })
    }

    pub fn has_budget_over(&self, provider: &ProviderSettings) -> bool {
        provider.daily_budget.is_some() || self.config.budget.daily_usd.or(self.config.budget.per_request_usd).is_some()
    }
}

impl Config {
    /// Gives a mistake its file and line.
    pub(crate) fn locate(&self, error: ConfigError) -> ConfigError {
        error.located(self.source.as_ref())
    }

    /// The key in the variable that `setting` names.
    pub(crate) fn key_from(&self, setting: &str, variable: &str) -> Result<SecretString, ConfigError> {
        let variable = variable.trim();
        let short = setting.rsplit('.').next().unwrap_or(setting);
        if let Some(key) = self.variable(variable) {
            return key::clean(key.expose_secret())
                .map_err(|why| ConfigError::new(setting, format!("the key in `{variable}` {why}")));
        }
        let is_name =
            |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') && !looks_like_a_key(name);
        Err(
            match variable
                .strip_prefix('$')
                .or(variable.strip_prefix("os.environ/"))
                .map(|name| name.trim_matches(['{', '}']))
            {
                Some(name) if is_name(name) => {
                    ConfigError::new(setting, format!("`{short}` takes a bare name")).fix(format!("write \"{name}\""))
                }
                None if is_name(variable) => ConfigError::new(setting, format!("the variable `{variable}` is not set"))
                    .fix(format!("export {variable}, or name another variable in `{short}`")),
                _ => ConfigError::new(setting, format!("`{short}` holds what looks like a key, not a variable's name"))
                    .fix(KEYS_STAY_OUT),
            },
        )
    }
}

fn price_table(config: &Config) -> Result<Option<Arc<genai_prices::Calculator>>, ConfigError> {
    let Some(path) = &config.budget.price_table else { return Ok(None) };
    let mistake = |why: &dyn std::fmt::Display| {
        ConfigError::new(
            "budget.price_table",
            format!("`price_table` cannot be read: {}", crate::types::one_line(&why.to_string())),
        )
        .fix(format!("download a table from {}", genai_prices::REMOTE_DATA_URL))
    };
    let text = std::fs::read_to_string(config.beside_file(path)).map_err(|error| mistake(&error))?;
    let table =
        genai_prices::Calculator::from_json(text.trim_start_matches('\u{feff}')).map_err(|error| mistake(&error))?;
    Ok(Some(table.into()))
}

pub(super) fn require(holds: bool, setting: &str, rule: &str) -> Result<(), ConfigError> {
    holds.ok_or_else(|| ConfigError::new(setting, format!("`{setting}` must be {rule}")))
}

pub(super) fn positive(setting: &str, count: impl Into<Option<u64>>) -> Result<(), ConfigError> {
    require(count.into() != Some(0), setting, "at least 1")
}

pub(super) fn amount(setting: &str, number: impl Into<Option<f64>>) -> Result<(), ConfigError> {
    require(number.into().is_none_or(|number| (0.0..=1e12).contains(&number)), setting, "a number, 0 or more")
}

pub(super) fn span(setting: &str, time: Duration) -> Result<(), ConfigError> {
    require((Duration::from_millis(1)..=MAX_DURATION).contains(&time), setting, "between 1 ms and a year")
}

fn span_or_zero(setting: &str, time: Duration) -> Result<(), ConfigError> {
    require(time <= MAX_DURATION, setting, "at most a year")
}

pub(super) fn check_timeouts(timeouts: &Timeouts) -> Result<(), ConfigError> {
    span("timeouts.connect", timeouts.connect)?;
    span("timeouts.request", timeouts.request)?;
    span("timeouts.first_token", timeouts.first_token)?;
    span("timeouts.idle", timeouts.idle)?;
    span("timeouts.deadline", timeouts.deadline)
}

pub(super) fn check_limits(limits: &Limits) -> Result<(), ConfigError> {
    positive("rpm", limits.rpm)?;
    positive("tpm", limits.tpm)?;
    positive("input_tpm", limits.input_tpm)?;
    positive("output_tpm", limits.output_tpm)?;
    positive("max_concurrent", limits.max_concurrent)
}

fn check_sections(config: &Config) -> Result<(), ConfigError> {
    let Config { server, retry, breaker, queue, budget, .. } = config;
    check_timeouts(&config.timeouts)?;
    require(server.workers.is_none_or(|workers| (1..=512).contains(&workers)), "server.workers", "from 1 to 512")?;
    positive("server.max_body", server.max_body as u64)?;
    span_or_zero("server.drain", server.drain)?;
    positive("retry.max_attempts", u64::from(retry.max_attempts))?;
    span_or_zero("retry.base_delay", retry.base_delay)?;
    span("retry.max_delay", retry.max_delay)?;
    amount("retry.budget", retry.budget)?;
    positive("breaker.failure_threshold", u64::from(breaker.failure_threshold))?;
    positive("breaker.success_threshold", u64::from(breaker.success_threshold))?;
    span("breaker.window", breaker.window)?;
    span("breaker.open_for", breaker.open_for)?;
    span("breaker.max_open_for", breaker.max_open_for)?;
    span("health.interval", config.health.interval)?;
    positive("queue.max_buffered", queue.max_buffered as u64)?;
    span_or_zero("queue.max_wait", queue.max_wait)?;
    span_or_zero("queue.outage_wait", queue.outage_wait)?;
    amount("budget.daily_usd", budget.daily_usd)?;
    amount("budget.per_request_usd", budget.per_request_usd)?;
    span("conversations.keep_for", config.conversations.keep_for)?;
    positive("conversations.max_size", config.conversations.max_size as u64)?;
    require(!config.conversations.share || config.redis.is_some(), "conversations.share", "off without `[redis]`")?;
    config.redis.iter().try_for_each(|redis| redis.check(config))?;
    if let Some(hedge) = &config.hedge {
        amount("hedge.budget", hedge.budget)?;
        if let HedgeAfter::Fixed(after) = hedge.after {
            span_or_zero("hedge.after", after)?;
        }
    }
    if let Some(cache) = &config.cache {
        let longest = cache.stale_for.max(cache.fresh_for);
        require(!longest.is_zero(), "cache", "given `stale_for`, `fresh_for` or both")?;
        span("cache.stale_for", longest)?;
    }
    config.prices.iter().try_for_each(|(model, price)| {
        let rates = [Some(price.input), Some(price.output), price.cached_input, price.cache_write];
        rates.into_iter().try_for_each(|rate| amount(&format!("prices.{model}"), rate))
    })
}

fn providers(config: &Config) -> Result<Vec<Arc<ProviderSettings>>, ConfigError> {
    if config.providers.is_empty() {
        let fix = "add a `[[provider]]` table with a `name` and a `base_url`";
        return Err(ConfigError::new("provider", "there is no provider").fix(fix));
    }
    let mut providers: Vec<Arc<ProviderSettings>> = Vec::new();
    for (index, provider) in config.providers.iter().enumerate() {
        let table = format!("provider.{index}");
        let checked = ProviderSettings::new(provider, index, config).map_err(|error| error.under(&table))?;
        if providers.iter().any(|other| other.name.eq_ignore_ascii_case(&checked.name)) {
            let twice = ConfigError::new("name", format!("two providers are named `{}`", checked.name));
            return Err(twice.fix("give each its own name").under(&table));
        }
        providers.push(Arc::new(checked));
    }
    Ok(providers)
}
