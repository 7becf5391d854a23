//! Limits and budgets that hold across processes.
//!
//! An attempt reserves its start with one script. Everything else, settlements included, travels with a heartbeat that
//! no request waits for. While Redis is unreachable, the same questions are answered from this process's share.

mod heartbeat;
mod state;

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, Instant},
};

use serde_json::json;

use self::state::{CachedRefusal, State};
use super::{
    connection::{Connection, Server},
    fallback::{Share, SharedLimit},
};
use crate::{
    clock,
    cluster::{QuotaRequest, SharedSpend},
    config::{Limits, ProviderSettings, Settings},
    policy::{
        BudgetKind, Refusal,
        provider::{
            TokenKind, Tokens,
            limiter::{pace_of, token_limits},
        },
    },
    store::{lock, today, until_tomorrow},
    types::{RedisStatus, Usd},
};

static SCRIPT: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(include_str!("../limits.lua")));

/// No request waits longer on Redis.
const RESERVE_TIMEOUT: Duration = Duration::from_millis(80);
/// How far ahead background work reserves, which is all that an interactive request can find in its way.
const BACKGROUND_LEAD: Duration = Duration::from_millis(200);
/// A refusal is repeated without asking Redis for at most this long, since refunds may make room sooner.
const REFUSAL_TTL: Duration = Duration::from_secs(1);

/// One provider's limits, as indexes into all of them.
struct ProviderLimits {
    provider: Arc<ProviderSettings>,
    own: Vec<usize>,
    of_models: BTreeMap<String, Vec<usize>>,
    background_turn: tokio::sync::Mutex<()>,
}

pub(crate) struct Quota {
    connection: Connection,
    providers: Vec<ProviderLimits>,
    limits: Vec<SharedLimit>,
    total_budget: Option<Usd>,
    started: Instant,
    state: Mutex<State>,
}

fn nanodollars(usd: Usd) -> u64 {
    u64::try_from(usd.as_picodollars().div_ceil(1000)).unwrap_or(u64::MAX).min(1 << 53)
}

impl Quota {
    fn new(server: Arc<Server>, settings: &Settings) -> Self {
        let mut limits = Vec::new();
        let mut add = |name: String, configured: &Limits| {
            let calls = configured.rpm.map(|rpm| (None, rpm));
            let tokens = token_limits(configured).map(|(kind, limit)| (Some(kind), limit));
            let first = limits.len();
            limits.extend(calls.into_iter().chain(tokens).map(|(tokens, limit)| {
                let unit = match tokens {
                    None => "calls",
                    Some(TokenKind::All) => "tokens",
                    Some(TokenKind::Input) => "input",
                    Some(TokenKind::Output) => "output",
                };
                SharedLimit { key: server.key(&format!("{unit}:{name}")), limit, tokens }
            }));
            Vec::from_iter(first..limits.len())
        };
        let entry = |provider: &Arc<ProviderSettings>| ProviderLimits {
            own: add(provider.name.to_string(), &provider.limits),
            of_models: provider
                .model_limits
                .iter()
                .map(|(model, limits)| (model.clone(), add(format!("{}#{model}", provider.name), limits)))
                .collect(),
            provider: provider.clone(),
            background_turn: Default::default(),
        };
        let providers: Vec<ProviderLimits> = settings.providers.iter().map(entry).collect();
        let state = State {
            spend: vec![Default::default(); providers.len()],
            refusals: vec![None; providers.len()],
            ..State::default()
        };
        let total_budget = settings.config.budget.daily_usd.map(Usd::from_dollars);
        let quota = Self {
            connection: Connection::new(server),
            providers,
            limits,
            total_budget,
            started: clock::now(),
            state: state.into(),
        };
        quota.local_shares(&mut lock(&quota.state));
        quota
    }

    fn limits_of(&self, provider: usize, model: &str) -> impl Iterator<Item = usize> {
        let entry = &self.providers[provider];
        entry.own.iter().chain(entry.of_models.get(model).into_iter().flatten()).copied()
    }

    /// Whether calls to this model have anything to reserve.
    pub fn covers(&self, provider: usize, model: &str) -> bool {
        self.total_budget.or(self.providers[provider].provider.daily_budget).is_some()
            || self.limits_of(provider, model).next().is_some()
    }

    /// Reserves a start within the time that the request may wait, and waits for it.
    pub async fn reserve(self: &Arc<Self>, request: QuotaRequest) -> Result<QuotaLease, Refusal> {
        let turn = match request.waits_until.filter(|_| request.is_background) {
            Some(until) => {
                let turn = clock::timeout_at(until, self.providers[request.provider].background_turn.lock()).await;
                Some(turn.ok_or(Refusal::RateLimited(until + REFUSAL_TTL))?)
            }
            None => None,
        };
        let lease = self.reserve_start(request).await?;
        if lease.start > clock::now() + BACKGROUND_LEAD {
            clock::sleep_until(lease.start - BACKGROUND_LEAD).await;
        }
        drop(turn);
        if lease.start > clock::now() {
            clock::sleep_until(lease.start).await;
        }
        Ok(lease)
    }

    pub(super) async fn reserve_start(self: &Arc<Self>, request: QuotaRequest) -> Result<QuotaLease, Refusal> {
        let (is_alone, refusal) = {
            let state = lock(&self.state);
            (state.shares.is_some(), state.refusals[request.provider].clone())
        };
        let applies = |refusal: &CachedRefusal| {
            request.waits_until.is_none() && refusal.model == request.model && clock::now() < refusal.expires
        };
        if let Some(refusal) = refusal.filter(applies) {
            return Err(Refusal::RateLimited(refusal.has_room_at));
        }
        let answer =
            if is_alone { None } else { self.ask_redis(&request).await.map_err(|why| self.on_redis_lost(why)).ok() };
        let (start, start_millis) = answer.unwrap_or_else(|| self.ask_share(&request))?;
        Ok(QuotaLease { quota: self.clone(), request, start, start_millis, used: None })
    }

    fn script(
        &self,
        request: &serde_json::Value,
        limits: impl Iterator<Item = usize>,
    ) -> redis::ScriptInvocation<'static> {
        let mut script = SCRIPT.prepare_invoke();
        let server = &self.connection.server;
        script.key(server.key(&format!("spend:{}", today()))).key(server.key("routers")).key(server.key("rests"));
        script.key(server.key(&format!("shares:{}", today())));
        script.key(limits.map(|limit| &self.limits[limit].key).collect::<Vec<_>>());
        script.arg(request.to_string());
        script
    }

    fn reserve_request(&self, request: &QuotaRequest) -> serde_json::Value {
        let seen = &lock(&self.state).seen;
        let provider = &self.providers[request.provider].provider;
        let want = |limit: &SharedLimit| {
            let usable = seen.usable(limit.limit);
            let (interval, burst) = if limit.tokens.is_none() { pace_of(usable) } else { (Duration::ZERO, 1) };
            json!({"limit": usable, "amount": limit.amount(request.tokens), "interval": interval.as_secs_f64() * 1e3, "burst": burst})
        };
        // Lua takes JSON's null for true, so what is absent is false.
        let usable = |index: usize, limit: Option<Usd>| {
            let held_back = seen.budget(index).unwrap_or_default().held_back;
            limit.map_or(json!(false), |limit| json!(nanodollars(limit - held_back)))
        };
        let money = request.committed.map_or(json!(false), |committed| {
            json!({
                "provider": provider.name,
                "committed": nanodollars(committed),
                "own_limit": usable(request.provider, provider.daily_budget),
                "total_limit": usable(self.providers.len(), self.total_budget),
            })
        });
        let wants: Vec<_> =
            self.limits_of(request.provider, &request.model).map(|limit| want(&self.limits[limit])).collect();
        let max_wait = request.waits_until.map_or(0, |until| until.saturating_duration_since(clock::now()).as_millis());
        json!({"process": self.connection.server.process_id, "wants": wants, "max_wait": max_wait, "money": money})
    }

    async fn ask_redis(&self, request: &QuotaRequest) -> Result<Result<(Instant, i64), Refusal>, String> {
        let provider = &self.providers[request.provider].provider;
        let script = self.script(&self.reserve_request(request), self.limits_of(request.provider, &request.model));
        let (answer, start_millis, delay): (String, i64, u64) = self.connection.run(&script, RESERVE_TIMEOUT).await?;
        let now = clock::now();
        let delay = Duration::from_millis(delay);
        Ok(match &*answer {
            "reserved" => Ok((now + delay, start_millis)),
            "provider" => Err(over_budget(BudgetKind::Provider, provider.daily_budget)),
            "total" => Err(over_budget(BudgetKind::Total, self.total_budget)),
            _ => {
                lock(&self.state).refusals[request.provider] = Some(CachedRefusal {
                    model: request.model.clone(),
                    has_room_at: now + delay,
                    expires: now + delay.min(REFUSAL_TTL),
                });
                Err(Refusal::RateLimited(now + delay))
            }
        })
    }

    fn ask_share(&self, request: &QuotaRequest) -> Result<(Instant, i64), Refusal> {
        let mut state = lock(&self.state);
        let now = clock::now();
        if let Some(committed) = request.committed {
            self.check_share_of_budgets(&state, request.provider, committed)?;
        }
        let shares = self.local_shares(&mut state);
        let limits = || self.limits_of(request.provider, &request.model);
        let start = limits().map(|limit| shares[limit].start_at(request.tokens, now)).fold(now, Instant::max);
        if start > request.waits_until.map_or(now, |until| until.max(now)) {
            return Err(Refusal::RateLimited(start));
        }
        limits().for_each(|limit| shares[limit].reserve(request.tokens, start));
        let start_millis = state.on_redis_clock(start);
        limits().for_each(|limit| state.correct(limit, start_millis, self.limits[limit].amount(request.tokens) as i64));
        Ok((start, start_millis))
    }

    /// `committed` is this process's spend and reservations at `provider`, with the new attempt.
    fn check_share_of_budgets(&self, state: &State, provider: usize, committed: Usd) -> Result<(), Refusal> {
        let elsewhere =
            (0..self.providers.len()).filter(|other| *other != provider).map(|other| state.committed(other));
        let budgets = [
            (provider, self.providers[provider].provider.daily_budget, committed),
            (self.providers.len(), self.total_budget, committed + elsewhere.sum()),
        ];
        for (index, limit, committed) in budgets {
            if limit.is_some_and(|limit| committed > state.seen.allowance(index, limit)) {
                return Err(Refusal::BudgetShareSpent);
            }
        }
        Ok(())
    }

    fn local_shares<'a>(&self, state: &'a mut State) -> &'a mut Vec<Share> {
        let seen = &state.seen;
        let now = clock::now();
        let share = |(index, limit): (usize, &SharedLimit)| {
            let mut used = seen.windows.get(index).cloned().unwrap_or_default();
            // Since that heartbeat the others may have gone on at the full pace.
            used.extend(
                seen.at.map(|at| (now, (limit.limit as f64 * (now - at).as_secs_f64().min(60.0) / 60.0).ceil() as u64)),
            );
            used.sort();
            Share::new(limit, seen.rate_parts(), &used, now)
        };
        state.shares.get_or_insert_with(|| self.limits.iter().enumerate().map(share).collect())
    }

    fn on_redis_lost(&self, why: String) {
        let mut state = lock(&self.state);
        self.local_shares(&mut state);
        if state.trouble.replace(why.clone()).is_none() {
            let routers = state.seen.processes.max(1);
            drop(state);
            tracing::warn!(routers, why, "Redis is unreachable, so this process keeps to its share of the limits");
        }
    }

    /// Counts a call that did not ask first, as a probe does not.
    pub fn count_unreserved(&self, provider: usize, model: &str, tokens: Tokens) {
        let mut state = lock(&self.state);
        let now = state.on_redis_clock(clock::now());
        self.limits_of(provider, model)
            .for_each(|limit| state.correct(limit, now, self.limits[limit].amount(tokens) as i64));
    }

    /// Records this process's spend and reservations at a provider today.
    pub fn share_spend(&self, provider: usize, committed: Usd) {
        lock(&self.state).spend[provider] = (today(), committed);
    }

    /// A provider has asked this process to leave a model alone until then.
    pub fn share_cooldown(&self, provider: &str, model: &str, until: Instant) {
        let mut state = lock(&self.state);
        state.cooldowns.retain(|_, until| *until > clock::now());
        state.cooldowns.insert(format!("{provider}\n{model}"), until);
    }

    /// What all processes had committed on `day` at the last heartbeat: at one provider, and in all.
    pub fn spend(&self, provider: usize, day: i64) -> Option<SharedSpend> {
        let seen = &lock(&self.state).seen;
        let spent =
            |index| seen.budget(index).filter(|_| seen.day == day).map(|budget| budget.spent + budget.held_back);
        Some(SharedSpend { at_provider: spent(provider)?, in_total: spent(self.providers.len())? })
    }

    pub fn status(&self) -> RedisStatus {
        let state = lock(&self.state);
        RedisStatus {
            is_sharing: state.shares.is_none(),
            routers: state.seen.processes.max(1),
            trouble: state.trouble.clone(),
        }
    }
}

fn over_budget(kind: BudgetKind, limit: Option<Usd>) -> Refusal {
    Refusal::OverBudget { kind, limit: limit.unwrap_or_default(), resets: Some(clock::now() + until_tomorrow()) }
}

/// A call's share of the shared limits. It is settled when dropped.
pub(crate) struct QuotaLease {
    quota: Arc<Quota>,
    request: QuotaRequest,
    pub(super) start: Instant,
    start_millis: i64,
    /// The tokens that the call used; `None` if it was never made.
    used: Option<Tokens>,
}

impl QuotaLease {
    pub fn settle(mut self, used: Option<Tokens>) {
        self.used = used;
    }
}

impl Drop for QuotaLease {
    fn drop(&mut self) {
        let quota = &self.quota;
        let request = &self.request;
        let now = clock::now();
        let mut state = lock(&quota.state);
        for index in quota.limits_of(request.provider, &request.model) {
            let limit = &quota.limits[index];
            let change = self.used.map_or(0, |used| limit.amount(used)) as i64 - limit.amount(request.tokens) as i64;
            let at = if change > 0 { state.on_redis_clock(now) } else { self.start_millis };
            state.correct(index, at, change);
            if let Some(shares) = &mut state.shares {
                shares[index].settle(request.tokens, self.start, self.used, now);
            }
        }
    }
}
