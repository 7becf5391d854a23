//! The Router actor: orders a request's targets, starts its task, and decides what follows each failure.
//!
//! The rules are in [`Plan`]. The Router runs them with what only it knows: each provider's health, and the budgets
//! for retries.

mod admin;
mod candidates;
mod passthrough;
mod table;

use std::{collections::BTreeMap, rc::Rc, sync::Arc, time::Duration};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message, MessageResult};
use rand::rngs::SmallRng;
use tokio::sync::Notify;

pub(super) use self::table::{Route, Table, Target};
use super::{
    SystemHandle, catch_panic,
    messages::{Failover, HealthChanged, Republish, Stop, TableChanged},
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
    types::{Error, Health},
    upstream::Client,
    wire::Request,
};

/// Connections that have been idle for one to two of these are closed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

/// The actor that applications send their messages to: [`Complete`], [`CompleteStream`],
/// [`GetStatus`](crate::GetStatus), [`Shutdown`](crate::Shutdown) and the rest. Its address comes from
/// [`Understudy`](crate::Understudy), and works from any thread and any runtime.
pub struct Router {
    system: SystemHandle,
    pub(super) context: Rc<RouterContext>,
    unhealthy: Unhealthy,
    rng: SmallRng,
}

/// What the request tasks of one Router share. A reload makes a new one, and running requests keep the old.
pub(super) struct RouterContext {
    pub address: Addr<Router>,
    pub table: Arc<Table>,
    /// This thread's client for each provider, in the order of the settings.
    pub clients: Vec<Rc<Client>>,
    pub stopped: Rc<Notify>,
    pub shared: Arc<Shared>,
}

impl RouterContext {
    fn new(address: Addr<Router>, system: &SystemHandle, stopped: Rc<Notify>) -> Rc<Self> {
        let table = system.table();
        let clients = table.providers.iter().map(|provider| Rc::new(Client::new(provider.connector.clone()))).collect();
        Rc::new(Self { address, table, clients, stopped, shared: system.shared.clone() })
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
    /// Starts a Router on this thread.
    pub(crate) fn launch(system: SystemHandle) -> Addr<Self> {
        let mut actor: Context<Self> = super::unbounded_context();
        // Not in `started`, which actix also calls when it drops an actor that never ran, with no timers left.
        actor.run_interval(SWEEP_INTERVAL, |router, _| router.context.clients.iter().for_each(|client| client.sweep()));
        // Registered first, so that a reload is either in the table or still to be announced.
        let rng = system.shared.register(actor.address());
        let context = RouterContext::new(actor.address(), &system, Rc::default());
        actor.run(Self { system, context, unhealthy: Unhealthy::default(), rng })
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
        if message.unparsed_size() > blocking::MAX_INLINE_SIZE {
            return Deferred::from_future(self.parse_and_resend(message, form, wrap));
        }
        match catch_panic(|| self.accept(message, form)).unwrap_or_else(|| Err(Error::internal())) {
            Ok((task, first_step)) => task.spawn(first_step, run),
            Err(error) => {
                record_refusal(&self.context.shared, &error);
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
        async move {
            let parsed = blocking::run(move || catch_panic(|| message.into_parsed(form))).await;
            match parsed.unwrap_or_else(|| Err(Error::internal())) {
                Ok(message) => context.address.send(wrap(message)).await?,
                Err(error) => {
                    record_refusal(&context.shared, &error);
                    Err(error)
                }
            }
        }
    }

    /// Makes a request's task, and decides its first step.
    fn accept(&mut self, message: Complete, form: ReplyForm) -> Result<(RequestTask, Step), Error> {
        let router = self.context.clone();
        let config = &router.table.settings.config;
        let running = router.shared.begin_request()?;
        let (mut request, options) = message.into_parts(form)?;
        request.trust_as_read_only(&config.retry.read_only_tools);
        let mut memory = router.shared.memory.permit();
        if !memory.grow(request.object.bytes().len()) {
            return Err(MemoryBudget::full());
        }
        let route = router.table.route(&request.model)?.clone();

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
        let context = RequestContext { serial: router.shared.next_serial(), router, route, options };
        Ok((RequestTask::new(context, request, plan, memory, running), first_step))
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
        self.context = RouterContext::new(actor.address(), &self.system, self.context.stopped.clone());
    }
}

impl Handler<Stop> for Router {
    type Result = ();

    fn handle(&mut self, _: Stop, actor: &mut Context<Self>) {
        actor.stop();
    }
}
