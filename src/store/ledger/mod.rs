//! The record of spend and reservations, which all processes on one machine share through its file.
//!
//! A change is written before the attempt is sent, or before its caller is answered, so no way of ending the process
//! loses it. That write does not wait for the disk. A thread of its own does.

mod file;
mod format;
mod table;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::Path,
    sync::{Arc, Mutex, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

#[cfg(fuzzing)]
pub use self::format::ledger;
pub(crate) use self::table::Kind;
use self::{
    file::LedgerFile,
    format::{Contents, Reservation},
    table::Entry,
};
use super::{lock, today, unix_time};
use crate::{
    config::ConfigError,
    policy::provider::Committed,
    types::{CostReport, Purpose, Totals, Usd},
};

const SYNC_INTERVAL: Duration = Duration::from_millis(500);
/// A running process states its reservations again this often.
const RESTATE_AFTER: Duration = Duration::from_secs(5);
/// A reservation that has not been stated for this long belongs to a dead process, and is booked as spent.
const RESERVATION_TTL: Duration = Duration::from_secs(30);
/// The row for such reservations.
const UNFINISHED: &str = "(unfinished)";
/// Callers choose the names of unlisted models. Beyond this many at a provider, they share one row.
const MAX_UNLISTED: usize = 100;
const OTHER_MODELS: &str = "(other)";

/// The ledger as it stands, during one transaction.
#[derive(Debug, Default)]
pub(crate) struct Accounts {
    contents: Contents,
    /// The part of `contents` that the file lacks; `None` when there is no file.
    unsaved: Option<Contents>,
    process: u64,
    /// The latest day on which this process has recorded anything.
    last_day: i64,
    unlisted: BTreeMap<Arc<str>, BTreeSet<Arc<str>>>,
}

impl Accounts {
    /// A clock that steps back across midnight must not refill the budget.
    fn today(&self) -> i64 {
        today().max(self.last_day)
    }

    /// What all processes have spent and reserved today: at one provider, or at all.
    pub fn committed(&self, provider: Option<&str>) -> Committed {
        let reservations = self.contents.reservations.values();
        let there = reservations.filter(|one| provider.is_none_or(|name| *one.provider == *name));
        Committed {
            spent: self.contents.table.spent(self.today(), provider),
            reserved: there.map(Reservation::usd).sum(),
        }
    }

    pub fn reserve(&mut self, provider: &Arc<str>, amount: Usd) {
        self.state_reservation(self.process, provider, self.own_reservation(provider) + amount);
    }

    pub fn release(&mut self, provider: &Arc<str>, amount: Usd) {
        if amount > Usd::ZERO {
            self.state_reservation(self.process, provider, self.own_reservation(provider) - amount);
        }
    }

    fn own_reservation(&self, provider: &Arc<str>) -> Usd {
        self.contents.reservations.get(&(self.process, provider.clone())).map_or_default(Reservation::usd)
    }

    fn state_reservation(&mut self, process: u64, provider: &Arc<str>, total: Usd) {
        let reservation = Reservation::new(process, provider.clone(), total, unix_time());
        if let Some(unsaved) = &mut self.unsaved {
            unsaved.reservations.insert(reservation.key(), reservation.clone());
        }
        self.contents.apply(reservation);
    }

    /// Adds to today's row.
    pub fn record(&mut self, provider: &Arc<str>, model: &Arc<str>, kind: Kind, totals: Totals) {
        let day = self.today();
        // A file keeps every day. Without one, old days are merged.
        if std::mem::replace(&mut self.last_day, day) < day && self.unsaved.is_none() {
            self.contents.table.prune(day);
        }
        self.add(Entry { day, provider: provider.clone(), model: model.clone(), kind }, totals);
    }

    fn add(&mut self, entry: Entry, totals: Totals) {
        if let Some(unsaved) = &mut self.unsaved {
            unsaved.table.add(entry.clone(), totals);
        }
        self.contents.table.add(entry, totals);
    }

    /// The row for a model that the settings do not list. It gets its own once it has used tokens, which a mistyped
    /// name never does.
    pub fn row_for_unlisted(&mut self, provider: &Arc<str>, model: &Arc<str>, totals: &Totals) -> Arc<str> {
        let known = self.unlisted.entry(provider.clone()).or_default();
        if known.len() < MAX_UNLISTED && totals.usage.total_tokens() > 0 {
            known.insert(model.clone());
        }
        if known.contains(model) { model.clone() } else { OTHER_MODELS.into() }
    }

    /// Books reservations whose attempts will never be settled, on the day on which they were last stated.
    fn book_unfinished(&mut self, is_unfinished: impl Fn(&Reservation) -> bool) {
        let unfinished: Vec<_> =
            self.contents.reservations.values().filter(|one| is_unfinished(one)).cloned().collect();
        for reservation in unfinished {
            let provider = reservation.provider.clone();
            self.state_reservation(reservation.process, &provider, Usd::ZERO);
            let entry =
                Entry { day: reservation.day(), provider, model: UNFINISHED.into(), kind: Kind::Call(Purpose::First) };
            self.add(
                entry,
                Totals { cost_usd: reservation.usd(), estimated_usd: reservation.usd(), ..Totals::default() },
            );
        }
    }

    /// Keeps this process's reservations alive, and books those of dead ones.
    fn tend_reservations(&mut self) {
        let now = unix_time();
        let process = self.process;
        self.book_unfinished(|one| one.process != process && one.age(now) >= RESERVATION_TTL);
        let is_due = |one: &&Reservation| one.process == process && one.age(now) >= RESTATE_AFTER;
        let due: Vec<_> = self.contents.reservations.values().filter(is_due).cloned().collect();
        for reservation in due {
            self.state_reservation(process, &reservation.provider, reservation.usd());
        }
    }
}

#[derive(Debug, Default)]
struct State {
    accounts: Accounts,
    file: Option<LedgerFile>,
    error: Option<String>,
}

impl State {
    /// Reads what other processes have written, makes `change`, and writes that, all under the file's lock. While the
    /// file fails, changes are kept in memory.
    fn transact<T>(&mut self, change: impl FnOnce(&mut Accounts) -> T) -> T {
        let Some(file) = self.file.as_mut().filter(|_| self.error.is_none()) else { return change(&mut self.accounts) };
        let begun = file.begin(&mut self.accounts);
        let result = change(&mut self.accounts);
        let saved = begun.and_then(|()| file.save(&mut self.accounts));
        file.end();
        self.note(saved);
        result
    }

    /// The thread's regular work, which is also the only way back from a failure. Returns a file that needs syncing.
    fn maintain(&mut self) -> Option<std::fs::File> {
        let file = self.file.as_mut()?;
        let saved = file.begin(&mut self.accounts).and_then(|()| {
            self.accounts.tend_reservations();
            file.save(&mut self.accounts)?;
            file.tidy(&self.accounts.contents)
        });
        file.end();
        let unsynced = file.take_unsynced();
        self.note(saved);
        unsynced
    }

    fn note(&mut self, result: io::Result<()>) {
        let describe = |(error, file): (io::Error, &LedgerFile)| {
            format!("the ledger `{}` cannot be written: {error}", file.path().display())
        };
        let error = result.err().zip(self.file.as_ref()).map(describe);
        match (&self.error, &error) {
            (None, Some(error)) => tracing::error!("{error}; spend is kept in memory until it can"),
            (Some(_), None) => tracing::info!("the ledger is being written again"),
            _ => {}
        }
        self.error = error;
    }
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    state: Arc<Mutex<State>>,
    /// The thread syncs once more and ends when the sender is dropped.
    thread: Mutex<Option<(mpsc::Sender<()>, JoinHandle<()>)>>,
}

impl Ledger {
    /// A ledger in memory alone, or one that carries on the file at `path`.
    pub fn open(path: Option<&Path>) -> Result<Self, ConfigError> {
        let Some(path) = path else { return Ok(Self::default()) };
        let (file, contents) = LedgerFile::open(path)?;
        let accounts =
            Accounts { contents, unsaved: Some(Contents::default()), process: rand::random(), ..Accounts::default() };
        let state = Arc::new(Mutex::new(State { accounts, file: Some(file), error: None }));
        lock(&state).transact(Accounts::tend_reservations);
        let (stop, stopped) = mpsc::channel();
        let shared = state.clone();
        let thread = thread::Builder::new().name("understudy-ledger".into()).spawn(move || maintain(&shared, &stopped));
        let thread =
            thread.map_err(|error| ConfigError::new("", format!("the ledger's thread cannot start: {error}")))?;
        Ok(Self { state, thread: Mutex::new(Some((stop, thread))) })
    }

    /// Checks that `open` would find a readable ledger or a folder for a new one. It writes and locks nothing.
    pub fn check(path: Option<&Path>) -> Result<(), ConfigError> {
        path.map_or(Ok(()), file::check)
    }

    /// The report from a file that running processes may be writing; `None` if there is no file.
    #[cfg(feature = "cli")]
    pub fn report_from(path: &Path) -> Result<Option<CostReport>, ConfigError> {
        Ok(file::read(path)?.map(|contents| contents.table.report()))
    }

    /// Runs `change` so that no other thread or process comes between what it reads and what it writes.
    pub fn transact<T>(&self, change: impl FnOnce(&mut Accounts) -> T) -> T {
        lock(&self.state).transact(change)
    }

    /// As [`Accounts::committed`], but other processes' part may be half a second old.
    pub fn committed(&self, provider: Option<&str>) -> Committed {
        lock(&self.state).accounts.committed(provider)
    }

    pub fn totals_today(&self) -> Totals {
        self.transact(|accounts| {
            let mut sum = Totals::default();
            accounts.contents.table.calls(accounts.today(), None).for_each(|totals| sum += *totals);
            sum
        })
    }

    pub fn report(&self) -> CostReport {
        lock(&self.state).accounts.contents.table.report()
    }

    /// Why spend is not reaching the file, while that is so.
    pub fn error(&self) -> Option<String> {
        lock(&self.state).error.clone()
    }

    /// Books what is still reserved, and waits for the disk.
    pub fn close(&self) {
        let Some((stop, thread)) = lock(&self.thread).take() else { return };
        self.transact(|accounts| {
            let process = accounts.process;
            accounts.book_unfinished(|reservation| reservation.process == process);
        });
        drop(stop);
        let _ = thread.join();
        if let Some(error) = self.error() {
            tracing::error!("{error}; the spend since then is lost");
        }
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.close();
    }
}

fn maintain(state: &Mutex<State>, stopped: &mpsc::Receiver<()>) {
    let mut is_last = false;
    while !is_last {
        is_last = stopped.recv_timeout(SYNC_INTERVAL) != Err(mpsc::RecvTimeoutError::Timeout);
        let unsynced = lock(state).maintain();
        if let Some(Err(error)) = unsynced.map(|file| file.sync_data()) {
            lock(state).note(Err(error));
        }
    }
}

#[cfg(test)]
mod tests;
