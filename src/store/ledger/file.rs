//! The ledger's file. Each process appends to it under a lock, after reading what the others have appended.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use super::{
    Accounts,
    format::{self, Contents, REPLACED},
};
use crate::config::ConfigError;

/// The file is rewritten with its rows added up once it has grown by this much.
const COMPACT_AFTER: u64 = 4 << 20;
/// The lock is held for microseconds. A process that has been paused with it must not stop the others.
const LOCK_TIMEOUT: Duration = Duration::from_millis(250);
const OPEN_TIMEOUT: Duration = Duration::from_secs(3);
const LOCK_POLL_INTERVAL: Duration = Duration::from_micros(100);

fn mistake(path: &Path, why: impl std::fmt::Display) -> ConfigError {
    ConfigError::new("budget.ledger", format!("the ledger `{}` {why}", path.display()))
}

fn unwritable(path: &Path, error: &io::Error) -> ConfigError {
    mistake(path, format_args!("cannot be written: {error}")).fix("set `ledger` under `[budget]` to a writable path")
}

/// Reads a ledger, which other processes may be writing. `None` if there is none yet.
pub(super) fn read(path: &Path) -> Result<Option<Contents>, ConfigError> {
    let fix = "repair or restore it, or move it away to count from zero";
    match fs::read(path) {
        Ok(bytes) => format::parse(&bytes).map(Some).map_err(|why| mistake(path, why).fix(fix)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(mistake(path, format_args!("cannot be read: {error}"))),
    }
}

pub(super) fn check(path: &Path) -> Result<(), ConfigError> {
    read(path)?;
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    folder.map_or(Ok(()), |folder| fs::read_dir(folder).map(drop).map_err(|error| unwritable(path, &error)))
}

#[derive(Debug)]
pub(super) struct LedgerFile {
    path: PathBuf,
    file: File,
    /// Where the last whole line that has been read or written ends.
    length: u64,
    first_length: u64,
    is_synced: bool,
    /// A file of its own, because the ledger itself is replaced now and then.
    lock: File,
}

impl LedgerFile {
    /// Rewrites the file, which also brings it to the current format.
    pub fn open(named: &Path) -> Result<(Self, Contents), ConfigError> {
        let path = fs::canonicalize(named).unwrap_or_else(|_| named.into());
        let unwritable = |error| unwritable(named, &error);
        let lock = File::create(path.with_added_extension("lock")).map_err(unwritable)?;
        lock_within(&lock, OPEN_TIMEOUT).map_err(unwritable)?;
        let contents = read(named)?.unwrap_or_default();
        let old = open(&path).ok();
        let (file, length) = replace(&path, old.as_ref(), &contents).map_err(unwritable)?;
        let file = Self { path, file, length, first_length: length, is_synced: true, lock };
        file.end();
        Ok((file, contents))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Takes the lock, and brings `accounts` up to date.
    pub fn begin(&mut self, accounts: &mut Accounts) -> io::Result<()> {
        lock_within(&self.lock, LOCK_TIMEOUT)?;
        let appended = self.read_from(self.length)?;
        if appended.is_empty() {
            return Ok(());
        }
        // This process knows its own reservations best: after a pause, another may have booked them as unfinished.
        let own = accounts.contents.reservations.values().filter(|one| one.process == accounts.process);
        let own: Vec<_> = own.cloned().collect();
        if appended.ends_with(REPLACED) {
            accounts.contents = self.reopen()?;
            accounts.contents.absorb(accounts.unsaved.clone().unwrap_or_default());
        } else {
            accounts.contents.absorb(format::parse_appended(&appended).map_err(io::Error::other)?);
            self.length += appended.len() as u64;
        }
        own.into_iter().for_each(|reservation| accounts.contents.apply(reservation));
        Ok(())
    }

    /// The whole lines from `start` on. A torn last line is cut off, since its writer has died or failed.
    fn read_from(&mut self, start: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file.seek(SeekFrom::Start(start))?;
        self.file.read_to_end(&mut bytes)?;
        let whole = format::whole_lines(&bytes).len();
        if whole < bytes.len() {
            bytes.truncate(whole);
            self.file.set_len(start + whole as u64)?;
            self.file.seek(SeekFrom::End(0))?;
        }
        Ok(bytes)
    }

    fn reopen(&mut self) -> io::Result<Contents> {
        let file = open(&self.path)?;
        let old = std::mem::replace(&mut self.file, file);
        let read =
            self.read_from(0).and_then(|bytes| Ok((format::parse(&bytes).map_err(io::Error::other)?, bytes.len())));
        let (contents, length) = read.inspect_err(|_| self.file = old)?;
        self.length = length as u64;
        self.first_length = self.length;
        Ok(contents)
    }

    /// Appends what is unsaved, whole or not at all.
    pub fn save(&mut self, accounts: &mut Accounts) -> io::Result<()> {
        let Some(unsaved) = accounts.unsaved.as_mut().filter(|unsaved| !unsaved.is_empty()) else { return Ok(()) };
        let lines = format::lines(unsaved)?;
        if let Err(error) = self.file.write_all(&lines) {
            return self.file.set_len(self.length).and(Err(error));
        }
        self.length += lines.len() as u64;
        self.is_synced = false;
        *unsaved = Contents::default();
        Ok(())
    }

    /// Rewrites the file as `contents` if it has grown long, or has been emptied or deleted.
    pub fn tidy(&mut self, contents: &Contents) -> io::Result<()> {
        let is_intact = fs::metadata(&self.path).is_ok_and(|file| file.len() == self.length);
        if !is_intact || self.length >= self.first_length + COMPACT_AFTER {
            (self.file, self.length) = replace(&self.path, Some(&self.file), contents)?;
            self.first_length = self.length;
        }
        Ok(())
    }

    /// Gives up the lock.
    pub fn end(&self) {
        let _ = self.lock.unlock();
    }

    /// The file, if it has been written since this was last asked.
    pub fn take_unsynced(&mut self) -> Option<File> {
        let was_synced = std::mem::replace(&mut self.is_synced, true);
        if was_synced { None } else { self.file.try_clone().ok() }
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

fn lock_within(lock: &File, limit: Duration) -> io::Result<()> {
    let began = Instant::now();
    loop {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) if began.elapsed() < limit => thread::sleep(LOCK_POLL_INTERVAL),
            Err(TryLockError::WouldBlock) => return Err(io::Error::other("another process keeps it locked")),
            result => return Ok(result?),
        }
    }
}

/// Puts a new file in the place of `old`, which is marked so that the processes that have it open move on too.
fn replace(path: &Path, old: Option<&File>, contents: &Contents) -> io::Result<(File, u64)> {
    let bytes = format::whole(contents)?;
    let draft = path.with_added_extension("new");
    let mut file = File::options().read(true).write(true).create(true).truncate(true).open(&draft)?;
    file.write_all(&bytes)?;
    file.sync_all()?;
    if let Some(mut old) = old {
        let mut written = Vec::new();
        old.rewind()?;
        old.read_to_end(&mut written)?;
        let end = format::whole_lines(&written).len() as u64;
        old.set_len(end)?;
        old.seek(SeekFrom::Start(end))?;
        old.write_all(REPLACED)?;
    }
    fs::rename(draft, path)?;
    Ok((file, bytes.len() as u64))
}
