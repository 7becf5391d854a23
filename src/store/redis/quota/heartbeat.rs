//! The thread that keeps the connection, tells Redis this router's news, and brings back the others'.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak, mpsc},
    thread,
    time::{Duration, Instant},
};

use serde_json::json;

use super::{PATIENCE, Quota, SLOT_MILLIS, Server, Snapshot, nanodollars};
use crate::{
    config::Settings,
    store::{lock, today, unix_time},
    types::Usd,
};

const BEAT: Duration = Duration::from_millis(250);
const BEAT_TIMEOUT: Duration = Duration::from_secs(1);
/// A router that has been silent this long no longer counts.
const ROUTER_LIFE: Duration = Duration::from_secs(5);
/// After an outage every router keeps to its share for this many beats, in which the others catch up too.
const BEATS_TO_RETURN: u32 = 8;
/// Older corrections are for slots that no window holds any more.
const MEMORY_MILLIS: i64 = 61_000;

/// Redis's time, the routers, each meter's hash, each provider's spend, all spend, and the rests with their lengths.
type News = (i64, u64, Vec<BTreeMap<String, f64>>, Vec<i64>, i64, BTreeMap<String, u64>);

impl Quota {
    /// Starts the heartbeat, which runs for as long as the quota is held. `on_rest` hears of other routers' rests.
    pub fn start(
        server: Arc<Server>,
        settings: &Settings,
        on_rest: impl Fn(&str, &str, Instant) + Send + 'static,
    ) -> std::io::Result<Arc<Self>> {
        let (quota, (tried, first_try)) = (Arc::new(Self::new(server, settings)), mpsc::channel::<()>());
        let (runtime, weak) =
            (tokio::runtime::Builder::new_current_thread().enable_all().build()?, Arc::downgrade(&quota));
        thread::Builder::new()
            .name("understudy-redis".into())
            .spawn(move || runtime.block_on(run(&weak, tried, on_rest)))?;
        // A Redis that is there is used from the first request. One that is not does not hold up the start.
        let _ = first_try.recv_timeout(PATIENCE);
        Ok(quota)
    }

    /// Sends what is still to be told, as at a shutdown.
    pub async fn flush(&self) {
        let _ = self.beat().await;
    }

    async fn beat(&self) -> Result<BTreeMap<String, u64>, String> {
        let (request, sent, positions) = {
            let (mut state, now) = (lock(&self.state), Instant::now());
            let (sent, mut changes) = (std::mem::take(&mut state.changes), vec![Vec::new(); self.meters.len()]);
            sent.iter().for_each(|((meter, at), amount)| changes[*meter].push([*at, *amount]));
            let positions: Vec<Usd> = (0..self.accounts.len()).map(|provider| state.position(provider)).collect();
            let spend: Vec<_> = self
                .accounts
                .iter()
                .zip(&positions)
                .map(|(account, usd)| (&account.endpoint.name, nanodollars(*usd)))
                .collect();
            let rests: Vec<_> = state
                .rests
                .iter()
                .filter(|(_, until)| **until > now)
                .map(|(name, until)| (name, (*until - now).as_millis()))
                .collect();
            let (router, life) = (&self.link.server.router, ROUTER_LIFE.as_millis());
            (
                json!({"router": router, "router_life": life, "changes": changes, "spend": spend, "rests": rests}),
                sent,
                positions,
            )
        };
        let news = self.link.run::<News>(&self.script(&request, 0..self.meters.len()), BEAT_TIMEOUT).await;

        let (mut state, now) = (lock(&self.state), Instant::now());
        let (clock, routers, windows, spent, spent_in_all, rests) = news.inspect_err(|_| {
            // Redis may have taken them. Counting a call twice is safe, and refunding one twice is not.
            sent.into_iter()
                .filter(|(_, amount)| *amount > 0)
                .for_each(|((meter, at), amount)| state.correct(meter, at, amount));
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
        Ok(rests)
    }
}

async fn run(quota: &Weak<Quota>, tried: mpsc::Sender<()>, on_rest: impl Fn(&str, &str, Instant)) {
    let (mut tried, mut good_beats) = (Some(tried), 0);
    while let Some(quota) = quota.upgrade() {
        let rests = async { quota.link.connect().await.map(|()| quota.beat())?.await };
        match rests.await {
            Ok(rests) => {
                let mut state = lock(&quota.state);
                good_beats = if state.shares.is_some() { good_beats + 1 } else { 0 };
                if state.trouble.is_none() || good_beats >= BEATS_TO_RETURN {
                    state.shares = None;
                    state.trouble.take().inspect(|_| tracing::info!("Redis is back, and the limits are shared again"));
                }
                drop(state);
                for ((provider, model), millis) in
                    rests.iter().filter_map(|(name, millis)| Some((name.split_once('\n')?, millis)))
                {
                    on_rest(provider, model, Instant::now() + Duration::from_millis(*millis));
                }
            }
            Err(why) => {
                good_beats = 0;
                quota.lose_redis(why);
                let mut state = lock(&quota.state);
                let oldest = state.on_redis_clock(Instant::now()) - MEMORY_MILLIS;
                state.changes.retain(|(_, at), _| *at > oldest);
            }
        }
        drop((quota, tried.take()));
        tokio::time::sleep(BEAT).await;
    }
}
