//! The record of spend. Calls add to it in memory, and a thread of its own saves it.

use std::{
    path::Path,
    sync::{Arc, Mutex, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use super::{Entry, book::Book, ledger_file::LedgerFile, lock};
use crate::{
    config::ConfigError,
    types::{CostReport, Totals, Usd},
};

const SAVE_EVERY: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
struct Books {
    all: Book,
    /// What the writer has not taken yet; `None` when there is no file.
    fresh: Option<Book>,
    error: Option<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    books: Arc<Mutex<Books>>,
    /// The writer saves once more and ends when the sender is dropped.
    writer: Mutex<Option<(mpsc::Sender<()>, JoinHandle<()>)>>,
}

impl Ledger {
    /// A ledger in memory alone, or one that carries on the file at `path`.
    pub fn open(path: Option<&Path>) -> Result<Self, ConfigError> {
        let Some(path) = path else { return Ok(Self::default()) };
        let (file, saved) = LedgerFile::open(path)?;
        let books = Arc::new(Mutex::new(Books { all: saved.clone(), fresh: Some(Book::default()), error: None }));
        let ((stop, stopped), shared) = (mpsc::channel(), books.clone());
        let writer = thread::Builder::new()
            .name("understudy-ledger".into())
            .spawn(move || write(file, saved, &shared, &stopped));
        let writer =
            writer.map_err(|error| ConfigError::new("", format!("the ledger's thread cannot start: {error}")))?;
        Ok(Self { books, writer: Mutex::new(Some((stop, writer))) })
    }

    /// The report from a file that a running process may be writing; `None` if there is no file.
    #[cfg(feature = "cli")]
    pub fn report_from(path: &Path) -> Result<Option<CostReport>, ConfigError> {
        Ok(super::ledger_file::read(path)?.map(|book| book.report()))
    }

    pub fn record(&self, entry: Entry, totals: Totals) {
        let mut books = lock(&self.books);
        if let Some(fresh) = &mut books.fresh {
            fresh.add(entry.clone(), totals);
        }
        books.all.add(entry, totals);
    }

    /// One day's spend at one provider, or at all.
    pub fn spent(&self, day: i64, provider: Option<&str>) -> Usd {
        lock(&self.books).all.spent(day, provider)
    }

    pub fn report(&self) -> CostReport {
        lock(&self.books).all.report()
    }

    /// Why spend is not reaching the file, while that is so.
    pub fn error(&self) -> Option<String> {
        lock(&self.books).error.clone()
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

fn write(mut file: LedgerFile, mut saved: Book, books: &Mutex<Books>, stopped: &mpsc::Receiver<()>) {
    let (mut unsaved, mut is_last) = (Book::default(), false);
    while !is_last {
        is_last = stopped.recv_timeout(SAVE_EVERY) != Err(mpsc::RecvTimeoutError::Timeout);
        let fresh = lock(books).fresh.replace(Book::default());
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
        let before = std::mem::replace(&mut lock(books).error, error.clone());
        match (before, error) {
            (_, Some(error)) if is_last => tracing::error!("{error}; the spend since then is lost"),
            (None, Some(error)) => tracing::error!("{error}; spend is kept in memory until it can"),
            (Some(_), None) => tracing::info!("the ledger is being written again"),
            _ => {}
        }
    }
}
