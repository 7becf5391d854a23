//! The little that all threads share. Everything else belongs to one actor.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use actix::Addr;
use rand::{SeedableRng, rngs::SmallRng};

use super::Router;
use crate::{
    config::{Config, ConfigError, Settings},
    policy::{Allowance, Purse},
    store::{Buffers, Cache, Conversations, Ledger, Pins, lock, today},
    telemetry::Telemetry,
    types::{RedisStatus, Usd},
};

pub(crate) struct Shared {
    pub(super) retries: Mutex<Allowance>,
    pub(super) hedges: Mutex<Allowance>,
    /// The budget of all providers together.
    pub(super) purse: Mutex<Purse>,
    pub(super) ledger: Ledger,
    pub(super) cache: Option<Arc<Cache>>,
    /// Who holds each recent response or file. One that is forgotten is found again by asking.
    pub(super) pins: Pins,
    pub(super) conversations: Conversations,
    #[cfg(feature = "redis")]
    pub(super) redis: Option<super::sharing::Sharing>,
    pub(super) telemetry: Telemetry,
    pub buffers: Buffers,
    routers: Mutex<Vec<Addr<Router>>>,
    rng: Mutex<SmallRng>,
    serial: AtomicU64,
    running: AtomicU64,
    is_stopping: AtomicBool,
}

impl Shared {
    pub(super) fn new(settings: &Settings, rng: SmallRng) -> Result<Self, ConfigError> {
        let config = &settings.config;
        let ledger = Ledger::open(config.ledger_path().as_deref())?;
        let purse = Purse::new(config.budget.daily_usd.map(Usd::from_dollars), today(), ledger.spent(today(), None));
        #[allow(unused_mut)]
        let mut conversations = Conversations::new(&config.conversations);
        #[cfg(feature = "redis")]
        let redis = super::sharing::Sharing::new(settings)?;
        #[cfg(feature = "redis")]
        if let Some(redis) = redis.as_ref().filter(|_| config.conversations.share) {
            conversations.shared =
                Some(crate::store::redis::SharedCopies::new(redis.server.clone(), config.conversations.clone()));
        }
        Ok(Self {
            conversations,
            retries: Allowance::for_retries(config.retry.budget).into(),
            hedges: Allowance::for_hedges(config.hedge.as_ref().map_or(0.0, |hedge| hedge.budget)).into(),
            purse: purse.into(),
            ledger,
            cache: config.cache.clone().map(|rules| Arc::new(Cache::new(rules))),
            pins: Pins::default(),
            #[cfg(feature = "redis")]
            redis,
            telemetry: Telemetry::default(),
            buffers: Buffers::new(config.queue.max_buffered),
            routers: Mutex::default(),
            rng: rng.into(),
            serial: AtomicU64::new(0),
            running: AtomicU64::new(0),
            is_stopping: AtomicBool::new(false),
        })
    }

    pub(super) fn reconfigure(&self, config: &Config) {
        lock(&self.retries).set_share(config.retry.budget);
        lock(&self.hedges).set_share(config.hedge.as_ref().map_or(0.0, |hedge| hedge.budget));
        lock(&self.purse).set_limit(config.budget.daily_usd.map(Usd::from_dollars));
    }

    pub(super) fn redis_status(&self) -> Option<RedisStatus> {
        #[cfg(feature = "redis")]
        return self.redis.as_ref().map(|redis| redis.quota.status());
        #[cfg(not(feature = "redis"))]
        None
    }

    /// Makes a Router known, and gives it randomness of its own.
    pub(super) fn enrol(&self, router: Addr<Router>) -> SmallRng {
        lock(&self.routers).push(router);
        SmallRng::from_rng(&mut *lock(&self.rng))
    }

    /// The Routers whose threads still run.
    pub(super) fn routers(&self) -> Vec<Addr<Router>> {
        let mut routers = lock(&self.routers);
        routers.retain(Addr::connected);
        routers.clone()
    }

    /// Counts a request in and gives it its number, unless a shutdown has begun.
    pub(super) fn begin_request(self: &Arc<Self>) -> Option<Running> {
        // Counted first, so that a shutdown either sees the request or is seen by it.
        self.running.fetch_add(1, SeqCst);
        let running = Running { serial: self.serial.fetch_add(1, SeqCst), shared: self.clone() };
        (!self.is_stopping()).then_some(running)
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    /// Whether this call is the one that began the shutdown.
    pub(super) fn begin_shutdown(&self) -> bool {
        !self.is_stopping.swap(true, SeqCst)
    }

    pub(super) fn running(&self) -> u64 {
        self.running.load(SeqCst)
    }
}

/// A request that a shutdown must wait for.
pub(super) struct Running {
    pub serial: u64,
    pub shared: Arc<Shared>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.shared.running.fetch_sub(1, SeqCst);
    }
}
