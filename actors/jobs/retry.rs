//! Sends a job or a line of a batch again and again, for as long as its errors are retryable.

use std::{pin::pin, time::Duration};

use actix::Addr;
use futures_util::FutureExt;

use crate::{
    actors::Router,
    api::{DispatchGuard, JobRequest, Reply},
    types::{Error, ErrorKind, Verdict},
};

const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// Sends `job` until it is answered, until an error is not retryable, or until `stop` comes while it waits.
///
/// `should_retry` is asked after each retryable error, with the number of rounds in which a provider has failed it.
pub(crate) async fn send_until_answered(
    job: &JobRequest,
    router: &Addr<Router>,
    stop: impl Future,
    should_retry: impl AsyncFn(&Error, u32) -> bool,
) -> Result<Reply, Error> {
    let stop = stop.map(drop).shared();
    let mut failed_rounds = 0;
    loop {
        let error = match send_once(job, router, stop.clone()).await {
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        if error.attempts().iter().any(|attempt| attempt.verdict == Verdict::Fault) {
            failed_rounds += 1;
        }
        if !job.is_retryable(&error) || !should_retry(&error, failed_rounds).await {
            return Err(error);
        }
        let backoff = error.retry_after().unwrap_or_default().max(Duration::from_secs(1 << failed_rounds.min(6)) / 2);
        tokio::select! {
            () = stop.clone() => return Err(error),
            () = tokio::time::sleep(backoff.min(MAX_BACKOFF).mul_f64(rand::random_range(0.5..1.0))) => {}
        }
    }
}

/// If `stop` comes before any attempt has been sent, the request is withdrawn.
async fn send_once(job: &JobRequest, router: &Addr<Router>, stop: impl Future) -> Result<Reply, Error> {
    let guard = DispatchGuard::new(job.before_side_effects.clone());
    let mut message = job.message();
    message.options.dispatch_guard = Some(guard.clone());
    message.options.job.clone_from(&job.id);
    let mut reply = pin!(router.send(message));
    tokio::select! {
        biased;
        reply = &mut reply => return reply?,
        _ = stop => {}
    }
    if guard.withdraw() {
        Err(Error::new(ErrorKind::Throttled, "no provider had room for it in time"))
    } else {
        reply.await?
    }
}
