//! The Supervisor actor: starts the others, keeps the schedule of pings, runs probes, and stops everything.

use std::{rc::Rc, sync::Arc, time::Duration};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, ResponseFuture};
use actix_http::header::HeaderMap;
use futures_util::future::join_all;
use rand::rngs::SmallRng;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    Router, Shared, Shutdown, now,
    permit::Permit,
    provider::{Ping, Provider},
    table::Table,
};
use crate::{
    config::{Config, ConfigError, Settings},
    policy::PROBE_TIMEOUT,
    store::{Prices, Tariff},
    types::{Failure, spoken},
    upstream::{Answered, Client, Exchange, Remote, Trust},
    wire::{Request, codec},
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
        let (config, trust) = (&settings.config, Trust::default());
        let locate = |error| config.locate(error);
        check_prices(&settings).map_err(locate)?;
        let remotes = settings.endpoints.iter().map(|endpoint| Remote::new(endpoint.clone(), &trust));
        let remotes = remotes.collect::<Result<_, _>>().map_err(locate)?;
        Ok(Self { shared: Arc::new(Shared::new(&settings, rng).map_err(locate)?), remotes, settings })
    }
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
    pub table: Arc<Table>,
    supervisor: Addr<Supervisor>,
    /// Turns true when a shutdown is complete.
    has_stopped: watch::Receiver<bool>,
}

impl Wiring {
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
    table: Arc<Table>,
    has_stopped: watch::Sender<bool>,
}

impl Actor for Supervisor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(self.table.settings.config.health.interval, |supervisor, _| {
            supervisor.table.providers.iter().for_each(|provider| provider.tell(Ping));
        });
    }
}

impl Supervisor {
    /// Starts a Supervisor, the Providers and a first Router on this thread.
    pub fn launch(Prepared { settings, remotes, shared }: Prepared) -> (Addr<Router>, Wiring) {
        let context = super::unbounded_context();
        let providers =
            remotes.into_iter().map(|remote| Provider::launch(remote, &settings, shared.clone(), context.address()));
        let table = Arc::new(Table::new(settings.clone(), providers.collect()));
        let (stopping, has_stopped) = watch::channel(false);
        let supervisor = context.run(Self { shared: shared.clone(), table: table.clone(), has_stopped: stopping });
        let wiring = Wiring { shared, table, supervisor, has_stopped };
        let router = Router::launch(wiring.clone());
        #[cfg(feature = "redis")]
        {
            super::sharing::pass_on_rests(&wiring.shared, wiring.table.clone());
            actix_rt::spawn(super::worker::work(wiring.shared.clone(), router.clone()));
        }
        (router, wiring)
    }
}

impl Handler<Suspect> for Supervisor {
    type Result = ();

    fn handle(&mut self, Suspect(mut permit): Suspect, _: &mut Context<Self>) {
        let held = self.shared.buffers.share();
        actix_rt::spawn(async move {
            let (remote, model) = (permit.provider.remote.clone(), permit.model().clone());
            let (api, body) = codec::probe(permit.api(), &model, remote.endpoint.preset);
            let Ok(request) = Request::parse(api, body) else { return };
            let patience = PROBE_TIMEOUT.min(remote.endpoint.timeouts.request);
            // A connection of its own, so that a probe does not wait on one that died unnoticed.
            let client = Rc::new(Client::new(remote));
            let exchange = Exchange { client, request: Rc::new(request), model, headers: HeaderMap::new(), held };
            permit.send(now());
            let silent = |_| Err(Failure::timeout(format!("no answer to a probe in {}", spoken(patience))));
            let outgoing = exchange.outgoing();
            let result = timeout(patience, exchange.run(outgoing)).await.unwrap_or_else(silent);
            if let Ok(Answered::Whole(reply, rest)) = &result {
                (permit.meter.billing, permit.meter.rest) = (reply.billing, *rest);
            }
            permit.finish(result.err().as_ref(), now());
        });
    }
}

impl Handler<Shutdown> for Supervisor {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Shutdown, context: &mut Context<Self>) -> Self::Result {
        let (shared, table, supervisor) = (self.shared.clone(), self.table.clone(), context.address());
        let is_first = shared.begin_shutdown();
        Box::pin(async move {
            if !is_first {
                return;
            }
            let idle = || async {
                while !shared.is_idle() {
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
