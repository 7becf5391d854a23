//! A snapshot of every provider.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use serde::Serialize;

use super::{Attempt, Outage, RouteStatus, Usage, Usd, Verdict, seconds};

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
    /// Every route and pattern, with who answers it now.
    pub route_statuses: Vec<RouteStatus>,
    /// The outages that have not ended, and then the last 50 that have, newest first.
    pub outages: Vec<Outage>,
    /// When this process started, in Unix seconds.
    pub since: u64,
    /// A shutdown has begun, so new requests are refused.
    pub is_stopping: bool,
    /// `daily_usd` is spent, or has begun to refuse requests.
    pub is_over_budget: bool,
    /// What all providers have cost today (UTC), also those that have since been renamed or removed.
    pub cost_today_usd: Usd,
    /// Today's calls without a price, which that cost leaves out.
    pub unpriced_requests_today: u64,
    /// Requests that have begun and not ended, whether they wait, call or stream.
    pub running: u64,
    /// How requests have ended since the start.
    pub requests: Requests,
    /// The last five minutes, in slices of five seconds. Slices in which nothing happened may be missing.
    pub history: Vec<Slice>,
    /// The last twenty requests that were rescued or lost after a call, newest first.
    pub incidents: Vec<Incident>,
    /// Why spend is not reaching the ledger file, while that is so.
    pub ledger_error: Option<String>,
    /// Present if `[redis]` is set.
    pub redis: Option<RedisStatus>,
}

/// Counts of requests by their [`Ending`](crate::Ending).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Requests {
    /// By their first attempt, or by a fresh cached answer.
    pub answered: u64,
    /// Answered after an attempt had failed or stalled, or by a stale cached answer.
    pub rescued: u64,
    /// At fault themselves.
    pub rejected: u64,
    /// Given an error that was no fault of their own.
    pub lost: u64,
    /// Left by their callers.
    pub abandoned: u64,
    /// The abandoned ones whose answer had not begun.
    pub given_up: u64,
    /// The answered and rescued ones that a route's later target answered.
    pub from_backup: u64,
}

/// Five seconds of traffic.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Slice {
    /// Its start, in Unix seconds.
    pub at: u64,
    /// Requests, by who answered them.
    pub answered: BTreeMap<Arc<str>, u64>,
    /// Calls that providers failed, and stalls.
    pub failed_calls: u64,
    /// Requests that were lost.
    pub lost: u64,
    /// Requests whose callers left before an answer began.
    pub given_up: u64,
    /// Requests that were at fault themselves.
    pub rejected: u64,
}

/// A request that did not go smoothly.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Incident {
    /// Its end, in Unix seconds.
    pub at: u64,
    /// If not, it was rescued.
    pub is_lost: bool,
    /// Its calls.
    pub attempts: Vec<Attempt>,
}

/// Times of the last 128 answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Percentiles {
    /// The median.
    #[serde(serialize_with = "seconds")]
    pub p50: Duration,
    /// What one in twenty exceeds.
    #[serde(serialize_with = "seconds")]
    pub p95: Duration,
}

/// How a provider's or a model's calls have gone, and what comes next.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Vitals {
    /// How long it has had its present health.
    #[serde(rename = "health_for_seconds", serialize_with = "seconds")]
    pub health_for: Duration,
    /// The time until an open breaker is probed.
    #[serde(rename = "next_probe_seconds", serialize_with = "seconds")]
    pub next_probe: Option<Duration>,
    /// What is left of its cooldown after throttling.
    #[serde(rename = "cooldown_seconds", serialize_with = "seconds")]
    pub cooldown: Option<Duration>,
    /// Calls made for requests since the start, by verdict. Probes are left out.
    pub attempts: BTreeMap<Verdict, u64>,
    /// The share of successes in the last 128 calls that it answered or failed; zero while its breaker is open.
    pub success_rate: Option<f64>,
    /// From sending to the end of an answer.
    #[serde(rename = "latency_seconds")]
    pub latency: Option<Percentiles>,
    /// From sending to a stream's first content.
    #[serde(rename = "first_token_seconds")]
    pub first_token: Option<Percentiles>,
    /// Its last failure, with the provider's own words.
    pub last_error: Option<String>,
    /// How much of `last_error` is in our own words.
    #[serde(skip)]
    pub(crate) own_words: usize,
    /// How long ago that was.
    #[serde(rename = "last_error_ago_seconds", serialize_with = "seconds")]
    pub last_error_ago: Option<Duration>,
    /// What this process has not used of its `rpm` in the last minute.
    pub calls_left: Option<u64>,
    /// The same for its `tpm`.
    pub tokens_left: Option<u64>,
}

impl Vitals {
    /// The calls that got this verdict.
    pub fn calls(&self, verdict: Verdict) -> u64 {
        self.attempts.get(&verdict).copied().unwrap_or(0)
    }
}

/// This process's connection to Redis.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RedisStatus {
    /// If not, it keeps to one of `routers` equal shares of each limit and budget.
    pub is_sharing: bool,
    /// The processes last seen with the same prefix, this one included.
    pub routers: u64,
    /// Why it is not sharing.
    pub trouble: Option<String>,
}

impl Status {
    /// Leaves only our own description of each error. A provider's words may quote somebody's prompt.
    pub fn without_providers_words(mut self) -> Self {
        let cut = |text: &mut Option<String>, length: usize| {
            if let Some(text) = text {
                text.truncate(text.floor_char_boundary(length));
            }
        };
        for provider in &mut self.providers {
            for vitals in provider.models.iter_mut().map(|model| &mut model.vitals).chain([&mut provider.vitals]) {
                cut(&mut vitals.last_error, vitals.own_words);
            }
        }
        for attempt in self.incidents.iter_mut().flat_map(|incident| &mut incident.attempts) {
            cut(&mut attempt.message, attempt.own_words);
        }
        self
    }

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
    /// What its own and the overall daily budget leave it in this process.
    pub budget_left_usd: Option<Usd>,
    /// The tokens that it has used since the start.
    pub usage: Usage,
    /// It has been told to [`Drain`](crate::Drain).
    pub is_drained: bool,
    /// No call or ping has reached it yet, so its health is only assumed.
    pub is_untried: bool,
    /// Its own daily budget is spent, or has begun to refuse requests.
    pub is_over_budget: bool,
    /// How its calls have gone.
    #[serde(flatten)]
    pub vitals: Vitals,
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
    /// How its calls have gone.
    #[serde(flatten)]
    pub vitals: Vitals,
    /// What it has cost since the start; `None` if it has no price.
    pub cost_usd: Option<Usd>,
}
