//! State that outlasts a request: spend, prices, cached answers, stored conversations and the memory budget.

mod cache;
mod conversations;
mod ledger;
mod memory;
mod prices;
mod sticky_map;

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

pub(crate) use cache::{Cache, CacheKey, CacheMode, CachedResponse, Leader, Lookup};
pub(crate) use conversations::{Conversations, RemoteCopies};
#[cfg(fuzzing)]
pub use ledger::ledger;
pub(crate) use ledger::{Accounts, Kind, Ledger};
pub(crate) use memory::{MemoryBudget, MemoryPermit};
pub(crate) use prices::{Prices, Tariff};
pub(crate) use sticky_map::StickyMap;

const DAY: u64 = 24 * 60 * 60;

#[cfg(test)]
thread_local! {
    /// A time since 1970 and the moment at which it held, so that the calendar follows a test's paused clock.
    pub(crate) static CALENDAR: std::cell::Cell<Option<(tokio::time::Instant, Duration)>> = const { std::cell::Cell::new(None) };
}

/// The time since 1970.
pub(crate) fn unix_time() -> Duration {
    #[cfg(test)]
    if let Some((set_at, time)) = CALENDAR.get() {
        return time + set_at.elapsed();
    }
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Today's number in UTC, from 1970.
pub(crate) fn today() -> i64 {
    (unix_time().as_secs() / DAY) as i64
}

pub(crate) fn until_tomorrow() -> Duration {
    Duration::from_secs(DAY - unix_time().as_secs() % DAY)
}

/// Locks a mutex even if it is poisoned: counters must survive a panic, and ours are valid after every statement.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
