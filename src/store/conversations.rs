//! Copies of stored Responses conversations, so that any provider can carry one on when its holder is down.
//!
//! Each response is one entry that names the one before it, so a conversation takes no more room than its text. Each
//! output item's id is a small entry that names its response. Every key includes the caller's credential.

use std::collections::{BTreeSet, HashSet};

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use moka::policy::EvictionPolicy;

use super::CacheKey;
use crate::{
    config,
    types::{Error, Issuer},
    wire::{History, Links, Object, Request, StoredTurn, is_our_id},
};

/// What an entry costs beside its value.
const OVERHEAD: usize = 256;

pub(crate) struct Conversations {
    /// `None` if no copies are kept. When they are shared, this has only those that Redis could not take.
    memory: Option<moka::sync::Cache<CacheKey, Bytes>>,
    shared: Option<Box<dyn RemoteCopies>>,
}

/// A store of copies that other processes can read too.
pub(crate) trait RemoteCopies: Send + Sync {
    fn get(&self, key: CacheKey) -> BoxFuture<'_, Option<Bytes>>;

    /// Returns whether the value was stored.
    fn put<'a>(&'a self, key: CacheKey, value: &'a [u8]) -> BoxFuture<'a, bool>;

    fn remove(&self, key: CacheKey) -> BoxFuture<'_, Result<(), Error>>;
}

fn response_key(credential: &[u8], id: &str) -> CacheKey {
    CacheKey::of([b"response", credential, id.as_bytes()])
}

fn item_key(credential: &[u8], id: &str) -> CacheKey {
    CacheKey::of([b"item", credential, id.as_bytes()])
}

impl Conversations {
    pub fn new(rules: &config::Conversations, shared: Option<Box<dyn RemoteCopies>>) -> Self {
        let memory = rules.keep.then(|| {
            moka::sync::Cache::builder()
                .max_capacity(rules.max_size as u64)
                .weigher(|_, value: &Bytes| u32::try_from(value.len() + OVERHEAD).unwrap_or(u32::MAX))
                .time_to_idle(rules.keep_for)
                .eviction_policy(EvictionPolicy::lru())
                .build()
        });
        Self { memory, shared }
    }

    /// Whether the response to `request` is one to keep.
    pub fn wants(&self, request: &Request) -> bool {
        self.memory.is_some() && request.is_stored()
    }

    /// Keeps a request's input with its `response`, which `holder` may have stored too.
    pub async fn keep(&self, credential: &[u8], request: &Request, response: Bytes, holder: Option<Issuer>) {
        let Ok(response) = Object::parse(response) else { return };
        let Some(id) = response.get::<String>("id") else { return };
        let holder = holder.filter(|_| !is_our_id(&id));
        let Some(turn) = StoredTurn::new(request, &response, holder) else { return };
        let items = turn.output_by_id().into_iter().map(|(item, _)| (item_key(credential, &item), id.clone().into()));
        let entries = items.chain([(response_key(credential, &id), turn.bytes().clone())]);
        join_all(entries.map(|(key, value)| self.put(key, value))).await;
    }

    pub async fn find(&self, credential: &[u8], id: &str) -> Option<StoredTurn> {
        StoredTurn::read(self.get(response_key(credential, id)).await?)
    }

    /// What `links` stand for, unless a response on the way back from `previous_response_id` is missing.
    pub async fn history(&self, credential: &[u8], links: &Links) -> Option<History> {
        let mut earlier = Vec::new();
        let mut visited = HashSet::new();
        let mut next = links.previous.clone();
        while let Some(id) = next {
            let turn = self.find(credential, &id).await?;
            // A provider that reuses its ids can make a circle.
            if !visited.insert(id) {
                return None;
            }
            next = turn.previous();
            earlier.push(turn);
        }
        earlier.reverse();
        let responses = join_all(links.items.iter().map(|item| self.get(item_key(credential, item)))).await;
        let responses: BTreeSet<_> = responses.into_iter().flatten().collect();
        let referenced = responses.iter().filter_map(|id| str::from_utf8(id).ok()).map(|id| self.find(credential, id));
        Some(History::new(earlier, join_all(referenced).await.into_iter().flatten().collect()))
    }

    /// Removes a response, and with it the way to its items and to the turns before it.
    pub async fn remove(&self, credential: &[u8], id: &str) -> Result<(), Error> {
        let key = response_key(credential, id);
        if let Some(memory) = &self.memory {
            memory.invalidate(&key);
        }
        if let Some(shared) = &self.shared {
            shared.remove(key).await?;
        }
        Ok(())
    }

    async fn get(&self, key: CacheKey) -> Option<Bytes> {
        let local = self.memory.as_ref()?.get(&key);
        if let (None, Some(shared)) = (&local, &self.shared) {
            return shared.get(key).await;
        }
        local
    }

    async fn put(&self, key: CacheKey, value: Bytes) {
        if let Some(shared) = &self.shared
            && shared.put(key, &value).await
        {
            return;
        }
        if let Some(memory) = &self.memory {
            memory.insert(key, value);
        }
    }
}
