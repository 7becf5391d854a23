//! Remembers for each model the repairs that got a request accepted, so that later requests skip the refusal.

use std::{
    collections::HashMap,
    sync::{Arc, PoisonError, RwLock},
    time::{Duration, Instant},
};

use crate::types::Repair;

/// Providers gain endpoints and raise limits, so a repair is forgotten and, if still needed, found again.
const TTL: Duration = Duration::from_hours(1);
const MAX_MODELS: usize = 1024;
const MAX_PER_MODEL: usize = 32;

type Learned = Vec<(Repair, Instant)>;

#[derive(Default)]
pub(crate) struct KnownRepairs(RwLock<HashMap<Arc<str>, Learned>>);

impl KnownRepairs {
    pub fn of(&self, model: &str, now: Instant) -> Vec<Repair> {
        let models = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let known = models.get(model).into_iter().flatten();
        known.filter(|(_, learned)| now < *learned + TTL).map(|(repair, _)| repair.clone()).collect()
    }

    pub fn remember(&self, model: &Arc<str>, repairs: &[Repair], now: Instant) {
        for repair in repairs.iter().filter(|repair| repair.is_lasting()) {
            let mut models = self.0.write().unwrap_or_else(PoisonError::into_inner);
            if models.len() >= MAX_MODELS && !models.contains_key(model) {
                models.clear();
            }
            let known = models.entry(model.clone()).or_default();
            known.retain(|(other, _)| other != repair);
            known.drain(..known.len().saturating_sub(MAX_PER_MODEL - 1));
            known.push((repair.clone(), now));
        }
    }
}
