//! The little state that all threads share. Everything else belongs to one actor.

use core::fmt::NumBuffer;
use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use actix::{Addr, WeakAddr};
use rand::{SeedableRng, rngs::SmallRng};

use super::Router;
use crate::{
    cluster::Cluster,
    config::{Config, ConfigError, Settings},
    policy::{
        provider::DailyBudget,
        request::{RetryBudget, RetryBudgets},
    },
    store::{Cache, Conversations, Ledger, MemoryBudget, StickyMap, lock},
    telemetry::Telemetry,
    types::{Error, Usd},
};

pub(super) struct Shared {
    pub retry_budgets: Mutex<RetryBudgets>,
    /// `daily_usd`, which covers all providers together.
    pub total_budget: Mutex<DailyBudget>,
    pub ledger: Ledger,
    pub cache: Option<Arc<Cache>>,
    /// Which provider holds each recent response or file. One that is forgotten is found again by asking.
    pub holders: StickyMap,
    pub conversations: Conversations,
    pub cluster: Cluster,
    pub telemetry: Telemetry,
    pub memory: MemoryBudget,
    /// Weak, so that a Router stops when the application drops its address.
    routers: Mutex<Vec<WeakAddr<Router>>>,
    rng: Mutex<SmallRng>,
    /// Begins the ids that we give requests, so that they differ between processes.
    id_prefix: String,
    serial: AtomicU64,
    running: AtomicU64,
    is_stopping: AtomicBool,
}

fn hedge_share(config: &Config) -> f64 {
    config.hedge.as_ref().map_or(0.0, |hedge| hedge.budget)
}

impl Shared {
    pub fn new(settings: &Settings, rng: SmallRng) -> Result<Self, ConfigError> {
        let config = &settings.config;
        let ledger = Ledger::open(config.ledger_path().as_deref())?;
        let daily_limit = config.budget.daily_usd.map(Usd::from_dollars);
        let cluster = Cluster::start(settings)?;
        Ok(Self {
            retry_budgets: Mutex::new(RetryBudgets {
                retries: RetryBudget::for_retries(config.retry.budget),
                hedges: RetryBudget::for_hedges(hedge_share(config)),
            }),
            total_budget: DailyBudget::new(daily_limit).into(),
            ledger,
            cache: config.cache.clone().map(|rules| Arc::new(Cache::new(rules))),
            holders: StickyMap::default(),
            conversations: Conversations::new(&config.conversations, cluster.copies(config)),
            cluster,
            telemetry: Telemetry::new(),
            memory: MemoryBudget::new(config.queue.max_buffered),
            routers: Mutex::default(),
            rng: rng.into(),
            id_prefix: format!("req_{:012x}_", rand::random::<u64>() >> 16),
            serial: AtomicU64::new(0),
            running: AtomicU64::new(0),
            is_stopping: AtomicBool::new(false),
        })
    }

    pub fn reconfigure(&self, config: &Config) {
        lock(&self.total_budget).set_limit(config.budget.daily_usd.map(Usd::from_dollars));
        let mut budgets = lock(&self.retry_budgets);
        budgets.retries.set_share(config.retry.budget);
        budgets.hedges.set_share(hedge_share(config));
    }

    /// Registers a Router, and gives it a source of randomness.
    pub fn register(&self, router: WeakAddr<Router>) -> SmallRng {
        lock(&self.routers).push(router);
        SmallRng::from_rng(&mut *lock(&self.rng))
    }

    /// The Routers that still run.
    pub fn routers(&self) -> Vec<Addr<Router>> {
        let mut routers = lock(&self.routers);
        routers.retain(|router| router.upgrade().is_some());
        routers.iter().filter_map(WeakAddr::upgrade).collect()
    }

    /// A number that has not been given out before, and is larger than all that have.
    pub fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, SeqCst)
    }

    /// The id of a request whose caller gave it none.
    pub fn request_id(&self, serial: u64) -> String {
        [&self.id_prefix, serial.format_into(&mut NumBuffer::new())].concat()
    }

    /// Counts a request as running, unless a shutdown has begun.
    pub fn begin_request(self: &Arc<Self>) -> Result<RunningRequest, Error> {
        // Counted first, so that a shutdown either sees the request or is seen by it.
        self.running.fetch_add(1, SeqCst);
        let running = RunningRequest(self.clone());
        if self.is_stopping() { Err(Error::shutting_down()) } else { Ok(running) }
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    /// Returns false if a shutdown had begun already.
    pub fn begin_shutdown(&self) -> bool {
        !self.is_stopping.swap(true, SeqCst)
    }

    pub fn running(&self) -> u64 {
        self.running.load(SeqCst)
    }
}

/// A shutdown waits, for up to `drain`, until every one of these has been dropped.
pub(super) struct RunningRequest(Arc<Shared>);

impl RunningRequest {
    pub fn shared(&self) -> &Shared {
        &self.0
    }
}

impl Drop for RunningRequest {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}
