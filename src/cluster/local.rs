//! A cluster of one process, for builds without Redis. Each method is documented on its twin in `redis/mod.rs`.

use std::time::Instant;

use super::{QuotaRequest, SharedCooldown, SharedSpend};
use crate::{
    config::{Config, ConfigError, Settings},
    policy::{Refusal, provider::Tokens},
    store::RemoteCopies,
    types::{RedisStatus, Usd},
};

pub(crate) struct Cluster;

pub(crate) enum QuotaLease {}

impl QuotaLease {
    pub fn settle(self, _: Option<Tokens>) {}
}

impl Cluster {
    pub fn check(_: &Settings) -> Result<(), ConfigError> {
        Ok(())
    }

    pub fn start(_: &Settings) -> Result<Self, ConfigError> {
        Ok(Self)
    }

    pub fn status(&self) -> Option<RedisStatus> {
        None
    }

    pub fn copies(&self, _: &Config) -> Option<Box<dyn RemoteCopies>> {
        None
    }

    pub fn has_quota(&self, _: usize, _: &str) -> bool {
        false
    }

    pub async fn reserve(&self, _: QuotaRequest) -> Result<Option<QuotaLease>, Refusal> {
        Ok(None)
    }

    pub async fn mark_job_sent(&self, _: &str) -> bool {
        true
    }

    pub fn count_unreserved(&self, _: usize, _: &str, _: Tokens) {}

    pub fn share_cooldown(&self, _: &str, _: &str, _: Instant) {}

    pub async fn next_cooldown(&self) -> Option<SharedCooldown> {
        None
    }

    pub fn share_spend(&self, _: usize, _: Usd) {}

    pub fn spend(&self, _: usize, _: i64) -> Option<SharedSpend> {
        None
    }

    pub async fn leave(&self) {}
}
