//! The Supervisor actor: starts the others, runs the health checks, applies reloads, and stops everything.

mod alerts;
mod health_checks;
mod validation;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message, SpawnHandle};
use futures_util::future::join_all;
use rand::rngs::SmallRng;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

#[cfg(feature = "gateway")]
pub(super) use self::health_checks::ping;
pub(crate) use self::validation::ValidatedConfig;
use super::{
    catch_panic,
    messages::{Admin, ClusterUpdate, Released, Stop, TableChanged},
    provider::Provider,
    router::Table,
    shared::Shared,
};
use crate::{
    api::Shutdown,
    blocking,
    clock::{self, PauseWatcher},
    config::{Config, ConfigError},
    store::lock,
    upstream::Connector,
};

/// How often a shutdown looks whether the last request has ended.
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long requests that were cut off get to return their permits.
const CUT_OFF_GRACE: Duration = Duration::from_secs(1);

/// What it takes to start a Router on any thread, and to reload or stop the system.
#[derive(Clone)]
pub(crate) struct SystemHandle {
    pub(super) shared: Arc<Shared>,
    table: Arc<Mutex<Arc<Table>>>,
    supervisor: Addr<Supervisor>,
    /// Held during a reload, so that reloads apply in the order in which they came.
    reloading: Arc<tokio::sync::Mutex<()>>,
    has_stopped: watch::Receiver<bool>,
}

impl SystemHandle {
    /// The routing table as of the last reload.
    pub(super) fn table(&self) -> Arc<Table> {
        lock(&self.table).clone()
    }

    /// Applies the settings that `load` gives. Loading and checking them reads files, so it runs on the blocking pool.
    pub(super) fn reconfigure<F>(&self, load: F) -> impl Future<Output = Result<(), ConfigError>> + use<F>
    where
        F: FnOnce() -> Result<Config, ConfigError> + Send + 'static,
    {
        let system = self.clone();
        async move {
            let _reloading = system.reloading.lock().await;
            let validated = blocking::run(|| catch_panic(|| ValidatedConfig::new(load()?))).await;
            let applied = system.supervisor.send(validated.ok_or_else(reload_panicked)??).await;
            applied.unwrap_or_else(|_| Err(ConfigError::new("", "Understudy is shutting down")))
        }
    }

    /// Begins a shutdown, and ends when that is complete.
    pub fn shut_down(&self) -> impl Future<Output = ()> + use<> {
        self.supervisor.do_send(Shutdown);
        self.stopped()
    }

    pub fn stop_guard(&self) -> StopGuard {
        StopGuard(self.supervisor.clone())
    }

    pub fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let mut has_stopped = self.has_stopped.clone();
        async move { drop(has_stopped.wait_for(|has_stopped| *has_stopped).await) }
    }
}

/// Dropping it shuts the system down, once the last request has ended.
pub(crate) struct StopGuard(Addr<Supervisor>);

impl Drop for StopGuard {
    fn drop(&mut self) {
        self.0.do_send(Released);
    }
}

fn reload_panicked() -> ConfigError {
    ConfigError::new("", "an internal error stopped the reload")
}

pub(crate) struct Supervisor {
    shared: Arc<Shared>,
    table: Arc<Mutex<Arc<Table>>>,
    pings: SpawnHandle,
    has_stopped: watch::Sender<bool>,
    _pause_watcher: Option<Arc<PauseWatcher>>,
}

impl Actor for Supervisor {
    type Context = Context<Self>;
}

impl Supervisor {
    /// Opens the ledger and joins the cluster. The result starts the Supervisor and the Providers on the thread that calls it.
    pub fn prepare(config: Config, rng: SmallRng) -> Result<impl FnOnce() -> SystemHandle + Send + use<>, ConfigError> {
        let validated = ValidatedConfig::new(config)?;
        let shared = Shared::new(&validated.settings, rng).map_err(|error| validated.settings.config.locate(error))?;
        Ok(move || Self::launch(validated, Arc::new(shared)))
    }

    fn launch(validated: ValidatedConfig, shared: Arc<Shared>) -> SystemHandle {
        let ValidatedConfig { settings, connectors, webhook } = validated;
        let mut actor = super::unbounded_context();
        let launch_provider = |connector| Provider::launch(connector, &settings, shared.clone(), actor.address());
        let providers = connectors.into_iter().map(launch_provider).collect();
        let table = Arc::new(Mutex::new(Arc::new(Table::new(settings, providers, webhook))));
        let (stopping, has_stopped) = watch::channel(false);
        let mut supervisor = Self {
            shared: shared.clone(),
            table: table.clone(),
            pings: SpawnHandle::default(),
            has_stopped: stopping,
            _pause_watcher: clock::watch_for_pauses(),
        };
        supervisor.schedule_pings(&mut actor);
        let system =
            SystemHandle { shared, table, supervisor: actor.run(supervisor), reloading: Arc::default(), has_stopped };

        actix_rt::spawn(forward_cooldowns(system.clone()));
        actix_rt::spawn(alerts::send_alerts(system.clone(), system.shared.telemetry.alerts()));
        #[cfg(feature = "redis")]
        if system.shared.cluster.jobs().is_some() {
            let router = super::Router::launch(system.clone(), None, Vec::new());
            actix_rt::spawn(super::jobs::work(system.shared.clone(), router));
        }
        system
    }

    fn apply(&mut self, validated: ValidatedConfig, actor: &mut Context<Self>) -> Result<(), ConfigError> {
        let ValidatedConfig { settings, connectors, webhook } = validated;
        let old = lock(&self.table).clone();
        settings.check_change_from(&old.settings)?;
        // Nothing below can fail, so no reload is half applied.
        let provider = |connector: Connector| match old
            .providers
            .iter()
            .find(|known| known.settings().name == connector.provider.name)
        {
            Some(known) => known.reconfigure(connector, &settings),
            None => Provider::launch(connector, &settings, self.shared.clone(), actor.address()),
        };
        let table = Arc::new(Table::new(settings.clone(), connectors.into_iter().map(provider).collect(), webhook));
        for removed in old.providers.iter().filter(|known| table.providers.iter().all(|kept| kept.id != known.id)) {
            removed.tell(Admin::Retire);
        }
        self.shared.reconfigure(&settings.config);
        *lock(&self.table) = table;
        for router in self.shared.routers() {
            router.do_send(TableChanged);
        }
        self.schedule_pings(actor);
        Ok(())
    }
}

/// Hands the cooldowns of other processes to this one's Providers.
async fn forward_cooldowns(system: SystemHandle) {
    let forwarding = async {
        while let Some(cooldown) = system.shared.cluster.next_cooldown().await {
            if let Ok(provider) = system.table().provider(&cooldown.provider) {
                provider.tell(ClusterUpdate::Cooldown { model: cooldown.model, until: cooldown.until });
            }
        }
    };
    tokio::select! {
        () = forwarding => {}
        () = system.stopped() => {}
    }
}

impl Message for ValidatedConfig {
    type Result = Result<(), ConfigError>;
}

impl Handler<ValidatedConfig> for Supervisor {
    type Result = Result<(), ConfigError>;

    fn handle(&mut self, validated: ValidatedConfig, actor: &mut Context<Self>) -> Self::Result {
        catch_panic(|| self.apply(validated, actor)).ok_or_else(reload_panicked)?
    }
}

impl Handler<Shutdown> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Shutdown, actor: &mut Context<Self>) {
        if self.shared.begin_shutdown() {
            actix_rt::spawn(shut_down(self.shared.clone(), lock(&self.table).clone(), actor.address()));
        }
    }
}

impl Handler<Released> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Released, actor: &mut Context<Self>) {
        actor.run_interval(DRAIN_POLL_INTERVAL, |supervisor, actor| {
            if supervisor.shared.running() == 0 {
                supervisor.handle(Shutdown, actor);
            }
        });
    }
}

async fn shut_down(shared: Arc<Shared>, table: Arc<Table>, supervisor: Addr<Supervisor>) {
    let idle = async || {
        while shared.running() > 0 {
            sleep(DRAIN_POLL_INTERVAL).await;
        }
    };
    let _ = timeout(table.settings.config.server.drain, idle()).await;
    // A Router that stops cuts off its requests, whose cost must still reach the ledger.
    for router in shared.routers() {
        router.do_send(Stop);
    }
    let _ = timeout(CUT_OFF_GRACE, idle()).await;
    // Once a Provider has answered, it has handled every permit that was returned before.
    join_all(table.providers.iter().map(|provider| provider.status())).await;
    for provider in &table.providers {
        provider.tell(Stop);
    }
    shared.cluster.leave().await;
    blocking::run(move || shared.ledger.close()).await;
    supervisor.do_send(Stop);
}

impl Handler<Stop> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Stop, actor: &mut Context<Self>) {
        self.has_stopped.send_replace(true);
        actor.stop();
    }
}
