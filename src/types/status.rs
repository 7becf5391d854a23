//! A snapshot of every provider.

use std::{fmt, sync::Arc, time::Duration};

use serde::Serialize;

use super::{Usd, seconds};

/// Whether a provider or a model should get traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    /// Nothing is known against it.
    #[default]
    Healthy,
    /// It failed recently, is throttled or is on trial. It still gets traffic.
    Degraded,
    /// Its breaker is open.
    Unavailable,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::Unavailable => "unavailable",
        })
    }
}

/// The position of a circuit breaker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BreakerState {
    /// Requests pass.
    #[default]
    Closed,
    /// A few requests pass, as a trial.
    HalfOpen,
    /// Only probes pass.
    Open,
}

impl fmt::Display for BreakerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Closed => "closed",
            Self::HalfOpen => "half-open",
            Self::Open => "open",
        })
    }
}

/// The reply to [`GetStatus`](crate::GetStatus).
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// In the order of the settings.
    pub providers: Vec<ProviderStatus>,
    /// The model names that requests can use. A provider without `models` takes others too.
    pub routes: Vec<Arc<str>>,
    /// Why spend is not reaching the ledger file, while that is so.
    pub ledger_error: Option<String>,
    /// Present if `[redis]` is set.
    pub redis: Option<RedisStatus>,
}

/// How this router stands with Redis.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RedisStatus {
    /// If not, it keeps to one of `routers` equal shares of each limit and budget.
    pub is_sharing: bool,
    /// The routers last seen with the same prefix, this one included.
    pub routers: u64,
    /// Why it is not sharing.
    pub trouble: Option<String>,
}

impl Status {
    /// The provider with this name.
    pub fn provider(&self, name: &str) -> Option<&ProviderStatus> {
        self.providers.iter().find(|provider| &*provider.name == name)
    }
}

/// One provider. It is as available as its best model.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ProviderStatus {
    /// Its name in the settings.
    pub name: Arc<str>,
    /// Lower goes first.
    pub priority: u32,
    /// Degraded as soon as one model is; unavailable once all are.
    pub health: Health,
    /// Why it is not healthy, in plain words.
    pub reason: Option<String>,
    /// Open if the account's breaker is, or if every model's is.
    pub breaker: BreakerState,
    /// The longest current run of failures, of the account or of a model.
    pub consecutive_failures: u32,
    /// Calls that are running now.
    pub in_flight: u64,
    /// Requests that wait for it now.
    pub queued: u64,
    /// What its priced calls have cost since the start.
    pub cost_usd: Usd,
    /// What they have cost today (UTC), earlier runs in the ledger included.
    pub cost_today_usd: Usd,
    /// Calls since the start that have no price, and that the costs leave out.
    pub unpriced_requests: u64,
    /// Its listed models, and any others that were asked for recently.
    pub models: Vec<ModelStatus>,
}

/// One model at one provider.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ModelStatus {
    /// The provider's own name for it.
    pub name: Arc<str>,
    /// Its own health, or the account's where that is worse.
    pub health: Health,
    /// Why it is not healthy, in plain words.
    pub reason: Option<String>,
    /// Its own breaker, or the account's where that is further open.
    pub breaker: BreakerState,
    /// Its current run of failures.
    pub consecutive_failures: u32,
    /// Calls that are running now.
    pub in_flight: u64,
    /// Requests that wait for it now.
    pub queued: u64,
    /// How much longer it rests after throttling.
    #[serde(rename = "cooldown_seconds", serialize_with = "seconds")]
    pub cooldown: Option<Duration>,
    /// What it has cost since the start; `None` if it has no price.
    pub cost_usd: Option<Usd>,
}
