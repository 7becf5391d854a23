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
use tokio::time::{sleep_until, timeout_at};

use super::{
    fallback::{Meter, Share},
    link::{Link, Server},
};
use crate::{
    config::{Endpoint, Limits, Settings},
    policy::{BudgetKind, Refusal, pace_of},
    store::{lock, today, unix_time, until_tomorrow},
    types::{RedisStatus, Usd},
};

static SCRIPT: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(include_str!("../limits.lua")));

/// No request waits longer on Redis.
const PATIENCE: Duration = Duration::from_millis(80);
/// How far ahead background work books, which is all that an interactive request can find in its way.
const BACKGROUND_LEAD: Duration = Duration::from_millis(200);
/// A refusal is repeated without asking Redis for at most this long, since refunds may make room sooner.
const REFUSAL_LIFE: Duration = Duration::from_secs(1);
/// The width of a slot in the script.
const SLOT_MILLIS: i64 = 250;

/// What one call wants.
#[derive(Clone, Debug)]
pub(crate) struct Claim {
    /// The provider's place in the settings.
    pub provider: usize,
    pub model: Arc<str>,
    pub tokens: u64,
    /// This router's spend and reservations at that provider today, with this call's. `None` without a budget.
    pub position: Option<Usd>,
    pub waits_until: Option<Instant>,
    pub is_background: bool,
}

/// One provider's meters, by their places among all.
struct Account {
    endpoint: Arc<Endpoint>,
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
    rests: BTreeMap<String, Instant>,
    /// For each provider: a refusal to repeat for a model, and until when.
    refusals: Vec<Option<(Arc<str>, Instant, Instant)>>,
}

impl State {
    fn correct(&mut self, meter: usize, at_millis: i64, amount: i64) {
        if amount != 0 {
            *self.changes.entry((meter, at_millis - at_millis % SLOT_MILLIS)).or_default() += amount;
        }
    }

    fn on_redis_clock(&self, at: Instant) -> i64 {
        (unix_time() + at.saturating_duration_since(Instant::now())).as_millis() as i64 + self.skew
    }

    fn position(&self, provider: usize) -> Usd {
        Some(self.positions[provider]).filter(|(day, _)| *day == today()).unwrap_or_default().1
    }
}

pub(crate) struct Quota {
    link: Link,
    accounts: Vec<Account>,
    meters: Vec<Meter>,
    total_budget: Option<Usd>,
    state: Mutex<State>,
}

fn nanodollars(usd: Usd) -> u64 {
    u64::try_from(usd.as_picodollars().div_ceil(1000)).unwrap_or(u64::MAX).min(1 << 53)
}

impl Quota {
    fn new(server: Arc<Server>, settings: &Settings) -> Self {
        let mut meters = Vec::new();
        let mut add = |name: String, limits: &Limits| {
            let units = [("calls", limits.rpm), ("tokens", limits.tpm)].into_iter();
            let first = meters.len();
            meters.extend(units.filter_map(|(unit, limit)| {
                Some(Meter { key: server.key(&format!("{unit}:{name}")), limit: limit?, counts_calls: unit == "calls" })
            }));
            Vec::from_iter(first..meters.len())
        };
        let account = |endpoint: &Arc<Endpoint>| Account {
            own: add(endpoint.name.to_string(), &endpoint.limits),
            of_models: endpoint
                .model_limits
                .iter()
                .map(|(model, limits)| (model.clone(), add(format!("{}#{model}", endpoint.name), limits)))
                .collect(),
            endpoint: endpoint.clone(),
            background_turn: Default::default(),
        };
        let accounts: Vec<Account> = settings.endpoints.iter().map(account).collect();
        let state = State {
            positions: vec![Default::default(); accounts.len()],
            refusals: vec![None; accounts.len()],
            ..State::default()
        };
        let total_budget = settings.config.budget.daily_usd.map(Usd::from_dollars);
        let quota = Self { link: Link::new(server), accounts, meters, total_budget, state: state.into() };
        quota.keep_to_share(&mut lock(&quota.state));
        quota
    }

    fn meters_of(&self, provider: usize, model: &str) -> impl Iterator<Item = usize> {
        let account = &self.accounts[provider];
        account.own.iter().chain(account.of_models.get(model).into_iter().flatten()).copied()
    }

    /// Whether calls to this model have anything to book.
    pub fn governs(&self, provider: usize, model: &str) -> bool {
        self.total_budget.or(self.accounts[provider].endpoint.daily_budget).is_some()
            || self.meters_of(provider, model).next().is_some()
    }

    /// Books a start within the claim's patience, and waits for it.
    pub async fn reserve(self: &Arc<Self>, claim: Claim) -> Result<Booking, Refusal> {
        let turn = match claim.waits_until.filter(|_| claim.is_background) {
            Some(until) => {
                let turn = timeout_at(until.into(), self.accounts[claim.provider].background_turn.lock()).await;
                Some(turn.map_err(|_| Refusal::Limited(until + REFUSAL_LIFE))?)
            }
            None => None,
        };
        let booking = self.book(claim).await?;
        if booking.start > Instant::now() + BACKGROUND_LEAD {
            sleep_until((booking.start - BACKGROUND_LEAD).into()).await;
        }
        drop(turn);
        if booking.start > Instant::now() {
            sleep_until(booking.start.into()).await;
        }
        Ok(booking)
    }

    pub(super) async fn book(self: &Arc<Self>, claim: Claim) -> Result<Booking, Refusal> {
        let (is_alone, refusal) = {
            let state = lock(&self.state);
            (state.shares.is_some(), state.refusals[claim.provider].clone())
        };
        let stands =
            |(model, _, until): &(Arc<str>, Instant, Instant)| *model == claim.model && Instant::now() < *until;
        if let Some((_, start, _)) = refusal.filter(|refusal| claim.waits_until.is_none() && stands(refusal)) {
            return Err(Refusal::Limited(start));
        }
        let answer =
            if is_alone { None } else { self.ask_redis(&claim).await.map_err(|why| self.lose_redis(why)).ok() };
        let (start, start_millis) = answer.unwrap_or_else(|| self.ask_share(&claim))?;
        Ok(Booking { quota: self.clone(), claim, start, start_millis, used: None })
    }

    fn script(
        &self,
        request: &serde_json::Value,
        meters: impl Iterator<Item = usize>,
    ) -> redis::ScriptInvocation<'static> {
        let (mut script, server) = (SCRIPT.prepare_invoke(), &self.link.server);
        script.key(server.key(&format!("spend:{}", today()))).key(server.key("routers")).key(server.key("rests"));
        script.key(meters.map(|meter| &self.meters[meter].key).collect::<Vec<_>>());
        script.arg(request.to_string());
        script
    }

    async fn ask_redis(&self, claim: &Claim) -> Result<Result<(Instant, i64), Refusal>, String> {
        let (endpoint, meters) =
            (&self.accounts[claim.provider].endpoint, || self.meters_of(claim.provider, &claim.model));
        let want = |meter: &Meter| {
            let (interval, burst) = if meter.counts_calls { pace_of(meter.limit) } else { (Duration::ZERO, 1) };
            json!({"limit": meter.limit, "amount": meter.amount(claim.tokens), "interval": interval.as_secs_f64() * 1e3, "burst": burst})
        };
        let patience = claim.waits_until.map_or(0, |until| until.saturating_duration_since(Instant::now()).as_millis());
        // Lua takes JSON's null for true, so what is absent is false.
        let limit = |limit: Option<Usd>| limit.map_or(json!(false), |limit| json!(nanodollars(limit)));
        let money = claim.position.map_or(json!(false), |position| {
            json!({"provider": endpoint.name, "position": nanodollars(position), "own_limit": limit(endpoint.daily_budget), "total_limit": limit(self.total_budget)})
        });
        let wants: Vec<_> = meters().map(|meter| want(&self.meters[meter])).collect();
        let request = json!({"router": self.link.server.router, "wants": wants, "patience": patience, "money": money});
        let (answer, start_millis, delay): (String, i64, u64) =
            self.link.run(&self.script(&request, meters()), PATIENCE).await?;
        let (now, delay) = (Instant::now(), Duration::from_millis(delay));
        Ok(match &*answer {
            "booked" => Ok((now + delay, start_millis)),
            "provider" => Err(over_budget(BudgetKind::Provider, endpoint.daily_budget)),
            "total" => Err(over_budget(BudgetKind::Total, self.total_budget)),
            _ => {
                lock(&self.state).refusals[claim.provider] =
                    Some((claim.model.clone(), now + delay, now + delay.min(REFUSAL_LIFE)));
                Err(Refusal::Limited(now + delay))
            }
        })
    }

    fn ask_share(&self, claim: &Claim) -> Result<(Instant, i64), Refusal> {
        let (mut state, now) = (lock(&self.state), Instant::now());
        if let Some(position) = claim.position {
            self.check_share_of_budgets(&state, claim.provider, position)?;
        }
        let (shares, meters) = (self.keep_to_share(&mut state), || self.meters_of(claim.provider, &claim.model));
        let start = meters().map(|meter| shares[meter].start_at(claim.tokens, now)).fold(now, Instant::max);
        if start > claim.waits_until.map_or(now, |until| until.max(now)) {
            return Err(Refusal::Limited(start));
        }
        meters().for_each(|meter| shares[meter].reserve(claim.tokens, start));
        let start_millis = state.on_redis_clock(start);
        meters().for_each(|meter| state.correct(meter, start_millis, self.meters[meter].amount(claim.tokens) as i64));
        Ok((start, start_millis))
    }

    /// What was left of a budget when Redis was last seen is split evenly.
    fn check_share_of_budgets(&self, state: &State, provider: usize, position: Usd) -> Result<(), Refusal> {
        let seen = Some(&state.seen).filter(|seen| seen.day == today());
        let then = |index: usize| seen.and_then(|seen| seen.spent.get(index)).copied().unwrap_or_default();
        let since = |index: usize| (if index == provider { position } else { state.position(index) }) - then(index).1;
        let in_all = (seen.map_or(Usd::ZERO, |seen| seen.spent_in_all), (0..self.accounts.len()).map(since).sum());
        let own = (then(provider).0, since(provider));
        let budgets = [
            (BudgetKind::Provider, self.accounts[provider].endpoint.daily_budget, own),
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

    fn keep_to_share<'a>(&self, state: &'a mut State) -> &'a mut Vec<Share> {
        let (seen, now) = (&state.seen, Instant::now());
        let share = |(index, meter): (usize, &Meter)| {
            let mut used = seen.windows.get(index).cloned().unwrap_or_default();
            // Since that heartbeat the others may have gone on at the full pace.
            used.extend(
                seen.at.map(|at| (now, (meter.limit as f64 * (now - at).as_secs_f64().min(60.0) / 60.0).ceil() as u64)),
            );
            used.sort();
            Share::new(meter, seen.routers.max(1), &used, now)
        };
        state.shares.get_or_insert_with(|| self.meters.iter().enumerate().map(share).collect())
    }

    fn lose_redis(&self, why: String) {
        let mut state = lock(&self.state);
        self.keep_to_share(&mut state);
        if state.trouble.replace(why.clone()).is_none() {
            let routers = state.seen.routers.max(1);
            drop(state);
            tracing::warn!(routers, why, "Redis is away, so this router keeps to its share of the limits");
        }
    }

    /// Counts a call that did not ask first, as a probe does not.
    pub fn note_call(&self, provider: usize, model: &str, tokens: u64) {
        let mut state = lock(&self.state);
        let now = state.on_redis_clock(Instant::now());
        self.meters_of(provider, model)
            .for_each(|meter| state.correct(meter, now, self.meters[meter].amount(tokens) as i64));
    }

    /// This router's spend and reservations at a provider today.
    pub fn note_position(&self, provider: usize, position: Usd) {
        lock(&self.state).positions[provider] = (today(), position);
    }

    /// A provider has asked this router to leave a model alone until then.
    pub fn note_rest(&self, provider: &str, model: &str, until: Instant) {
        let mut state = lock(&self.state);
        state.rests.retain(|_, until| *until > Instant::now());
        state.rests.insert(format!("{provider}\n{model}"), until);
    }

    /// What all routers had committed on `day` at the last heartbeat: at one provider, and in all.
    pub fn spent(&self, provider: usize, day: i64) -> Option<(Usd, Usd)> {
        let seen = &lock(&self.state).seen;
        seen.spent.get(provider).filter(|_| seen.day == day).map(|(by_all, _)| (*by_all, seen.spent_in_all))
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
    Refusal::OverBudget { kind, limit: limit.unwrap_or_default(), resets: Some(Instant::now() + until_tomorrow()) }
}

/// A call's share of the shared limits. It is settled when dropped.
pub(crate) struct Booking {
    quota: Arc<Quota>,
    claim: Claim,
    pub(super) start: Instant,
    start_millis: i64,
    /// The tokens that the call used; `None` if it was never made.
    pub used: Option<u64>,
}

impl Drop for Booking {
    fn drop(&mut self) {
        let (quota, claim, now) = (&self.quota, &self.claim, Instant::now());
        let mut state = lock(&quota.state);
        for index in quota.meters_of(claim.provider, &claim.model) {
            let meter = &quota.meters[index];
            let change = self.used.map_or(0, |used| meter.amount(used)) as i64 - meter.amount(claim.tokens) as i64;
            let at = if change > 0 { state.on_redis_clock(now) } else { self.start_millis };
            state.correct(index, at, change);
            state.shares.iter_mut().for_each(|shares| shares[index].settle(claim.tokens, self.start, self.used, now));
        }
    }
}
