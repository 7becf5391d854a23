//! Every decision, as state machines that are given `now` and a source of randomness. No clock, no I/O.
//!
//! - [`provider`] decides whether an attempt may start, when a breaker opens, and when to probe.
//! - [`request`] decides where a request goes, and what follows each failure.
//! - [`admission`] has what the two sides exchange.

mod admission;
pub(crate) mod backoff;
pub(crate) mod provider;
pub(crate) mod request;
mod samples;
mod windowed_counter;

pub(crate) use admission::{
    AdmissionRequest, Backup, BudgetKind, Grant, Need, QueuePosition, RaceReason, Refusal, Terms,
};
pub(crate) use samples::Samples;

/// The same cases on every run.
#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}

/// An arbitrary start for a test's virtual clock.
#[cfg(test)]
pub(crate) fn epoch() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
