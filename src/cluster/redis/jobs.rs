//! The durable queue's operations. Each is one atomic run of `jobs.lua`.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use redis::{FromRedisValue, ToRedisArgs};

use super::connection::{Connection, Server};
use crate::{
    config::Redis,
    types::{Error, ErrorKind, Job, JobState},
};

static SCRIPT: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(include_str!("jobs.lua")));

const TIMEOUT: Duration = Duration::from_secs(5);

/// A job that this process now holds a lease on.
pub(crate) struct TakenJob {
    pub id: String,
    pub request: Bytes,
    /// The time until it expires.
    pub ttl: Duration,
}

/// It has a connection of its own, so that large prompts do not hold up the limits.
pub(crate) struct JobQueue {
    connection: Connection,
    pub rules: Redis,
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

impl JobQueue {
    pub(super) fn new(server: Arc<Server>, rules: Redis) -> Self {
        Self { connection: Connection::new(server), rules }
    }

    async fn run<T: FromRedisValue>(&self, operation: &str, arguments: impl ToRedisArgs) -> Result<T, Error> {
        let server = &self.connection.server;
        let mut script = SCRIPT.prepare_invoke();
        script
            .key(server.key("jobs"))
            .arg(operation)
            .arg(server.key("job:"))
            .arg(millis(self.rules.keep_results_for))
            .arg(arguments);
        let result = async { self.connection.connect().await.map(|()| self.connection.run(&script, TIMEOUT))?.await };
        result.await.map_err(|why| {
            Error::new(ErrorKind::Unavailable, format!("Redis, which holds the jobs, is unavailable: {why}"))
                .with_retry_after(Some(Duration::from_secs(1)))
        })
    }

    /// Does nothing if there is a job with this id already.
    pub async fn submit(&self, id: &str, owner: &str, ttl: Duration, request: &[u8]) -> Result<(), Error> {
        if self.run("submit", (id, owner, millis(ttl), self.rules.max_jobs, request)).await? {
            return Ok(());
        }
        let full = format!("the queue holds its `max_jobs` of {}", self.rules.max_jobs);
        Err(Error::new(ErrorKind::Throttled, full).with_retry_after(Some(Duration::from_secs(5))))
    }

    /// `None` if there is no such job, or if it is another owner's.
    pub async fn get(&self, id: &str, owner: &str) -> Result<Option<Job>, Error> {
        self.read(id, (id, owner, "0")).await
    }

    /// Cancels the job unless it has ended, and returns it as `get` does.
    pub async fn cancel(&self, id: &str, owner: &str) -> Result<Option<Job>, Error> {
        self.read(id, (id, owner, "1")).await
    }

    async fn read(&self, id: &str, arguments: impl ToRedisArgs) -> Result<Option<Job>, Error> {
        type Found = (String, Option<u16>, Option<String>, Option<Vec<u8>>);
        let Some((state, status, provider, result)): Option<Found> = self.run("get", arguments).await? else {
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

    /// Up to `count` jobs, including those whose lease has not been renewed for `reclaim_after`.
    pub async fn take(&self, count: usize, reclaim_after: Option<Duration>) -> Result<Vec<TakenJob>, Error> {
        let lease = millis(reclaim_after.unwrap_or(Duration::from_hours(24 * 366)));
        let taken: Vec<(String, Option<Vec<u8>>, u64)> =
            self.run("take", (&self.connection.server.process_id, count, lease)).await?;
        let job = |(id, request, millis): (_, Option<Vec<u8>>, _)| TakenJob {
            id,
            request: request.unwrap_or_default().into(),
            ttl: Duration::from_millis(millis),
        };
        Ok(taken.into_iter().map(job).collect())
    }

    /// Renews the leases on these jobs. Returns those that have been cancelled or taken by another process.
    pub async fn renew(&self, ids: Vec<String>) -> Result<Vec<String>, Error> {
        self.run("hold", (&self.connection.server.process_id, ids)).await
    }

    /// Records that a job with side effects may have run. Returns false if Redis was not told, or the lease is lost.
    pub async fn mark_sent(&self, id: &str) -> bool {
        self.run("mark", (&self.connection.server.process_id, id, "1")).await.unwrap_or(false)
    }

    /// Records that it is known not to have run.
    pub async fn mark_unsent(&self, id: &str) {
        let _: Result<bool, _> = self.run("mark", (&self.connection.server.process_id, id, "0")).await;
    }

    /// Returns a job to the back of the queue.
    pub async fn release(&self, id: &str) -> Result<(), Error> {
        self.run("release", (&self.connection.server.process_id, id)).await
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
