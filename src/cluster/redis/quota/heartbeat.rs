//! The thread that keeps the connection, tells Redis this router's news, and brings back the others'.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak, mpsc},
    thread,
    time::Duration,
};

use serde_json::json;
use tokio::sync::mpsc::Sender;

use super::{Quota, RESERVE_TIMEOUT, SLOT_MILLIS, Server, Snapshot, nanodollars};
use crate::{
    clock,
    cluster::SharedCooldown,
    config::Settings,
    store::{lock, today, unix_time},
    types::Usd,
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);
/// A router that has been silent this long no longer counts.
const ROUTER_TTL: Duration = Duration::from_secs(5);
/// After an outage every router keeps to its share for this many beats, in which the others catch up too.
const BEATS_TO_RETURN: u32 = 8;
/// Older corrections are for slots that no window holds any more.
const MEMORY_MILLIS: i64 = 61_000;

/// Redis's time, the routers, each meter's hash, each provider's spend, all spend, and the rests with their lengths.
type Heartbeat = (i64, u64, Vec<BTreeMap<String, f64>>, Vec<i64>, i64, BTreeMap<String, u64>);

impl Quota {
    /// Starts the heartbeat, which runs for as long as the quota is held. `on_cooldown` hears of other routers' rests.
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

    /// Sends what is still to be told, as at a shutdown.
    pub async fn flush(&self) {
        let _ = self.beat().await;
    }

    async fn beat(&self) -> Result<BTreeMap<String, u64>, String> {
        let (request, sent, positions) = {
            let mut state = lock(&self.state);
            let now = clock::now();
            let sent = std::mem::take(&mut state.changes);
            let mut changes = vec![Vec::new(); self.limits.len()];
            sent.iter().for_each(|((limit, at), amount)| changes[*limit].push([*at, *amount]));
            let positions: Vec<Usd> = (0..self.providers.len()).map(|provider| state.position(provider)).collect();
            let spend: Vec<_> = self
                .providers
                .iter()
                .zip(&positions)
                .map(|(entry, usd)| (&entry.provider.name, nanodollars(*usd)))
                .collect();
            let cooldowns: Vec<_> = state
                .cooldowns
                .iter()
                .filter(|(_, until)| **until > now)
                .map(|(name, until)| (name, (*until - now).as_millis()))
                .collect();
            let router = &self.connection.server.process_id;
            let life = ROUTER_TTL.as_millis();
            (
                json!({"router": router, "router_life": life, "changes": changes, "spend": spend, "rests": cooldowns}),
                sent,
                positions,
            )
        };
        let reply =
            self.connection.run::<Heartbeat>(&self.script(&request, 0..self.limits.len()), HEARTBEAT_TIMEOUT).await;

        let mut state = lock(&self.state);
        let now = clock::now();
        let (clock, routers, windows, spent, spent_in_all, cooldowns) = reply.inspect_err(|_| {
            // Redis may have taken them. Counting a call twice is safe, and refunding one twice is not.
            sent.into_iter()
                .filter(|(_, amount)| *amount > 0)
                .for_each(|((limit, at), amount)| state.correct(limit, at, amount));
        })?;
        let slot = |(name, amount): (&String, &f64)| {
            // A slot is remembered from its end, which errs on the safe side.
            let offset = (name.parse::<i64>().ok()? + 1) * SLOT_MILLIS - clock;
            let distance = Duration::from_millis(offset.unsigned_abs());
            Some((if offset < 0 { now.checked_sub(distance)? } else { now + distance }, *amount as u64))
        };
        let usd = |nanodollars: i64| Usd::from_picodollars(u128::try_from(nanodollars).unwrap_or(0) * 1000);
        state.skew = clock - unix_time().as_millis() as i64;
        state.seen = Snapshot {
            at: Some(now),
            routers,
            windows: windows.iter().map(|hash| hash.iter().filter_map(slot).collect()).collect(),
            day: today(),
            spent: spent.into_iter().map(usd).zip(positions).collect(),
            spent_in_all: usd(spent_in_all),
        };
        Ok(cooldowns)
    }
}

async fn run(quota: &Weak<Quota>, tried: mpsc::Sender<()>, shared: Sender<SharedCooldown>) {
    let mut tried = Some(tried);
    let mut good_beats = 0;
    while let Some(quota) = quota.upgrade() {
        let cooldowns = async { quota.connection.connect().await.map(|()| quota.beat())?.await };
        match cooldowns.await {
            Ok(cooldowns) => {
                let mut state = lock(&quota.state);
                good_beats = if state.shares.is_some() { good_beats + 1 } else { 0 };
                if state.trouble.is_none() || good_beats >= BEATS_TO_RETURN {
                    state.shares = None;
                    state.trouble.take().inspect(|_| tracing::info!("Redis is back, and the limits are shared again"));
                }
                drop(state);
                for ((provider, model), millis) in
                    cooldowns.iter().filter_map(|(name, millis)| Some((name.split_once('\n')?, millis)))
                {
                    let until = clock::now() + Duration::from_millis(*millis);
                    // Every heartbeat repeats the cooldowns, so one that does not fit is not lost.
                    let _ = shared.try_send(SharedCooldown { provider: provider.into(), model: model.into(), until });
                }
            }
            Err(why) => {
                good_beats = 0;
                quota.on_redis_lost(why);
                let mut state = lock(&quota.state);
                let oldest = state.on_redis_clock(clock::now()) - MEMORY_MILLIS;
                state.changes.retain(|(_, at), _| *at > oldest);
            }
        }
        drop((quota, tried.take()));
        tokio::time::sleep(HEARTBEAT_INTERVAL).await;
    }
}
