//! Works the job queue: takes jobs, renews their leases while they run, and writes their results.

use std::{
    cell::{OnceCell, RefCell},
    collections::HashMap,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use actix::Addr;
use tokio::{
    task::AbortHandle,
    time::{Instant, sleep, timeout_at},
};

use super::{POLL_INTERVAL, send_until_answered};
use crate::{
    actors::{Router, shared::Shared},
    api::{JobRequest, Reply},
    cluster::{JobQueue, TakenJob},
    types::{Api, Error, ErrorKind, JobState},
    wire::protocol,
};

/// How often the queue is polled while it has work.
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How often leases are renewed, which is also how soon a cancelled job's attempt is closed.
const RENEW_INTERVAL: Duration = Duration::from_secs(1);
/// This long after its first retryable error, a job in a full worker goes to the back of the queue.
const MAX_BLOCKING_TIME: Duration = Duration::from_secs(3);
/// The most jobs that are taken in one round trip.
const MAX_TAKEN: usize = 64;

struct JobWorker {
    shared: Arc<Shared>,
    router: Addr<Router>,
    running: RefCell<HashMap<String, AbortHandle>>,
}

pub(in crate::actors) async fn work(shared: Arc<Shared>, router: Addr<Router>) {
    let worker = Rc::new(JobWorker { shared, router, running: RefCell::default() });
    let Some(jobs) = worker.shared.cluster.jobs().filter(|jobs| jobs.rules.concurrency > 0) else { return };
    let lease = jobs.rules.reclaim_after;
    let mut renewed_at = Instant::now();
    let mut reachable_since = Instant::now();
    while worker.router.connected() {
        let room = worker.room(jobs).min(MAX_TAKEN);
        let round = async {
            if renewed_at.elapsed() >= RENEW_INTERVAL.min(lease / 5) {
                worker.renew_leases(jobs).await?;
                renewed_at = Instant::now();
            }
            // After an outage of Redis every lease looks expired, so live workers get time to renew theirs.
            let reclaim_after = (reachable_since.elapsed() >= lease / 2).then_some(lease);
            if room == 0 { Ok(Vec::new()) } else { jobs.take(room, reclaim_after).await }
        };
        let Ok(taken) = round.await else {
            reachable_since = Instant::now();
            sleep(POLL_INTERVAL).await;
            continue;
        };
        let is_busy = room == 0 || !taken.is_empty();
        for job in taken {
            worker.start(job);
        }
        sleep(if is_busy { BUSY_POLL_INTERVAL } else { POLL_INTERVAL }).await;
    }
}

impl JobWorker {
    fn room(&self, jobs: &JobQueue) -> usize {
        if self.shared.is_stopping() { 0 } else { jobs.rules.concurrency.saturating_sub(self.running.borrow().len()) }
    }

    /// Also stops the jobs that have been cancelled or taken by another worker.
    async fn renew_leases(&self, jobs: &JobQueue) -> Result<(), Error> {
        let ids: Vec<_> = self.running.borrow().keys().cloned().collect();
        if ids.is_empty() {
            return Ok(());
        }
        for lost in jobs.renew(ids).await? {
            if let Some(task) = self.running.borrow_mut().remove(&lost) {
                task.abort();
            }
        }
        Ok(())
    }

    fn start(self: &Rc<Self>, job: TakenJob) {
        let id = job.id.clone();
        if self.running.borrow().contains_key(&id) {
            return;
        }
        let worker = self.clone();
        // A shutdown waits for the job, so that an answer which was paid for is also written.
        let running = self.shared.begin_request();
        let task = actix_rt::spawn(async move {
            match (worker.shared.cluster.jobs(), running) {
                (Some(jobs), Ok(_running)) => worker.run(&job, jobs).await,
                (Some(jobs), Err(_)) => drop(jobs.release(&job.id).await),
                (None, _) => {}
            }
            worker.running.borrow_mut().remove(&job.id);
        });
        self.running.borrow_mut().insert(id, task.abort_handle());
    }

    async fn run(&self, job: &TakenJob, jobs: &JobQueue) {
        let Some(mut request) = JobRequest::read(job.request.clone()) else {
            // Released, it would only be taken again.
            let error = Error::invalid("the job's request in Redis cannot be read");
            return self.write_error(job, jobs, JobState::Failed, Api::Chat, &error).await;
        };
        request.id = Some(job.id.clone());
        let expires = Instant::now() + job.ttl;
        let error = match self.send(&request, job, jobs, expires).await {
            Ok(reply) => {
                return self.write_result(job, jobs, JobState::Succeeded, 200, reply.provider(), reply.bytes()).await;
            }
            Err(error) => error,
        };
        let state = match error.kind() {
            // Its attempt may have been cut off, so it is left to be reclaimed as a dead worker's job is.
            ErrorKind::ShuttingDown => return,
            _ if request.is_retryable(&error) && Instant::now() < expires => return drop(jobs.release(&job.id).await),
            _ if request.is_retryable(&error) => JobState::Expired,
            ErrorKind::OutcomeUnknown | ErrorKind::Deadline => JobState::OutcomeUnknown,
            _ => JobState::Failed,
        };
        self.write_error(job, jobs, state, request.api, &error).await;
    }

    async fn send(
        &self,
        request: &JobRequest,
        job: &TakenJob,
        jobs: &JobQueue,
        expires: Instant,
    ) -> Result<Reply, Error> {
        let first_error_at = OnceCell::<Instant>::new();
        let must_stop = async {
            let blocks_others =
                || first_error_at.get().is_some_and(|at| at.elapsed() >= MAX_BLOCKING_TIME) && self.room(jobs) == 0;
            while !self.shared.is_stopping() && !blocks_others() {
                sleep(POLL_INTERVAL).await;
            }
        };
        let should_retry = async |error: &Error, _| {
            if !error.attempts().is_empty() {
                jobs.mark_unsent(&job.id).await;
            }
            first_error_at.get_or_init(Instant::now);
            true
        };
        send_until_answered(request, &self.router, timeout_at(expires, must_stop), should_retry).await
    }

    async fn write_error(&self, job: &TakenJob, jobs: &JobQueue, state: JobState, api: Api, error: &Error) {
        self.write_result(job, jobs, state, error.http_status(), "", &protocol::error_body(api, error)).await;
    }

    async fn write_result(
        &self,
        job: &TakenJob,
        jobs: &JobQueue,
        state: JobState,
        status: u16,
        provider: &str,
        body: &[u8],
    ) {
        while jobs.finish(&job.id, state, status, provider, body).await.is_err() && self.router.connected() {
            sleep(POLL_INTERVAL).await;
        }
    }
}
