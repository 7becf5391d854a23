//! The routing table: for each model name, the providers that serve it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use super::provider::Handle;
use crate::{
    config::Settings,
    policy::Recent,
    types::{Api, Error, ErrorKind, one_line},
    upstream::Role,
};

pub(crate) struct Table {
    pub settings: Arc<Settings>,
    pub(super) providers: Vec<Arc<Handle>>,
    routes: BTreeMap<Arc<str>, Arc<Route>>,
    /// For names that no `models` table lists.
    others: Arc<Route>,
}

pub(crate) struct Route {
    pub(super) targets: Vec<Target>,
    /// Times to first content, of plain calls and of streams. Kept only for `[hedge] after = "auto"`.
    pub first_content: [Mutex<Recent<256>>; 2],
}

pub(super) struct Target {
    pub provider: Arc<Handle>,
    /// The provider's place in the table.
    pub slot: usize,
    /// `None` where the caller's name passes unchanged.
    pub model: Option<Arc<str>>,
}

impl Route {
    /// The role of a target, which depends on the settings alone and never on health.
    pub fn role(&self, index: usize, api: Api) -> Role {
        let endpoint = |index: usize| self.targets[index].provider.endpoint();
        let rank = |index: usize| (endpoint(index).priority, index);
        let mut before = (0..self.targets.len()).filter(|other| rank(*other) < rank(index));
        let is_stand_in = before.clone().next().is_some();
        Role { is_stand_in, owns_unsealed: !before.any(|other| endpoint(other).speaks(api)) }
    }
}

impl Table {
    pub(super) fn new(settings: Arc<Settings>, providers: Vec<Arc<Handle>>) -> Self {
        let route = |name: Option<&str>| {
            let target = |(slot, provider): (usize, &Arc<Handle>)| {
                let models = &provider.endpoint().models;
                let model = name.and_then(|name| models.get(name)).cloned();
                (model.is_some() || models.is_empty()).then(|| Target { provider: provider.clone(), slot, model })
            };
            Arc::new(Route {
                targets: providers.iter().enumerate().filter_map(target).collect(),
                first_content: Default::default(),
            })
        };
        let mut routes = BTreeMap::new();
        for name in providers.iter().flat_map(|provider| provider.endpoint().models.keys()) {
            routes.entry(name.clone()).or_insert_with(|| route(Some(name)));
        }
        Self { others: route(None), routes, settings, providers }
    }

    pub(super) fn names(&self) -> Vec<Arc<str>> {
        self.routes.keys().cloned().collect()
    }

    pub(crate) fn route(&self, model: &str) -> Result<&Arc<Route>, Error> {
        self.routes.get(model).or(Some(&self.others).filter(|others| !others.targets.is_empty())).ok_or_else(|| {
            let (model, known) = (one_line(model), one_line(&self.names().join("`, `")));
            Error::new(
                ErrorKind::UnknownModel,
                format!("no provider serves the model `{model}`; the routes are `{known}`"),
            )
        })
    }
}
