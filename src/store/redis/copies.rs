//! Copies of stored conversations that every replica can read. Each operation is one run of `copies.lua`.

use std::{
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::link::{Link, Server};
use crate::{
    config::Conversations,
    store::{CacheKey, lock},
    types::{Error, ErrorKind},
};

static SCRIPT: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(include_str!("copies.lua")));

const TIMEOUT: Duration = Duration::from_secs(1);
/// After a failure Redis is left alone this long, so that not every request waits for it.
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// It has a connection of its own, so that large prompts do not hold up the limits.
pub(crate) struct SharedCopies {
    link: Link,
    rules: Conversations,
    failed_at: Mutex<Option<Instant>>,
}

impl SharedCopies {
    pub fn new(server: Arc<Server>, rules: Conversations) -> Self {
        Self { link: Link::new(server), rules, failed_at: Mutex::default() }
    }

    pub async fn get(&self, key: CacheKey) -> Option<Bytes> {
        self.run("get", key, &[]).await.ok()?.map(Bytes::from)
    }

    /// Whether Redis has taken it.
    pub async fn put(&self, key: CacheKey, value: &[u8]) -> bool {
        self.run("put", key, value).await.is_ok()
    }

    pub async fn remove(&self, key: CacheKey) -> Result<(), Error> {
        let removed = self.run("remove", key, &[]).await;
        removed.map(drop).map_err(|why| {
            Error::new(ErrorKind::Unavailable, format!("Redis, which holds the response's copy, is unavailable: {why}"))
        })
    }

    async fn run(&self, operation: &str, key: CacheKey, value: &[u8]) -> Result<Option<Vec<u8>>, String> {
        if lock(&self.failed_at).is_some_and(|at| at.elapsed() < RETRY_AFTER) {
            return Err("it failed a moment ago".into());
        }
        let server = &self.link.server;
        let mut script = SCRIPT.prepare_invoke();
        script
            .key(server.key(&format!("copy:{}", key.to_hex())))
            .key(server.key("copies"))
            .key(server.key("copy-sizes"));
        script.arg(operation).arg(self.rules.keep_for.as_millis() as u64).arg(self.rules.max_size).arg(value);
        let result = match self.link.connect().await {
            Ok(()) => self.link.run(&script, TIMEOUT).await,
            Err(why) => Err(why),
        };
        if result.is_err() {
            *lock(&self.failed_at) = Some(Instant::now());
        }
        result
    }
}
