//! The durable job queue: the Router's handlers for it, and the worker that runs its jobs.

mod retry;
mod worker;

use std::time::Duration;

use actix::{Context, Handler, ResponseFuture};
use tokio::time::{Instant, sleep};

pub(crate) use self::retry::send_until_answered;
pub(super) use self::worker::work;
use super::{Router, catch_panic, shared::Shared};
use crate::{
    api::{Complete, GetJob, JobRequest, Options, ReplyForm, Submit},
    blocking,
    cluster::JobQueue,
    store::CacheKey,
    types::{Error, ErrorKind, Job, one_line},
    wire::Request,
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

fn queue(shared: &Shared) -> Result<&JobQueue, Error> {
    let why = "jobs need Redis, so that they outlive this process: add `[redis]` to the settings";
    shared.cluster.jobs().ok_or_else(|| Error::invalid(why))
}

/// Redis sees a digest of a credential, and never the credential.
fn owner(credential: &[u8]) -> String {
    CacheKey::of([b"owner", credential]).to_hex()
}

impl Router {
    /// Refuses a job that could never run, while its caller is still there to be told.
    fn check_job(&mut self, message: Complete) -> Result<(Request, Options), Error> {
        queue(&self.context.shared)?;
        let (request, options) = message.into_parts(ReplyForm::Plain)?;
        options.checks.is_empty().ok_or_else(|| {
            Error::invalid("a job may run in another process, so it cannot have `accept` or `output`")
        })?;
        let route = self.context.table.route(&request.model)?.clone();
        self.candidates(&route, &request, &options)?;
        Ok((request, options))
    }
}

impl Handler<Submit> for Router {
    type Result = ResponseFuture<Result<String, Error>>;

    fn handle(&mut self, submit: Submit, _: &mut Context<Self>) -> Self::Result {
        let Submit { request, idempotency_key, expires_after } = submit;
        if request.unparsed_size() > blocking::MAX_INLINE_SIZE {
            let wrap = move |request| Submit { request, idempotency_key, expires_after };
            return Box::pin(self.parse_and_resend(request, ReplyForm::Plain, wrap));
        }
        let shared = self.context.shared.clone();
        let checked = catch_panic(|| self.check_job(request)).unwrap_or_else(|| Err(Error::internal()));
        Box::pin(async move {
            let (request, options) = checked?;
            let jobs = queue(&shared)?;
            let owner = owner(&options.credential);
            let key = idempotency_key.unwrap_or_else(|| rand::random::<u128>().to_string());
            let id = format!("job_{}", CacheKey::of([owner.as_bytes(), key.as_bytes()]).to_hex());
            let ttl = expires_after.unwrap_or(Duration::MAX).min(jobs.rules.jobs_expire_after);
            jobs.submit(&id, &owner, ttl, &JobRequest::write(&request, &options, &owner)).await?;
            Ok(id)
        })
    }
}

impl Handler<GetJob> for Router {
    type Result = ResponseFuture<Result<Job, Error>>;

    fn handle(&mut self, GetJob { id, credential, wait, cancels }: GetJob, _: &mut Context<Self>) -> Self::Result {
        let shared = self.context.shared.clone();
        let until = Instant::now() + wait;
        Box::pin(async move {
            let jobs = queue(&shared)?;
            let owner = owner(&credential);
            let unknown = || Error::new(ErrorKind::UnknownJob, format!("there is no job `{}`", one_line(&id)));
            loop {
                let job = if cancels { jobs.cancel(&id, &owner).await } else { jobs.get(&id, &owner).await };
                let job = job?.ok_or_else(unknown)?;
                if job.state.is_final() || Instant::now() >= until || shared.is_stopping() {
                    return Ok(job);
                }
                sleep(POLL_INTERVAL).await;
            }
        })
    }
}
