//! The durable queue's operations. Each is one atomic run of `jobs.lua`.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use redis::{FromRedisValue, ToRedisArgs};

use super::link::{Link, Server};
use crate::{
    config::Redis,
    types::{Error, ErrorKind, Job, JobState},
};

static SCRIPT: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(include_str!("jobs.lua")));

const TIMEOUT: Duration = Duration::from_secs(5);

/// A job that this router now holds: its id, its request and the milliseconds until it expires.
pub(crate) type Taken = (String, Vec<u8>, u64);

/// It has a connection of its own, so that large prompts do not hold up the limits.
pub(crate) struct Jobs {
    link: Link,
    pub rules: Redis,
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

impl Jobs {
    pub fn new(server: Arc<Server>, rules: Redis) -> Self {
        Self { link: Link::new(server), rules }
    }

    async fn run<T: FromRedisValue>(&self, operation: &str, arguments: impl ToRedisArgs) -> Result<T, Error> {
        let (server, mut script) = (&self.link.server, SCRIPT.prepare_invoke());
        script
            .key(server.key("jobs"))
            .arg(operation)
            .arg(server.key("job:"))
            .arg(millis(self.rules.keep_results_for))
            .arg(arguments);
        let result = async { self.link.connect().await.map(|()| self.link.run(&script, TIMEOUT))?.await };
        result.await.map_err(|why| {
            Error::new(ErrorKind::Unavailable, format!("Redis, which holds the jobs, is away: {why}"))
                .with_retry_after(Some(Duration::from_secs(1)))
        })
    }

    /// Does nothing if there is a job with this id already.
    pub async fn submit(&self, id: &str, owner: &str, life: Duration, request: &[u8]) -> Result<(), Error> {
        if self.run("submit", (id, owner, millis(life), self.rules.max_jobs, request)).await? {
            return Ok(());
        }
        let full = format!("the queue holds its `max_jobs` of {}", self.rules.max_jobs);
        Err(Error::new(ErrorKind::Throttled, full).with_retry_after(Some(Duration::from_secs(5))))
    }

    /// The job as it is after any cancelling; `None` if there is none, or if it is another's.
    pub async fn get(&self, id: &str, owner: &str, cancels: bool) -> Result<Option<Job>, Error> {
        type Found = (String, Option<u16>, Option<String>, Option<Vec<u8>>);
        let Some((state, status, provider, result)): Option<Found> = self.run("get", (id, owner, cancels)).await?
        else {
            return Ok(None);
        };
        let state = serde_json::from_value(state.into()).map_err(|_| Error::internal())?;
        Ok(Some(Job {
            id: id.into(),
            state,
            status,
            provider: provider.filter(|name| !name.is_empty()),
            result: result.map(Bytes::from),
        }))
    }

    /// Up to `count` jobs. With `reclaims` they include those of routers that have gone silent.
    pub async fn take(&self, count: usize, reclaims: bool) -> Result<Vec<Taken>, Error> {
        let lease = if reclaims { self.rules.reclaim_after } else { Duration::from_hours(24 * 366) };
        self.run("take", (&self.link.server.router, count, millis(lease))).await
    }

    /// Renews the hold on these jobs, and names those that have been cancelled or taken away.
    pub async fn hold(&self, ids: Vec<String>) -> Result<Vec<String>, Error> {
        self.run("hold", (&self.link.server.router, ids)).await
    }

    /// Whether Redis now knows it, and the job is still this router's.
    pub async fn mark(&self, id: &str, may_have_acted: bool) -> bool {
        self.run("mark", (&self.link.server.router, id, may_have_acted)).await.unwrap_or(false)
    }

    pub async fn release(&self, id: &str) -> Result<(), Error> {
        self.run("release", (&self.link.server.router, id)).await
    }

    /// Does nothing if the job has ended already.
    pub async fn finish(
        &self,
        id: &str,
        state: JobState,
        status: u16,
        provider: &str,
        result: &[u8],
    ) -> Result<(), Error> {
        self.run("finish", (id, serde_json::json!(state).as_str(), status, provider, result)).await
    }
}
