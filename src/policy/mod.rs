//! Every decision, as state machines that are given `now` and a source of randomness. No clock, no I/O.
//!
//! An [`Account`] is one provider's side: who may call it, who waits, and when to probe. A [`Plan`] is one
//! request's side: whom to ask next, and when to give up.

mod account;
mod admission;
mod backoff;
mod breaker;
mod chart;
mod gate;
mod lane;
mod limiter;
mod plan;
mod purse;
mod queue;
mod races;
mod recent;
mod select;
mod stall;
#[cfg(test)]
mod stall_simulation;
mod tally;

pub(crate) use account::{Account, Action};
pub(crate) use admission::{Ask, BudgetKind, FirstContent, Need, Place, Refusal, Report, Ticket};
#[cfg(feature = "cli")]
pub(crate) use lane::FIRST_GUESS;
#[cfg(feature = "redis")]
pub(crate) use limiter::{Limiter, Load, pace_of};
pub(crate) use plan::{Plan, Seat, Situation, Step};
pub(crate) use purse::Purse;
pub(crate) use recent::Recent;
pub(crate) use select::{Candidate, order};
pub(crate) use stall::PROBE_TIMEOUT;
pub(crate) use tally::Allowance;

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
