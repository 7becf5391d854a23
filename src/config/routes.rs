//! All routes once they are checked: those of `[[route]]` tables, and those that providers' `models` stand for.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;

use super::{
    Config, ConfigError, ProviderSettings, RouteConfig, TargetConfig,
    error::suggestion,
    settings::{positive, require},
};

/// Something for each route, found by a caller's model name.
#[derive(Debug)]
pub(crate) struct RouteMap<T> {
    exact: BTreeMap<Arc<str>, T>,
    /// The most specific first.
    patterns: Vec<(Arc<str>, T)>,
}

impl<T> RouteMap<T> {
    pub fn get(&self, name: &str) -> Option<&T> {
        let by_pattern = || self.patterns.iter().find(|(pattern, _)| matches(pattern, name)).map(|(_, route)| route);
        self.exact.get(name).or_else(by_pattern)
    }

    pub fn exact_names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.exact.keys()
    }

    /// Every route with its name or pattern.
    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &T)> {
        self.exact.iter().chain(self.patterns.iter().map(|(pattern, route)| (pattern, route)))
    }

    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> RouteMap<U> {
        RouteMap {
            exact: self.exact.iter().map(|(name, route)| (name.clone(), convert(route))).collect(),
            patterns: self.patterns.iter().map(|(pattern, route)| (pattern.clone(), convert(route))).collect(),
        }
    }
}

/// Whether `name` fits `pattern`, in which `*` stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let first = parts.next().unwrap_or_default();
    let last = parts.next_back().unwrap_or_default();
    let middle = name.strip_circumfix(first, last);
    middle.and_then(|middle| parts.try_fold(middle, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

/// One model at one provider.
#[derive(Clone, Debug)]
pub(crate) struct TargetSettings {
    /// The provider's index in the settings.
    pub provider: usize,
    /// `None` where the caller's name passes unchanged.
    pub model: Option<Arc<str>>,
    /// Lower goes first.
    pub priority: u64,
    pub weight: u32,
    /// `None` if the target has neither `set` nor `drop`.
    pub fields: Option<Arc<FieldChanges>>,
    pub max_output_tokens: Option<u64>,
    pub is_last_resort: bool,
    /// Its route has `validate_output`.
    pub validates_output: bool,
}

/// A last resort comes after every other target, whatever its priority.
fn rank(priority: u32, is_last_resort: bool) -> u64 {
    u64::from(is_last_resort) << 32 | u64::from(priority)
}

/// A `set` and a `drop`.
#[derive(Debug)]
pub(crate) struct FieldChanges {
    pub set: Vec<(String, Bytes)>,
    pub drop: Vec<String>,
}

impl FieldChanges {
    pub(super) fn new(set: &BTreeMap<String, serde_json::Value>, drop: &[String]) -> Result<Self, ConfigError> {
        let is_free = |name: &String| !matches!(name.trim(), "model" | "stream" | "messages");
        require(set.keys().all(is_free), "set", "free of `model`, `stream` and `messages`")?;
        require(drop.iter().all(is_free), "drop", "free of `model`, `stream` and `messages`")?;
        Ok(Self {
            set: set.iter().map(|(name, value)| (name.trim().into(), value.to_string().into())).collect(),
            drop: drop.iter().map(|name| name.trim().into()).collect(),
        })
    }
}

/// The models that a provider may be asked for.
#[derive(Debug)]
pub(crate) struct Models {
    /// Those that the settings name.
    pub listed: BTreeSet<Arc<str>>,
    /// Callers' own names reach it too.
    pub takes_unlisted: bool,
}

impl Models {
    pub(super) fn of(provider: &str, short_form: &BTreeMap<String, String>, config: &Config) -> Self {
        let named: Vec<_> = targets_at(provider, config).map(|(route, target)| model_of(route, target)).collect();
        let own = short_form.values().map(|model| model.trim());
        Self {
            listed: own.chain(named.iter().flatten().copied()).map(Arc::from).collect(),
            takes_unlisted: named.contains(&None) || (named.is_empty() && short_form.is_empty()),
        }
    }
}

fn targets_at<'a>(provider: &'a str, config: &'a Config) -> impl Iterator<Item = (&'a RouteConfig, &'a TargetConfig)> {
    let all = config.routes.iter().flat_map(|route| route.targets.iter().map(move |target| (route, target)));
    all.filter(move |(_, target)| target.provider.trim().eq_ignore_ascii_case(provider))
}

fn model_of<'a>(route: &'a RouteConfig, target: &'a TargetConfig) -> Option<&'a str> {
    let own_name = (!route.name.contains('*')).then_some(&*route.name);
    target.model.as_deref().or(own_name).map(str::trim)
}

pub(super) fn check(
    config: &Config,
    providers: &[Arc<ProviderSettings>],
) -> Result<RouteMap<Vec<TargetSettings>>, ConfigError> {
    let mut routes = from_short_form(config, providers);
    for (index, route) in config.routes.iter().enumerate() {
        add(route, providers, &mut routes).map_err(|error| error.under(&format!("route.{index}")))?;
    }
    routes.patterns.sort_by_key(|(pattern, _)| Reverse(pattern.len() - pattern.matches('*').count()));
    Ok(routes)
}

/// A provider with no `models`, which no `[[route]]` names, joins each of these routes and takes every other name.
fn from_short_form(config: &Config, providers: &[Arc<ProviderSettings>]) -> RouteMap<Vec<TargetSettings>> {
    let target = |index: usize, model: Option<&str>| TargetSettings {
        provider: index,
        model: model.map(Arc::from),
        priority: rank(providers[index].priority, providers[index].is_last_resort),
        weight: providers[index].weight,
        fields: None,
        max_output_tokens: None,
        is_last_resort: providers[index].is_last_resort,
        validates_output: false,
    };
    let takes_any = |index: &usize| {
        config.providers[*index].models.is_empty() && targets_at(&providers[*index].name, config).next().is_none()
    };
    let for_any: Vec<_> = (0..providers.len()).filter(takes_any).map(|index| target(index, None)).collect();
    let mut exact = BTreeMap::<Arc<str>, Vec<TargetSettings>>::new();
    for (index, provider) in config.providers.iter().enumerate() {
        for (name, model) in &provider.models {
            exact.entry(name.trim().into()).or_insert_with(|| for_any.clone()).push(target(index, Some(model.trim())));
        }
    }
    for targets in exact.values_mut() {
        targets.sort_by_key(|target| target.provider);
    }
    let patterns = if for_any.is_empty() { Vec::new() } else { vec![("*".into(), for_any)] };
    RouteMap { exact, patterns }
}

fn add(
    route: &RouteConfig,
    providers: &[Arc<ProviderSettings>],
    routes: &mut RouteMap<Vec<TargetSettings>>,
) -> Result<(), ConfigError> {
    let name = route.name.trim();
    require(!name.is_empty(), "name", "a model name or a pattern")?;
    require(
        !route.validate_output || cfg!(feature = "jsonschema"),
        "validate_output",
        "off without the feature `jsonschema`",
    )?;
    if route.targets.is_empty() {
        let fix = r#"add a line like `targets = [{ provider = "openai", model = "gpt-6-luna" }]`"#;
        return Err(ConfigError::new("targets", format!("the route `{name}` has no target")).fix(fix));
    }
    if routes.exact.contains_key(name) || routes.patterns.iter().any(|(pattern, _)| **pattern == *name) {
        let fix = match name {
            "*" => "keep one such route, and give every provider `models` or a route",
            _ => "put all its targets in one `[[route]]`, and take it out of any provider's `models`",
        };
        return Err(ConfigError::new("name", format!("there are two routes named `{name}`")).fix(fix));
    }
    let checked = |index| target(route, index, providers).map_err(|error| error.under(&format!("targets.{index}")));
    let targets = (0..route.targets.len()).map(checked).collect::<Result<_, _>>()?;
    if name.contains('*') {
        routes.patterns.push((name.into(), targets));
    } else {
        routes.exact.insert(name.into(), targets);
    }
    Ok(())
}

fn target(
    route: &RouteConfig,
    index: usize,
    providers: &[Arc<ProviderSettings>],
) -> Result<TargetSettings, ConfigError> {
    let target = &route.targets[index];
    let name = target.provider.trim();
    let provider = providers.iter().position(|provider| provider.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
        let known = providers.iter().map(|provider| &*provider.name).collect();
        ConfigError::new("provider", format!("there is no provider named `{name}`")).fix(suggestion(name, known))
    })?;
    let model = model_of(route, target);
    require(
        model.is_none_or(|model| !model.is_empty() && !model.contains('*')),
        "model",
        "one model's name, or left out",
    )?;
    positive("weight", target.weight.map(u64::from))?;
    positive("max_output_tokens", target.max_output_tokens)?;
    let is_last_resort = target.last_resort.unwrap_or(providers[provider].is_last_resort);
    let fields = FieldChanges::new(&target.set, &target.drop)?;
    Ok(TargetSettings {
        provider,
        model: model.map(Arc::from),
        priority: rank(target.priority.unwrap_or(index as u32 + 1), is_last_resort),
        is_last_resort,
        validates_output: route.validate_output,
        weight: target.weight.unwrap_or(providers[provider].weight),
        fields: (!fields.set.is_empty() || !fields.drop.is_empty()).then(|| fields.into()),
        max_output_tokens: target.max_output_tokens,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, name, expected) in [
            ("*", "", true),
            ("claude-*", "claude-opus", true),
            ("claude-*", "my-claude-opus", false),
            ("*-mini", "gpt-mini", true),
            ("a*b*c", "a-b-b-c", true),
            ("a*b*c", "a-c", false),
            ("ab*ba", "aba", false),
        ] {
            assert_eq!(matches(pattern, name), expected, "{pattern} {name}");
        }
    }
}
