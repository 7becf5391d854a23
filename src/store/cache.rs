//! Whole answers, kept to stand in for a call or for an error.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Instant,
};

use aws_lc_rs::digest;
use bytes::Bytes;
use moka::policy::EvictionPolicy;
use tokio::sync::watch;

use super::lock;
use crate::{
    config,
    types::{Attempt, Error},
};

/// What an entry costs beside its body.
const OVERHEAD: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key([u8; 32]);

impl Key {
    /// Lengths are hashed too, so that no two lists of parts give the same bytes.
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut digest = digest::Context::new(&digest::SHA256);
        for part in parts {
            digest.update(&(part.len() as u64).to_le_bytes());
            digest.update(part);
        }
        let mut key = [0; 32];
        key.copy_from_slice(digest.finish().as_ref());
        Self(key)
    }

    /// Half of it as text, which is still beyond guessing.
    #[cfg(feature = "redis")]
    pub fn to_hex(self) -> String {
        self.0[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// A plain reply, or all the events of a stream.
#[derive(Debug)]
pub(crate) struct Copy {
    pub body: Bytes,
    /// The call that gave it.
    pub origin: Attempt,
    pub kept_at: Instant,
}

/// How a shared call ended. Without a value its leader left, and a follower takes its place.
type Outcome = Option<Result<Arc<Copy>, Error>>;

#[derive(Debug)]
pub(crate) struct Cache {
    rules: config::Cache,
    copies: moka::sync::Cache<Key, Arc<Copy>>,
    in_flight: Mutex<HashMap<Key, watch::Sender<Outcome>>>,
}

pub(crate) enum Lookup {
    Fresh(Arc<Copy>),
    /// The same request is in flight.
    Follow(watch::Receiver<Outcome>),
    Lead(Lead),
}

impl Cache {
    pub fn new(rules: config::Cache) -> Self {
        let copies = moka::sync::Cache::builder()
            .max_capacity(rules.max_size as u64)
            .weigher(|_, copy: &Arc<Copy>| u32::try_from(copy.body.len() + OVERHEAD).unwrap_or(u32::MAX))
            .time_to_live(rules.stale_for.max(rules.fresh_for))
            .eviction_policy(EvictionPolicy::lru())
            .build();
        Self { rules, copies, in_flight: Mutex::default() }
    }

    /// With `may_read` off the request makes its own call, whose answer is still kept.
    pub fn look_up(self: &Arc<Self>, key: Key, may_read: bool, now: Instant) -> Lookup {
        let lead = |followers| Lookup::Lead(Lead { cache: self.clone(), key, may_read, followers });
        if !may_read || self.rules.fresh_for.is_zero() {
            return lead(None);
        }
        // A leader keeps its copy before it leaves this table, so under the lock one of the two is seen.
        let mut in_flight = lock(&self.in_flight);
        if let Some(copy) = self.copies.get(&key).filter(|copy| now < copy.kept_at + self.rules.fresh_for) {
            return Lookup::Fresh(copy);
        }
        match in_flight.get(&key) {
            Some(leader) => Lookup::Follow(leader.subscribe()),
            None => lead(Some(in_flight.entry(key).or_default().clone())),
        }
    }
}

/// A request's duty to make the call, and to tell the cache and any followers how it ended.
#[derive(Debug)]
pub(crate) struct Lead {
    cache: Arc<Cache>,
    key: Key,
    may_read: bool,
    followers: Option<watch::Sender<Outcome>>,
}

impl Lead {
    /// A copy that may stand in for a wait or an error.
    pub fn stale(&self, now: Instant) -> Option<Arc<Copy>> {
        let copy = self.may_read.then(|| self.cache.copies.get(&self.key)).flatten();
        copy.filter(|copy| now < copy.kept_at + self.cache.rules.stale_for)
    }

    pub fn has_followers(&self) -> bool {
        self.followers.as_ref().is_some_and(|followers| followers.receiver_count() > 0)
    }

    /// Ends once nobody follows.
    pub fn deserted(&self) -> impl Future<Output = ()> + use<> {
        let followers = self.followers.clone();
        async move {
            if let Some(followers) = followers {
                followers.closed().await;
            }
        }
    }

    pub fn keep(self, body: &[u8], origin: Attempt, now: Instant) {
        // Copied, or a small answer would pin the large buffer that it was read into.
        let copy = Arc::new(Copy { body: Bytes::copy_from_slice(body), origin, kept_at: now });
        self.cache.copies.insert(self.key, copy.clone());
        self.tell(Ok(copy));
    }

    pub fn tell(self, outcome: Result<Arc<Copy>, Error>) {
        if let Some(followers) = &self.followers {
            followers.send_replace(Some(outcome));
        }
    }
}

impl Drop for Lead {
    fn drop(&mut self) {
        if self.followers.is_some() {
            lock(&self.cache.in_flight).remove(&self.key);
        }
    }
}
