//! What is wrong with a provider, for the records of outages and for the log.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use super::{ProviderState, admission_control::AdmissionControl, model::ModelState};
use crate::types::BreakerState;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Severity {
    /// Its last attempts failed, and it still gets traffic.
    Failing,
    Throttling,
    /// Its breaker is open, or it is so slow that requests avoid it.
    Down,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Impairment {
    /// `None` if several models share it.
    pub model: Option<Arc<str>>,
    /// It is the account's, and not one model's.
    pub is_of_account: bool,
    pub severity: Severity,
    /// In our own words.
    pub cause: Arc<str>,
}

impl AdmissionControl {
    fn impairment(&self, now: Instant) -> Option<(Severity, Arc<str>)> {
        if self.breaker.state() == BreakerState::Open {
            Some((Severity::Down, self.last_problem.clone()))
        } else if self.cooldown.is_throttled(now) {
            Some((Severity::Throttling, "it is throttling".into()))
        } else {
            let is_failing = self.breaker.state() == BreakerState::Closed && self.breaker.streak() > 0;
            (is_failing && self.breaker.degraded_until(now).is_some())
                .then(|| (Severity::Failing, self.last_problem.clone()))
        }
    }
}

impl<W, R> ModelState<W, R> {
    fn impairment(&self, now: Instant) -> Option<(Severity, Arc<str>)> {
        let slowness = self.hangs.slowness().map(|slowness| (Severity::Down, slowness.into()));
        slowness.into_iter().chain(self.control.impairment(now)).max_by_key(|(severity, _)| *severity)
    }
}

impl<W, R> ProviderState<W, R> {
    /// An impairment of the whole account stands for those of its models.
    pub fn impairments(&self, now: Instant) -> Vec<Impairment> {
        let unreachable =
            self.ping_problem.clone().filter(|_| self.is_unreachable()).map(|cause| (Severity::Down, cause));
        let of_account = self.control.impairment(now).or(unreachable).map(|(severity, cause)| {
            let only_model = self.models.keys().next().filter(|_| self.models.len() == 1);
            Impairment { model: only_model.cloned(), is_of_account: true, severity, cause }
        });
        let of_models = self.models.iter().filter_map(|(name, model)| {
            let (severity, cause) = model.impairment(now)?;
            Some(Impairment { model: Some(name.clone()), is_of_account: false, severity, cause })
        });
        let worse = of_models.filter(|own| of_account.as_ref().is_none_or(|shared| own.severity > shared.severity));
        let worse: Vec<_> = worse.collect();
        worse.into_iter().chain(of_account).collect()
    }

    /// The models whose own breaker or whose account's is not closed, each with the cause.
    pub fn open_breakers(&self) -> BTreeMap<Arc<str>, Arc<str>> {
        let is_open = |control: &&AdmissionControl| control.breaker.state() != BreakerState::Closed;
        let cause = |model: &ModelState<W, R>| {
            Some([&self.control, &model.control].into_iter().find(is_open)?.last_problem.clone())
        };
        self.models.iter().filter_map(|(name, model)| Some((name.clone(), cause(model)?))).collect()
    }

    pub fn model_names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.models.keys()
    }
}
