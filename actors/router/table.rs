//! The routing table: for each model name, the providers that serve it.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{
    actors::provider::ProviderHandle,
    api::{Options, checks},
    config::{ProviderSettings, RouteMap, Settings, TargetSettings},
    policy::Samples,
    store::lock,
    types::{Api, Attempt, Error, ErrorKind, one_line},
    upstream::Role,
    wire::Request,
};

/// Fewer answers than this say too little about a route's latency.
const MIN_LATENCY_SAMPLES: usize = 20;

pub(in crate::actors) struct Table {
    pub settings: Arc<Settings>,
    pub providers: Vec<Arc<ProviderHandle>>,
    routes: RouteMap<Arc<Route>>,
}

pub(in crate::actors) struct Route {
    pub targets: Vec<Target>,
    /// Times to first content, of plain requests and of streams. They are kept only for hedging.
    latencies: [Mutex<Samples<256>>; 2],
}

/// One model at one provider.
pub(in crate::actors) struct Target {
    pub provider: Arc<ProviderHandle>,
    /// The provider's index in the settings.
    pub provider_index: usize,
    pub rules: TargetSettings,
}

impl Target {
    pub fn settings(&self) -> &Arc<ProviderSettings> {
        self.provider.settings()
    }

    /// The provider's name for the model that a caller has `requested`.
    pub fn model_for<'a>(&'a self, requested: &'a Arc<str>) -> &'a Arc<str> {
        self.rules.model.as_ref().unwrap_or(requested)
    }
}

impl Route {
    /// The role of a target, which depends on the settings alone and never on health.
    pub fn role(&self, index: usize, api: Api) -> Role {
        let rank = |index: usize| (self.targets[index].rules.priority, index);
        let mut before = (0..self.targets.len()).filter(|other| rank(*other) < rank(index));
        let is_stand_in = before.clone().next().is_some();
        Role { is_stand_in, owns_unsealed: !before.any(|other| self.targets[other].settings().speaks(api)) }
    }

    /// Whether `attempt` went to one of this route's targets. After a reload, an earlier one may not have.
    pub fn includes(&self, attempt: &Attempt, requested: &Arc<str>) -> bool {
        let is_same = |target: &Target| {
            target.settings().name == attempt.provider && *target.model_for(requested) == attempt.model
        };
        self.targets.iter().any(is_same)
    }

    /// The options, with the check that `validate_output` calls for.
    pub fn with_own_checks(&self, mut options: Options, request: &Request) -> Result<Options, Error> {
        if self.targets.iter().any(|target| target.rules.validates_output) {
            options.checks.extend(checks::of_format(request)?);
        }
        Ok(options)
    }

    pub fn record_latency(&self, request: &Request, latency: Duration) {
        lock(&self.latencies[usize::from(request.is_stream)]).push(latency);
    }

    pub fn p90_latency(&self, request: &Request) -> Option<Duration> {
        lock(&self.latencies[usize::from(request.is_stream)]).percentile(90, MIN_LATENCY_SAMPLES)
    }
}

impl Table {
    pub fn new(settings: Arc<Settings>, providers: Vec<Arc<ProviderHandle>>) -> Self {
        let target = |rules: &TargetSettings| Target {
            provider: providers[rules.provider].clone(),
            provider_index: rules.provider,
            rules: rules.clone(),
        };
        let route = |targets: &Vec<TargetSettings>| {
            Arc::new(Route { targets: targets.iter().map(target).collect(), latencies: Default::default() })
        };
        Self { routes: settings.routes.map(route), settings, providers }
    }

    /// The names that a caller can send as they are, so not the patterns.
    pub fn route_names(&self) -> Vec<Arc<str>> {
        self.routes.exact_names().cloned().collect()
    }

    pub fn route(&self, model: &str) -> Result<&Arc<Route>, Error> {
        self.routes.get(model).ok_or_else(|| {
            let known: Vec<_> = self.routes.iter().map(|(name, _)| &**name).collect();
            let message = format!(
                "no provider serves the model `{}`; the routes are `{}`",
                one_line(model),
                one_line(&known.join("`, `"))
            );
            Error::new(ErrorKind::UnknownModel, message)
        })
    }

    /// The provider with this name, in any letter case.
    pub fn provider(&self, name: &str) -> Result<&Arc<ProviderHandle>, Error> {
        let found = self.providers.iter().find(|provider| provider.settings().name.eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| Error::invalid(format!("there is no provider named `{}`", one_line(name))))
    }
}
