//! The messages of the durable queue.

use std::time::Duration;

use actix::{Context, Handler, Message, ResponseFuture};
use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::{Complete, Embed, Router, Shared, order::Order};
use crate::{
    store::{CacheKey, redis::Jobs},
    types::{Error, ErrorKind, Job, one_line},
};

const LONGEST_WAIT: Duration = Duration::from_mins(5);
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Puts a request in the durable queue, and answers with its id once Redis holds it. Any router with the same
/// `[redis]` settings may then run it, at background priority.
#[derive(Debug)]
#[must_use = "a request does nothing until it is sent to a Router"]
pub struct Submit {
    request: Complete,
    idempotency_key: Option<String>,
    expires_after: Option<Duration>,
}

impl Message for Submit {
    type Result = Result<String, Error>;
}

impl Submit {
    /// A job for this request. Only the request's `credential` can see it.
    pub fn new(request: Complete) -> Self {
        Self { request, idempotency_key: None, expires_after: None }
    }

    /// A job for these embeddings.
    pub fn embed(request: Embed) -> Self {
        Self::new(request.0)
    }

    /// Submitting again with the same key and credential gives the same job, for as long as that is kept.
    pub fn idempotency_key(self, key: impl Into<String>) -> Self {
        Self { idempotency_key: Some(key.into()), ..self }
    }

    /// Gives up on it sooner than `[redis] jobs_expire_after` would.
    pub fn expires_after(self, time: Duration) -> Self {
        Self { expires_after: Some(time), ..self }
    }
}

/// Asks for a job's state and result, and can wait for it or cancel it.
#[derive(Clone)]
pub struct GetJob {
    id: String,
    credential: Bytes,
    wait: Duration,
    cancels: bool,
}

impl Message for GetJob {
    type Result = Result<Job, Error>;
}

impl GetJob {
    /// The job as it is now.
    pub fn new(id: impl Into<String>) -> Self {
        Self { id: id.into(), credential: Bytes::new(), wait: Duration::ZERO, cancels: false }
    }

    /// The credential that it was submitted with, if any.
    pub fn credential(self, credential: impl Into<Bytes>) -> Self {
        Self { credential: credential.into(), ..self }
    }

    /// Waits for it to end, for this long or five minutes at most.
    pub fn wait(self, time: Duration) -> Self {
        Self { wait: time.min(LONGEST_WAIT), ..self }
    }

    /// Cancels it first, unless it has ended.
    pub fn cancel(self) -> Self {
        Self { cancels: true, ..self }
    }
}

impl std::fmt::Debug for GetJob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("GetJob").field("id", &self.id).finish_non_exhaustive()
    }
}

fn queue(shared: &Shared) -> Result<&Jobs, Error> {
    let why = "jobs need Redis, so that they outlive this process: add `[redis]` to the settings";
    shared.redis.as_ref().map(|redis| &redis.jobs).ok_or_else(|| Error::invalid(why))
}

/// Redis sees a digest of a credential, and never the credential.
fn owner(credential: &[u8]) -> String {
    CacheKey::of([b"owner", credential]).to_hex()
}

impl Handler<Submit> for Router {
    type Result = ResponseFuture<Result<String, Error>>;

    fn handle(&mut self, submit: Submit, _: &mut Context<Self>) -> Self::Result {
        let shared = self.home.shared.clone();
        // What could never run is refused now, while its caller is still there.
        let checked = super::contained(|| queue(&shared).and_then(|_| self.check(submit.request)));
        Box::pin(async move {
            let (jobs, (request, options)) = (queue(&shared)?, checked.unwrap_or_else(|| Err(Error::internal()))?);
            let owner = owner(&options.credential);
            let key = submit.idempotency_key.unwrap_or_else(|| rand::random::<u128>().to_string());
            let id = format!("job_{}", CacheKey::of([owner.as_bytes(), key.as_bytes()]).to_hex());
            let life = submit.expires_after.unwrap_or(Duration::MAX).min(jobs.rules.jobs_expire_after);
            jobs.submit(&id, &owner, life, &Order::write(&request, &options, &owner)).await?;
            Ok(id)
        })
    }
}

impl Handler<GetJob> for Router {
    type Result = ResponseFuture<Result<Job, Error>>;

    fn handle(&mut self, GetJob { id, credential, wait, cancels }: GetJob, _: &mut Context<Self>) -> Self::Result {
        let (shared, until) = (self.home.shared.clone(), Instant::now() + wait);
        Box::pin(async move {
            loop {
                let job = queue(&shared)?.get(&id, &owner(&credential), cancels).await?;
                let job = job
                    .ok_or_else(|| Error::new(ErrorKind::UnknownJob, format!("there is no job `{}`", one_line(&id))))?;
                if job.state.is_final() || Instant::now() >= until || shared.is_stopping() {
                    return Ok(job);
                }
                sleep(LOOK_EVERY).await;
            }
        })
    }
}
