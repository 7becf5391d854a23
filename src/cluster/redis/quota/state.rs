//! What this process knows of the cluster, and what it has still to tell.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use super::super::fallback::Share;
use crate::{
    clock,
    store::{today, unix_time},
    types::Usd,
};

/// The width of a slot in the script.
pub(super) const SLOT_MILLIS: i64 = 250;
/// Without Redis and without a claimed share, a process spends at most one part in this many of a budget.
const UNCLAIMED_BUDGET_PARTS: u128 = 20;
/// A process that has never reached Redis uses one part in this many of a rate limit.
const UNKNOWN_RATE_PARTS: u64 = 10;

/// One budget at the last heartbeat.
#[derive(Clone, Copy, Default)]
pub(super) struct SeenBudget {
    /// By all processes, reservations included.
    pub spent: Usd,
    /// This process's part of that.
    pub own: Usd,
    /// The shares of silent processes.
    pub held_back: Usd,
    /// This process's equal share of the rest.
    pub share: Usd,
}

/// What Redis said at the last heartbeat.
#[derive(Default)]
pub(super) struct Snapshot {
    pub at: Option<Instant>,
    pub processes: u64,
    /// The processes whose heartbeats come, and the silent ones whose shares of the rate limits are held back.
    pub heard: u64,
    pub silent: u64,
    pub windows: Vec<Vec<(Instant, u64)>>,
    pub day: i64,
    /// Each provider's, and last the total.
    pub budgets: Vec<SeenBudget>,
    /// The others hold back this process's shares of the budgets if it falls silent.
    pub has_claimed_money: bool,
}

impl Snapshot {
    pub fn budget(&self, index: usize) -> Option<SeenBudget> {
        self.budgets.get(index).copied().filter(|_| self.day == today())
    }

    /// What of a rate limit is not held back for silent processes.
    pub fn usable(&self, limit: u64) -> u64 {
        let heard = self.heard.max(1);
        (limit.saturating_mul(heard) / (heard + self.silent)).max(1)
    }

    /// Into how many shares a rate limit is split without Redis.
    pub fn rate_parts(&self) -> u64 {
        if self.at.is_some() { self.processes.max(self.heard + self.silent).max(1) } else { UNKNOWN_RATE_PARTS }
    }

    /// The most that this process may have committed to a budget of `limit`, while it has no Redis.
    pub fn allowance(&self, index: usize, limit: Usd) -> Usd {
        let unclaimed = Usd::from_picodollars(limit.as_picodollars() / UNCLAIMED_BUDGET_PARTS);
        match self.budget(index) {
            Some(seen) if self.has_claimed_money => seen.own + seen.share,
            Some(seen) => seen.own + seen.share.min(unclaimed),
            None => unclaimed,
        }
    }
}

/// A refusal that is repeated without asking Redis.
#[derive(Clone)]
pub(super) struct CachedRefusal {
    pub model: Arc<str>,
    pub has_room_at: Instant,
    pub expires: Instant,
}

#[derive(Default)]
pub(super) struct State {
    /// Set while this process keeps to its share.
    pub shares: Option<Vec<Share>>,
    pub trouble: Option<String>,
    pub has_left: bool,
    pub seen: Snapshot,
    /// Redis's clock minus ours, in milliseconds.
    pub skew: i64,
    /// Corrections for Redis, by limit and time on its clock.
    pub changes: BTreeMap<(usize, i64), i64>,
    /// For each provider: a day, and this process's spend and reservations on it.
    pub spend: Vec<(i64, Usd)>,
    pub cooldowns: BTreeMap<String, Instant>,
    /// By provider.
    pub refusals: Vec<Option<CachedRefusal>>,
}

impl State {
    pub fn correct(&mut self, limit: usize, at_millis: i64, amount: i64) {
        if amount != 0 {
            *self.changes.entry((limit, at_millis - at_millis % SLOT_MILLIS)).or_default() += amount;
        }
    }

    pub fn on_redis_clock(&self, at: Instant) -> i64 {
        (unix_time() + at.saturating_duration_since(clock::now())).as_millis() as i64 + self.skew
    }

    /// This process's spend and reservations at a provider today.
    pub fn committed(&self, provider: usize) -> Usd {
        let (day, committed) = self.spend[provider];
        if day == today() { committed } else { Usd::ZERO }
    }
}
