//! Chooses a request's next attempt: which candidate, and after what wait.
//!
//! Every untried candidate is asked at once, in order. Only when none is left does the request wait: out a backoff
//! for those that failed, and in the queues of those that refused. It gives up when no wait has a chance.

mod conclusion;
mod last_resort;
mod terms;

use std::time::{Duration, Instant};

use rand::Rng;

use super::{
    Candidate, Situation,
    candidate::State,
    rejections::{Rejections, Validity},
};
use crate::{
    config::Config,
    policy::{Need, Refusal, backoff::backoff, provider::OutageCause},
    types::{Delivery, ErrorKind, Failure, Verdict},
};

/// The time for a permit that is issued at the very end of a wait to arrive.
const DELIVERY_MARGIN: Duration = Duration::from_millis(50);
/// The most repairs that one request tries at one provider.
const MAX_REPAIRS: usize = 6;

/// Numbers are indexes of candidates.
pub(super) enum Next {
    Admit(usize),
    Wait { queues: Vec<usize>, wake_at: Instant },
    GiveUp,
}

#[derive(Debug)]
pub(super) struct Retries {
    pub candidates: Vec<Candidate>,
    pub rejections: Rejections,
    /// The candidate to ask first, because it holds the conversation.
    pub holder: Option<usize>,
    /// The candidate to ask next, with a repaired request.
    repairing: Option<usize>,
    /// The candidate that has just failed, and that `tries` or `on_limit` wants retried before any other.
    pub retry_first: Option<usize>,
    pub deadline: Instant,
    /// Attempts that count toward `max_attempts`.
    attempts: u32,
    backoffs: u32,
    /// The retry budget has been charged for the next retry.
    has_retry_token: bool,
    waited: Duration,
    waiting_since: Option<Instant>,
    first_fault: Option<Instant>,
}

impl Retries {
    pub fn new(candidates: Vec<Candidate>, deadline: Instant) -> Self {
        Self {
            candidates,
            rejections: Rejections::default(),
            holder: None,
            repairing: None,
            retry_first: None,
            deadline,
            attempts: 0,
            backoffs: 0,
            has_retry_token: false,
            waited: Duration::ZERO,
            waiting_since: None,
            first_fault: None,
        }
    }

    /// Gives the request this deadline and a full `max_wait` again.
    pub fn renew(&mut self, deadline: Instant) {
        self.deadline = deadline;
        self.waited = Duration::ZERO;
        self.waiting_since = None;
        self.set_state(State::Failed, |candidate| candidate.state == State::GivenUp);
        self.forget_refusals();
    }

    /// Refusals go out of date as time passes.
    pub fn forget_refusals(&mut self) {
        self.set_state(State::Ready, |candidate| candidate.state == State::Refused);
    }

    fn set_state(&mut self, state: State, applies: impl Fn(&Candidate) -> bool) {
        for candidate in self.candidates.iter_mut().filter(|candidate| applies(candidate)) {
            candidate.state = state;
        }
    }

    pub fn on_started(&mut self, index: usize, now: Instant) {
        let candidate = &mut self.candidates[index];
        if candidate.attempts > 0 {
            self.has_retry_token = false;
        }
        candidate.state = State::Running;
        candidate.attempts += 1;
        self.attempts += 1;
        self.retry_first = None;
        self.waited += self.waiting_since.take().map_or_default(|since| now - since);
    }

    /// One of the candidate's attempts has ended, and another still runs.
    pub fn keep_running(&mut self, index: usize) {
        self.candidates[index].state = State::Running;
    }

    /// Takes back an attempt that says nothing against its provider, so that it does not count as one.
    pub fn refund_attempt(&mut self, index: usize) {
        let candidate = &mut self.candidates[index];
        candidate.state = if candidate.is_excluded { State::Excluded } else { State::Ready };
        candidate.attempts -= 1;
        self.attempts -= 1;
    }

    pub fn on_refused(&mut self, index: usize, refusal: Refusal) {
        self.retry_first = None;
        self.candidates[index].on_refused(refusal);
    }

    pub fn on_failed<G>(&mut self, index: usize, failure: &Failure, at: &Situation<G>) {
        if let Some(repair) = &failure.repair
            && self.candidates[index].repairs.len() < MAX_REPAIRS
        {
            self.candidates[index].repairs.push(repair.clone());
            self.repairing = Some(index);
            return self.refund_attempt(index);
        }
        // A shortage on our own machine is waited out as a limit is, and so is a provider's limit on connections.
        let is_out_of_connections =
            failure.was_under_load && failure.may_be_overload() && failure.delivery == Delivery::Unsent;
        if (failure.is_local() || is_out_of_connections) && at.now < self.wait_limit(at) {
            self.refund_attempt(index);
        }
        // The retry budget keeps retries from swamping a provider. At one that has no room, its adaptive limit does.
        self.has_retry_token |= failure.verdict == Verdict::Throttled || failure.may_be_overload();
        let candidate = &mut self.candidates[index];
        candidate.on_failed(failure, at.now);
        self.retry_first = candidate.wants_retry_first(failure, at.config.retry.max_delay).then_some(index);
        self.first_fault = self.first_fault.or(candidate.last_fault);
        self.forget_refusals();
    }

    /// Counts a failure as an opinion on the request, unless the request is being repaired. While another attempt
    /// runs, that one is the second opinion, so only a final rejection counts.
    pub fn update_validity(&mut self, index: usize, failure: &Failure, config: &Config) {
        let is_race = self.candidates.iter().any(|candidate| candidate.state == State::Running);
        let is_final = failure.is_final || !config.retry.second_opinion;
        if self.repairing != Some(index) && (is_final || !is_race) {
            self.rejections.update_validity(failure, &config.retry);
        }
    }

    fn may_retry<G>(&self, at: &Situation<G>) -> bool {
        self.attempts < at.config.retry.max_attempts && (self.has_retry_token || at.budgets.retries.has_room(at.now))
    }

    /// Charges the retry budget for one retry, unless `max_attempts` or the budget forbids it.
    pub fn take_retry_token<G>(&mut self, at: &mut Situation<G>) -> bool {
        if !self.may_retry(at) {
            return false;
        }
        self.has_retry_token = self.has_retry_token || at.budgets.retries.spend(at.now);
        self.has_retry_token
    }

    /// Chooses the next attempt or wait. This draws any backoff, and charges the retry budget for a retry.
    pub fn schedule_next(&mut self, at: &mut Situation<impl Rng>) -> Next {
        if self.unused_last_resort().is_some() && self.are_all_others_down(at) {
            self.enable_last_resorts();
        }
        match self.schedule_among_enabled(at) {
            Next::GiveUp if self.unused_last_resort().is_some() && self.may_use_last_resort_for_error() => {
                self.enable_last_resorts();
                self.schedule_among_enabled(at)
            }
            next => next,
        }
    }

    fn schedule_among_enabled(&mut self, at: &mut Situation<impl Rng>) -> Next {
        if let Some(candidate) = self.repairing.take().or_else(|| self.holder.take()) {
            return Next::Admit(candidate);
        }
        if self.rejections.validity == Validity::Invalid {
            return Next::GiveUp;
        }
        // The caller can shorten a full context at once, so each other provider gets only one retry.
        if self.rejections.is_context_full() {
            self.set_state(State::GivenUp, |candidate| candidate.attempts > 1 && candidate.state == State::Failed);
        }
        // The first attempt at each provider is always allowed, whatever `max_attempts` and the retry budget say.
        if self.attempts > 0 && !self.may_retry(at) {
            self.set_state(State::GivenUp, |candidate| {
                candidate.attempts > 0 && !matches!(candidate.state, State::Running | State::Excluded)
            });
        }
        let next = if self.rejections.validity == Validity::NeedsSecondOpinion {
            // A second opinion is not worth a wait.
            self.ready_now(at).unwrap_or(Next::GiveUp)
        } else {
            self.retry_same(at).or_else(|| self.ready_now(at)).unwrap_or_else(|| self.schedule_wait(at))
        };
        let asked = match &next {
            Next::Admit(candidate) => std::slice::from_ref(candidate),
            Next::Wait { queues, .. } => {
                self.waiting_since.get_or_insert(at.now);
                queues
            }
            Next::GiveUp => &[],
        };
        if asked.iter().any(|candidate| self.candidates[*candidate].attempts > 0) {
            self.take_retry_token(at);
        }
        next
    }

    /// The end of all waiting for limits, cooldowns and outages: `max_wait` in all, or the deadline.
    fn wait_limit<G>(&self, at: &Situation<G>) -> Instant {
        let left = at.config.queue.max_wait.saturating_sub(self.waited);
        self.deadline.min(self.waiting_since.unwrap_or(at.now) + left)
    }

    /// The candidates up to the first that is to be waited for.
    fn reachable(&self, wait_limit: Instant) -> impl Iterator<Item = &Candidate> + Clone {
        self.candidates.iter().take_while(move |candidate| !candidate.blocks_overflow(wait_limit))
    }

    fn retry_same(&mut self, at: &mut Situation<impl Rng>) -> Option<Next> {
        let index = self.retry_first.filter(|index| !(at.is_down)(self.candidates[*index].target))?;
        self.schedule_retries(index..index + 1, at);
        let State::RetryAt(wake_at) = self.candidates[index].state else { return None };
        Some(if wake_at > at.now { Next::Wait { queues: Vec::new(), wake_at } } else { Next::Admit(index) })
    }

    fn ready_now<G>(&mut self, at: &Situation<G>) -> Option<Next> {
        let reachable = self.reachable(self.wait_limit(at));
        let healthy = reachable.clone().position(|one| one.is_ready(at.now) && !(at.is_down)(one.target));
        let ready = healthy.or_else(|| reachable.clone().position(|one| one.is_ready(at.now)));
        drop(reachable);
        let yields_to_need = |refusal: &Refusal| matches!(refusal, Refusal::OnTrial | Refusal::Slow);
        ready.map(Next::Admit).or_else(|| self.raise_need(Need::LastChoice, yields_to_need))
    }

    /// Asks again, with a greater need, the first candidate whose refusal that need overcomes.
    fn raise_need(&mut self, need: Need, overcomes: impl Fn(&Refusal) -> bool) -> Option<Next> {
        let applies = |one: &Candidate| one.need < need && one.current_refusal().is_some_and(&overcomes);
        let index = self.candidates.iter().position(applies)?;
        self.candidates[index].need = need;
        Some(Next::Admit(index))
    }

    /// Gives the failed candidates in `range` a time: after one backoff, and never before their `Retry-After`.
    fn schedule_retries(&mut self, range: std::ops::Range<usize>, at: &mut Situation<impl Rng>) {
        if self.candidates[range.clone()].iter().all(|candidate| candidate.state != State::Failed) {
            return;
        }
        // Caps the backoff while all failures are local: there is no provider load to relieve.
        let backoffs = if self.attempts == 0 { self.backoffs.min(2) } else { self.backoffs };
        self.backoffs += 1;
        let backoff_ends = at.now + backoff(&at.config.retry, backoffs, at.rng);
        let is_past_deadline = backoff_ends >= self.deadline;
        let wait_limit = self.wait_limit(at);
        for candidate in self.candidates[range].iter_mut().filter(|candidate| candidate.state == State::Failed) {
            let retry_after = candidate.retry_after().unwrap_or(at.now);
            let is_too_late = is_past_deadline || candidate.retry_after().is_some_and(|end| end > wait_limit);
            candidate.state = if is_too_late { State::GivenUp } else { State::RetryAt(backoff_ends.max(retry_after)) };
        }
    }

    fn schedule_wait(&mut self, at: &mut Situation<impl Rng>) -> Next {
        self.schedule_retries(0..self.candidates.len(), at);
        let wait_limit = self.wait_limit(at);
        let mut queues = self.queues_for_limits(wait_limit, at.now);
        let mut wait_ends = (!queues.is_empty()).then_some(wait_limit + DELIVERY_MARGIN);
        let outage_wait = at.config.queue.outage_wait;
        for (index, refusal) in self.refusals() {
            match (refusal, self.first_fault) {
                (Refusal::Down(outage, _), _) if outage.is_worth_waiting && !self.rejections.is_context_full() => {
                    queues.push(index);
                    let ends = wait_limit.min(outage.since + outage_wait);
                    if ends > at.now && outage.cause != OutageCause::Stall {
                        wait_ends = wait_ends.max(Some(ends));
                    }
                }
                (Refusal::NoSuccessYet, Some(first_fault)) => {
                    queues.push(index);
                    wait_ends = wait_ends.max(Some(first_fault + outage_wait));
                }
                _ => {}
            }
        }
        queues.sort_unstable();

        let retry_at = |candidate: &Candidate| if let State::RetryAt(at) = candidate.state { Some(at) } else { None };
        match self.reachable(wait_limit).filter_map(retry_at).chain(wait_ends).min() {
            Some(wake_at) => Next::Wait { queues, wake_at },
            None => self.bypass_stall(at).unwrap_or(Next::GiveUp),
        }
    }

    /// A stall never takes out a request's last provider. But a race gains nothing from a second stalled attempt, and
    /// a provider that is only throttled for a moment is a better chance for the caller's retry.
    fn bypass_stall<G>(&mut self, at: &Situation<G>) -> Option<Next> {
        let soon = at.now + at.config.queue.max_wait;
        let is_briefly_throttled = |candidate: &Candidate| {
            candidate.error_kind() == Some(ErrorKind::Throttled) && candidate.next_chance(at.now) <= Some(soon)
        };
        if self.candidates.iter().any(|candidate| candidate.state == State::Running || is_briefly_throttled(candidate))
        {
            return None;
        }
        let is_stall =
            |refusal: &Refusal| matches!(refusal, Refusal::Down(outage, _) if outage.cause == OutageCause::Stall);
        self.raise_need(Need::Bypass, is_stall)
    }

    fn refusals(&self) -> impl Iterator<Item = (usize, &Refusal)> {
        self.candidates.iter().enumerate().filter_map(|(index, one)| Some((index, one.current_refusal()?)))
    }

    /// The candidates at a limit that may lift in time. Of the queues with a known wait only the shortest is joined,
    /// so that each can predict from its true length.
    fn queues_for_limits(&self, wait_limit: Instant, now: Instant) -> Vec<usize> {
        if now >= wait_limit {
            return Vec::new();
        }
        let busy = self.refusals().filter(|(_, refusal)| **refusal == Refusal::Busy).map(|(index, _)| index);
        let timed = self.refusals().filter_map(|(index, refusal)| match refusal {
            Refusal::Cooldown(at) | Refusal::RateLimited(at) if *at <= wait_limit => Some((*at, index)),
            _ => None,
        });
        busy.chain(timed.min().map(|(_, index)| index)).collect()
    }
}
