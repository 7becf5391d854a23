//! The thread that keeps the connection, tells Redis what this process has used, and brings back what the others have.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak, mpsc},
    thread,
    time::Duration,
};

use serde_json::{Value, json};
use tokio::sync::mpsc::Sender;

use super::{
    Quota, RESERVE_TIMEOUT, Server, nanodollars,
    state::{SLOT_MILLIS, SeenBudget, Snapshot, State},
};
use crate::{
    clock,
    cluster::SharedCooldown,
    config::Settings,
    store::{lock, today, unix_time},
    types::Usd,
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);
/// A process that has been silent this long no longer counts.
const PROCESS_TTL: Duration = Duration::from_secs(5);
/// After an outage every process keeps to its share for this many heartbeats, in which the others catch up too.
const HEARTBEATS_TO_RETURN: u32 = 8;
/// Older corrections are for slots that no window holds any more.
const MEMORY_MILLIS: i64 = 61_000;
/// A younger process claims no share of a budget, so that short programs which just exit hold nothing back.
const CLAIM_MONEY_AFTER: Duration = Duration::from_mins(1);
/// A silent process's share of the rate limits is held for as long as it had run, within these bounds.
const MIN_RATE_HOLD: Duration = Duration::from_mins(1);
const MAX_RATE_HOLD: Duration = Duration::from_mins(10);

/// Cooldowns by provider and model, with their lengths in milliseconds.
type Cooldowns = BTreeMap<String, u64>;
/// Redis's time; the processes that are counted, heard and silent; each limit's hash; for each budget what is spent,
/// held back and our share; and the cooldowns.
type Reply = (i64, u64, u64, u64, Vec<BTreeMap<String, f64>>, Vec<Vec<u64>>, Cooldowns);

impl Quota {
    /// Starts the heartbeat, which runs for as long as the quota is held. Other processes' cooldowns go to `cooldowns`.
    pub fn start(
        server: Arc<Server>,
        settings: &Settings,
        cooldowns: Sender<SharedCooldown>,
    ) -> std::io::Result<Arc<Self>> {
        let quota = Arc::new(Self::new(server, settings));
        let (tried, first_try) = mpsc::channel::<()>();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let weak = Arc::downgrade(&quota);
        thread::Builder::new()
            .name("understudy-redis".into())
            .spawn(move || runtime.block_on(run(&weak, tried, cooldowns)))?;
        // A Redis that is there is used from the first request. One that is not does not hold up the start.
        let _ = first_try.recv_timeout(RESERVE_TIMEOUT);
        Ok(quota)
    }

    /// Sends what is still to be told, and gives up this process's shares.
    pub async fn leave(&self) {
        lock(&self.state).has_left = true;
        let _ = self.heartbeat().await;
    }

    fn heartbeat_request(&self, state: &State, uptime: Duration) -> Value {
        let now = clock::now();
        let mut changes = vec![Vec::new(); self.limits.len()];
        for ((limit, at), amount) in &state.changes {
            changes[*limit].push([*at, *amount]);
        }
        let providers = self.providers.iter().map(|limits| &limits.provider);
        let spend = providers.clone().enumerate().map(|(index, provider)| {
            let seen = state.seen.budget(index).unwrap_or_default();
            json!({
                "provider": provider.name,
                "committed": nanodollars(state.committed(index)),
                "seen_by_all": nanodollars(seen.spent),
                "seen_own": nanodollars(seen.own),
            })
        });
        let budgets =
            providers.map(|provider| (&*provider.name, provider.daily_budget)).chain([("", self.total_budget)]);
        let budgets = budgets.map(|(name, limit)| json!({"name": name, "limit": limit.map_or(0, nanodollars)}));
        let cooldowns = state.cooldowns.iter().filter(|(_, until)| **until > now);
        json!({
            "process": self.connection.server.process_id,
            "process_ttl": PROCESS_TTL.as_millis(),
            "claims_money": uptime >= CLAIM_MONEY_AFTER,
            "rate_held_for": uptime.clamp(MIN_RATE_HOLD, MAX_RATE_HOLD).as_millis(),
            "leaves": state.has_left,
            "changes": changes,
            "spend": spend.collect::<Vec<_>>(),
            "budgets": budgets.collect::<Vec<_>>(),
            "cooldowns": cooldowns.map(|(name, until)| (name, (*until - now).as_millis())).collect::<Vec<_>>(),
        })
    }

    async fn heartbeat(&self) -> Result<Cooldowns, String> {
        let uptime = clock::now() - self.started;
        let day = today();
        let (request, sent, mut own) = {
            let mut state = lock(&self.state);
            let own: Vec<Usd> = (0..self.providers.len()).map(|provider| state.committed(provider)).collect();
            (self.heartbeat_request(&state, uptime), std::mem::take(&mut state.changes), own)
        };
        own.push(own.iter().copied().sum());
        let script = self.script(&request, 0..self.limits.len());
        let reply = self.connection.run::<Reply>(&script, HEARTBEAT_TIMEOUT).await;

        let mut state = lock(&self.state);
        if reply.is_err() {
            // Redis may have taken them. Counting a call twice is safe, and refunding one twice is not.
            for ((limit, at), amount) in sent.into_iter().filter(|(_, amount)| *amount > 0) {
                state.correct(limit, at, amount);
            }
        }
        let (redis_time, processes, heard, silent, windows, budgets, cooldowns) = reply?;
        let now = clock::now();
        let slot = |(name, amount): (&String, &f64)| {
            // A slot is remembered from its end, which errs on the safe side.
            let offset = (name.parse::<i64>().ok()? + 1) * SLOT_MILLIS - redis_time;
            let distance = Duration::from_millis(offset.unsigned_abs());
            Some((if offset < 0 { now.checked_sub(distance)? } else { now + distance }, *amount as u64))
        };
        let budget = |(figures, own): (Vec<u64>, Usd)| {
            let usd =
                |index| Usd::from_picodollars(figures.get(index).map_or(0, |nanos: &u64| u128::from(*nanos) * 1000));
            SeenBudget { spent: usd(0), held_back: usd(1), share: usd(2), own }
        };
        state.skew = redis_time - unix_time().as_millis() as i64;
        state.seen = Snapshot {
            at: Some(now),
            processes,
            heard,
            silent,
            windows: windows.iter().map(|hash| hash.iter().filter_map(slot).collect()).collect(),
            day,
            budgets: budgets.into_iter().zip(own).map(budget).collect(),
            has_claimed_money: uptime >= CLAIM_MONEY_AFTER,
        };
        Ok(cooldowns)
    }

    /// Returns to the shared limits, once enough heartbeats in a row have passed.
    fn on_heartbeat(&self, in_a_row: u32) {
        let mut state = lock(&self.state);
        if state.trouble.is_some() && in_a_row < HEARTBEATS_TO_RETURN {
            return;
        }
        state.shares = None;
        if state.trouble.take().is_some() {
            drop(state);
            tracing::info!("Redis is back, and the limits are shared again");
        }
    }

    fn forget_old_corrections(&self) {
        let mut state = lock(&self.state);
        let oldest = state.on_redis_clock(clock::now()) - MEMORY_MILLIS;
        state.changes.retain(|(_, at), _| *at > oldest);
    }
}

async fn run(quota: &Weak<Quota>, tried: mpsc::Sender<()>, shared: Sender<SharedCooldown>) {
    let mut tried = Some(tried);
    let mut in_a_row = 0;
    while let Some(quota) = quota.upgrade() {
        let heartbeat = async {
            quota.connection.connect().await?;
            quota.heartbeat().await
        };
        match heartbeat.await {
            Ok(cooldowns) => {
                in_a_row = if quota.status().is_sharing { 0 } else { in_a_row + 1 };
                quota.on_heartbeat(in_a_row);
                pass_on(cooldowns, &shared);
            }
            Err(why) => {
                in_a_row = 0;
                quota.on_redis_lost(why);
                quota.forget_old_corrections();
            }
        }
        drop(quota);
        drop(tried.take());
        tokio::time::sleep(HEARTBEAT_INTERVAL).await;
    }
}

fn pass_on(cooldowns: Cooldowns, shared: &Sender<SharedCooldown>) {
    for (name, millis) in cooldowns {
        let Some((provider, model)) = name.split_once('\n') else { continue };
        let until = clock::now() + Duration::from_millis(millis);
        // Every heartbeat repeats the cooldowns, so one that does not fit is not lost.
        let _ = shared.try_send(SharedCooldown { provider: provider.into(), model: model.into(), until });
    }
}
