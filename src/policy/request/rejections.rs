//! What providers have said against the request itself: whether it gets a second opinion, and which error it ends in.

use super::AttemptId;
use crate::types::{ErrorClass, Failure, Repair, Scope, Verdict};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Validity {
    #[default]
    Unquestioned,
    /// One provider has called it invalid, and one other may be asked.
    NeedsSecondOpinion,
    Invalid,
}

#[derive(Debug, Default)]
pub(super) struct Rejections {
    pub validity: Validity,
    /// The provider's error that the caller gets if nobody answers.
    pub error: Option<(AttemptId, Failure)>,
}

impl Rejections {
    pub fn is_context_full(&self) -> bool {
        self.error.as_ref().is_some_and(|(_, failure)| failure.class == Some(ErrorClass::ContextOverflow))
    }

    /// Keeps the first error that no named repair answers, unless a more useful one follows.
    pub fn keep_error(&mut self, attempt: AttemptId, failure: &Failure) {
        let has_named_repair = failure.repair.as_ref().is_some_and(|repair| !matches!(repair, Repair::Portable { .. }));
        let is_about_request = matches!(failure.verdict, Verdict::CannotServe | Verdict::CallersFault)
            || failure.scope == Scope::UnknownModel;
        if failure.class.is_none() || !is_about_request || has_named_repair {
            return;
        }
        let may_replace = self.validity == Validity::Unquestioned && !self.is_context_full();
        let is_more_useful = |(_, kept): &(AttemptId, Failure)| match failure.class {
            Some(ErrorClass::Filtered) => true,
            Some(ErrorClass::ContextOverflow) => may_replace,
            _ => may_replace && failure.verdict == Verdict::CallersFault && !kept.is_rejection(),
        };
        if self.error.as_ref().is_none_or(is_more_useful) {
            self.error = Some((attempt, failure.clone()));
        }
    }

    pub fn update_validity(&mut self, failure: &Failure, rules: &crate::config::Retry) {
        let is_callers_fault = failure.verdict == Verdict::CallersFault;
        if self.validity == Validity::NeedsSecondOpinion && (is_callers_fault || failure.is_rejection()) {
            self.validity = Validity::Invalid;
        } else if is_callers_fault {
            let is_final = failure.is_final || !rules.second_opinion;
            self.validity = if is_final { Validity::Invalid } else { Validity::NeedsSecondOpinion };
        }
    }
}
