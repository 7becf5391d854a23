//! Which provider holds which stored thing, for the ids that were seen last.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex},
};

use super::lock;

/// At least this many ids are remembered, and at most twice as many.
const GENERATION: usize = 50_000;

/// Ids are kept as keyed hashes, so that each takes a few bytes however long it is.
#[derive(Debug, Default)]
pub(crate) struct StickyMap {
    hasher: RandomState,
    /// The newer generation, and the older.
    generations: Mutex<[HashMap<u64, Arc<str>>; 2]>,
}

impl StickyMap {
    pub fn insert(&self, id: &str, holder: Arc<str>) {
        let [newer, older] = &mut *lock(&self.generations);
        if newer.len() == GENERATION {
            older.clear();
            std::mem::swap(newer, older);
        }
        newer.insert(self.hasher.hash_one(id), holder);
    }

    /// Asking for an id makes it recent again.
    pub fn get(&self, id: &str) -> Option<Arc<str>> {
        let key = self.hasher.hash_one(id);
        let holder = lock(&self.generations).iter().find_map(|generation| generation.get(&key).cloned())?;
        self.insert(id, holder.clone());
        Some(holder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_in_use_outlast_any_number_of_others() {
        let map = StickyMap::default();
        let holder = Arc::<str>::from("a");
        ["used", "unused"].iter().for_each(|id| map.insert(id, holder.clone()));
        for round in 0..3 {
            (1..GENERATION).for_each(|n| map.insert(&format!("{round} {n}"), holder.clone()));
            assert_eq!(map.get("used").as_deref(), Some("a"));
        }
        assert!(map.get("unused").is_none() && Arc::strong_count(&holder) <= 2 * GENERATION + 1);
    }
}
