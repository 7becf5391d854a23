use std::{fs, io::Write};

use super::*;
use crate::{
    store::CALENDAR,
    types::{Cost, Usage},
};

fn usd(dollars: f64) -> Usd {
    Usd::from_dollars(dollars)
}

fn spend(ledger: &Ledger, dollars: f64) {
    let totals = Totals::of_call(Usage::new(1, 1), Cost::Exact(usd(dollars)), Duration::ZERO);
    ledger.transact(|accounts| accounts.record(&"a".into(), &"m".into(), Kind::Call(Purpose::First), totals));
}

fn committed(ledger: &Ledger) -> Committed {
    ledger.transact(|accounts| accounts.committed(None))
}

#[test]
fn writers_see_each_others_spend_at_once_while_others_come_and_go() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ledger");
    let open = || Ledger::open(Some(&path)).unwrap();
    let resident = open();
    thread::scope(|scope| {
        scope.spawn(|| (0..200).for_each(|_| spend(&resident, 1.0)));
        scope.spawn(|| (0..10).for_each(|_| spend(&open(), 1000.0)));
    });
    resident.close();
    assert_eq!(committed(&resident).spent, usd(10_200.0));
    assert_eq!(committed(&open()).spent, usd(10_200.0));
}

#[test]
fn a_process_that_just_ends_loses_neither_spend_nor_reservations() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ledger");
    let running = Ledger::open(Some(&path)).unwrap();
    spend(&running, 1.0);
    running.transact(|accounts| accounts.reserve(&"a".into(), usd(2.0)));
    let left_behind = folder.path().join("copy");
    fs::copy(&path, &left_behind).unwrap();
    fs::File::options().append(true).open(&left_behind).unwrap().write_all(br#"{"day":"20"#).unwrap();

    let next = Ledger::open(Some(&left_behind)).unwrap();
    assert_eq!(committed(&next), Committed { spent: usd(1.0), reserved: usd(2.0) });
    CALENDAR.set(Some((tokio::time::Instant::now(), unix_time() + RESERVATION_TTL)));
    next.transact(Accounts::tend_reservations);
    assert_eq!(committed(&next).reserved, Usd::ZERO);
    assert_eq!((next.report().total.cost_usd, next.report().total.estimated_usd), (usd(3.0), usd(2.0)));
}

/// The file is as a release with format 1 wrote it.
#[test]
fn format_1_is_migrated_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ledger");
    fs::write(&path, include_bytes!("../../../tests/released/spend.ledger")).unwrap();
    let before = file::read(&path).unwrap().unwrap();
    let report = Ledger::open(Some(&path)).unwrap().report();
    assert_eq!((report.total.requests, report.total.cost_usd), (3, usd(0.018)));
    assert!(fs::read_to_string(&path).unwrap().starts_with(r#"{"understudy_ledger":2"#));
    assert_eq!(file::read(&path).unwrap().unwrap(), before);
}
