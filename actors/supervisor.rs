//! The Supervisor actor: starts the others, keeps the schedule of pings, runs probes, and stops everything.

use std::{
    rc::Rc,
    sync::{Arc, Mutex},
    time::Duration,
};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, ResponseFuture, SpawnHandle};
use futures_util::future::join_all;
use rand::rngs::SmallRng;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    Reconfigure, Router, Shared, Shutdown, now,
    permit::Permit,
    provider::{Handle, Ping, Provider, Steer},
    router::TableChanged,
    table::Table,
};
use crate::{
    config::{Config, ConfigError, Settings},
    policy::PROBE_TIMEOUT,
    store::{Prices, Tariff, lock},
    types::{Failure, spoken},
    upstream::{Answered, Client, Exchange, Forwarded, Remote, Role, Trust},
    wire::{Request, protocol},
};

const DRAIN_CHECK: Duration = Duration::from_millis(10);

/// A Provider wants this permit's model probed.
pub(super) struct Suspect(pub Box<Permit>);

/// The Supervisor's order to end at once.
pub(super) struct Stop;

super::notices!(Suspect, Stop);

/// Everything about a start that can fail, done before any actor exists.
pub(crate) struct Prepared {
    settings: Arc<Settings>,
    remotes: Vec<Remote>,
    shared: Arc<Shared>,
}

impl Prepared {
    pub fn new(config: Config, rng: SmallRng) -> Result<Self, ConfigError> {
        let settings = Arc::new(Settings::new(config)?);
        let (remotes, locate) = (remotes(&settings)?, |error| settings.config.locate(error));
        Ok(Self { shared: Arc::new(Shared::new(&settings, rng).map_err(locate)?), remotes, settings })
    }
}

fn remotes(settings: &Arc<Settings>) -> Result<Vec<Remote>, ConfigError> {
    let trust = Trust::default();
    let remotes = settings.endpoints.iter().map(|endpoint| Remote::new(endpoint.clone(), &trust));
    check_prices(settings).and_then(|()| remotes.collect()).map_err(|error| settings.config.locate(error))
}

/// A budget that cannot see a model's cost would pass for holding while it does not.
fn check_prices(settings: &Arc<Settings>) -> Result<(), ConfigError> {
    for (index, endpoint) in
        settings.endpoints.iter().enumerate().filter(|(_, endpoint)| settings.has_budget_over(endpoint))
    {
        let mut prices = Prices::new(settings.clone(), endpoint.clone());
        if let Some(model) =
            endpoint.models.values().find(|model| matches!(prices.tariff(model, now()), Tariff::Unknown))
        {
            let cause = format!("a budget covers `{model}` at `{}`, which has no known price", endpoint.name);
            let fix = format!("add `[prices.\"{model}\"]` with `input` and `output` in dollars for a million tokens");
            return Err(ConfigError::new(format!("provider.{index}.models"), cause).fix(fix));
        }
    }
    Ok(())
}

/// What it takes to start a Router on any thread.
#[derive(Clone)]
pub(crate) struct Wiring {
    pub shared: Arc<Shared>,
    table: Arc<Mutex<Arc<Table>>>,
    pub(super) supervisor: Addr<Supervisor>,
    /// Turns true when a shutdown is complete.
    has_stopped: watch::Receiver<bool>,
}

impl Wiring {
    /// The routing table as of the last reload.
    pub fn table(&self) -> Arc<Table> {
        lock(&self.table).clone()
    }

    /// Begins a shutdown, and ends when that is complete.
    pub fn shut_down(&self) -> impl Future<Output = ()> + use<> {
        self.supervisor.do_send(Shutdown);
        self.stopped()
    }

    pub fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let mut has_stopped = self.has_stopped.clone();
        async move { drop(has_stopped.wait_for(|has_stopped| *has_stopped).await) }
    }
}

pub(crate) struct Supervisor {
    shared: Arc<Shared>,
    table: Arc<Mutex<Arc<Table>>>,
    pings: SpawnHandle,
    has_stopped: watch::Sender<bool>,
}

impl Actor for Supervisor {
    type Context = Context<Self>;
}

impl Supervisor {
    /// Starts a Supervisor, the Providers and a first Router on this thread.
    pub fn launch(Prepared { settings, remotes, shared }: Prepared) -> (Addr<Router>, Wiring) {
        let mut context = super::unbounded_context();
        let providers =
            remotes.into_iter().map(|remote| Provider::launch(remote, &settings, shared.clone(), context.address()));
        let table = Arc::new(Mutex::new(Arc::new(Table::new(settings.clone(), providers.collect()))));
        let (stopping, has_stopped) = watch::channel(false);
        let mut supervisor =
            Self { shared: shared.clone(), table: table.clone(), pings: SpawnHandle::default(), has_stopped: stopping };
        supervisor.schedule_pings(&mut context);
        let supervisor = context.run(supervisor);
        let wiring = Wiring { shared, table, supervisor, has_stopped };
        let router = Router::launch(wiring.clone());
        #[cfg(feature = "redis")]
        {
            super::sharing::pass_on_rests(&wiring.shared, wiring.table());
            actix_rt::spawn(super::worker::work(wiring.shared.clone(), router.clone()));
        }
        (router, wiring)
    }

    fn schedule_pings(&mut self, context: &mut Context<Self>) {
        let table = lock(&self.table).clone();
        context.cancel_future(self.pings);
        let interval = table.settings.config.health.interval;
        self.pings =
            context.run_interval(interval, move |_, _| table.providers.iter().for_each(|provider| provider.tell(Ping)));
    }

    fn reconfigure(&mut self, config: Config, context: &mut Context<Self>) -> Result<(), ConfigError> {
        let (settings, old) = (Arc::new(Settings::new(config)?), lock(&self.table).clone());
        settings.check_change_from(&old.settings)?;
        let remotes = remotes(&settings)?;
        // Nothing below can fail.
        let provider =
            |remote: Remote| match old.providers.iter().find(|known| known.endpoint().name == remote.endpoint.name) {
                Some(known) => known.reconfigured(remote, &settings),
                None => Provider::launch(remote, &settings, self.shared.clone(), context.address()),
            };
        let table = Arc::new(Table::new(settings.clone(), remotes.into_iter().map(provider).collect()));
        let is_gone =
            |known: &&Arc<Handle>| settings.endpoints.iter().all(|endpoint| endpoint.name != known.endpoint().name);
        old.providers.iter().filter(is_gone).for_each(|gone| gone.tell(Steer::Retire));
        self.shared.reconfigure(&settings.config);
        *lock(&self.table) = table;
        self.shared.routers().iter().for_each(|router| router.do_send(TableChanged));
        self.schedule_pings(context);
        Ok(())
    }
}

impl Handler<Reconfigure> for Supervisor {
    type Result = Result<(), ConfigError>;

    fn handle(&mut self, Reconfigure(config): Reconfigure, context: &mut Context<Self>) -> Self::Result {
        let result = super::contained(|| self.reconfigure(config, context));
        result.unwrap_or_else(|| Err(ConfigError::new("", "an internal error stopped the reload")))
    }
}

impl Handler<Suspect> for Supervisor {
    type Result = ();

    fn handle(&mut self, Suspect(mut permit): Suspect, _: &mut Context<Self>) {
        let held = self.shared.buffers.share();
        actix_rt::spawn(async move {
            let (remote, model) = (permit.provider.remote.clone(), permit.model().clone());
            let (api, body) = protocol::probe(permit.api(), &model, remote.endpoint.preset);
            let Ok(request) = Request::parse(api, body) else { return };
            let patience = PROBE_TIMEOUT.min(remote.endpoint.timeouts.request);
            // A connection of its own, so that a probe does not wait on one that died unnoticed.
            let client = Rc::new(Client::new(remote));
            let request = Rc::new(request);
            permit.send(now());
            let probing = async {
                let mut repairs = Vec::new();
                loop {
                    let exchange = Exchange {
                        client: client.clone(),
                        request: request.clone(),
                        model: model.clone(),
                        role: Role::PRIMARY,
                        repairs: repairs.clone(),
                        held: held.another(),
                    };
                    let result = exchange.start(&Forwarded::default(), now()).1.await;
                    match result.as_ref().err().and_then(|failure| failure.repair.clone()) {
                        Some(repair) if repairs.len() < 3 => repairs.push(repair),
                        _ => return result,
                    }
                }
            };
            let silent = |_| Err(Failure::timeout(format!("no answer to a probe in {}", spoken(patience))));
            let result = timeout(patience, probing).await.unwrap_or_else(silent);
            if let Ok(Answered::Whole(reply, meta)) = &result {
                (permit.meter.billing, permit.meter.rest) = (reply.billing, meta.cooldown);
            }
            permit.finish(result.err().as_ref(), now());
        });
    }
}

impl Handler<Shutdown> for Supervisor {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Shutdown, context: &mut Context<Self>) -> Self::Result {
        let (shared, table, supervisor) = (self.shared.clone(), lock(&self.table).clone(), context.address());
        let is_first = shared.begin_shutdown();
        Box::pin(async move {
            if !is_first {
                return;
            }
            let idle = || async {
                while shared.running() > 0 {
                    sleep(DRAIN_CHECK).await;
                }
            };
            let _ = timeout(table.settings.config.server.drain, idle()).await;
            // A Router that stops ends its calls, whose cost must still reach the ledger.
            shared.routers().iter().for_each(|router| router.do_send(Stop));
            let _ = timeout(Duration::from_secs(1), idle()).await;
            join_all(table.providers.iter().map(|provider| provider.status())).await;
            table.providers.iter().for_each(|provider| provider.tell(Stop));
            #[cfg(feature = "redis")]
            if let Some(redis) = &shared.redis {
                redis.quota.flush().await;
            }
            let _ = tokio::task::spawn_blocking(move || shared.ledger.close()).await;
            supervisor.do_send(Stop);
        })
    }
}

impl Handler<Stop> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Stop, context: &mut Context<Self>) {
        self.has_stopped.send_replace(true);
        context.stop();
    }
}
