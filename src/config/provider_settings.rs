//! One provider's settings once they are checked, with its preset applied.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use awc::http::header::{HeaderName, HeaderValue};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use secrecy::ExposeSecret;

use super::{
    BaseUrl, CloudSettings, Config, ConfigError, Envelope, FieldChanges, KeySource, Limits, Models, OnLimit, Preset,
    ProviderConfig, Proxy, ResponsesSupport, Timeouts, cloud,
    error::{KEYS_STAY_OUT, names_a_secret, suggestion},
    key,
    presets::{self, PRESETS},
    settings::{amount, check_limits, check_timeouts, positive, require, span},
};
use crate::types::{Api, Authorize, CustomProvider, Issuer, Protocol, Usd};

const DEFAULT_STANDBY_INTERVAL: Duration = Duration::from_hours(1);

/// What authorises a provider's requests.
#[derive(Debug)]
pub(crate) enum Credentials {
    None,
    Key(KeySource),
    Hook(Arc<dyn Authorize>),
    Cloud(CloudSettings),
}

/// One provider, ready to be called.
#[derive(Debug)]
pub(crate) struct ProviderSettings {
    pub name: Arc<str>,
    pub issuer: Issuer,
    pub url: BaseUrl,
    pub preset: &'static Preset,
    pub protocol: Protocol,
    pub proxy: Option<Proxy>,
    pub credentials: Credentials,
    /// Set if it is the application's own code.
    pub custom: Option<Arc<dyn CustomProvider>>,
    pub fields: FieldChanges,
    same_as: BTreeMap<String, String>,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    pub extra_roots: Vec<CertificateDer<'static>>,
    pub models: Models,
    /// Its priority in the routes that `models` stands for.
    pub priority: u32,
    pub weight: u32,
    pub is_last_resort: bool,
    pub tries: u32,
    pub timeouts: Timeouts,
    pub detect_stalls: bool,
    /// How long a listed model may go without a success before it is probed.
    pub standby_interval: Option<Duration>,
    pub limits: Limits,
    pub model_limits: BTreeMap<String, Limits>,
    pub on_limit: OnLimit,
    pub daily_budget: Option<Usd>,
}

impl ProviderSettings {
    pub(super) fn new(provider: &ProviderConfig, index: usize, config: &Config) -> Result<Self, ConfigError> {
        let (preset, url) = preset_and_url(provider, config)?;
        cloud::check_applies(provider, preset)?;
        // Names travel in headers, labels and comma-separated lists.
        let name = Some(provider.name.trim()).filter(|name| !name.is_empty()).unwrap_or(preset.name);
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || " -_./:@".contains(c));
        require(plain && (1..=64).contains(&name.len()), "name", "1 to 64 ASCII letters, digits, spaces or `-_./:@`")?;
        positive("weight", u64::from(provider.weight))?;
        positive("tries", u64::from(provider.tries))?;
        amount("daily_budget_usd", provider.daily_budget_usd)?;

        let own = &provider.timeouts;
        let shared = &config.timeouts;
        let timeouts = Timeouts {
            connect: own.connect.unwrap_or(shared.connect),
            request: own.request.unwrap_or(shared.request),
            first_token: own.first_token.unwrap_or(shared.first_token),
            idle: own.idle.unwrap_or(shared.idle),
            deadline: shared.deadline,
        };
        check_timeouts(&timeouts)?;
        let limits = Limits {
            rpm: provider.rpm,
            tpm: provider.tpm,
            input_tpm: provider.input_tpm,
            output_tpm: provider.output_tpm,
            max_concurrent: provider.max_concurrent,
        };
        check_limits(&limits)?;
        check_models(provider)?;
        let models = Models::of(name, &provider.models, config);
        let standby_interval =
            provider.standby_interval.or(preset.is_billed_by_token().then_some(DEFAULT_STANDBY_INTERVAL));
        let standby_interval = standby_interval.filter(|interval| !interval.is_zero());
        standby_interval.map_or(Ok(()), |interval| span("standby_interval", interval))?;

        Ok(Self {
            name: name.into(),
            issuer: Issuer::named(name),
            preset,
            protocol: provider.protocol.unwrap_or(preset.protocol),
            proxy: if provider.proxy.unwrap_or(!preset.is_local && !super::url::is_loopback(&url.host)) {
                Proxy::for_url(&url, config)?
            } else {
                None
            },
            custom: provider.custom.clone(),
            credentials: credentials(provider, preset, &url, config)?,
            url,
            fields: FieldChanges::new(&provider.set, &provider.drop)?,
            standby_interval,
            same_as: provider.same_as.iter().map(|(own, other)| (own.trim().into(), other.trim().into())).collect(),
            headers: provider.headers.iter().map(header).collect::<Result<_, _>>()?,
            extra_roots: extra_roots(provider, config)?,
            priority: provider.priority.unwrap_or(index as u32 + 1),
            weight: provider.weight,
            is_last_resort: provider.last_resort,
            tries: provider.tries,
            timeouts,
            detect_stalls: provider.detect_stalls.unwrap_or(preset.detect_stalls),
            limits,
            model_limits: model_limits(provider, &models)?,
            models,
            on_limit: provider.on_limit,
            daily_budget: provider.daily_budget_usd.map(Usd::from_dollars),
        })
    }

    /// The endpoints at which it may take a request written for `api`, best first.
    pub fn apis_for(&self, api: Api) -> &'static [Api] {
        match (self.protocol, api) {
            (Protocol::Anthropic, Api::Embeddings) => &[],
            (_, Api::Embeddings) if self.preset.has_embeddings => &[Api::Embeddings],
            (_, Api::Embeddings) => &[],
            (Protocol::Anthropic, _) => &[Api::Messages],
            (Protocol::Responses, _) => &[Api::Responses],
            (Protocol::OpenAi, _) if self.preset.responses == ResponsesSupport::None => &[Api::Chat],
            (Protocol::OpenAi, Api::Responses) => &[Api::Responses, Api::Chat],
            // OpenAI's models take tools together with reasoning only there.
            (Protocol::OpenAi, Api::Messages) if self.preset.has_gpt_rules => &[Api::Responses, Api::Chat],
            (Protocol::OpenAi, _) => &[Api::Chat, Api::Responses],
        }
    }

    /// Whether the settings name this model, in a route or in its limits.
    pub fn lists(&self, model: &str) -> bool {
        self.model_limits.contains_key(model) || self.models.listed.contains(model)
    }

    /// The best endpoint for a request written for `api`.
    pub fn api_for(&self, api: Api) -> Option<Api> {
        self.apis_for(api).first().copied()
    }

    /// Whether it takes a request written for `api` as it is.
    pub fn speaks(&self, api: Api) -> bool {
        self.api_for(api) == Some(api)
    }

    pub fn responses(&self) -> ResponsesSupport {
        match self.protocol {
            Protocol::OpenAi => self.preset.responses,
            Protocol::Anthropic => ResponsesSupport::None,
            Protocol::Responses => ResponsesSupport::Full,
        }
    }

    pub fn key(&self) -> Option<&KeySource> {
        if let Credentials::Key(key) = &self.credentials { Some(key) } else { None }
    }

    /// Whether what was learned of `other`'s health holds for this one too.
    pub fn is_same_account(&self, other: &Self) -> bool {
        let is_same_key = match (&self.credentials, &other.credentials) {
            (Credentials::Key(KeySource::Fixed(own)), Credentials::Key(KeySource::Fixed(other))) => {
                own.expose_secret() == other.expose_secret()
            }
            (Credentials::Cloud(own), Credentials::Cloud(other)) => own.is_same_account(other),
            (own, other) => std::mem::discriminant(own) == std::mem::discriminant(other),
        };
        self.url == other.url && self.protocol == other.protocol && is_same_key
    }

    /// The name that tells whether `model` gives the same vectors as another provider's.
    pub fn identity_of<'a>(&'a self, model: &'a str) -> &'a str {
        self.same_as.get(model).map_or(model, String::as_str)
    }
}

fn preset_and_url(provider: &ProviderConfig, config: &Config) -> Result<(&'static Preset, BaseUrl), ConfigError> {
    if provider.custom.is_some() {
        require(provider.protocol.is_none(), "protocol", "left out for a provider in code")?;
        return Ok((&presets::CUSTOM, BaseUrl::parse(&provider.base_url)?));
    }
    let named = provider.preset.as_deref().map(preset_named).transpose()?;
    let text =
        named.map_or_else(|| Ok(provider.base_url.clone()), |preset| cloud::base_url(provider, preset, config))?;
    let speaks_messages = |preset: &Preset| {
        provider.protocol.unwrap_or(preset.protocol) == Protocol::Anthropic && preset.envelope == Envelope::Plain
    };
    let without_endpoint = text.trim().trim_end_matches('/').strip_suffix("/messages");
    let exact = without_endpoint.filter(|_| speaks_messages(named.unwrap_or(&presets::UNKNOWN)));
    let mut url = BaseUrl::parse(exact.unwrap_or(&text))?;
    let preset = named.unwrap_or_else(|| presets::for_url(&url));
    // Vendors print a Messages URL as Anthropic's SDKs take it, which add `/v1` themselves.
    if speaks_messages(preset) && exact.is_none() && !url.ends_in_version() {
        url.path += "/v1";
    }
    Ok((preset, url))
}

fn preset_named(name: &str) -> Result<&'static Preset, ConfigError> {
    PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
        ConfigError::new("preset", "there is no such preset")
            .fix(suggestion(name, PRESETS.iter().map(|preset| preset.name).collect()))
    })
}

fn credentials(
    provider: &ProviderConfig,
    preset: &Preset,
    url: &BaseUrl,
    config: &Config,
) -> Result<Credentials, ConfigError> {
    if let Some(hook) = &provider.authorizer {
        return Ok(Credentials::Hook(hook.clone()));
    }
    if let Some(key) = own_key(provider, config)? {
        return Ok(Credentials::Key(key));
    }
    let has_usual_key = preset.key_env.is_some_and(|variable| config.variable(variable).is_some());
    Ok(match (preset.cloud, preset.key_env) {
        (Some(cloud), _) if !has_usual_key || provider.profile.is_some() => {
            Credentials::Cloud(CloudSettings::new(cloud, provider, url, config)?)
        }
        (_, Some(variable)) => Credentials::Key(KeySource::Fixed(config.key_from("api_key_env", variable)?)),
        (_, None) => Credentials::None,
    })
}

/// The key that the provider's own settings name.
fn own_key(provider: &ProviderConfig, config: &Config) -> Result<Option<KeySource>, ConfigError> {
    let key = match (&provider.api_key, &provider.api_key_file, provider.api_key_env.as_deref()) {
        (Some(KeySource::Fixed(key)), ..) => KeySource::Fixed(
            key::clean(key.expose_secret())
                .map_err(|why| ConfigError::new("", format!("the key of provider `{}` {why}", provider.name)))?,
        ),
        (Some(key), ..) => key.clone(),
        (None, Some(_), Some(_)) => {
            return Err(
                ConfigError::new("api_key_file", "there is both `api_key_env` and `api_key_file`").fix("keep one")
            );
        }
        (None, Some(path), None) => KeySource::from_file(config.beside_file(path))
            .map_err(|why| ConfigError::new("api_key_file", format!("the file in `api_key_file` {why}")))?,
        (None, None, Some(variable)) => KeySource::Fixed(config.key_from("api_key_env", variable)?),
        (None, None, None) => return Ok(None),
    };
    Ok(Some(key))
}

fn check_models(provider: &ProviderConfig) -> Result<(), ConfigError> {
    let mut routes = BTreeSet::new();
    for (route, model) in provider.models.iter().map(|(route, model)| (route.trim(), model.trim())) {
        require(!route.is_empty() && !model.is_empty(), "models", "free of empty names")?;
        if route.contains('*') {
            let fix = "write a `[[route]]` with this pattern as its `name`";
            return Err(ConfigError::new("models", "`models` has no wildcards").fix(fix));
        }
        require(routes.insert(route), "models", "free of repeated routes")?;
    }
    Ok(())
}

fn model_limits(provider: &ProviderConfig, models: &Models) -> Result<BTreeMap<String, Limits>, ConfigError> {
    let known: Vec<&str> = models.listed.iter().map(|model| &**model).collect();
    let checked = provider.limits.iter().map(|(model, limits)| {
        let table = format!("limits.{model}");
        if !models.takes_unlisted && !known.contains(&model.trim()) {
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
    if belongs_to_http_client(&parsed) {
        return Err(mistake("belongs to the HTTP client").fix("remove it"));
    }
    let mut value: HeaderValue = value.trim().parse().map_err(|_| mistake("has a control character in its value"))?;
    value.set_sensitive(true);
    Ok((parsed, value))
}

/// Whether the header frames the message or steers the connection.
pub(crate) fn belongs_to_http_client(name: &HeaderName) -> bool {
    matches!(name.as_str(), "content-length" | "transfer-encoding" | "connection" | "expect" | "upgrade")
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
