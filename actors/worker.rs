//! Works the durable queue: takes jobs, keeps its hold on them while they run, and writes their results.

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
    time::{Instant, sleep, timeout},
};

use super::{Router, Shared, order::Order, shared::Running};
use crate::{
    store::redis::{Jobs, Taken},
    types::{Error, ErrorKind, JobState},
    wire::protocol,
};

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// While there is work, room is looked for this often.
const BUSY_LOOK_EVERY: Duration = Duration::from_millis(5);
/// How soon a cancelled job's call is closed.
const HOLD_EVERY: Duration = Duration::from_secs(1);
/// This long after it was first turned down, a job in a full router goes to the back of the queue.
const TURN: Duration = Duration::from_secs(3);
const MOST_AT_A_TIME: usize = 64;

type InHand = Rc<RefCell<HashMap<String, AbortHandle>>>;

pub(super) async fn work(shared: Arc<Shared>, router: Addr<Router>) {
    let Some(jobs) = shared.redis.as_ref().map(|redis| &redis.jobs).filter(|jobs| jobs.rules.concurrency > 0) else {
        return;
    };
    let (in_hand, lease) = (InHand::default(), jobs.rules.reclaim_after);
    let (mut held_at, mut reachable_since) = (Instant::now(), Instant::now());
    while router.connected() {
        let room = if shared.is_stopping() { 0 } else { jobs.rules.concurrency.saturating_sub(in_hand.borrow().len()) };
        let round = async {
            if held_at.elapsed() >= HOLD_EVERY.min(lease / 5) && !in_hand.borrow().is_empty() {
                let ids = in_hand.borrow().keys().cloned().collect();
                jobs.hold(ids)
                    .await?
                    .iter()
                    .filter_map(|lost| in_hand.borrow_mut().remove(lost))
                    .for_each(|task| task.abort());
                held_at = Instant::now();
            }
            // After an outage of Redis every hold looks stale, so the living get time to renew theirs.
            if room == 0 {
                Ok(Vec::new())
            } else {
                jobs.take(room.min(MOST_AT_A_TIME), reachable_since.elapsed() >= lease / 2).await
            }
        };
        let taken = round.await.inspect_err(|_| reachable_since = Instant::now());
        let is_busy = taken.as_ref().is_ok_and(|taken| room == 0 || !taken.is_empty());
        let (taken, pause) = (taken.unwrap_or_default(), if is_busy { BUSY_LOOK_EVERY } else { LOOK_EVERY });
        for job in taken.into_iter().filter(|(id, ..)| !in_hand.borrow().contains_key(id)).collect::<Vec<_>>() {
            let (id, running, shared, router, table) =
                (job.0.clone(), shared.begin_request(), shared.clone(), router.clone(), in_hand.clone());
            let task = actix_rt::spawn(async move {
                let id = job.0.clone();
                if let Some(redis) = &shared.redis {
                    let is_crowded = || table.borrow().len() >= redis.jobs.rules.concurrency;
                    run(job, &redis.jobs, &router, running, is_crowded).await;
                }
                table.borrow_mut().remove(&id);
            });
            in_hand.borrow_mut().insert(id, task.abort_handle());
        }
        sleep(pause).await;
    }
}

/// A shutdown waits for `running`, so that an answer which was paid for is also written.
async fn run(
    (id, request, millis_left): Taken,
    jobs: &Jobs,
    router: &Addr<Router>,
    running: Option<Running>,
    is_crowded: impl Fn() -> bool,
) {
    let (Some(running), Some(mut order)) = (running, Order::read(request.into())) else {
        return drop(jobs.release(&id).await);
    };
    order.job = Some(id.clone());
    let expires = Instant::now() + Duration::from_millis(millis_left);
    let turn_ends = OnceCell::new();
    let stopping = async {
        let makes_way = || turn_ends.get().is_some_and(|end| *end <= Instant::now()) && is_crowded();
        while !running.shared.is_stopping() && !makes_way() {
            sleep(LOOK_EVERY).await;
        }
    };
    let goes_on = async |error: &Error, _| {
        if !error.attempts().is_empty() {
            jobs.mark(&id, false).await;
        }
        turn_ends.get_or_init(|| Instant::now() + TURN);
        true
    };
    let result = order.persist(router, timeout(expires - Instant::now(), stopping), goes_on).await;
    let failed = |state, error: &Error| (state, error.http_status(), "", protocol::error_body(order.api, error));
    let (state, status, provider, body) = match &result {
        Ok(reply) => (JobState::Succeeded, 200, reply.provider(), reply.bytes().clone()),
        // Its call may have been cut off, so it is left to be reclaimed as a dead router's job is.
        Err(error) if error.kind() == ErrorKind::ShuttingDown => return,
        Err(error) if order.may_pass(error) && Instant::now() < expires => return drop(jobs.release(&id).await),
        Err(error) if order.may_pass(error) => failed(JobState::Expired, error),
        Err(error) if matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Deadline) => {
            failed(JobState::OutcomeUnknown, error)
        }
        Err(error) => failed(JobState::Failed, error),
    };
    while jobs.finish(&id, state, status, provider, &body).await.is_err() && router.connected() {
        sleep(LOOK_EVERY).await;
    }
}
