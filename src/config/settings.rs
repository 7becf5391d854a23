//! Settings once they are checked, with variables read and defaults filled in.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use awc::http::header::{HeaderName, HeaderValue};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use secrecy::{ExposeSecret, SecretString};

use super::{
    BaseUrl, Config, ConfigError, HedgeAfter, Limits, OnLimit, ProviderConfig, Timeouts,
    error::{KEYS_STAY_OUT, looks_like_a_key, names_a_secret, suggestion},
};
use crate::types::Usd;

/// Longer times would overflow the clock's arithmetic, and nobody means them.
const LONGEST: Duration = Duration::from_hours(24 * 366);

#[derive(Debug)]
pub(crate) struct Settings {
    pub config: Config,
    pub endpoints: Vec<Arc<Endpoint>>,
}

/// One provider, ready to be called.
#[derive(Debug)]
pub(crate) struct Endpoint {
    pub name: Arc<str>,
    pub url: BaseUrl,
    pub key: Option<SecretString>,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    pub extra_roots: Vec<CertificateDer<'static>>,
    pub models: BTreeMap<Arc<str>, Arc<str>>,
    pub priority: u32,
    pub weight: u32,
    pub tries: u32,
    pub timeouts: Timeouts,
    pub detect_stalls: bool,
    pub limits: Limits,
    pub model_limits: BTreeMap<String, Limits>,
    pub on_limit: OnLimit,
    pub daily_budget: Option<Usd>,
}

impl Settings {
    pub fn new(config: Config) -> Result<Self, ConfigError> {
        let endpoints = check_sections(&config).and_then(|()| endpoints(&config));
        Ok(Self { endpoints: endpoints.map_err(|error| config.locate(error))?, config })
    }

    pub fn has_budget_over(&self, endpoint: &Endpoint) -> bool {
        endpoint.daily_budget.is_some() || self.config.budget.daily_usd.or(self.config.budget.per_request_usd).is_some()
    }
}

impl Config {
    /// Gives a mistake its file and line.
    pub(crate) fn locate(&self, error: ConfigError) -> ConfigError {
        error.located(self.source.as_ref())
    }

    /// The key in the variable that `setting` names.
    pub(crate) fn key_from(&self, setting: &str, variable: &str) -> Result<SecretString, ConfigError> {
        let (variable, short) = (variable.trim(), setting.rsplit('.').next().unwrap_or(setting));
        if let Some(key) = self.variable(variable) {
            return clean_key(&key).map_err(|why| ConfigError::new(setting, format!("the key in `{variable}` {why}")));
        }
        let is_name =
            |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') && !looks_like_a_key(name);
        Err(match variable.strip_prefix('$').map(|name| name.trim_matches(['{', '}'])) {
            Some(name) if is_name(name) => {
                ConfigError::new(setting, format!("`{short}` takes a bare name")).fix(format!("write \"{name}\""))
            }
            None if is_name(variable) => ConfigError::new(setting, format!("the variable `{variable}` is not set"))
                .fix(format!("export {variable}, or remove `{short}` if no key is needed")),
            _ => ConfigError::new(setting, format!("`{short}` holds what looks like a key, not a variable's name"))
                .fix(KEYS_STAY_OUT),
        })
    }
}

fn clean_key(key: &SecretString) -> Result<SecretString, &'static str> {
    match key.expose_secret().trim() {
        "" => Err("is empty"),
        key if key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(key.into()),
        _ => Err("has a space, a line break or another character that no key has"),
    }
}

fn require(holds: bool, setting: &str, rule: &str) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError::new(setting, format!("`{setting}` must be {rule}"))) }
}

fn positive(setting: &str, count: impl Into<Option<u64>>) -> Result<(), ConfigError> {
    require(count.into() != Some(0), setting, "at least 1")
}

fn amount(setting: &str, number: impl Into<Option<f64>>) -> Result<(), ConfigError> {
    require(number.into().is_none_or(|number| (0.0..=1e12).contains(&number)), setting, "a number, 0 or more")
}

fn span(setting: &str, time: Duration) -> Result<(), ConfigError> {
    require((Duration::from_millis(1)..=LONGEST).contains(&time), setting, "between 1 ms and a year")
}

fn span_or_zero(setting: &str, time: Duration) -> Result<(), ConfigError> {
    require(time <= LONGEST, setting, "at most a year")
}

fn check_timeouts(timeouts: &Timeouts) -> Result<(), ConfigError> {
    span("timeouts.connect", timeouts.connect)?;
    span("timeouts.request", timeouts.request)?;
    span("timeouts.first_token", timeouts.first_token)?;
    span("timeouts.idle", timeouts.idle)?;
    span("timeouts.deadline", timeouts.deadline)
}

fn check_limits(limits: &Limits) -> Result<(), ConfigError> {
    positive("rpm", limits.rpm)?;
    positive("tpm", limits.tpm)?;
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

fn endpoints(config: &Config) -> Result<Vec<Arc<Endpoint>>, ConfigError> {
    if config.providers.is_empty() {
        let fix = "add a `[[provider]]` table with a `name` and a `base_url`";
        return Err(ConfigError::new("provider", "there is no provider").fix(fix));
    }
    let mut endpoints: Vec<Arc<Endpoint>> = Vec::new();
    for (index, provider) in config.providers.iter().enumerate() {
        let table = format!("provider.{index}");
        let endpoint = Endpoint::new(provider, index, config).map_err(|error| error.under(&table))?;
        if endpoints.iter().any(|other| other.name.eq_ignore_ascii_case(&endpoint.name)) {
            let twice = ConfigError::new("name", format!("two providers are named `{}`", endpoint.name));
            return Err(twice.fix("give each its own name").under(&table));
        }
        endpoints.push(Arc::new(endpoint));
    }
    Ok(endpoints)
}

impl Endpoint {
    fn new(provider: &ProviderConfig, index: usize, config: &Config) -> Result<Self, ConfigError> {
        // Names travel in headers, labels and comma-separated lists.
        let name = provider.name.trim();
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || " -_./:@".contains(c));
        require(plain && (1..=64).contains(&name.len()), "name", "1 to 64 ASCII letters, digits, spaces or `-_./:@`")?;
        positive("weight", u64::from(provider.weight))?;
        positive("tries", u64::from(provider.tries))?;
        amount("daily_budget_usd", provider.daily_budget_usd)?;

        let (own, shared) = (&provider.timeouts, &config.timeouts);
        let timeouts = Timeouts {
            connect: own.connect.unwrap_or(shared.connect),
            request: own.request.unwrap_or(shared.request),
            first_token: own.first_token.unwrap_or(shared.first_token),
            idle: own.idle.unwrap_or(shared.idle),
            deadline: shared.deadline,
        };
        check_timeouts(&timeouts)?;
        let limits = Limits { rpm: provider.rpm, tpm: provider.tpm, max_concurrent: provider.max_concurrent };
        check_limits(&limits)?;
        let models = models(provider)?;

        Ok(Self {
            name: name.into(),
            url: BaseUrl::parse(&provider.base_url)?,
            key: key(provider, config)?,
            headers: provider.headers.iter().map(header).collect::<Result<_, _>>()?,
            extra_roots: extra_roots(provider, config)?,
            priority: provider.priority.unwrap_or(index as u32 + 1),
            weight: provider.weight,
            tries: provider.tries,
            timeouts,
            detect_stalls: provider.detect_stalls.unwrap_or(true),
            limits,
            model_limits: model_limits(provider, &models)?,
            models,
            on_limit: provider.on_limit,
            daily_budget: provider.daily_budget_usd.map(Usd::from_dollars),
        })
    }
}

fn key(provider: &ProviderConfig, config: &Config) -> Result<Option<SecretString>, ConfigError> {
    match (&provider.api_key, &provider.api_key_env) {
        (Some(key), _) => clean_key(key)
            .map(Some)
            .map_err(|why| ConfigError::new("", format!("the key of provider `{}` {why}", provider.name))),
        (None, Some(variable)) => config.key_from("api_key_env", variable).map(Some),
        (None, None) => Ok(None),
    }
}

fn models(provider: &ProviderConfig) -> Result<BTreeMap<Arc<str>, Arc<str>>, ConfigError> {
    let mut models = BTreeMap::new();
    for (route, model) in provider.models.iter().map(|(route, model)| (route.trim(), model.trim())) {
        require(!route.is_empty() && !model.is_empty(), "models", "free of empty names")?;
        require(models.insert(route.into(), model.into()).is_none(), "models", "free of repeated routes")?;
    }
    Ok(models)
}

fn model_limits(
    provider: &ProviderConfig,
    models: &BTreeMap<Arc<str>, Arc<str>>,
) -> Result<BTreeMap<String, Limits>, ConfigError> {
    let known: Vec<&str> = models.values().map(|model| &**model).collect();
    let checked = provider.limits.iter().map(|(model, limits)| {
        let table = format!("limits.{model}");
        if !known.is_empty() && !known.contains(&model.trim()) {
            let unknown =
                ConfigError::new(table, format!("`limits` names `{model}`, which is not a model of this provider"));
            return Err(unknown.fix(suggestion(model, known.clone())));
        }
        check_limits(limits).map_err(|error| error.under(&table))?;
        Ok((model.trim().into(), limits.clone()))
    });
    checked.collect()
}

fn header((name, value): (&String, &String)) -> Result<(HeaderName, HeaderValue), ConfigError> {
    let mistake = |why: &str| ConfigError::new(format!("headers.{name}"), format!("the header `{name}` {why}"));
    let parsed: HeaderName = name.trim().parse().map_err(|_| mistake("has a character that no header name has"))?;
    if matches!(parsed.as_str(), "authorization" | "x-api-key" | "api-key" | "x-goog-api-key")
        || (names_a_secret(parsed.as_str()) && value.trim().starts_with("sk-"))
    {
        return Err(mistake("would put a key in the settings").fix(KEYS_STAY_OUT));
    }
    if matches!(parsed.as_str(), "content-length" | "transfer-encoding" | "connection" | "expect" | "upgrade") {
        return Err(mistake("belongs to the HTTP client").fix("remove it"));
    }
    let mut value: HeaderValue = value.trim().parse().map_err(|_| mistake("has a control character in its value"))?;
    value.set_sensitive(true);
    Ok((parsed, value))
}

fn extra_roots(provider: &ProviderConfig, config: &Config) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    let Some(path) = provider.ca_file.as_deref().map(|path| config.beside_file(path)) else { return Ok(Vec::new()) };
    let mistake = |why: String| ConfigError::new("ca_file", format!("`{}` {why}", path.display()));
    let roots: Vec<_> = CertificateDer::pem_file_iter(&path)
        .and_then(Iterator::collect)
        .map_err(|error| mistake(format!("cannot be read: {error}")))?;
    let (usable, _) = rustls::RootCertStore::empty().add_parsable_certificates(roots.clone());
    if usable == 0 {
        return Err(mistake("holds no certificate".into()).fix("name a PEM file with a `BEGIN CERTIFICATE` block"));
    }
    Ok(roots)
}
