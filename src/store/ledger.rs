//! The record of spend. Attempts add to it in memory, and a thread of its own saves it.

use std::{
    path::Path,
    sync::{Arc, Mutex, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use super::{Entry, ledger_file::LedgerFile, lock, spend_table::SpendTable};
use crate::{
    config::ConfigError,
    types::{CostReport, Totals, Usd},
};

const SAVE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
struct Tables {
    all: SpendTable,
    /// What the writer has not taken yet; `None` when there is no file.
    fresh: Option<SpendTable>,
    error: Option<String>,
    /// The day of the last entry.
    last_day: Option<i64>,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    tables: Arc<Mutex<Tables>>,
    /// The writer saves once more and ends when the sender is dropped.
    writer: Mutex<Option<(mpsc::Sender<()>, JoinHandle<()>)>>,
}

impl Ledger {
    /// A ledger in memory alone, or one that carries on the file at `path`.
    pub fn open(path: Option<&Path>) -> Result<Self, ConfigError> {
        let Some(path) = path else { return Ok(Self::default()) };
        let (file, saved) = LedgerFile::open(path)?;
        let tables = Arc::new(Mutex::new(Tables {
            all: saved.clone(),
            fresh: Some(SpendTable::default()),
            ..Tables::default()
        }));
        let (stop, stopped) = mpsc::channel();
        let shared = tables.clone();
        let writer = thread::Builder::new()
            .name("understudy-ledger".into())
            .spawn(move || write(file, saved, &shared, &stopped));
        let writer =
            writer.map_err(|error| ConfigError::new("", format!("the ledger's thread cannot start: {error}")))?;
        Ok(Self { tables, writer: Mutex::new(Some((stop, writer))) })
    }

    /// Checks that `open` would find a readable ledger or a folder for a new one. It writes and locks nothing.
    pub fn check(path: Option<&Path>) -> Result<(), ConfigError> {
        path.map_or(Ok(()), super::ledger_file::check)
    }

    /// The report from a file that a running process may be writing; `None` if there is no file.
    #[cfg(feature = "cli")]
    pub fn report_from(path: &Path) -> Result<Option<CostReport>, ConfigError> {
        Ok(super::ledger_file::read(path)?.map(|table| table.report()))
    }

    pub fn record(&self, entry: Entry, totals: Totals) {
        let mut tables = lock(&self.tables);
        if let Some(fresh) = &mut tables.fresh {
            fresh.add(entry.clone(), totals);
        }
        // The file keeps every day, and so does the report of a process that has just opened it.
        if tables.last_day.replace(entry.day).is_some_and(|last| last < entry.day) {
            tables.all.prune(entry.day);
        }
        tables.all.add(entry, totals);
    }

    /// One day's spend at one provider, or at all.
    pub fn spent(&self, day: i64, provider: Option<&str>) -> Usd {
        lock(&self.tables).all.spent(day, provider)
    }

    pub fn report(&self) -> CostReport {
        lock(&self.tables).all.report()
    }

    /// Why spend is not reaching the file, while that is so.
    pub fn error(&self) -> Option<String> {
        lock(&self.tables).error.clone()
    }

    /// Saves what is left and lets go of the file. Blocks until then.
    pub fn close(&self) {
        if let Some((stop, writer)) = lock(&self.writer).take() {
            drop(stop);
            let _ = writer.join();
        }
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.close();
    }
}

fn write(mut file: LedgerFile, mut saved: SpendTable, tables: &Mutex<Tables>, stopped: &mpsc::Receiver<()>) {
    let mut unsaved = SpendTable::default();
    let mut is_last = false;
    while !is_last {
        is_last = stopped.recv_timeout(SAVE_INTERVAL) != Err(mpsc::RecvTimeoutError::Timeout);
        let fresh = lock(tables).fresh.replace(SpendTable::default());
        unsaved.absorb(&fresh.unwrap_or_default());
        if unsaved.0.is_empty() {
            continue;
        }
        let result = file.append(&unsaved).and_then(|()| {
            saved.absorb(&std::mem::take(&mut unsaved));
            file.tidy(&saved)
        });
        let error =
            result.err().map(|error| format!("the ledger `{}` cannot be written: {error}", file.path().display()));
        let before = std::mem::replace(&mut lock(tables).error, error.clone());
        match (before, error) {
            (_, Some(error)) if is_last => tracing::error!("{error}; the spend since then is lost"),
            (None, Some(error)) => tracing::error!("{error}; spend is kept in memory until it can"),
            (Some(_), None) => tracing::info!("the ledger is being written again"),
            _ => {}
        }
    }
}
