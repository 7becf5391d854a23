//! What a request tells a Provider about itself when it asks for admission.

use super::Retries;
use crate::{
    config::OnLimit,
    policy::{
        Backup, Need, Refusal, Terms,
        request::{Situation, candidate::State},
    },
    types::Purpose,
};

impl Retries {
    /// The terms on which a candidate is asked for an answer at once.
    pub fn terms<G>(&self, index: usize, purpose: Purpose, at: &Situation<G>) -> Terms {
        let candidate = &self.candidates[index];
        let would_wait = self.candidates.len() == 1 || candidate.on_limit == OnLimit::Wait;
        let mut others = self.candidates.iter().filter(|other| other.target != candidate.target);
        let backup = others.find(|other| other.state == State::Ready && !(at.is_down)(other.target));
        Terms {
            purpose,
            need: candidate.need,
            counts_for_breaker: !candidate.has_failed,
            queues_until: None,
            quota_waits_until: would_wait.then(|| self.wait_limit(at)),
            waits_out_outage: matches!(candidate.refusal(), Some(Refusal::Down(..) | Refusal::NoSuccessYet)),
            needs_success_after: candidate.last_fault.filter(|_| self.saves_last_round(at)),
            backup: backup.map(|backup| Backup {
                time_left: self.deadline.saturating_duration_since(at.now),
                latency: backup.latency,
            }),
        }
    }

    /// The terms on which a candidate's queue is joined. A request that waits has nowhere else to go.
    pub fn terms_to_queue<G>(&self, index: usize, purpose: Purpose, at: &Situation<G>) -> Terms {
        let terms = self.terms(index, purpose, at);
        let until = Some(self.wait_limit(at));
        Terms { need: terms.need.max(Need::LastChoice), queues_until: until, quota_waits_until: until, ..terms }
    }

    /// Whether the last round of retries waits for a sign of recovery, so that the request lasts all of `outage_wait`.
    fn saves_last_round<G>(&self, at: &Situation<G>) -> bool {
        let retryable = self.candidates.iter().filter(|one| one.attempts > 0 && one.state != State::Excluded).count();
        let is_last_round = self.attempts + retryable as u32 >= at.config.retry.max_attempts;
        let is_early = self.first_fault.is_some_and(|first| at.now < first + at.config.queue.outage_wait);
        is_last_round && is_early && self.retry_first.is_none() && !self.rejections.is_context_full()
    }
}
