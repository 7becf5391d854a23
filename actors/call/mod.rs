//! The task that carries one request, on its Router's thread.
//!
//! [`search`] finds the provider that answers. A plain reply is then handed over, and a stream is passed on by
//! [`relay`]. Whatever a call holds is given back when it is dropped, so it may be cancelled at any await.

#[cfg(feature = "redis")]
mod booking;
mod caching;
mod flight;
mod holder;
mod relay;
mod search;
mod telling;

use std::{panic::AssertUnwindSafe, rc::Rc, sync::Arc, time::Instant};

use actix::{Addr, dev::OneshotSender};
use futures_util::{FutureExt, future::OptionFuture};
use tokio::sync::Notify;

pub(super) use self::telling::failed;
use self::{caching::Cacheable, flight::Flight, telling::Story};
use super::{
    Deferred, Reply, ReplyStream, Router, Shared,
    complete::Options,
    now,
    reply::Receipt,
    shared::Running,
    table::{Route, Table, Target},
};
use crate::{
    config::{Config, Settings},
    policy::{Plan, Step},
    store::{Copy, Held, Lead},
    types::{Attempt, Error},
    upstream::{Answered, Client},
    wire::{Accepted, Request},
};

/// What the calls of one Router share.
pub(super) struct Home {
    pub router: Addr<Router>,
    pub settings: Arc<Settings>,
    /// One for each provider, in the table's order.
    pub clients: Vec<Rc<Client>>,
    pub has_stopped: Rc<Notify>,
    pub shared: Arc<Shared>,
}

impl Home {
    pub fn new(router: Addr<Router>, table: &Table, shared: Arc<Shared>, has_stopped: Rc<Notify>) -> Rc<Self> {
        let clients = table.providers.iter().map(|provider| Rc::new(Client::new(provider.remote.clone()))).collect();
        Rc::new(Self { router, settings: table.settings.clone(), clients, has_stopped, shared })
    }

    /// Frees descriptors for the provider that needs them.
    fn close_idle_except(&self, slot: usize) {
        self.clients.iter().enumerate().filter(|(other, _)| *other != slot).for_each(|(_, client)| client.close_idle());
    }
}

pub(super) struct Call {
    home: Rc<Home>,
    running: Running,
    /// The request's share of `max_buffered`.
    held: Held,
    route: Arc<Route>,
    request: Rc<Request>,
    options: Options,
    plan: Plan,
    /// What the Router last said to do, until it is done.
    step: Option<Step>,
    deadline: Instant,
    /// Attempts that have ended.
    attempts: Vec<Attempt>,
    /// Attempts that are running. There is more than one only in a race.
    flights: Vec<Flight>,
    /// Set while the answer is one for the cache.
    lead: Option<Lead>,
    story: Story,
}

/// How an answer began.
#[expect(clippy::large_enum_variant, reason = "the large one is the usual one, and a box would cost each request")]
enum Found {
    Live(Flight, Answered),
    Cached(Arc<Copy>, Receipt),
}

/// The way back to whoever sent the message. After `do_send` there is none, and the call runs to its end.
pub(super) struct Caller<T>(Option<OneshotSender<Result<T, Error>>>);

impl<T> Caller<T> {
    fn reply(&mut self, result: Result<T, Error>) {
        self.0.take().map(|sender| sender.send(result));
    }

    async fn gone(&mut self) {
        match &mut self.0 {
            Some(sender) => sender.closed().await,
            None => std::future::pending().await,
        }
    }
}

impl Call {
    pub fn new(
        home: Rc<Home>,
        running: Running,
        held: Held,
        route: Arc<Route>,
        request: Request,
        options: Options,
        (plan, first): (Plan, Step),
    ) -> Self {
        let story = Story::new(&request, &options);
        let (request, deadline, step) = (Rc::new(request), plan.deadline().unwrap_or_else(now), Some(first));
        let (attempts, flights) = (Vec::with_capacity(1), Vec::with_capacity(1));
        Self {
            home,
            running,
            held,
            route,
            request,
            options,
            plan,
            step,
            deadline,
            attempts,
            flights,
            lead: None,
            story,
        }
    }

    /// Runs an accepted call as a task of its own.
    pub fn spawn<T: 'static>(
        accepted: Result<Self, Error>,
        run: impl AsyncFnOnce(&mut Self, &mut Caller<T>) + 'static,
    ) -> Deferred<Result<T, Error>> {
        Deferred(Box::new(move |reply| {
            let mut caller = Caller(reply);
            match accepted {
                Ok(mut call) => drop(actix_rt::spawn(async move {
                    if AssertUnwindSafe(run(&mut call, &mut caller)).catch_unwind().await.is_err() {
                        (!call.story.is_told()).then(|| call.tell_end(Err(&Error::internal())));
                        caller.reply(Err(Error::internal()));
                    }
                })),
                Err(error) => caller.reply(Err(error)),
            }
        }))
    }

    pub async fn answer_whole<T: From<Reply>>(&mut self, caller: &mut Caller<T>) {
        let Some(found) = self.begin(caller).await else { return };
        let reply = match found {
            Found::Cached(copy, receipt) => Ok((copy.body.clone(), receipt)),
            Found::Live(mut flight, Answered::Whole(Accepted { body, stored_id, .. }, _)) => {
                let attempt = flight.finish(None, now());
                self.pin(stored_id, &attempt);
                if self.home.shared.conversations.wants(&self.request) {
                    Box::pin(self.keep_copy(body.clone(), flight.permit.provider.endpoint().issuer)).await;
                }
                if let Some(lead) = self.lead.take() {
                    lead.keep(&body, attempt.clone(), now());
                }
                Ok((body, self.receipt(attempt)))
            }
            Found::Live(_, Answered::Stream(_)) => Err(Error::internal()),
        };
        self.tell_end(reply.as_ref().map(|(_, receipt)| receipt));
        caller.reply(reply.map(|(body, receipt)| Reply::new(self.request.api, body, receipt).into()));
    }

    pub async fn answer_streaming(&mut self, caller: &mut Caller<ReplyStream>) {
        match self.begin(caller).await {
            Some(Found::Cached(copy, receipt)) => {
                self.tell_end(Ok(&receipt));
                caller.reply(Ok(relay::replay(self.request.api, &copy, receipt)));
            }
            Some(Found::Live(flight, Answered::Stream(flow))) => Box::pin(self.relay(flight, flow, caller)).await,
            Some(Found::Live(..)) => caller.reply(Err(Error::internal())),
            None => {}
        }
    }

    /// Finds the beginning of an answer. Without one, the caller has been told why or has left.
    async fn begin<T>(&mut self, caller: &mut Caller<T>) -> Option<Found> {
        let home = self.home.clone();
        let mut has_stopped = std::pin::pin!(home.has_stopped.notified());
        let from_cache = match Cacheable::of(self) {
            Some(cacheable) => tokio::select! {
                biased;
                result = Box::pin(self.consult_cache(cacheable)) => result.transpose(),
                () = caller.gone() => return None,
                () = &mut has_stopped => Some(Err(Error::shutting_down())),
            },
            None => None,
        };
        let deserted = self.lead.as_ref().map(Lead::deserted);
        let result = match from_cache {
            Some(result) => result,
            None => tokio::select! {
                biased;
                _ = caller.gone().then(|()| OptionFuture::from(deserted)) => return None,
                result = self.go_to_holder_and_search() => result,
                () = has_stopped => Err(Error::shutting_down()),
            },
        };
        let result = result.or_else(|error| self.stand_in_for(error));
        result.inspect_err(|error| self.tell_end(Err(error))).map_err(|error| caller.reply(Err(error))).ok()
    }

    async fn go_to_holder_and_search(&mut self) -> Result<Found, Error> {
        if self.request.stored.is_some() || self.request.links.is_some() {
            Box::pin(self.resolve_stored_state()).await?;
        }
        self.search().await
    }

    fn config(&self) -> &Config {
        &self.home.settings.config
    }

    fn target(&self, seat: usize) -> &Target {
        &self.route.targets[self.plan.seats()[seat].index]
    }

    /// The receipt for the answer that the `last` attempt gave.
    fn receipt(&mut self, last: Attempt) -> Receipt {
        let mut receipt = Receipt::new(&last, std::mem::take(&mut self.attempts), None);
        receipt.attempts.push(last);
        receipt
    }
}
