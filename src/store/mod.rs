//! What outlasts a call: spend, prices, cached answers, who holds what, and the count of bytes held.

mod book;
mod buffers;
mod cache;
mod conversations;
mod ledger;
mod ledger_file;
mod pins;
mod prices;
#[cfg(feature = "redis")]
pub(crate) mod redis;

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

pub(crate) use book::{Entry, Kind};
pub(crate) use buffers::{Buffers, Held};
pub(crate) use cache::{Cache, Copy, Key as CacheKey, Lead, Lookup};
pub(crate) use conversations::Conversations;
pub(crate) use ledger::Ledger;
#[cfg(fuzzing)]
pub use ledger_file::ledger;
pub(crate) use pins::Pins;
pub(crate) use prices::{Prices, Tariff};

const DAY: u64 = 24 * 60 * 60;

/// The time since 1970.
pub(crate) fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Today's number in UTC, from 1970.
pub(crate) fn today() -> i64 {
    (unix_time().as_secs() / DAY) as i64
}

pub(crate) fn until_tomorrow() -> Duration {
    Duration::from_secs(DAY - unix_time().as_secs() % DAY)
}

/// Counters must survive a panic, and ours are whole between any two statements.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
