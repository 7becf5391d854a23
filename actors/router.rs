//! The Router actor: picks providers by priority and health, and tells a call where to go when one fails.

use std::{collections::BTreeMap, rc::Rc, sync::Arc, time::Duration};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message, MessageResult, ResponseFuture};
use futures_util::future::join_all;
use rand::rngs::SmallRng;

use super::{
    Complete, CompleteStream, Deferred, Embed, Embeddings, GetCostReport, GetStatus, Reply, ReplyStream, Shutdown,
    Wiring,
    call::{Call, Caller, Home, failed},
    complete::Options,
    contained,
    errands::{Counter, Site},
    now,
    provider::{Republish, Standing},
    supervisor::Stop,
    table::{Route, Table, Target},
};
use crate::{
    policy::{Candidate, Plan, Seat, Situation, Step, order},
    store::{Buffers, lock},
    types::{Api, CostReport, Error, Health, Status, one_line},
    wire::Request,
};

/// Connections that have been idle for one to two of these are closed.
const SWEEP_EVERY: Duration = Duration::from_secs(30);

/// A provider's standing has changed.
pub(super) struct HealthChanged(pub Arc<str>, pub Standing);

/// The settings have been reloaded.
pub(super) struct TableChanged;

super::notices!(HealthChanged, TableChanged);

/// A call's provider has failed, refused or stalled, and it asks what to do next.
pub(super) struct Failover {
    pub plan: Plan,
    pub route: Arc<Route>,
    /// The name that the request gave.
    pub model: Arc<str>,
}

impl Message for Failover {
    type Result = Option<(Plan, Step)>;
}

/// The actor that applications send their messages to: [`Complete`], [`CompleteStream`], [`GetStatus`],
/// [`Shutdown`] and the rest. Its address comes from [`Understudy`](crate::Understudy), and works from any
/// thread and any runtime.
pub struct Router {
    pub(super) wiring: Wiring,
    pub(super) table: Arc<Table>,
    pub(super) home: Rc<Home>,
    /// What each provider last published, unless that was good health.
    ailing: BTreeMap<Arc<str>, Standing>,
    rng: SmallRng,
}

impl Actor for Router {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        self.table.providers.iter().for_each(|provider| provider.tell(Republish));
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.home.has_stopped.notify_waiters();
    }
}

impl Router {
    /// Starts a Router on this thread.
    pub(crate) fn launch(wiring: Wiring) -> Addr<Self> {
        let mut context: Context<Self> = super::unbounded_context();
        // Not in `started`, which actix also calls when it drops an actor that never ran, with no timers left.
        context.run_interval(SWEEP_EVERY, |router, _| router.home.clients.iter().for_each(|client| client.sweep()));
        // Enrolled first, so that a reload is either in the table or still to be heard of.
        let (rng, table) = (wiring.shared.enrol(context.address()), wiring.table());
        let home = Home::new(context.address(), &table, wiring.shared.clone(), Rc::default());
        context.run(Self { wiring, table, home, ailing: BTreeMap::new(), rng })
    }

    /// Runs a request as a task of its own, or refuses it.
    fn begin<T: 'static>(
        &mut self,
        message: Complete,
        is_stream: bool,
        run: impl AsyncFnOnce(&mut Call, &mut Caller<T>) + 'static,
    ) -> Deferred<Result<T, Error>> {
        let accepted = contained(|| self.accept(message, is_stream)).unwrap_or_else(|| Err(Error::internal()));
        Call::spawn(accepted.inspect_err(|error| self.home.shared.telemetry.finished(&failed(error))), run)
    }

    fn accept(&mut self, message: Complete, is_stream: bool) -> Result<Call, Error> {
        let (shared, now) = (&self.wiring.shared, now());
        let running = shared.begin_request().ok_or_else(Error::shutting_down)?;
        let (mut request, options) = message.into_parts(is_stream)?;
        request.trust_as_read_only(&self.home.settings.config.retry.read_only_tools);
        let mut held = shared.buffers.share();
        if !held.grow(request.object.bytes().len()) {
            return Err(Buffers::full());
        }
        let route = self.table.route(&request.model)?.clone();
        let deadline = now + options.deadline.unwrap_or(self.home.settings.config.timeouts.deadline);
        let mut plan = Plan::new(self.seats(&route, &request, &options)?, deadline);
        lock(&running.shared.retries).note_request(now);
        let first = self.next_step(&mut plan, &route, &request.model);
        Ok(Call::new(self.home.clone(), running, held, route, request, options, (plan, first)))
    }

    /// The route's candidates that the request allows, best first.
    fn seats(&mut self, route: &Route, request: &Request, options: &Options) -> Result<Vec<Seat>, Error> {
        let (model, allowed) = (&*request.model, options.providers.as_deref());
        let is_named = |name: &str, provider: &str| name.trim().eq_ignore_ascii_case(provider);
        let exists =
            |name: &&String| self.home.settings.endpoints.iter().any(|endpoint| is_named(name, &endpoint.name));
        if let Some(unknown) = allowed.into_iter().flatten().find(|name| !exists(name)) {
            return Err(Error::invalid(format!("there is no provider named `{}`", one_line(unknown))));
        }
        let candidates = route.targets.iter().enumerate().map(|(index, target)| {
            let (provider, endpoint) = (&target.provider, target.provider.endpoint());
            let (name, priority, weight) = (&*endpoint.name, endpoint.priority, endpoint.weight);
            let health = health(&self.ailing, target, model);
            Candidate {
                index,
                name,
                priority,
                weight,
                health,
                latency: provider.latency(),
                in_flight: provider.in_flight(),
            }
        });
        let mut candidates: Vec<_> = candidates
            .filter(|one| allowed.is_none_or(|names| names.iter().any(|name| is_named(name, one.name))))
            .collect();
        if candidates.is_empty() {
            return Err(Error::invalid(format!(
                "none of the providers that the request allows serves `{}`",
                one_line(model)
            )));
        }
        if request.api == Api::Embeddings {
            keep_able(&mut candidates, route, request)?;
        }
        order(&mut candidates, self.home.settings.config.routing.balance, options.affinity.as_deref(), &mut self.rng);
        Ok(candidates.iter().map(|one| Seat::new(one.index, route.targets[one.index].provider.endpoint())).collect())
    }

    /// A request to count tokens, and the providers that can count them.
    pub(super) fn token_counters(&mut self, message: Complete) -> Result<(Request, Vec<Counter>), Error> {
        let (request, options) = message.into_parts(false)?;
        let route = self.table.route(&request.model)?.clone();
        let seats = self.seats(&route, &request, &options)?;
        let counters = seats.iter().map(|seat| &route.targets[seat.index]).filter(|target| {
            let counts = request.api != Api::Chat && target.provider.endpoint().speaks(request.api);
            counts && health(&self.ailing, target, &request.model) != Health::Unavailable
        });
        let site = |target: &Target| Site::new(&self.home, target.slot, options.headers_for(request.api));
        let counters =
            counters.map(|target| (site(target), target.model.as_ref().unwrap_or(&request.model).clone())).collect();
        Ok((request, counters))
    }

    /// Reads a request and makes sure that some provider could take it.
    #[cfg(feature = "redis")]
    pub(super) fn check(&mut self, message: Complete) -> Result<(Request, Options), Error> {
        let (request, options) = message.into_parts(false)?;
        let route = self.table.route(&request.model)?.clone();
        self.seats(&route, &request, &options).map(|_| (request, options))
    }

    fn next_step(&mut self, plan: &mut Plan, route: &Route, model: &str) -> Step {
        let (config, now) = (&self.home.settings.config, now());
        let has_retry_budget = &|| lock(&self.wiring.shared.retries).has_room(now);
        let is_down = &|index: usize| health(&self.ailing, &route.targets[index], model) == Health::Unavailable;
        plan.next(&mut Situation { config, now, rng: &mut self.rng, has_retry_budget, is_down })
    }
}

/// Keeps the candidates that have the request's endpoint and, for embeddings, the same model as the first of them.
fn keep_able(candidates: &mut Vec<Candidate>, route: &Route, request: &Request) -> Result<(), Error> {
    let endpoint = |one: &Candidate| route.targets[one.index].provider.endpoint();
    let identity =
        |one: &Candidate| endpoint(one).identity_of(route.targets[one.index].model.as_ref().unwrap_or(&request.model));
    candidates.retain(|one| endpoint(one).api_for(request.api).is_some());
    // By the settings alone, since the model must not change with health or chance.
    let first = candidates.iter().min_by_key(|one| (one.priority, one.index)).map(identity).ok_or_else(|| {
        Error::invalid(format!(
            "no provider of `{}` has the endpoint `{}`",
            one_line(&request.model),
            request.api.path()
        ))
    })?;
    candidates.retain(|one| request.api != Api::Embeddings || identity(one) == first);
    Ok(())
}

fn health(ailing: &BTreeMap<Arc<str>, Standing>, target: &Target, model: &str) -> Health {
    let Some((account, models)) = ailing.get(&target.provider.endpoint().name) else { return Health::Healthy };
    *models.get(target.model.as_deref().unwrap_or(model)).unwrap_or(account)
}

impl Handler<Complete> for Router {
    type Result = Deferred<Result<Reply, Error>>;

    fn handle(&mut self, message: Complete, _: &mut Context<Self>) -> Self::Result {
        self.begin(message, false, Call::answer_whole)
    }
}

impl Handler<Embed> for Router {
    type Result = Deferred<Result<Embeddings, Error>>;

    fn handle(&mut self, Embed(message): Embed, _: &mut Context<Self>) -> Self::Result {
        self.begin(message, false, Call::answer_whole)
    }
}

impl Handler<CompleteStream> for Router {
    type Result = Deferred<Result<ReplyStream, Error>>;

    fn handle(&mut self, CompleteStream(message): CompleteStream, _: &mut Context<Self>) -> Self::Result {
        self.begin(message, true, Call::answer_streaming)
    }
}

impl Handler<Failover> for Router {
    type Result = MessageResult<Failover>;

    fn handle(&mut self, Failover { mut plan, route, model }: Failover, _: &mut Context<Self>) -> Self::Result {
        MessageResult(contained(|| self.next_step(&mut plan, &route, &model)).map(|step| (plan, step)))
    }
}

impl Handler<HealthChanged> for Router {
    type Result = ();

    fn handle(&mut self, HealthChanged(provider, standing): HealthChanged, _: &mut Context<Self>) {
        if standing == Standing::default() {
            self.ailing.remove(&provider);
        } else {
            self.ailing.insert(provider, standing);
        }
    }
}

impl Handler<GetStatus> for Router {
    type Result = ResponseFuture<Status>;

    fn handle(&mut self, _: GetStatus, _: &mut Context<Self>) -> Self::Result {
        let (table, shared) = (self.table.clone(), self.home.shared.clone());
        Box::pin(async move {
            let providers = join_all(table.providers.iter().map(|provider| provider.status()))
                .await
                .into_iter()
                .flatten()
                .collect();
            let (routes, ledger_error, redis) = (table.names(), shared.ledger.error(), shared.redis_status());
            let mut status =
                Status { providers, routes, running: shared.running(), ledger_error, redis, ..Status::default() };
            shared.telemetry.fill_in(&mut status);
            status
        })
    }
}

impl Handler<TableChanged> for Router {
    type Result = ();

    /// Calls that have begun keep the old table and its connections.
    fn handle(&mut self, _: TableChanged, context: &mut Context<Self>) {
        self.table = self.wiring.table();
        self.home = Home::new(context.address(), &self.table, self.home.shared.clone(), self.home.has_stopped.clone());
        self.ailing.retain(|name, _| self.table.providers.iter().any(|provider| provider.endpoint().name == *name));
    }
}

impl Handler<GetCostReport> for Router {
    type Result = ResponseFuture<CostReport>;

    fn handle(&mut self, _: GetCostReport, context: &mut Context<Self>) -> Self::Result {
        // Once every Provider has answered, it has booked every call that ended before this message.
        let (booked, shared) = (self.handle(GetStatus, context), self.wiring.shared.clone());
        Box::pin(async move {
            booked.await;
            shared.ledger.report()
        })
    }
}

impl Handler<Shutdown> for Router {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Shutdown, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.wiring.shut_down())
    }
}

impl Handler<Stop> for Router {
    type Result = ();

    fn handle(&mut self, _: Stop, context: &mut Context<Self>) {
        context.stop();
    }
}
