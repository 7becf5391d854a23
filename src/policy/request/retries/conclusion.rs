//! The error of a request that gives up.

use std::time::{Duration, Instant};

use super::Retries;
use crate::{
    policy::request::{Step, rejections::Validity},
    types::ErrorKind,
};

impl Retries {
    /// The kind of error that the request would end in now.
    pub(super) fn error_kind(&self) -> ErrorKind {
        if self.is_rejected() {
            return ErrorKind::Rejected;
        }
        [ErrorKind::Unavailable, ErrorKind::Throttled, ErrorKind::OverBudget, ErrorKind::Rejected]
            .into_iter()
            .find(|kind| self.candidates.iter().any(|candidate| candidate.error_kind() == Some(*kind)))
            .unwrap_or(ErrorKind::Unavailable)
    }

    fn is_rejected(&self) -> bool {
        self.rejections.validity != Validity::Unquestioned || self.rejections.is_context_full()
    }

    /// Why the request gives up, and how soon a new one would have a chance.
    pub fn conclusion(&self, now: Instant) -> Step {
        let next_chance = self
            .candidates
            .iter()
            .filter_map(|candidate| candidate.next_chance(now))
            .min()
            .filter(|_| !self.is_rejected());
        let retry_after = next_chance.map(|at| at.saturating_duration_since(now).max(Duration::from_secs(1)));
        Step::GiveUp { kind: self.error_kind(), retry_after }
    }
}
