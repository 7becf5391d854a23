//! The routing table: for each model name, the providers that serve it.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{
    actors::provider::ProviderHandle,
    api::{Options, checks},
    config::{ProviderSettings, RouteMap, Settings, TargetSettings},
    policy::Samples,
    store::lock,
    telemetry::PassedOver,
    types::{Api, Attempt, Error, ErrorKind, one_line},
    upstream::{Connector, Role},
    wire::Request,
};

/// Fewer answers than this say too little about a route's latency.
const MIN_LATENCY_SAMPLES: usize = 20;

pub(in crate::actors) struct Table {
    pub settings: Arc<Settings>,
    pub providers: Vec<Arc<ProviderHandle>>,
    /// For `[alerts]`.
    pub webhook: Option<Arc<Connector>>,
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
        self.priority_of(attempt, requested).is_some()
    }

    fn priority_of(&self, attempt: &Attempt, requested: &Arc<str>) -> Option<u64> {
        let is_same = |target: &&Target| {
            target.settings().name == attempt.provider && *target.model_for(requested) == attempt.model
        };
        self.targets.iter().find(is_same).map(|target| target.rules.priority)
    }

    /// Whether `attempt` went to a target that comes after another.
    pub fn is_backup(&self, attempt: &Attempt, requested: &Arc<str>) -> bool {
        self.priority_of(attempt, requested) > self.targets.iter().map(|target| target.rules.priority).min()
    }

    /// The other targets that come before the one which gave `answer`, or are its equals. Without an answer, all.
    /// Those with an index in `ruled_out` do not count.
    pub fn passed_over<'a>(
        &'a self,
        answer: Option<&Attempt>,
        requested: &'a Arc<str>,
        ruled_out: &BTreeSet<usize>,
    ) -> Vec<PassedOver<'a>> {
        let priority = answer.and_then(|answer| self.priority_of(answer, requested));
        let allowed = self.targets.iter().enumerate().filter(|(index, _)| !ruled_out.contains(index));
        let ahead = allowed
            .map(|(_, target)| target)
            .filter(|target| priority.is_none_or(|priority| target.rules.priority <= priority));
        let all = ahead.map(|target| PassedOver {
            provider: &target.settings().name,
            model: target.model_for(requested),
            is_equal: Some(target.rules.priority) == priority,
        });
        all.filter(|target| {
            answer.is_none_or(|answer| *answer.provider != *target.provider || answer.model != *target.model)
        })
        .collect()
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
    pub fn new(settings: Arc<Settings>, providers: Vec<Arc<ProviderHandle>>, webhook: Option<Connector>) -> Self {
        let target = |rules: &TargetSettings| Target {
            provider: providers[rules.provider].clone(),
            provider_index: rules.provider,
            rules: rules.clone(),
        };
        let route = |targets: &Vec<TargetSettings>| {
            Arc::new(Route { targets: targets.iter().map(target).collect(), latencies: Default::default() })
        };
        Self { routes: settings.routes.map(route), settings, providers, webhook: webhook.map(Arc::new) }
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
