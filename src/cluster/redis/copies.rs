//! Copies of stored conversations that every replica can read. Each operation is one run of `copies.lua`.

use std::{
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::connection::{Connection, Server};
use crate::{
    config::Conversations,
    store::{CacheKey, RemoteCopies, lock},
    types::{Error, ErrorKind},
};

static SCRIPT: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(include_str!("copies.lua")));

const TIMEOUT: Duration = Duration::from_secs(1);
/// After a failure Redis is left alone this long, so that not every request waits for it.
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// It has a connection of its own, so that large prompts do not hold up the limits.
pub(crate) struct RedisCopies {
    connection: Connection,
    rules: Conversations,
    failed_at: Mutex<Option<Instant>>,
}

impl RedisCopies {
    pub fn new(server: Arc<Server>, rules: Conversations) -> Self {
        Self { connection: Connection::new(server), rules, failed_at: Mutex::default() }
    }

    async fn run(&self, operation: &str, key: CacheKey, value: &[u8]) -> Result<Option<Vec<u8>>, String> {
        if lock(&self.failed_at).is_some_and(|at| at.elapsed() < RETRY_AFTER) {
            return Err("it failed a moment ago".into());
        }
        let server = &self.connection.server;
        let mut script = SCRIPT.prepare_invoke();
        script
            .key(server.key(&format!("copy:{}", key.to_hex())))
            .key(server.key("copies"))
            .key(server.key("copy-sizes"));
        script.arg(operation).arg(self.rules.keep_for.as_millis() as u64).arg(self.rules.max_size).arg(value);
        let result = match self.connection.connect().await {
            Ok(()) => self.connection.run(&script, TIMEOUT).await,
            Err(why) => Err(why),
        };
        if result.is_err() {
            *lock(&self.failed_at) = Some(Instant::now());
        }
        result
    }
}

impl RemoteCopies for RedisCopies {
    fn get(&self, key: CacheKey) -> BoxFuture<'_, Option<Bytes>> {
        Box::pin(async move { self.run("get", key, &[]).await.ok()?.map(Bytes::from) })
    }

    fn put<'a>(&'a self, key: CacheKey, value: &'a [u8]) -> BoxFuture<'a, bool> {
        Box::pin(async move { self.run("put", key, value).await.is_ok() })
    }

    fn remove(&self, key: CacheKey) -> BoxFuture<'_, Result<(), Error>> {
        let unavailable = |why| {
            Error::new(ErrorKind::Unavailable, format!("Redis, which holds the response's copy, is unavailable: {why}"))
        };
        Box::pin(async move { self.run("remove", key, &[]).await.map(drop).map_err(unavailable) })
    }
}
