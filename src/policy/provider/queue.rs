//! The requests that wait for one model.

use std::collections::BTreeMap;

use super::{Tokens, limiter::Load};
use crate::policy::{AdmissionRequest, QueuePosition};

/// Waiters in order of class, then arrival. `W` is the way to answer one.
#[derive(Debug)]
pub(super) struct Queue<W> {
    waiters: BTreeMap<QueuePosition, (AdmissionRequest, Load, W)>,
    /// Sums by class, so that a prediction costs the same however many wait.
    loads: [Load; QueuePosition::CLASSES],
}

impl<W> Queue<W> {
    pub fn new() -> Self {
        Self { waiters: BTreeMap::new(), loads: Default::default() }
    }

    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn head(&self) -> Option<&AdmissionRequest> {
        self.waiters.first_key_value().map(|(_, (request, ..))| request)
    }

    /// The last waiter, and what goes before it.
    pub fn tail(&self) -> Option<(&AdmissionRequest, Load)> {
        let (_, (request, own, _)) = self.waiters.last_key_value()?;
        Some((request, self.loads.iter().fold(Load::default(), |a, b| a + *b) - *own))
    }

    /// The load ahead of `position`. For a request that rejoins the middle of its class, this is the worst case.
    pub fn ahead_of(&self, position: QueuePosition) -> Load {
        match self.head() {
            Some(head) if head.position < position => {
                self.loads[..=position.class].iter().fold(Load::default(), |a, b| a + *b)
            }
            _ => Load::default(),
        }
    }

    pub fn push(&mut self, request: AdmissionRequest, tokens: Tokens, waiter: W) {
        let position = request.position;
        let load = Load { calls: 1, tokens };
        self.remove(position);
        self.loads[position.class] = self.loads[position.class] + load;
        self.waiters.insert(position, (request, load, waiter));
    }

    pub fn remove(&mut self, position: QueuePosition) -> Option<(AdmissionRequest, W)> {
        let (request, load, waiter) = self.waiters.remove(&position)?;
        self.loads[position.class] = self.loads[position.class] - load;
        Some((request, waiter))
    }
}
