//! The Router actor: orders a request's targets, starts its task, and decides what follows each failure.
//!
//! The rules are in [`Plan`]. The Router runs them with what only it knows: each provider's health, and the budgets
//! for retries.

mod admin;
mod candidates;
mod passthrough;
mod table;

use std::{collections::BTreeMap, rc::Rc, sync::Arc, time::Duration};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message, MessageResult, WeakAddr};
use rand::rngs::SmallRng;
use tokio::sync::Notify;

pub(super) use self::table::{Route, Table, Target};
use super::{
    StopGuard, SystemHandle, catch_panic,
    messages::{Failover, HealthChanged, Republish, Stop, Sweep, TableChanged},
    now,
    request::{Caller, Deferred, RequestContext, RequestTask, record_refusal},
    shared::Shared,
};
use crate::{
    api::{Complete, CompleteStream, Embed, Embeddings, Reply, ReplyForm, ReplyStream},
    blocking,
    config::HedgeAfter,
    policy::{
        provider::HealthSnapshot,
        request::{Cause, Plan, Situation, Step},
    },
    store::{MemoryBudget, lock},
    types::{Error, Health, RequestInfo, one_line},
    upstream::Client,
    wire::Request,
};

/// Connections that have been idle for one to two of these are closed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// With fewer requests running, another thread would only add a hop.
const MIN_RUNNING_TO_SHARE: u64 = 2;

/// The actor that applications send their messages to: [`Complete`], [`CompleteStream`],
/// [`GetStatus`](crate::GetStatus), [`Shutdown`](crate::Shutdown) and the rest. Its address comes from
/// [`Understudy`](crate::Understudy), and works from any thread and any runtime.
pub struct Router {
    system: SystemHandle,
    pub(super) context: Rc<RouterContext>,
    unhealthy: Unhealthy,
    rng: SmallRng,
    /// The Routers on other threads that it shares its requests with, and whose turn it is. The last turn is its own.
    workers: Vec<Addr<Router>>,
    turn: usize,
    /// Set if the application has its address.
    _guard: Option<Arc<StopGuard>>,
}

/// What the request tasks of one Router share. A reload makes a new one, and running requests keep the old.
pub(super) struct RouterContext {
    address: WeakAddr<Router>,
    pub table: Arc<Table>,
    /// This thread's client for each provider, in the order of the settings.
    pub clients: Vec<Rc<Client>>,
    pub stopped: Rc<Notify>,
    pub shared: Arc<Shared>,
}

impl RouterContext {
    fn new(address: WeakAddr<Router>, system: &SystemHandle, stopped: Rc<Notify>) -> Rc<Self> {
        let table = system.table();
        let clients = table.providers.iter().map(|provider| Rc::new(Client::new(provider.connector.clone()))).collect();
        Rc::new(Self { address, table, clients, stopped, shared: system.shared.clone() })
    }

    /// The Router's address, which keeps it running.
    fn address(&self) -> Result<Addr<Router>, Error> {
        self.address.upgrade().ok_or_else(Error::shutting_down)
    }
}

/// The last health that each Provider published, by its id, unless that was good health.
#[derive(Default)]
struct Unhealthy(BTreeMap<u64, HealthSnapshot>);

impl Unhealthy {
    fn health_of(&self, target: &Target, requested: &Arc<str>) -> Health {
        self.0.get(&target.provider.id).map_or(Health::Healthy, |snapshot| snapshot.of(target.model_for(requested)))
    }
}

impl Actor for Router {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        for provider in &self.context.table.providers {
            provider.tell(Republish);
        }
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.context.stopped.notify_waiters();
    }
}

impl Router {
    /// Starts a Router on this thread. It stops when its last address is dropped.
    pub(crate) fn launch(system: SystemHandle, guard: Option<Arc<StopGuard>>, workers: Vec<Addr<Self>>) -> Addr<Self> {
        let actor: Context<Self> = super::unbounded_context();
        let address = actor.address().downgrade();
        actix_rt::spawn(sweep_regularly(address.clone()));
        // Registered first, so that a reload is either in the table or still to be announced.
        let rng = system.shared.register(address.clone());
        let context = RouterContext::new(address, &system, Rc::default());
        actor.run(Self { system, context, unhealthy: Unhealthy::default(), rng, workers, turn: 0, _guard: guard })
    }

    /// The Router that should run the next request, unless that is this one.
    fn next_worker(&mut self) -> Option<Addr<Self>> {
        if self.workers.is_empty() || self.context.shared.running() < MIN_RUNNING_TO_SHARE {
            return None;
        }
        self.turn = (self.turn + 1) % (self.workers.len() + 1);
        self.workers.get(self.turn).cloned()
    }

    /// Runs a request as a task of its own, or refuses it. `wrap` makes the message that it came in.
    fn start<T: Send + 'static, M: Message<Result = Result<T, Error>> + Send + 'static>(
        &mut self,
        message: Complete,
        form: ReplyForm,
        wrap: fn(Complete) -> M,
        run: impl AsyncFnOnce(&mut RequestTask, Step, &mut Caller<T>) + 'static,
    ) -> Deferred<Result<T, Error>>
    where
        Self: Handler<M>,
    {
        if let Some(worker) = self.next_worker() {
            let own = self.context.address();
            return Deferred::from_future(async move {
                let _keeps_system_running = own;
                worker.send(wrap(message)).await?
            });
        }
        if message.unparsed_size() > blocking::MAX_INLINE_SIZE {
            return Deferred::from_future(self.parse_and_resend(message, form, wrap));
        }
        let mut info = RequestInfo::default();
        match catch_panic(|| self.accept(message, form, &mut info)).unwrap_or_else(|| Err(Error::internal())) {
            Ok((task, first_step)) => task.spawn(first_step, run),
            Err(error) => {
                record_refusal(&self.context.shared, info, &error);
                Deferred::ready(Err(error))
            }
        }
    }

    /// Parses a very large message on the blocking pool, and then sends it to this Router again.
    pub(super) fn parse_and_resend<T: Send + 'static, M: Message<Result = Result<T, Error>> + Send + 'static, F>(
        &self,
        message: Complete,
        form: ReplyForm,
        wrap: F,
    ) -> impl Future<Output = Result<T, Error>> + use<T, M, F>
    where
        Self: Handler<M>,
        F: FnOnce(Complete) -> M,
    {
        let context = self.context.clone();
        let address = context.address();
        async move {
            let parsed = blocking::run(move || catch_panic(|| message.into_parsed(form))).await;
            match parsed.unwrap_or_else(|| Err(Error::internal())) {
                Ok(message) => address?.send(wrap(message)).await?,
                Err(error) => {
                    record_refusal(&context.shared, RequestInfo::default(), &error);
                    Err(error)
                }
            }
        }
    }

    /// Makes a request's task, and decides its first step. If it is refused, `info` has what is known of it.
    fn accept(
        &mut self,
        mut message: Complete,
        form: ReplyForm,
        info: &mut RequestInfo,
    ) -> Result<(Box<RequestTask>, Step), Error> {
        let router = self.context.clone();
        let config = &router.table.settings.config;
        let serial = router.shared.next_serial();
        info.id = message.options.request_id().map_or_else(|| router.shared.request_id(serial), one_line);
        info.tags = std::mem::take(&mut message.options.tags);
        let running = router.shared.begin_request()?;
        let (mut request, options) = message.into_parts(form)?;
        info.route = request.model.clone();
        let route = router.table.route(&request.model)?.clone();
        let mut options = route.with_own_checks(options, &request)?;
        // A reply must be whole to be checked.
        if !options.checks.is_empty() {
            options.hides_usage = !request.asks_for_usage();
            request = request.into_plain()?;
        }
        request.trust_as_read_only(&config.retry.read_only_tools);
        let mut memory = router.shared.memory.permit();
        if !memory.grow(request.object.bytes().len()) {
            return Err(MemoryBudget::full());
        }
        let candidates = self.candidates(&route, &request, &options)?;
        let mut plan = Plan::new(candidates, options.deadline.unwrap_or(config.timeouts.deadline), now());
        plan.has_side_effects = request.has_side_effects();
        plan.restarts_on_cut = options.restarts_on_cut;
        plan.hedge_after = self.hedge_delay(&route, &request).filter(|_| plan.candidates().len() > 1);
        lock(&router.shared.retry_budgets).record_request(now());

        let failover =
            Failover { cause: Cause::Ready, plan, route, model: request.model.clone(), has_stale_answer: false };
        let route = failover.route.clone();
        let (plan, first_step) = self.decide(failover);
        let context = RequestContext { serial, address: router.address()?, router, route, options };
        Ok((RequestTask::new(context, request, std::mem::take(info), plan, memory, running), first_step))
    }

    fn hedge_delay(&self, route: &Route, request: &Request) -> Option<Duration> {
        match self.context.table.settings.config.hedge.as_ref().filter(|hedge| hedge.budget > 0.0)?.after {
            HedgeAfter::Fixed(delay) => Some(delay),
            HedgeAfter::Auto => route.p90_latency(request).map(|p90| p90 * 3 / 2),
        }
    }

    /// Decides what follows a cause. This is where every retry, race and recovery is ordered.
    fn decide(&mut self, failover: Failover) -> (Plan, Step) {
        let Failover { cause, mut plan, route, model, has_stale_answer } = failover;
        let step = plan.on(
            cause,
            &mut Situation {
                config: &self.context.table.settings.config,
                now: now(),
                rng: &mut self.rng,
                budgets: &mut lock(&self.context.shared.retry_budgets),
                is_down: &|target| self.unhealthy.health_of(&route.targets[target], &model) == Health::Unavailable,
                has_stale_answer,
            },
        );
        (plan, step)
    }
}

impl Handler<Complete> for Router {
    type Result = Deferred<Result<Reply, Error>>;

    fn handle(&mut self, message: Complete, _: &mut Context<Self>) -> Self::Result {
        self.start(message, ReplyForm::Plain, std::convert::identity, RequestTask::answer_plain)
    }
}

impl Handler<Embed> for Router {
    type Result = Deferred<Result<Embeddings, Error>>;

    fn handle(&mut self, Embed(message): Embed, _: &mut Context<Self>) -> Self::Result {
        self.start(message, ReplyForm::Plain, Embed, RequestTask::answer_plain)
    }
}

impl Handler<CompleteStream> for Router {
    type Result = Deferred<Result<ReplyStream, Error>>;

    fn handle(&mut self, CompleteStream(message): CompleteStream, _: &mut Context<Self>) -> Self::Result {
        self.start(message, ReplyForm::Stream, CompleteStream, RequestTask::answer_streamed)
    }
}

impl Handler<Failover> for Router {
    type Result = MessageResult<Failover>;

    fn handle(&mut self, failover: Failover, _: &mut Context<Self>) -> Self::Result {
        MessageResult(catch_panic(|| self.decide(failover)))
    }
}

impl Handler<HealthChanged> for Router {
    type Result = ();

    fn handle(&mut self, HealthChanged { provider, health }: HealthChanged, _: &mut Context<Self>) {
        // At a provider that limits its connections, our idle ones would keep out the probes.
        if health.is_unreachable() {
            let clients = self.context.table.providers.iter().zip(&self.context.clients);
            clients.filter(|(handle, _)| handle.id == provider).for_each(|(_, client)| client.close_idle());
        }
        if health == HealthSnapshot::default() {
            self.unhealthy.0.remove(&provider);
        } else {
            self.unhealthy.0.insert(provider, health);
        }
    }
}

impl Handler<TableChanged> for Router {
    type Result = ();

    fn handle(&mut self, _: TableChanged, actor: &mut Context<Self>) {
        self.context = RouterContext::new(actor.address().downgrade(), &self.system, self.context.stopped.clone());
    }
}

/// It is no timer of the actor's own, since that would keep the actor running.
async fn sweep_regularly(router: WeakAddr<Router>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(router) = router.upgrade() else { return };
        router.do_send(Sweep);
    }
}

impl Handler<Sweep> for Router {
    type Result = ();

    fn handle(&mut self, _: Sweep, _: &mut Context<Self>) {
        self.context.clients.iter().for_each(|client| client.sweep());
    }
}

impl Handler<Stop> for Router {
    type Result = ();

    fn handle(&mut self, _: Stop, actor: &mut Context<Self>) {
        actor.stop();
    }
}
