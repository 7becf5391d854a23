//! The ledger's format: JSON Lines that are only ever appended to, or replaced whole by a rename.
//!
//! The first line is `{"understudy_ledger":2,"rows":N}`, where N lines were there from the start. A crash can tear only
//! the last line. Every other line is one of these:
//!
//! - A [`Row`]. Rows with the same day, provider, model and kind add up. Format 1 has only these.
//! - A [`Reservation`]. The last one of a process at a provider counts.
//! - [`REPLACED`], at the end of a file that a newer one has taken the place of.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use super::table::{Entry, Kind, SpendTable, date_of, day_of};
use crate::{
    store::DAY,
    types::{Totals, Usage, Usd},
};

const FORMAT: u32 = 2;
pub(super) const REPLACED: &[u8] = b"{\"replaced\":true}\n";

/// What a ledger holds, or some of its lines.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Contents {
    pub table: SpendTable,
    pub reservations: BTreeMap<(u64, Arc<str>), Reservation>,
}

impl Contents {
    pub fn is_empty(&self) -> bool {
        self.table.0.is_empty() && self.reservations.is_empty()
    }

    pub fn apply(&mut self, reservation: Reservation) {
        if reservation.reserved_picodollars == 0 {
            self.reservations.remove(&reservation.key());
        } else {
            self.reservations.insert(reservation.key(), reservation);
        }
    }

    /// Adds lines that come later.
    pub fn absorb(&mut self, later: Self) {
        self.table.absorb(&later.table);
        later.reservations.into_values().for_each(|reservation| self.apply(reservation));
    }
}

/// What one process's running attempts at one provider may still spend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Reservation {
    /// A random number.
    pub process: u64,
    pub provider: Arc<str>,
    reserved_picodollars: u128,
    /// In seconds since 1970.
    stated_at: u64,
}

impl Reservation {
    pub fn new(process: u64, provider: Arc<str>, amount: Usd, unix_time: Duration) -> Self {
        Self { process, provider, reserved_picodollars: amount.as_picodollars(), stated_at: unix_time.as_secs() }
    }

    pub fn key(&self) -> (u64, Arc<str>) {
        (self.process, self.provider.clone())
    }

    pub fn usd(&self) -> Usd {
        Usd::from_picodollars(self.reserved_picodollars)
    }

    pub fn day(&self) -> i64 {
        (self.stated_at / DAY) as i64
    }

    pub fn age(&self, unix_time: Duration) -> Duration {
        unix_time.abs_diff(Duration::from_secs(self.stated_at))
    }
}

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

pub(super) fn lines(contents: &Contents) -> io::Result<Vec<u8>> {
    let mut out = Vec::new();
    for (entry, totals) in &contents.table.0 {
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
    for reservation in contents.reservations.values() {
        serde_json::to_writer(&mut out, reservation)?;
        out.push(b'\n');
    }
    Ok(out)
}

pub(super) fn whole(contents: &Contents) -> io::Result<Vec<u8>> {
    let rows = contents.table.0.len() + contents.reservations.len();
    let header = serde_json::to_vec(&Header { understudy_ledger: FORMAT, rows })?;
    Ok([header, b"\n".to_vec(), lines(contents)?].concat())
}

/// `bytes` without a torn last line.
pub(super) fn whole_lines(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memrchr(b'\n', bytes).map_or(0, |end| end + 1)]
}

fn numbered_lines(bytes: &[u8]) -> impl Iterator<Item = (usize, &[u8])> + Clone {
    (1..).zip(bytes.split_inclusive(|byte| *byte == b'\n')).filter(|(_, line)| !line.trim_ascii().is_empty())
}

/// The contents of a whole file, or what is wrong with it.
pub(super) fn parse(bytes: &[u8]) -> Result<Contents, String> {
    let (whole, torn) = bytes.split_at(whole_lines(bytes).len());
    let mut lines = numbered_lines(whole);
    let header = lines.next().and_then(|(_, line)| serde_json::from_slice::<Header>(line).ok());
    let header = header.ok_or("does not begin like a ledger")?;
    if !(1..=FORMAT).contains(&header.understudy_ledger) {
        return Err(format!("has format {}, and this release reads formats up to {FORMAT}", header.understudy_ledger));
    }
    let mut contents = Contents::default();
    contents.absorb(parse_lines(lines.clone()).map_err(|number| format!("is damaged at line {number}"))?);
    // After a power cut the torn line may be zeros.
    if lines.count() < header.rows || torn.first().is_some_and(|byte| !matches!(byte, b'{' | 0)) {
        return Err("is damaged at its end".into());
    }
    Ok(contents)
}

pub(super) fn parse_appended(bytes: &[u8]) -> Result<Contents, &'static str> {
    parse_lines(numbered_lines(bytes)).map_err(|_| "a damaged line has been added to it")
}

/// Fails with the number of a damaged line.
fn parse_lines<'a>(lines: impl Iterator<Item = (usize, &'a [u8])>) -> Result<Contents, usize> {
    let mut contents = Contents::default();
    for (number, line) in lines.filter(|(_, line)| *line != REPLACED) {
        if let Ok(row) = serde_json::from_slice::<Row>(line) {
            let totals = Totals {
                requests: row.requests,
                usage: row.usage,
                cost_usd: Usd::from_picodollars(row.picodollars),
                estimated_usd: Usd::from_picodollars(row.estimated_picodollars),
                unpriced_requests: row.unpriced_requests,
                time: Duration::from_micros(row.microseconds),
            };
            contents
                .table
                .add(Entry { day: day_of(row.day), provider: row.provider, model: row.model, kind: row.kind }, totals);
        } else {
            let reservation: Reservation = serde_json::from_slice(line).map_err(|_| number)?;
            contents.reservations.insert(reservation.key(), reservation);
        }
    }
    Ok(contents)
}

/// Any bytes are refused, or else give contents that can be reported and that are the same once written again.
#[cfg(fuzzing)]
pub fn ledger(data: &[u8]) {
    let Ok(mut contents) = parse(data) else { return };
    assert!(serde_json::to_vec(&contents.table.report()).is_ok());
    let read_again = parse(&whole(&contents).unwrap());
    contents.table.0.values_mut().for_each(|totals| totals.time = totals.time.min(Duration::from_micros(u64::MAX)));
    assert_eq!(read_again, Ok(contents));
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
        let contents = parse(WRITTEN.as_bytes()).unwrap();
        assert_eq!(contents.table.spent(20_821, Some("a")), Usd::from_picodollars(7000));
        assert!(WRITTEN.as_bytes().ends_with(&lines(&contents).unwrap()));
    }

    #[test]
    fn a_row_keeps_its_day_however_far_off_that_is() {
        for day in ["0027-01-03", "9999-12-31"] {
            let written = WRITTEN.replace("2027-01-03", day).replace("ledger\":1", "ledger\":2").into_bytes();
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
        assert!(parse(WRITTEN.replace("ledger\":1", "ledger\":3").as_bytes()).unwrap_err().contains("format 3"));
    }
}
