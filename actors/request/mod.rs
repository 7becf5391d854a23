//! The task that carries one request, on its Router's thread. It does the I/O, and the Router decides.
//!
//! After the cache and sticky routing, the [`FailoverLoop`] finds the provider that answers. A plain reply is then
//! handed over, and a stream is passed on by the [`Relay`]. Whatever the task holds is returned when it is dropped, so
//! it may be cancelled at any await.

mod acceptance;
mod admission;
mod background;
mod cache;
mod caller;
mod errors;
mod failover;
mod in_flight;
mod relay;
mod sticky;
mod trace;

use std::{panic::AssertUnwindSafe, pin::pin, rc::Rc, sync::Arc};

use actix::Addr;
use futures_util::{FutureExt, future::OptionFuture};

use self::{
    cache::{CacheAccess, Hit},
    failover::FailoverLoop,
    in_flight::InFlight,
    relay::Relay,
    trace::RequestTrace,
};
pub(super) use self::{
    caller::{Caller, Deferred},
    sticky::locate,
    trace::record_refusal,
};
use super::{
    now,
    router::{Route, Router, RouterContext, Target},
    shared::{RunningRequest, Shared},
};
use crate::{
    api::{Options, Reply, ReplyMeta, ReplyStream},
    config::Config,
    policy::request::{Candidate, Cause, Plan, Step},
    store::MemoryPermit,
    types::{Error, RequestInfo},
    upstream::FirstResponse,
    wire::{self, Accepted, Request},
};

/// What does not change while a request runs.
pub(super) struct RequestContext {
    pub address: Addr<Router>,
    pub router: Rc<RouterContext>,
    pub route: Arc<Route>,
    pub options: Options,
    /// Its number in order of arrival.
    pub serial: u64,
}

impl RequestContext {
    fn shared(&self) -> &Shared {
        &self.router.shared
    }

    fn config(&self) -> &Config {
        &self.router.table.settings.config
    }

    fn target(&self, candidate: &Candidate) -> &Target {
        &self.route.targets[candidate.target]
    }
}

pub(super) struct RequestTask {
    failover: FailoverLoop,
    cache: CacheAccess,
    /// The request body's share of `max_buffered`.
    memory: MemoryPermit,
}

/// Where an answer comes from.
enum Source {
    Provider(InFlight, FirstResponse),
    Cache(Hit),
}

impl RequestTask {
    pub fn new(
        context: RequestContext,
        request: Request,
        info: RequestInfo,
        plan: Plan,
        memory: MemoryPermit,
        running: RunningRequest,
    ) -> Box<Self> {
        let mut trace = RequestTrace::new(&request, info, &context, running);
        trace.on_candidates(plan.candidates());
        let failover = FailoverLoop::new(context, request, plan, trace);
        Box::new(Self { failover, cache: CacheAccess::default(), memory })
    }

    /// Runs `answer` as a task of its own. A panic in it costs this request only.
    pub fn spawn<T: 'static>(
        mut self: Box<Self>,
        first_step: Step,
        answer: impl AsyncFnOnce(&mut Self, Step, &mut Caller<T>) + 'static,
    ) -> Deferred<Result<T, Error>> {
        Deferred::new(move |mut caller| {
            actix_rt::spawn(async move {
                if AssertUnwindSafe(answer(&mut self, first_step, &mut caller)).catch_unwind().await.is_err() {
                    self.fail(Error::internal(), &mut caller);
                }
            });
        })
    }

    pub async fn answer_plain<T: From<Reply>>(&mut self, first_step: Step, caller: &mut Caller<T>) {
        let (body, answer, meta) = match self.find_source(first_step, caller).await {
            Some(Source::Cache(hit)) => (hit.body, None, hit.meta),
            Some(Source::Provider(attempt, FirstResponse::Plain(reply, _))) => {
                let meta = self.finish_plain(attempt, &reply).await;
                (reply.body, reply.answer, meta)
            }
            Some(Source::Provider(..)) => return self.fail(Error::internal(), caller),
            None => return,
        };
        self.failover.trace.finish(Ok(&meta));
        caller.reply(Ok(Reply::new(self.failover.request.api, body, answer, meta).into()));
    }

    pub async fn answer_streamed(&mut self, first_step: Step, caller: &mut Caller<ReplyStream>) {
        let (body, meta) = match self.find_source(first_step, caller).await {
            Some(Source::Provider(attempt, FirstResponse::Stream(stream))) => {
                return Box::pin(Relay::run(self, attempt, stream, caller)).await;
            }
            Some(Source::Provider(attempt, FirstResponse::Plain(reply, _))) => {
                let meta = Box::pin(self.finish_plain(attempt, &reply)).await;
                (reply.body, meta)
            }
            Some(Source::Cache(hit)) => (hit.body, hit.meta),
            None => return,
        };
        // A request with checks has been sent as a plain one.
        let request = &self.failover.request;
        let api = request.api;
        let events = match body {
            events if request.is_stream => Ok(events),
            reply if self.failover.context.options.hides_usage => wire::as_stream_without_usage(reply, api),
            reply => wire::as_stream(&reply, api),
        };
        let Ok(events) = events else { return self.fail(Error::internal(), caller) };
        self.failover.trace.finish(Ok(&meta));
        caller.reply(Ok(ReplyStream::replay(api, events, meta)));
    }

    /// Finds the beginning of an answer. Without one, the caller has been told why or has left.
    async fn find_source<T>(&mut self, first_step: Step, caller: &mut Caller<T>) -> Option<Source> {
        let stopped = self.failover.context.router.stopped.clone();
        let mut stopped = pin!(stopped.notified());
        let cached = match CacheAccess::key(&self.failover) {
            Some(key) => tokio::select! {
                biased;
                hit = Box::pin(self.cache.look_up(key, &mut self.failover)) => hit.transpose(),
                () = caller.gone() => return None,
                () = &mut stopped => Some(Err(Error::shutting_down())),
            },
            None => None,
        };
        // A single-flight leader runs on for its followers after its own caller has left.
        let no_followers = OptionFuture::from(self.cache.no_followers());
        let result = match cached {
            Some(result) => result.map(Source::Cache),
            None => tokio::select! {
                biased;
                _ = caller.gone().then(|()| no_followers) => return None,
                result = self.ask_providers(first_step) => result,
                () = stopped => Err(Error::shutting_down()),
            },
        };
        match result.or_else(|error| self.cache.fall_back(error, &self.failover).map(Source::Cache)) {
            Ok(source) => Some(source),
            Err(error) => {
                self.fail(error, caller);
                None
            }
        }
    }

    async fn ask_providers(&mut self, mut step: Step) -> Result<Source, Error> {
        if self.failover.request.stored.is_some() || self.failover.request.links.is_some() {
            Box::pin(sticky::resolve(&mut self.failover)).await?;
            step = Box::pin(self.failover.report(Cause::Ready, &self.cache)).await?;
        }
        let (attempt, response) = self.failover.run(step, &self.cache).await?;
        Ok(Source::Provider(attempt, response))
    }

    async fn finish_plain(&mut self, mut attempt: InFlight, reply: &Accepted) -> ReplyMeta {
        let FailoverLoop { context, request, trace, plan, .. } = &mut self.failover;
        if request.is_background
            && let Some(id) = &reply.stored_id
            && let Some(charge) = attempt.permit.defer_charge()
        {
            let provider = context.target(&plan.candidates()[attempt.candidate]).provider_index;
            background::settle_at_end(context.router.clone(), provider, id.clone(), charge);
        }
        let record = attempt.finish(None, now());
        sticky::record_holder(context, reply.stored_id.clone(), &attempt);
        let conversations = &context.shared().conversations;
        if conversations.wants(request) {
            let holder = Some(attempt.permit.provider.settings().issuer);
            Box::pin(conversations.keep(&context.options.credential, request, reply.body.clone(), holder)).await;
        }
        self.cache.store(&reply.body, &record, &plan.candidates()[attempt.candidate]);
        trace.take_meta(record)
    }

    fn fail<T>(&mut self, error: Error, caller: &mut Caller<T>) {
        self.failover.trace.finish(Err(&error));
        caller.reply(Err(error));
    }
}
