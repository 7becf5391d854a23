//! One `[[provider]]` table.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use serde::Deserialize;

use super::{KeySource, Protocol, sections::section, units::duration};
use crate::types::{Authorize, CustomProvider};

/// One account at one API.
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct ProviderConfig {
    /// Its name in replies, status and logs; by default its preset's.
    pub name: String,
    /// A vendor, which fills in the URL, the key's variable, the protocol and the dialect. A known URL implies it.
    pub preset: Option<String>,
    /// The URL that `/chat/completions` or `/messages` is added to.
    pub base_url: String,
    /// The API that it speaks; by default its preset's, or else OpenAI's.
    pub protocol: Option<Protocol>,
    /// The variable that holds its key. Leave it out for a server without keys.
    pub api_key_env: Option<String>,
    /// A file that holds its key. It is read again every second, so the key can rotate.
    pub api_key_file: Option<PathBuf>,
    /// The region at Bedrock or Vertex; by default the one in the cloud's usual variables.
    pub region: Option<String>,
    /// The project at Vertex; by default the one in Google Cloud's usual variables.
    pub project: Option<String>,
    /// The AWS profile that has the credentials, in place of the default chain.
    pub profile: Option<String>,
    /// Whether a cloud's credentials may come from the metadata address of the machine or container.
    pub instance_metadata: bool,
    /// For each route, the provider's own name for the model. Without this and without a `[[route]]` that names
    /// the provider, any name passes unchanged.
    pub models: BTreeMap<String, String>,
    /// Lower goes first; by default its place in the list, from 1.
    pub priority: Option<u32>,
    /// Its share among providers of the same priority.
    pub weight: u32,
    /// It is used only when all others are down, and then at once.
    pub last_resort: bool,
    /// Calls to it before a request goes on.
    pub tries: u32,
    /// Extra headers for every call. Keys do not belong here.
    pub headers: BTreeMap<String, String>,
    /// Top-level fields to put in every request to it, embeddings aside.
    pub set: BTreeMap<String, serde_json::Value>,
    /// Top-level fields to take out of every request to it.
    pub drop: Vec<String>,
    /// For an embedding model of its own, the name under which other providers serve the very same model.
    pub same_as: BTreeMap<String, String>,
    /// Whether `HTTPS_PROXY` and `HTTP_PROXY` apply; by default they do, except on loopback and for local presets.
    pub proxy: Option<bool>,
    /// A PEM file of certificates to trust beside the system's.
    pub ca_file: Option<PathBuf>,
    /// Timeouts that differ from `[timeouts]`.
    pub timeouts: ProviderTimeouts,
    /// Whether to probe it when it falls silent. Turn off for a server that runs one generation at a time.
    pub detect_stalls: Option<bool>,
    /// A listed model that has had no success for this long is probed. By default an hour at hosted vendors that bill
    /// by the token, and never elsewhere, where a call may wake a GPU. Zero turns it off.
    #[serde(deserialize_with = "duration")]
    #[cfg_attr(feature = "cli", schemars(with = "String"))]
    pub standby_interval: Option<Duration>,
    /// Calls in any 60 seconds.
    pub rpm: Option<u64>,
    /// Tokens in any 60 seconds.
    pub tpm: Option<u64>,
    /// Prompt tokens in any 60 seconds.
    pub input_tpm: Option<u64>,
    /// Answer tokens in any 60 seconds.
    pub output_tpm: Option<u64>,
    /// Calls at once.
    pub max_concurrent: Option<u64>,
    /// Limits for single models, by the provider's name for them. Those above hold as well.
    pub limits: BTreeMap<String, Limits>,
    /// What a request does that meets one of these limits.
    pub on_limit: OnLimit,
    /// Dollars for each day in UTC.
    pub daily_budget_usd: Option<f64>,
    #[serde(skip)]
    pub(super) api_key: Option<KeySource>,
    #[serde(skip)]
    pub(super) authorizer: Option<Arc<dyn Authorize>>,
    #[serde(skip)]
    pub(super) custom: Option<Arc<dyn CustomProvider>>,
}

impl Default for ProviderConfig {
    fn default() -> Self {
        Self {
            name: String::new(),
            preset: None,
            base_url: String::new(),
            protocol: None,
            api_key_file: None,
            api_key_env: None,
            region: None,
            project: None,
            profile: None,
            instance_metadata: true,
            models: BTreeMap::new(),
            priority: None,
            weight: 1,
            last_resort: false,
            tries: 1,
            headers: BTreeMap::new(),
            set: BTreeMap::new(),
            drop: Vec::new(),
            same_as: BTreeMap::new(),
            proxy: None,
            ca_file: None,
            timeouts: ProviderTimeouts::default(),
            detect_stalls: None,
            standby_interval: None,
            rpm: None,
            tpm: None,
            input_tpm: None,
            output_tpm: None,
            max_concurrent: None,
            limits: BTreeMap::new(),
            on_limit: OnLimit::Spill,
            daily_budget_usd: None,
            api_key: None,
            authorizer: None,
            custom: None,
        }
    }
}

impl ProviderConfig {
    /// A provider without a key that takes any model name.
    pub fn new(name: impl Into<String>, base_url: impl Into<String>) -> Self {
        Self { name: name.into(), base_url: base_url.into(), ..Self::default() }
    }

    /// A known vendor, such as `"anthropic"`, under that name and with its usual URL and key variable.
    pub fn preset(preset: impl Into<String>) -> Self {
        Self { preset: Some(preset.into()), ..Self::default() }
    }

    /// A provider that is your own code. It takes any model name, unless it is given [models](Self::model).
    pub fn custom(name: impl Into<String>, provider: impl CustomProvider) -> Self {
        Self { custom: Some(Arc::new(provider)), ..Self::new(name, "http://in-process.invalid") }
    }

    /// Makes it a last resort: it is used only when all others are down, and then at once.
    pub fn last_resort(self) -> Self {
        Self { last_resort: true, ..self }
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
        Self { api_key: Some(KeySource::Fixed(key.into().into())), ..self }
    }

    /// Asks `current` for the key before every call, so that a short-lived token can rotate. It runs on the thread
    /// that makes the calls, so it should only read a value that something else keeps fresh.
    pub fn api_key_with(self, current: impl Fn() -> String + Send + Sync + 'static) -> Self {
        Self { api_key: Some(KeySource::Callback(Arc::new(current))), ..self }
    }

    /// Asks `hook` for the headers that authorise each call, in place of any key.
    pub fn authorize(self, hook: impl Authorize) -> Self {
        Self { authorizer: Some(Arc::new(hook)), ..self }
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
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        connect: Option<Duration> = None,
        /// One plain attempt.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        request: Option<Duration> = None,
        /// One streaming attempt, to its first content.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        first_token: Option<Duration> = None,
        /// Silence in a stream after its first content.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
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
        /// Prompt tokens in any 60 seconds.
        input_tpm: Option<u64> = None,
        /// Answer tokens in any 60 seconds.
        output_tpm: Option<u64> = None,
        /// Calls at once.
        max_concurrent: Option<u64> = None,
    }
}

/// What a request does that meets a provider's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum OnLimit {
    /// It goes to the next provider.
    Spill,
    /// It waits for this one.
    Wait,
}
