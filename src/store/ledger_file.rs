//! The ledger on disk, format 1: JSON Lines that are only ever appended to, or replaced whole by a rename.
//!
//! The first line is `{"understudy_ledger":1,"rows":N}`, where N rows were there from the start. Every other line is
//! a [`Row`], and rows with the same day, provider, model and kind add up. A crash can tear only the last line.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use super::spend_table::{Entry, Kind, SpendTable, date_of, day_of};
use crate::{
    config::ConfigError,
    types::{Totals, Usage, Usd},
};

const FORMAT: u32 = 1;
/// The file is rewritten with its rows added up once this much has been appended.
const COMPACT_AFTER: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    understudy_ledger: u32,
    #[serde(default)]
    rows: usize,
}

#[derive(Serialize, Deserialize)]
struct Row {
    day: Date,
    provider: Arc<str>,
    model: Arc<str>,
    kind: Kind,
    requests: u64,
    usage: Usage,
    picodollars: u128,
    estimated_picodollars: u128,
    unpriced_requests: u64,
    microseconds: u64,
}

fn lines(table: &SpendTable) -> io::Result<Vec<u8>> {
    let mut out = Vec::new();
    for (entry, totals) in &table.0 {
        let row = Row {
            day: date_of(entry.day),
            provider: entry.provider.clone(),
            model: entry.model.clone(),
            kind: entry.kind,
            requests: totals.requests,
            usage: totals.usage,
            picodollars: totals.cost_usd.as_picodollars(),
            estimated_picodollars: totals.estimated_usd.as_picodollars(),
            unpriced_requests: totals.unpriced_requests,
            microseconds: totals.time.as_micros().try_into().unwrap_or(u64::MAX),
        };
        serde_json::to_writer(&mut out, &row)?;
        out.push(b'\n');
    }
    Ok(out)
}

/// The table in `bytes`, or what is wrong with them.
pub(super) fn parse(bytes: &[u8]) -> Result<SpendTable, String> {
    let (whole, torn) = bytes.split_at(memchr::memrchr(b'\n', bytes).map_or(0, |end| end + 1));
    let mut lines = (1..).zip(whole.split(|byte| *byte == b'\n')).filter(|(_, line)| !line.trim_ascii().is_empty());
    let header = lines.next().and_then(|(_, line)| serde_json::from_slice::<Header>(line).ok());
    let header = header.ok_or("does not begin like a ledger")?;
    if header.understudy_ledger != FORMAT {
        return Err(format!("has format {}, and this release reads format {FORMAT}", header.understudy_ledger));
    }
    let mut table = SpendTable::default();
    let mut rows = 0;
    for (number, line) in lines {
        let row: Row = serde_json::from_slice(line).map_err(|_| format!("is damaged at line {number}"))?;
        let totals = Totals {
            requests: row.requests,
            usage: row.usage,
            cost_usd: Usd::from_picodollars(row.picodollars),
            estimated_usd: Usd::from_picodollars(row.estimated_picodollars),
            unpriced_requests: row.unpriced_requests,
            time: Duration::from_micros(row.microseconds),
        };
        table.add(Entry { day: day_of(row.day), provider: row.provider, model: row.model, kind: row.kind }, totals);
        rows += 1;
    }
    // After a power cut the torn line may be zeros.
    if rows < header.rows || torn.first().is_some_and(|byte| !matches!(byte, b'{' | 0)) {
        return Err("is damaged at its end".into());
    }
    Ok(table)
}

fn mistake(path: &Path, why: impl std::fmt::Display) -> ConfigError {
    ConfigError::new("budget.ledger", format!("the ledger `{}` {why}", path.display()))
}

/// Reads a ledger, which another process may be writing. `None` if there is none yet.
pub(super) fn read(path: &Path) -> Result<Option<SpendTable>, ConfigError> {
    let fix = "repair or restore it, or move it away to count from zero";
    match fs::read(path) {
        Ok(bytes) => parse(&bytes).map(Some).map_err(|why| mistake(path, why).fix(fix)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(mistake(path, format_args!("cannot be read: {error}"))),
    }
}

pub(super) fn check(path: &Path) -> Result<(), ConfigError> {
    read(path)?;
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    folder.map_or(Ok(()), |folder| fs::read_dir(folder).map(drop).map_err(|error| unwritable(path, &error)))
}

fn unwritable(path: &Path, error: &io::Error) -> ConfigError {
    mistake(path, format_args!("cannot be written: {error}")).fix("set `ledger` under `[budget]` to a writable path")
}

/// A ledger that this process alone writes.
#[derive(Debug)]
pub(super) struct LedgerFile {
    path: PathBuf,
    file: File,
    /// Where the last whole line ends.
    length: u64,
    appended: u64,
    /// A file of its own, because the ledger itself is replaced now and then.
    _lock: File,
}

impl LedgerFile {
    pub fn open(named: &Path) -> Result<(Self, SpendTable), ConfigError> {
        let path = fs::canonicalize(named).unwrap_or_else(|_| named.into());
        let unwritable = |error| unwritable(named, &error);
        let lock = File::create(path.with_added_extension("lock")).map_err(unwritable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => mistake(named, "is in use by another process")
                .fix("send the requests to that one, share a budget through `[redis]`, or give each its own `ledger`"),
            TryLockError::Error(error) => unwritable(error),
        })?;
        let table = read(named)?.unwrap_or_default();
        let (file, length) = replace(&path, &table).map_err(unwritable)?;
        Ok((Self { path, file, length, appended: 0, _lock: lock }, table))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Saves `new` whole or not at all.
    pub fn append(&mut self, new: &SpendTable) -> io::Result<()> {
        let lines = lines(new)?;
        // An earlier try may have left half its lines.
        self.file.set_len(self.length)?;
        self.file.seek(SeekFrom::Start(self.length))?;
        self.file.write_all(&lines)?;
        self.file.sync_data()?;
        self.length += lines.len() as u64;
        self.appended += lines.len() as u64;
        Ok(())
    }

    /// Rewrites the file as `saved` if it has grown long or has been deleted.
    pub fn tidy(&mut self, saved: &SpendTable) -> io::Result<()> {
        if self.appended >= COMPACT_AFTER || !self.path.exists() {
            (self.file, self.length) = replace(&self.path, saved)?;
            self.appended = 0;
        }
        Ok(())
    }
}

fn whole(table: &SpendTable) -> io::Result<Vec<u8>> {
    let header = serde_json::to_vec(&Header { understudy_ledger: FORMAT, rows: table.0.len() })?;
    Ok([header, b"\n".to_vec(), lines(table)?].concat())
}

fn replace(path: &Path, table: &SpendTable) -> io::Result<(File, u64)> {
    let bytes = whole(table)?;
    let draft = path.with_added_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(&bytes)?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    Ok((file, bytes.len() as u64))
}

/// Any bytes are refused, or else give a table that can be reported and that is the same once it is written again.
#[cfg(fuzzing)]
pub fn ledger(data: &[u8]) {
    let Ok(table) = parse(data) else { return };
    assert!(serde_json::to_vec(&table.report()).is_ok());
    let longest = Duration::from_micros(u64::MAX);
    let kept =
        table.0.iter().map(|(entry, totals)| (entry.clone(), Totals { time: totals.time.min(longest), ..*totals }));
    assert_eq!(parse(&whole(&table).unwrap()), Ok(SpendTable(kept.collect())));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1, as it must be read for ever.
    const WRITTEN: &str = concat!(
        "{\"understudy_ledger\":1,\"rows\":1}\n",
        r#"{"day":"2027-01-03","provider":"a","model":"m","kind":"first","requests":2,"usage":{"input_tokens":10,"#,
        r#""cached_tokens":1,"cache_write_tokens":2,"output_tokens":5,"reasoning_tokens":3},"picodollars":7000,"#,
        r#""estimated_picodollars":1000,"unpriced_requests":0,"microseconds":1500}"#,
        "\n",
    );

    #[test]
    fn format_1_reads_and_writes_the_same() {
        let table = parse(WRITTEN.as_bytes()).unwrap();
        assert_eq!(table.spent(20_821, Some("a")), Usd::from_picodollars(7000));
        assert!(WRITTEN.as_bytes().ends_with(&lines(&table).unwrap()));
    }

    #[test]
    fn a_row_keeps_its_day_however_far_off_that_is() {
        for day in ["0027-01-03", "9999-12-31"] {
            let written = WRITTEN.replace("2027-01-03", day).into_bytes();
            assert_eq!(whole(&parse(&written).unwrap()).unwrap(), written);
        }
    }

    #[test]
    fn only_an_appended_line_may_be_torn() {
        let appended = WRITTEN.lines().nth(1).unwrap();
        for length in 0..appended.len() {
            assert_eq!(parse([WRITTEN, &appended[..length]].concat().as_bytes()), parse(WRITTEN.as_bytes()));
        }
        assert!((0..WRITTEN.len()).all(|length| parse(&WRITTEN.as_bytes()[..length]).is_err()));
        assert_eq!(parse(WRITTEN.replace("7000", "7o00").as_bytes()), Err("is damaged at line 2".into()));
        assert!(parse(WRITTEN.replace("ledger\":1", "ledger\":2").as_bytes()).unwrap_err().contains("format 2"));
    }
}
