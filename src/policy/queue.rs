//! The requests that wait for one model.

use std::collections::BTreeMap;

use super::{Ask, Place, limiter::Load};

/// Waiters in order of class, then arrival. `W` is the way to answer one.
#[derive(Debug)]
pub(super) struct Queue<W> {
    waiters: BTreeMap<Place, (Ask, Load, W)>,
    /// Sums by class, so that a prediction costs the same however many wait.
    loads: [Load; Place::CLASSES],
}

impl<W> Queue<W> {
    pub fn new() -> Self {
        Self { waiters: BTreeMap::new(), loads: Default::default() }
    }

    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn head(&self) -> Option<&Ask> {
        self.waiters.first_key_value().map(|(_, (ask, ..))| ask)
    }

    /// The last waiter, and what goes before it.
    pub fn tail(&self) -> Option<(&Ask, Load)> {
        let (_, (ask, own, _)) = self.waiters.last_key_value()?;
        Some((ask, self.loads.iter().fold(Load::default(), |a, b| a + *b) - *own))
    }

    /// What goes before `place`. One who rejoins the middle of its class is told the worst case.
    pub fn ahead_of(&self, place: Place) -> Load {
        match self.head() {
            Some(head) if head.place < place => self.loads[..=place.class].iter().fold(Load::default(), |a, b| a + *b),
            _ => Load::default(),
        }
    }

    pub fn push(&mut self, ask: Ask, tokens: u64, waiter: W) {
        let (place, load) = (ask.place, Load { calls: 1, tokens });
        self.remove(place);
        self.loads[place.class] = self.loads[place.class] + load;
        self.waiters.insert(place, (ask, load, waiter));
    }

    pub fn remove(&mut self, place: Place) -> Option<(Ask, W)> {
        let (ask, load, waiter) = self.waiters.remove(&place)?;
        self.loads[place.class] = self.loads[place.class] - load;
        Some((ask, waiter))
    }
}
