//! When a last resort may be asked: all other candidates are down, the request would give up, or its deadline is near.

use std::time::{Duration, Instant};

use super::Retries;
use crate::{
    policy::request::{Candidate, Situation, candidate::State},
    types::ErrorKind,
};

/// A last resort is asked this long before the deadline, or a fifth of the time limit if that is less.
const DEADLINE_MARGIN: Duration = Duration::from_secs(1);

impl Retries {
    /// The index of the first last resort that has not been enabled.
    pub fn unused_last_resort(&self) -> Option<usize> {
        self.candidates.iter().position(|candidate| candidate.state == State::Disabled)
    }

    /// Makes the last resorts candidates like any other.
    pub fn enable_last_resorts(&mut self) {
        self.set_state(State::Ready, |candidate| candidate.state == State::Disabled);
    }

    /// Disables the last resorts that are not in use, for any recovery of a stream.
    pub fn disable_last_resorts(&mut self) {
        self.set_state(State::Disabled, |candidate| candidate.is_last_resort && candidate.state == State::Ready);
    }

    /// When an unused last resort must be asked, to answer before the deadline.
    pub fn last_resort_due(&self, time_limit: Duration) -> Option<Instant> {
        self.unused_last_resort().map(|_| self.deadline - DEADLINE_MARGIN.min(time_limit / 5))
    }

    pub(super) fn are_all_others_down<G>(&self, at: &Situation<G>) -> bool {
        let is_down = |candidate: &Candidate| candidate.is_found_down() || (at.is_down)(candidate.target);
        self.candidates.iter().filter(|candidate| !candidate.is_last_resort).all(is_down)
    }

    /// A last resort stands in for any error but the request's own.
    pub(super) fn may_use_last_resort_for_error(&self) -> bool {
        let is_running = self.candidates.iter().any(|candidate| candidate.state == State::Running);
        !is_running && self.error_kind() != ErrorKind::Rejected
    }
}
