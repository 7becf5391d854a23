//! The cache of whole answers, which are served in place of an attempt or of an error.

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
pub(crate) struct CacheKey([u8; 32]);

impl CacheKey {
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

    /// Its first 128 bits as text.
    #[cfg(feature = "redis")]
    pub fn to_hex(self) -> String {
        self.0[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// A plain reply, or all the events of a stream.
#[derive(Debug)]
pub(crate) struct CachedResponse {
    pub body: Bytes,
    /// The attempt that gave it.
    pub origin: Attempt,
    pub stored_at: Instant,
}

/// How a leader ended. `None` if its caller left, in which case a follower becomes the leader.
type SharedResult = Option<Result<Arc<CachedResponse>, Error>>;

#[derive(Debug)]
pub(crate) struct Cache {
    rules: config::Cache,
    responses: moka::sync::Cache<CacheKey, Arc<CachedResponse>>,
    in_flight: Mutex<HashMap<CacheKey, watch::Sender<SharedResult>>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CacheMode {
    Read,
    /// The request is always sent, and its answer is stored.
    Refresh,
}

pub(crate) enum Lookup {
    Fresh(Arc<CachedResponse>),
    /// The same request is in flight.
    Follow(watch::Receiver<SharedResult>),
    Lead(Leader),
}

impl Cache {
    pub fn new(rules: config::Cache) -> Self {
        let responses = moka::sync::Cache::builder()
            .max_capacity(rules.max_size as u64)
            .weigher(|_, response: &Arc<CachedResponse>| {
                u32::try_from(response.body.len() + OVERHEAD).unwrap_or(u32::MAX)
            })
            .time_to_live(rules.stale_for.max(rules.fresh_for))
            .eviction_policy(EvictionPolicy::lru())
            .build();
        Self { rules, responses, in_flight: Mutex::default() }
    }

    /// Finds a fresh response that `is_usable`, or else the leader to follow, or else makes the request the leader.
    pub fn look_up(
        self: &Arc<Self>,
        key: CacheKey,
        mode: CacheMode,
        is_usable: impl Fn(&CachedResponse) -> bool,
        now: Instant,
    ) -> Lookup {
        let lead = |followers| Lookup::Lead(Leader { cache: self.clone(), key, mode, followers });
        if mode == CacheMode::Refresh || self.rules.fresh_for.is_zero() {
            return lead(None);
        }
        // A leader stores its response before it leaves this table, so under the lock one of the two is seen.
        let mut in_flight = lock(&self.in_flight);
        let fresh = self.responses.get(&key).filter(|response| now < response.stored_at + self.rules.fresh_for);
        if let Some(response) = fresh.filter(|response| is_usable(response)) {
            return Lookup::Fresh(response);
        }
        match in_flight.get(&key) {
            Some(leader) => Lookup::Follow(leader.subscribe()),
            None => lead(Some(in_flight.entry(key).or_default().clone())),
        }
    }
}

/// The single-flight leader: the one of several equal requests that is sent. It shares its result with the others.
#[derive(Debug)]
pub(crate) struct Leader {
    cache: Arc<Cache>,
    key: CacheKey,
    mode: CacheMode,
    followers: Option<watch::Sender<SharedResult>>,
}

impl Leader {
    /// A stale response that may stand in for a wait or an error.
    pub fn stale(&self, now: Instant) -> Option<Arc<CachedResponse>> {
        let response = (self.mode == CacheMode::Read).then(|| self.cache.responses.get(&self.key)).flatten();
        response.filter(|response| now < response.stored_at + self.cache.rules.stale_for)
    }

    pub fn has_followers(&self) -> bool {
        self.followers.as_ref().is_some_and(|followers| followers.receiver_count() > 0)
    }

    /// Ends once it has no followers.
    pub fn no_followers(&self) -> impl Future<Output = ()> + use<> {
        let followers = self.followers.clone();
        async move {
            if let Some(followers) = followers {
                followers.closed().await;
            }
        }
    }

    pub fn store(self, body: &[u8], origin: Attempt, now: Instant) {
        // Copied, or a small answer would pin the large buffer that it was read into.
        let response = Arc::new(CachedResponse { body: Bytes::copy_from_slice(body), origin, stored_at: now });
        self.cache.responses.insert(self.key, response.clone());
        self.share(Ok(response));
    }

    pub fn share(self, result: Result<Arc<CachedResponse>, Error>) {
        if let Some(followers) = &self.followers {
            followers.send_replace(Some(result));
        }
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        if self.followers.is_some() {
            lock(&self.cache.in_flight).remove(&self.key);
        }
    }
}
