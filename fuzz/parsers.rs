//! Runs the check that the variable `PARSER` names.
#![no_main]

use std::sync::LazyLock;

use understudy::fuzzing;

static CHECK: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("PARSER").as_deref() {
    Ok("splice") => fuzzing::splice,
    Ok("events") => fuzzing::events,
    Ok("verdict") => fuzzing::verdict,
    Ok("translation") => fuzzing::translation,
    Ok("ledger") => fuzzing::ledger,
    Ok("batch") => fuzzing::batch,
    _ => panic!("PARSER must name a folder in seeds/"),
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| CHECK(data));
