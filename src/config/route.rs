//! One `[[route]]` table.

use std::collections::BTreeMap;

use serde::Deserialize;

/// A model name that callers use, and the models that serve it.
///
/// ```
/// use understudy::config::{Config, ProviderConfig, RouteConfig, TargetConfig};
///
/// let route = RouteConfig::new("qwen-*")
///     .target(TargetConfig::new("local"))
///     .target(TargetConfig::new("local").model("qwen-4b"));
/// Config::new().provider(ProviderConfig::new("local", "http://127.0.0.1:8081/v1")).route(route).validate()?;
/// # Ok::<(), understudy::ConfigError>(())
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RouteConfig {
    /// The name, or a pattern in which `*` stands for any text. An exact name wins, and then the longest pattern.
    pub name: String,
    /// The models to try, best first unless they have a `priority`.
    pub targets: Vec<TargetConfig>,
    /// Whether an answer that does not fit its request's JSON schema is a failure. It needs the feature `jsonschema`.
    pub validate_output: bool,
}

impl RouteConfig {
    /// A route with no target yet.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Adds a target after the others.
    pub fn target(mut self, target: TargetConfig) -> Self {
        self.targets.push(target);
        self
    }
}

/// One model at one provider, as a part of a route.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TargetConfig {
    /// The provider's `name`.
    pub provider: String,
    /// The provider's own name for the model; by default the name that the caller sent.
    pub model: Option<String>,
    /// Lower goes first; by default its place in the list, from 1.
    pub priority: Option<u32>,
    /// Its share among targets of the same priority; by default its provider's `weight`.
    pub weight: Option<u32>,
    /// Top-level fields to put in every request, after its provider's `set` and `drop`.
    pub set: BTreeMap<String, serde_json::Value>,
    /// Top-level fields to take out of every request.
    pub drop: Vec<String>,
    /// A request's output cap is lowered to this.
    pub max_output_tokens: Option<u64>,
    /// It is used only when all other targets are down, and then at once; by default as its provider says.
    pub last_resort: Option<bool>,
}

impl TargetConfig {
    /// A target that gets the name which the caller sent.
    pub fn new(provider: impl Into<String>) -> Self {
        Self { provider: provider.into(), ..Self::default() }
    }

    /// Uses the model that the provider calls `model`.
    pub fn model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// Makes it a last resort: it is used only when all other targets are down, and then at once.
    pub fn last_resort(self) -> Self {
        Self { last_resort: Some(true), ..self }
    }

    /// Changes any other setting without leaving the expression.
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }
}
