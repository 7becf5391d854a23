//! The messages of the durable queue.

use std::time::Duration;

use actix::Message;
use bytes::Bytes;

use super::{Complete, Embed};
use crate::types::{Error, Job};

const MAX_WAIT: Duration = Duration::from_mins(5);

/// Puts a request in the durable queue, and answers with its id once Redis holds it. Any router with the same
/// `[redis]` settings may then run it, at background priority.
#[derive(Debug)]
#[must_use = "a request does nothing until it is sent to a Router"]
pub struct Submit {
    pub(crate) request: Complete,
    pub(crate) idempotency_key: Option<String>,
    pub(crate) expires_after: Option<Duration>,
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
    pub(crate) id: String,
    pub(crate) credential: Bytes,
    pub(crate) wait: Duration,
    pub(crate) cancels: bool,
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
        Self { wait: time.min(MAX_WAIT), ..self }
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
