//! The cluster as Redis holds it.
//!
//! Every key is `{PREFIX}:v1:...`. The braces put them all in one slot of a Redis Cluster, so that one script can use
//! them together.

mod connection;
mod copies;
mod fallback;
mod jobs;
mod quota;

use std::{sync::Arc, time::Instant};

use tokio::sync::{Mutex, mpsc};

use self::{connection::Server, copies::RedisCopies, quota::Quota};
pub(crate) use self::{
    jobs::{JobQueue, TakenJob},
    quota::QuotaLease,
};
use super::{QuotaRequest, SharedCooldown, SharedSpend};
use crate::{
    config::{Config, ConfigError, Settings},
    policy::{Refusal, provider::Tokens},
    store::RemoteCopies,
    types::{RedisStatus, Usd},
};

/// This process's membership in a cluster. Without `[redis]` in the settings, every method does nothing.
pub(crate) struct Cluster(Option<Member>);

struct Member {
    server: Arc<Server>,
    quota: Arc<Quota>,
    jobs: JobQueue,
    cooldowns: Mutex<mpsc::Receiver<SharedCooldown>>,
}

impl Cluster {
    /// Finds the mistakes that [`start`](Self::start) would, without connecting.
    pub fn check(settings: &Settings) -> Result<(), ConfigError> {
        settings.config.redis.iter().try_for_each(|rules| Server::new(rules, &settings.config).map(drop))
    }

    pub fn start(settings: &Settings) -> Result<Self, ConfigError> {
        let Some(rules) = &settings.config.redis else { return Ok(Self(None)) };
        let server = Server::new(rules, &settings.config)?;
        let (sender, cooldowns) = mpsc::channel(1024);
        let quota = Quota::start(server.clone(), settings, sender)
            .map_err(|error| ConfigError::new("redis", format!("the thread for Redis cannot start: {error}")))?;
        let jobs = JobQueue::new(server.clone(), rules.clone());
        Ok(Self(Some(Member { server, quota, jobs, cooldowns: cooldowns.into() })))
    }

    fn quota(&self) -> Option<&Arc<Quota>> {
        Some(&self.0.as_ref()?.quota)
    }

    pub fn jobs(&self) -> Option<&JobQueue> {
        Some(&self.0.as_ref()?.jobs)
    }

    pub fn status(&self) -> Option<RedisStatus> {
        Some(self.quota()?.status())
    }

    /// The store for conversations, if they are shared.
    pub fn copies(&self, config: &Config) -> Option<Box<dyn RemoteCopies>> {
        let member = self.0.as_ref().filter(|_| config.conversations.share)?;
        Some(Box::new(RedisCopies::new(member.server.clone(), config.conversations.clone())))
    }

    /// Whether a shared limit or budget covers this model.
    pub fn has_quota(&self, provider: usize, model: &str) -> bool {
        self.quota().is_some_and(|quota| quota.covers(provider, model))
    }

    /// Reserves capacity and money for one attempt, and waits until it may start.
    pub async fn reserve(&self, request: QuotaRequest) -> Result<Option<QuotaLease>, Refusal> {
        match self.quota().filter(|quota| quota.covers(request.provider, &request.model)) {
            Some(quota) => quota.reserve(request).await.map(Some),
            None => Ok(None),
        }
    }

    /// Records that a job with side effects is about to be sent. Returns false if it must not be.
    pub async fn mark_job_sent(&self, id: &str) -> bool {
        match self.jobs() {
            Some(jobs) => jobs.mark_sent(id).await,
            None => true,
        }
    }

    /// Counts an attempt that was sent without a reservation, as a probe is.
    pub fn count_unreserved(&self, provider: usize, model: &str, tokens: Tokens) {
        if let Some(quota) = self.quota() {
            quota.count_unreserved(provider, model, tokens);
        }
    }

    /// Tells the other processes of a cooldown.
    pub fn share_cooldown(&self, provider: &str, model: &str, until: Instant) {
        if let Some(quota) = self.quota() {
            quota.share_cooldown(provider, model, until);
        }
    }

    /// The next cooldown that another process has shared.
    pub async fn next_cooldown(&self) -> Option<SharedCooldown> {
        self.0.as_ref()?.cooldowns.lock().await.recv().await
    }

    /// Tells the other processes what this one has spent and reserved at a provider today.
    pub fn share_spend(&self, provider: usize, committed: Usd) {
        if let Some(quota) = self.quota() {
            quota.share_spend(provider, committed);
        }
    }

    /// What all processes had spent and reserved on `day`, at the last heartbeat.
    pub fn spend(&self, provider: usize, day: i64) -> Option<SharedSpend> {
        self.quota()?.spend(provider, day)
    }

    /// Sends what Redis has not been told yet, at a shutdown.
    pub async fn leave(&self) {
        if let Some(quota) = self.quota() {
            quota.leave().await;
        }
    }
}
