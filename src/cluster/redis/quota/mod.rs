//! Limits and budgets that hold across routers.
//!
//! A call books its start with one script. Everything else, settlements included, travels with a heartbeat that no
//! request waits for. While Redis is away, the same questions are answered from this router's share.

mod heartbeat;

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, Instant},
};

use serde_json::json;

use super::{
    connection::{Connection, Server},
    fallback::{Share, SharedLimit},
};
use crate::{
    clock,
    cluster::{QuotaRequest, SharedSpend},
    config::{Limits, ProviderSettings, Settings},
    policy::{BudgetKind, Refusal, provider::limiter::pace_of},
    store::{lock, today, unix_time, until_tomorrow},
    types::{RedisStatus, Usd},
};

static SCRIPT: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(include_str!("../limits.lua")));

/// No request waits longer on Redis.
const RESERVE_TIMEOUT: Duration = Duration::from_millis(80);
/// How far ahead background work books, which is all that an interactive request can find in its way.
const BACKGROUND_LEAD: Duration = Duration::from_millis(200);
/// A refusal is repeated without asking Redis for at most this long, since refunds may make room sooner.
const REFUSAL_TTL: Duration = Duration::from_secs(1);
/// The width of a slot in the script.
const SLOT_MILLIS: i64 = 250;

/// One provider's meters, by their places among all.
struct ProviderLimits {
    provider: Arc<ProviderSettings>,
    own: Vec<usize>,
    of_models: BTreeMap<String, Vec<usize>>,
    background_turn: tokio::sync::Mutex<()>,
}

/// What Redis said at the last heartbeat.
#[derive(Default)]
struct Snapshot {
    at: Option<Instant>,
    routers: u64,
    windows: Vec<Vec<(Instant, u64)>>,
    day: i64,
    /// For each provider, what all routers and what this one had spent.
    spent: Vec<(Usd, Usd)>,
    spent_in_all: Usd,
}

#[derive(Default)]
struct State {
    /// Set while this router keeps to its share.
    shares: Option<Vec<Share>>,
    trouble: Option<String>,
    seen: Snapshot,
    /// Redis's clock minus ours, in milliseconds.
    skew: i64,
    /// Corrections for Redis, by meter and time on its clock.
    changes: BTreeMap<(usize, i64), i64>,
    /// This router's day, and its spend and reservations at each provider.
    positions: Vec<(i64, Usd)>,
    cooldowns: BTreeMap<String, Instant>,
    /// For each provider: a refusal to repeat for a model, and until when.
    refusals: Vec<Option<(Arc<str>, Instant, Instant)>>,
}

impl State {
    fn correct(&mut self, limit: usize, at_millis: i64, amount: i64) {
        if amount != 0 {
            *self.changes.entry((limit, at_millis - at_millis % SLOT_MILLIS)).or_default() += amount;
        }
    }

    fn on_redis_clock(&self, at: Instant) -> i64 {
        (unix_time() + at.saturating_duration_since(clock::now())).as_millis() as i64 + self.skew
    }

    fn position(&self, provider: usize) -> Usd {
        Some(self.positions[provider]).filter(|(day, _)| *day == today()).unwrap_or_default().1
    }
}

pub(crate) struct Quota {
    connection: Connection,
    providers: Vec<ProviderLimits>,
    limits: Vec<SharedLimit>,
    total_budget: Option<Usd>,
    state: Mutex<State>,
}

fn nanodollars(usd: Usd) -> u64 {
    u64::try_from(usd.as_picodollars().div_ceil(1000)).unwrap_or(u64::MAX).min(1 << 53)
}

impl Quota {
    fn new(server: Arc<Server>, settings: &Settings) -> Self {
        let mut limits = Vec::new();
        let mut add = |name: String, configured: &Limits| {
            let units = [("calls", configured.rpm), ("tokens", configured.tpm)].into_iter();
            let first = limits.len();
            limits.extend(units.filter_map(|(unit, limit)| {
                Some(SharedLimit {
                    key: server.key(&format!("{unit}:{name}")),
                    limit: limit?,
                    counts_calls: unit == "calls",
                })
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
            positions: vec![Default::default(); providers.len()],
            refusals: vec![None; providers.len()],
            ..State::default()
        };
        let total_budget = settings.config.budget.daily_usd.map(Usd::from_dollars);
        let quota = Self { connection: Connection::new(server), providers, limits, total_budget, state: state.into() };
        quota.local_shares(&mut lock(&quota.state));
        quota
    }

    fn limits_of(&self, provider: usize, model: &str) -> impl Iterator<Item = usize> {
        let entry = &self.providers[provider];
        entry.own.iter().chain(entry.of_models.get(model).into_iter().flatten()).copied()
    }

    /// Whether calls to this model have anything to book.
    pub fn covers(&self, provider: usize, model: &str) -> bool {
        self.total_budget.or(self.providers[provider].provider.daily_budget).is_some()
            || self.limits_of(provider, model).next().is_some()
    }

    /// Books a start within the claim's patience, and waits for it.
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
        let stands =
            |(model, _, until): &(Arc<str>, Instant, Instant)| *model == request.model && clock::now() < *until;
        if let Some((_, start, _)) = refusal.filter(|refusal| request.waits_until.is_none() && stands(refusal)) {
            return Err(Refusal::RateLimited(start));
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
        script.key(limits.map(|limit| &self.limits[limit].key).collect::<Vec<_>>());
        script.arg(request.to_string());
        script
    }

    async fn ask_redis(&self, request: &QuotaRequest) -> Result<Result<(Instant, i64), Refusal>, String> {
        let provider = &self.providers[request.provider].provider;
        let limits = || self.limits_of(request.provider, &request.model);
        let want = |limit: &SharedLimit| {
            let (interval, burst) = if limit.counts_calls { pace_of(limit.limit) } else { (Duration::ZERO, 1) };
            json!({"limit": limit.limit, "amount": limit.amount(request.tokens), "interval": interval.as_secs_f64() * 1e3, "burst": burst})
        };
        let patience = request.waits_until.map_or(0, |until| until.saturating_duration_since(clock::now()).as_millis());
        // Lua takes JSON's null for true, so what is absent is false.
        let limit = |limit: Option<Usd>| limit.map_or(json!(false), |limit| json!(nanodollars(limit)));
        let money = request.committed.map_or(json!(false), |position| {
            json!({"provider": provider.name, "position": nanodollars(position), "own_limit": limit(provider.daily_budget), "total_limit": limit(self.total_budget)})
        });
        let wants: Vec<_> = limits().map(|limit| want(&self.limits[limit])).collect();
        let arguments =
            json!({"router": self.connection.server.process_id, "wants": wants, "patience": patience, "money": money});
        let (answer, start_millis, delay): (String, i64, u64) =
            self.connection.run(&self.script(&arguments, limits()), RESERVE_TIMEOUT).await?;
        let now = clock::now();
        let delay = Duration::from_millis(delay);
        Ok(match &*answer {
            "booked" => Ok((now + delay, start_millis)),
            "provider" => Err(over_budget(BudgetKind::Provider, provider.daily_budget)),
            "total" => Err(over_budget(BudgetKind::Total, self.total_budget)),
            _ => {
                lock(&self.state).refusals[request.provider] =
                    Some((request.model.clone(), now + delay, now + delay.min(REFUSAL_TTL)));
                Err(Refusal::RateLimited(now + delay))
            }
        })
    }

    fn ask_share(&self, request: &QuotaRequest) -> Result<(Instant, i64), Refusal> {
        let mut state = lock(&self.state);
        let now = clock::now();
        if let Some(position) = request.committed {
            self.check_share_of_budgets(&state, request.provider, position)?;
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

    /// What was left of a budget when Redis was last seen is split evenly.
    fn check_share_of_budgets(&self, state: &State, provider: usize, position: Usd) -> Result<(), Refusal> {
        let seen = Some(&state.seen).filter(|seen| seen.day == today());
        let then = |index: usize| seen.and_then(|seen| seen.spent.get(index)).copied().unwrap_or_default();
        let since = |index: usize| (if index == provider { position } else { state.position(index) }) - then(index).1;
        let in_all = (seen.map_or(Usd::ZERO, |seen| seen.spent_in_all), (0..self.providers.len()).map(since).sum());
        let own = (then(provider).0, since(provider));
        let budgets = [
            (BudgetKind::Provider, self.providers[provider].provider.daily_budget, own),
            (BudgetKind::Total, self.total_budget, in_all),
        ];
        let routers = u128::from(state.seen.routers.max(1));
        budgets.into_iter().try_for_each(|(kind, limit, (spent, since))| match limit {
            Some(limit) if since.as_picodollars() * routers > (limit - spent).as_picodollars() => {
                Err(over_budget(kind, Some(limit)))
            }
            _ => Ok(()),
        })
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
            Share::new(limit, seen.routers.max(1), &used, now)
        };
        state.shares.get_or_insert_with(|| self.limits.iter().enumerate().map(share).collect())
    }

    fn on_redis_lost(&self, why: String) {
        let mut state = lock(&self.state);
        self.local_shares(&mut state);
        if state.trouble.replace(why.clone()).is_none() {
            let routers = state.seen.routers.max(1);
            drop(state);
            tracing::warn!(routers, why, "Redis is away, so this router keeps to its share of the limits");
        }
    }

    /// Counts a call that did not ask first, as a probe does not.
    pub fn count_unreserved(&self, provider: usize, model: &str, tokens: u64) {
        let mut state = lock(&self.state);
        let now = state.on_redis_clock(clock::now());
        self.limits_of(provider, model)
            .for_each(|limit| state.correct(limit, now, self.limits[limit].amount(tokens) as i64));
    }

    /// This router's spend and reservations at a provider today.
    pub fn share_spend(&self, provider: usize, position: Usd) {
        lock(&self.state).positions[provider] = (today(), position);
    }

    /// A provider has asked this router to leave a model alone until then.
    pub fn share_cooldown(&self, provider: &str, model: &str, until: Instant) {
        let mut state = lock(&self.state);
        state.cooldowns.retain(|_, until| *until > clock::now());
        state.cooldowns.insert(format!("{provider}\n{model}"), until);
    }

    /// What all routers had committed on `day` at the last heartbeat: at one provider, and in all.
    pub fn spend(&self, provider: usize, day: i64) -> Option<SharedSpend> {
        let seen = &lock(&self.state).seen;
        let (at_provider, _) = *seen.spent.get(provider).filter(|_| seen.day == day)?;
        Some(SharedSpend { at_provider, in_total: seen.spent_in_all })
    }

    pub fn status(&self) -> RedisStatus {
        let state = lock(&self.state);
        RedisStatus {
            is_sharing: state.shares.is_none(),
            routers: state.seen.routers.max(1),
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
    used: Option<u64>,
}

impl QuotaLease {
    pub fn settle(mut self, used: Option<u64>) {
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
            state.shares.iter_mut().for_each(|shares| shares[index].settle(request.tokens, self.start, self.used, now));
        }
    }
}
