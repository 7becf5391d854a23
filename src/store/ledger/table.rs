//! Spend, added up by day, provider, model and kind.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{ToSpan, civil::Date};
use serde::{Deserialize, Serialize};

use crate::types::{CostReport, CostRow, Purpose, Totals, Usd};

/// A ledger without a file keeps a row for each day for this long. Older days share one row for each year.
const DAILY_ROWS_FOR: i64 = 400;
const EPOCH: Date = Date::constant(1970, 1, 1);

/// What an entry counts: calls made for some purpose, or calls that the cache saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Saved,
    #[serde(untagged)]
    Call(Purpose),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    /// From 1970, in UTC.
    pub day: i64,
    pub provider: Arc<str>,
    pub model: Arc<str>,
    pub kind: Kind,
}

impl Entry {
    /// The entry that sorts before all others of its day.
    fn first_of(day: i64) -> Self {
        Self { day, provider: "".into(), model: "".into(), kind: Kind::Saved }
    }
}

pub(super) fn date_of(day: i64) -> Date {
    EPOCH.saturating_add(day.clamp(day_of(Date::MIN), day_of(Date::MAX)).days())
}

pub(super) fn day_of(date: Date) -> i64 {
    (date - EPOCH).get_days().into()
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct SpendTable(pub BTreeMap<Entry, Totals>);

impl SpendTable {
    pub fn add(&mut self, entry: Entry, totals: Totals) {
        *self.0.entry(entry).or_default() += totals;
    }

    pub fn absorb(&mut self, other: &Self) {
        other.0.iter().for_each(|(entry, totals)| self.add(entry.clone(), *totals));
    }

    /// Merges the days that are too old into the first day of their year. No total changes.
    pub fn prune(&mut self, today: i64) {
        let old: Vec<_> = self.0.extract_if(..Entry::first_of(today - DAILY_ROWS_FOR), |_, _| true).collect();
        for (entry, totals) in old {
            self.add(Entry { day: day_of(date_of(entry.day).first_of_year()), ..entry }, totals);
        }
    }

    /// One day's calls at one provider, or at all.
    pub fn calls(&self, day: i64, provider: Option<&str>) -> impl Iterator<Item = &Totals> {
        let counts = move |entry: &Entry| {
            entry.day == day && entry.kind != Kind::Saved && provider.is_none_or(|name| *entry.provider == *name)
        };
        self.0.range(Entry::first_of(day)..).filter(move |(entry, _)| counts(entry)).map(|(_, totals)| totals)
    }

    /// What those calls cost.
    pub fn spent(&self, day: i64, provider: Option<&str>) -> Usd {
        self.calls(day, provider).map(|totals| totals.cost_usd).sum()
    }

    pub fn report(&self) -> CostReport {
        let mut report = CostReport::default();
        let mut rows = BTreeMap::<_, Totals>::new();
        for (entry, totals) in &self.0 {
            match entry.kind {
                Kind::Saved => {
                    report.cache_saved += *totals;
                    continue;
                }
                Kind::Call(Purpose::First) => {}
                Kind::Call(Purpose::Retry) => report.retries += *totals,
                Kind::Call(Purpose::Race) => report.races += *totals,
                Kind::Call(Purpose::Probe) => report.probes += *totals,
            }
            report.total += *totals;
            *rows.entry((entry.day, entry.provider.clone(), entry.model.clone())).or_default() += *totals;
        }
        let row = |((day, provider, model), totals): (_, Totals)| CostRow {
            day: date_of(day).to_string(),
            provider,
            model,
            totals,
            mean_latency: totals.mean_latency(),
        };
        CostReport { rows: rows.into_iter().map(row).collect(), ..report }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{Cost, Usage};

    #[test]
    fn pruning_bounds_the_rows_and_keeps_every_total() {
        let mut table = SpendTable::default();
        let totals = Totals::of_call(Usage::new(1, 1), Cost::Exact(Usd::from_dollars(1.0)), Default::default());
        for day in 0..3650 {
            table.add(Entry { kind: Kind::Call(Purpose::First), ..Entry::first_of(day) }, totals);
            table.prune(day);
        }
        assert_eq!(table.0.len(), 401 + 9);
        assert_eq!(table.report().total.cost_usd, Usd::from_dollars(3650.0));
        assert_eq!(table.spent(3649, None), Usd::from_dollars(1.0));
    }
}
