//! Settings, from TOML or built in code. `docs/settings.md` lists every one with its default.

mod alerts;
mod cloud;
mod error;
mod key;
mod presets;
mod provider;
mod provider_settings;
mod proxy;
mod redis;
mod route;
mod routes;
mod sections;
mod settings;
mod units;
mod url;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

pub use self::{alerts::Alerts, redis::Redis};
pub(crate) use cloud::{Cloud, CloudSettings};
pub use error::ConfigError;
use error::SettingsText;
pub(crate) use key::KeySource;
#[cfg(feature = "cli")]
pub(crate) use presets::PRESETS;
pub(crate) use presets::{Envelope, Feature, Preset, Reasoning, ResponsesSupport, ToolIds, TurnOrder};
pub use provider::{Limits, OnLimit, ProviderConfig, ProviderTimeouts};
pub(crate) use provider_settings::{Credentials, ProviderSettings, belongs_to_http_client};
pub(crate) use proxy::Proxy;
pub use route::{RouteConfig, TargetConfig};
pub(crate) use routes::{FieldChanges, Models, RouteMap, TargetSettings};
use secrecy::SecretString;
pub use sections::{
    Balance, Breaker, Budget, Cache, Conversations, HealthChecks, Hedge, HedgeAfter, OnCut, Price, Queue, Retry,
    Routing, Server, Stream, Timeouts,
};
use serde::Deserialize;
pub(crate) use settings::Settings;
#[cfg(feature = "gateway")]
pub(crate) use units::parse_duration;
pub(crate) use url::BaseUrl;

pub use crate::types::Protocol;

/// Every setting. Only the providers are required; the defaults are meant for production.
///
/// ```
/// use understudy::{Config, ProviderConfig};
///
/// let mut config = Config::new()
///     .provider(ProviderConfig::new("big", "http://127.0.0.1:8081/v1").model("chat", "qwen-32b"))
///     .provider(ProviderConfig::new("small", "http://127.0.0.1:8082/v1").model("chat", "qwen-4b"));
/// config.breaker.failure_threshold = 3;
/// config.validate()?;
/// # Ok::<(), understudy::ConfigError>(())
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The providers, best first unless they have a `priority`.
    #[serde(rename = "provider")]
    pub providers: Vec<ProviderConfig>,
    /// Routes that are written apart from the providers' `models`.
    #[serde(rename = "route")]
    pub routes: Vec<RouteConfig>,
    /// The HTTP gateway, and how long a shutdown waits.
    pub server: Server,
    /// How long calls may take.
    pub timeouts: Timeouts,
    /// Going round again when every provider has been tried.
    pub retry: Retry,
    /// When a provider is taken out and let back in.
    pub breaker: Breaker,
    /// Pings and probes.
    pub health: HealthChecks,
    /// Requests that cannot start at once.
    pub queue: Queue,
    /// Streams that break off.
    pub stream: Stream,
    /// Sharing among providers of one priority.
    pub routing: Routing,
    /// Racing single late calls. Off unless set.
    pub hedge: Option<Hedge>,
    /// Keeping whole answers. Off unless set.
    pub cache: Option<Cache>,
    /// Copies of stored Responses conversations, so that any provider can carry them on.
    pub conversations: Conversations,
    /// Limits on spend, and where it is recorded.
    pub budget: Budget,
    /// Where outages and spent budgets are posted.
    pub alerts: Alerts,
    /// Limits shared with other routers, and the durable queue. Off unless set, and needs the feature `redis`.
    pub redis: Option<Redis>,
    /// Prices by the provider's name for a model. They come before the built-in table.
    pub prices: BTreeMap<String, Price>,
    #[serde(skip)]
    source: Option<SettingsText>,
    #[serde(skip)]
    variables: BTreeMap<String, SecretString>,
}

impl Config {
    /// The defaults, with no provider yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a TOML file. Relative paths in it are relative to the file.
    ///
    /// This finds mistakes of form. The rest, such as a missing variable, are found by
    /// [`validate`](Self::validate) or at the start, with their lines too.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let text = fs::read_to_string(path).map_err(|error| ConfigError::unreadable(path, &error))?;
        Self::parse(SettingsText { path: Some(path.into()), text })
    }

    /// Reads TOML text, as [`from_file`](Self::from_file) does.
    pub fn from_toml(text: &str) -> Result<Self, ConfigError> {
        Self::parse(SettingsText { path: None, text: text.into() })
    }

    fn parse(source: SettingsText) -> Result<Self, ConfigError> {
        let config: Self = toml::from_str(&source.text).map_err(|error| ConfigError::malformed(&source, &error))?;
        Ok(Self { source: Some(source), ..config })
    }

    /// Adds a provider after the others.
    pub fn provider(mut self, provider: ProviderConfig) -> Self {
        self.providers.push(provider);
        self
    }

    /// Adds a route.
    pub fn route(mut self, route: RouteConfig) -> Self {
        self.routes.push(route);
        self
    }

    /// Supplies variables for when the process's environment lacks them, such as those of a `.env` file.
    pub fn variables(mut self, variables: impl IntoIterator<Item = (String, String)>) -> Self {
        self.variables.extend(variables.into_iter().map(|(name, value)| (name, value.into())));
        self
    }

    /// The file that these settings came from, as it is now.
    #[cfg(feature = "gateway")]
    pub(crate) fn read_again(&self) -> Result<Self, ConfigError> {
        let path = self.source.as_ref().and_then(|source| source.path.as_ref());
        let path = path.ok_or_else(|| ConfigError::new("", "these settings did not come from a file"))?;
        Ok(Self { variables: self.variables.clone(), ..Self::from_file(path)? })
    }

    fn variable(&self, name: &str) -> Option<SecretString> {
        let set = std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        set.map(Into::into).or_else(|| self.variables.get(name).cloned())
    }

    pub(crate) fn beside_file(&self, path: &Path) -> PathBuf {
        let folder = self.source.as_ref().and_then(|source| source.path.as_deref()?.parent());
        folder.map_or_else(|| path.into(), |folder| folder.join(path))
    }

    /// Where spend is recorded: at `ledger`, or beside the settings file if there is a budget and no Redis to keep it.
    pub(crate) fn ledger_path(&self) -> Option<PathBuf> {
        let daily = self.budget.daily_usd.is_some() || self.providers.iter().any(|p| p.daily_budget_usd.is_some());
        let has_budget = daily || self.budget.per_request_usd.is_some();
        let default = (has_budget && self.redis.is_none()).then_some(Path::new("understudy.ledger"));
        self.budget.ledger.as_deref().or(default).map(|path| self.beside_file(path))
    }
}
