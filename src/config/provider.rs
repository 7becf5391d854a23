//! One `[[provider]]` table.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use secrecy::SecretString;
use serde::Deserialize;

use super::{sections::section, units::duration};

/// One account at one API.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProviderConfig {
    /// Its name in replies, status and logs.
    pub name: String,
    /// The URL that `/chat/completions` is added to.
    pub base_url: String,
    /// The variable that holds its key. Leave it out for a server without keys.
    pub api_key_env: Option<String>,
    /// For each route, the provider's own name for the model. When empty, any name passes unchanged.
    pub models: BTreeMap<String, String>,
    /// Lower goes first; by default its place in the list, from 1.
    pub priority: Option<u32>,
    /// Its share among providers of the same priority.
    pub weight: u32,
    /// Calls to it before a request goes on.
    pub tries: u32,
    /// Extra headers for every call. Keys do not belong here.
    pub headers: BTreeMap<String, String>,
    /// A PEM file of certificates to trust beside the system's.
    pub ca_file: Option<PathBuf>,
    /// Timeouts that differ from `[timeouts]`.
    pub timeouts: ProviderTimeouts,
    /// Whether to probe it when it falls silent. Turn off for a server that runs one generation at a time.
    pub detect_stalls: Option<bool>,
    /// Calls in any 60 seconds.
    pub rpm: Option<u64>,
    /// Tokens in any 60 seconds.
    pub tpm: Option<u64>,
    /// Calls at once.
    pub max_concurrent: Option<u64>,
    /// Limits for single models, by the provider's name for them. The three above hold as well.
    pub limits: BTreeMap<String, Limits>,
    /// What a request does that meets one of these limits.
    pub on_limit: OnLimit,
    /// Dollars for each day in UTC.
    pub daily_budget_usd: Option<f64>,
    #[serde(skip)]
    pub(super) api_key: Option<SecretString>,
}

impl Default for ProviderConfig {
    fn default() -> Self {
        Self {
            name: String::new(),
            base_url: String::new(),
            api_key_env: None,
            models: BTreeMap::new(),
            priority: None,
            weight: 1,
            tries: 1,
            headers: BTreeMap::new(),
            ca_file: None,
            timeouts: ProviderTimeouts::default(),
            detect_stalls: None,
            rpm: None,
            tpm: None,
            max_concurrent: None,
            limits: BTreeMap::new(),
            on_limit: OnLimit::Spill,
            daily_budget_usd: None,
            api_key: None,
        }
    }
}

impl ProviderConfig {
    /// A provider without a key that takes any model name.
    pub fn new(name: impl Into<String>, base_url: impl Into<String>) -> Self {
        Self { name: name.into(), base_url: base_url.into(), ..Self::default() }
    }

    /// Serves `route` with the model that this provider calls `model`.
    pub fn model(mut self, route: impl Into<String>, model: impl Into<String>) -> Self {
        self.models.insert(route.into(), model.into());
        self
    }

    /// Takes the key from this variable.
    pub fn api_key_env(self, variable: impl Into<String>) -> Self {
        Self { api_key_env: Some(variable.into()), ..self }
    }

    /// Uses this key.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(key.into().into()), ..self }
    }

    /// Changes any other setting without leaving the expression.
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }
}

section! {
    /// One provider's exceptions to [`Timeouts`](super::Timeouts).
    ProviderTimeouts {
        /// Looking up, connecting and the TLS handshake together.
        #[serde(deserialize_with = "duration")]
        connect: Option<Duration> = None,
        /// One plain attempt.
        #[serde(deserialize_with = "duration")]
        request: Option<Duration> = None,
        /// One streaming attempt, to its first content.
        #[serde(deserialize_with = "duration")]
        first_token: Option<Duration> = None,
        /// Silence in a stream after its first content.
        #[serde(deserialize_with = "duration")]
        idle: Option<Duration> = None,
    }
}

section! {
    /// What one model may use.
    Limits {
        /// Calls in any 60 seconds.
        rpm: Option<u64> = None,
        /// Tokens in any 60 seconds.
        tpm: Option<u64> = None,
        /// Calls at once.
        max_concurrent: Option<u64> = None,
    }
}

/// What a request does that meets a provider's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnLimit {
    /// It goes to the next provider.
    Spill,
    /// It waits for this one.
    Wait,
}
