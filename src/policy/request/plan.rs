//! The failover state machine: what follows each thing that happens to a request.
//!
//! This file has the rules for side effects, races, hedges, deadlines and broken streams. Whenever they call for
//! another attempt, [`Retries`] chooses where and when.

use std::time::{Duration, Instant};

use rand::Rng;

use super::{
    AttemptId, Candidate, Cause, Delivered, Recovery, Situation, Step,
    retries::{Next, Retries},
};
use crate::{
    config::{Config, OnCut},
    policy::RaceReason,
    types::{Delivery, ErrorKind, Failure, Purpose},
};

/// An overdue attempt that could not be raced may be raced again after this long.
const RACE_RETRY_DELAY: Duration = Duration::from_secs(5);
/// The most attempts that one request runs at one provider at once.
const MAX_COPIES: usize = 3;
/// A straggler that cannot be repeated at its own provider is raced at another once it has waited this long.
const STRAGGLER_FAILOVER_AFTER: Duration = Duration::from_secs(60);
/// A stream that cannot be recovered is ended once it has been silent this long at a stalled model.
const MAX_FROZEN_TIME: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct RunningAttempt {
    id: AttemptId,
    candidate: usize,
    started: Instant,
    /// Set while it is overdue.
    race: Option<RaceReason>,
}

#[derive(Debug)]
pub(crate) struct Plan {
    /// The request must not run twice.
    pub has_side_effects: bool,
    /// The caller can discard a part of a stream.
    pub restarts_on_cut: bool,
    /// The delay after which a lone attempt is hedged.
    pub hedge_after: Option<Duration>,
    retries: Retries,
    running: Vec<RunningAttempt>,
    /// Also the number of attempts that have started.
    next_id: AttemptId,
    /// Two attempts have run at once since there was last none.
    has_raced: bool,
    /// How long the request may take until its answer begins, and likewise each recovery of its stream.
    time_limit: Duration,
    wait_ends: Option<Instant>,
    hedge_at: Option<Instant>,
}

impl Plan {
    pub fn new(candidates: Vec<Candidate>, time_limit: Duration, now: Instant) -> Self {
        Self {
            has_side_effects: false,
            restarts_on_cut: false,
            hedge_after: None,
            retries: Retries::new(candidates, now + time_limit),
            running: Vec::new(),
            next_id: 0,
            has_raced: false,
            time_limit,
            wait_ends: None,
            hedge_at: None,
        }
    }

    /// Decides what follows `cause`.
    pub fn on(&mut self, cause: Cause, at: &mut Situation<impl Rng>) -> Step {
        match cause {
            Cause::Ready => self.next(at),
            Cause::Refused(candidate, refusal) => {
                if self.running_at(candidate) == 0 {
                    self.retries.on_refused(candidate, refusal);
                }
                self.next(at)
            }
            Cause::Failed(id, failure) => {
                self.on_failed(id, &failure, at);
                let may_have_run = matches!(failure.delivery, Delivery::Sent | Delivery::TimedOut);
                if self.has_side_effects && may_have_run { give_up(ErrorKind::OutcomeUnknown) } else { self.next(at) }
            }
            Cause::Overdue(id, reason) => self.on_overdue(id, reason, at),
            Cause::Timer => self.on_timer(at),
            Cause::StreamCut(id, failure, delivered) => {
                self.on_failed(id, &failure, at);
                self.recover(delivered, at).unwrap_or(give_up(ErrorKind::Cut))
            }
            Cause::StreamStalled(id, silence, delivered) => match self.recover(delivered, at) {
                Some(step) => {
                    self.mark_overdue(id, RaceReason::Stall);
                    step
                }
                None if silence >= MAX_FROZEN_TIME => give_up(ErrorKind::Cut),
                None => Step::RaceLater(at.now + (MAX_FROZEN_TIME - silence)),
            },
        }
    }

    /// How a stream is recovered if it breaks off after the caller has been sent `delivered`.
    pub fn recovery(&self, delivered: Delivered, config: &Config) -> Option<Recovery> {
        match delivered {
            _ if self.has_side_effects => None,
            Delivered::Everything => None,
            _ if self.restarts_on_cut => Some(Recovery::Restart),
            Delivered::Reasoning => Some(Recovery::Continue),
            Delivered::Text if config.stream.on_cut == OnCut::Continue => Some(Recovery::Continue),
            Delivered::Text | Delivered::Other => None,
        }
    }

    /// When [`Cause::Timer`] is due. `None` while only an immediate admission is awaited.
    pub fn wake_at(&self) -> Option<Instant> {
        let is_timed = self.wait_ends.is_some() || !self.running.is_empty();
        let times = [self.wait_ends, self.hedge_at, self.last_resort_at()];
        is_timed.then(|| times.into_iter().flatten().fold(self.deadline(), Instant::min))
    }

    /// When a last resort is due, unless it would race an attempt that has side effects.
    fn last_resort_at(&self) -> Option<Instant> {
        let may_ask = self.running.is_empty() || !self.has_side_effects;
        self.retries.last_resort_due(self.time_limit).filter(|_| may_ask)
    }

    pub fn deadline(&self) -> Instant {
        self.retries.deadline
    }

    pub fn candidates(&self) -> &[Candidate] {
        &self.retries.candidates
    }

    /// The provider's error that the caller gets if the request ends as rejected, and the attempt that it answered.
    pub fn rejection(&self) -> Option<&(AttemptId, Failure)> {
        self.retries.rejections.error.as_ref()
    }

    /// Asks this candidate first, because it holds the conversation. A last resort keeps its place.
    pub fn prefer(&mut self, candidate: usize) {
        if !self.candidates()[candidate].is_last_resort {
            self.retries.holder = Some(candidate);
        }
    }

    /// Rules out every other candidate, before any has been asked.
    pub fn keep_only(&mut self, candidate: usize) {
        self.retries.candidates = vec![self.retries.candidates.swap_remove(candidate)];
        self.retries.holder = None;
    }

    /// Records that a permit has come, which ends the wait.
    pub fn admitted(&mut self) {
        self.wait_ends = None;
    }

    /// Records that an attempt has been sent.
    pub fn started(&mut self, candidate: usize, now: Instant) -> AttemptId {
        let id = self.next_id;
        self.next_id += 1;
        if self.running.is_empty() {
            self.hedge_at = self.hedge_after.filter(|_| !self.has_side_effects).map(|delay| now + delay);
        } else {
            self.has_raced = true;
        }
        self.running.push(RunningAttempt { id, candidate, started: now, race: None });
        self.retries.on_started(candidate, now);
        id
    }

    /// Whether `loser` was stuck: a copy that was sent to the same model much later has overtaken it.
    pub fn was_stuck(&self, loser: AttemptId, winner: AttemptId) -> bool {
        self.attempt(loser).zip(self.attempt(winner)).is_some_and(|(loser, winner)| {
            loser.race == Some(RaceReason::Straggler) && loser.candidate == winner.candidate && loser.id < winner.id
        })
    }

    /// Records that `winner` has begun to answer, and that all other attempts are cancelled.
    pub fn answered(&mut self, winner: AttemptId) {
        for loser in self.running.extract_if(.., |attempt| attempt.id != winner) {
            self.retries.refund_attempt(loser.candidate);
        }
        for attempt in &mut self.running {
            attempt.race = None;
            self.retries.keep_running(attempt.candidate);
        }
        self.retries.disable_last_resorts();
        self.wait_ends = None;
        self.hedge_at = None;
    }

    fn attempt(&self, id: AttemptId) -> Option<&RunningAttempt> {
        self.running.iter().find(|attempt| attempt.id == id)
    }

    fn running_at(&self, candidate: usize) -> usize {
        self.running.iter().filter(|attempt| attempt.candidate == candidate).count()
    }

    fn mark_overdue(&mut self, id: AttemptId, reason: RaceReason) {
        for attempt in self.running.iter_mut().filter(|attempt| attempt.id == id) {
            attempt.race = Some(reason);
        }
    }

    fn on_failed<G>(&mut self, id: AttemptId, failure: &Failure, at: &Situation<G>) {
        let Some(index) = self.running.iter().position(|attempt| attempt.id == id) else { return };
        let candidate = self.running.remove(index).candidate;
        self.retries.rejections.keep_error(id, failure);
        self.retries.on_failed(candidate, failure, at);
        if self.running_at(candidate) > 0 {
            self.retries.keep_running(candidate);
        }
        self.retries.update_validity(candidate, failure, at.config);
        if self.running.is_empty() {
            self.hedge_at = None;
            // A race may have given up on candidates that deserve another chance now.
            if std::mem::take(&mut self.has_raced) {
                self.retries.renew(self.deadline());
            }
        }
    }

    fn on_overdue(&mut self, id: AttemptId, reason: RaceReason, at: &mut Situation<impl Rng>) -> Step {
        self.mark_overdue(id, reason);
        self.retries.renew(self.deadline());
        // A repeat at the same provider keeps the model, and shows whether the first attempt is stuck or thinking.
        let is_model_alive = matches!(reason, RaceReason::Straggler | RaceReason::Stranded);
        let own = self.attempt(id).map(|attempt| attempt.candidate);
        match own
            .filter(|own| is_model_alive && self.running_at(*own) < MAX_COPIES && !self.candidates()[*own].is_excluded)
        {
            Some(own) if self.are_all_overdue() && self.retries.take_retry_token(at) => self.admit(own, at),
            _ => self.next(at),
        }
    }

    fn on_timer(&mut self, at: &mut Situation<impl Rng>) -> Step {
        let now = at.now;
        if now >= self.deadline() {
            return give_up(ErrorKind::Deadline);
        }
        if self.last_resort_at().is_some_and(|due| due <= now)
            && let Some(last_resort) = self.retries.unused_last_resort()
        {
            self.retries.enable_last_resorts();
            // It is a hedge against the deadline: no Provider has found fault with the running attempts.
            for attempt in &mut self.running {
                attempt.race = Some(RaceReason::Hedge);
            }
            return self.admit(last_resort, at);
        }
        if self.wait_ends.take_if(|end| *end <= now).is_some() {
            self.retries.forget_refusals();
            return self.next(at);
        }
        if self.hedge_at.take_if(|hedge_at| *hedge_at <= now).is_some()
            && let [attempt @ RunningAttempt { race: None, .. }] = &mut self.running[..]
            && at.budgets.hedges.spend(now)
        {
            attempt.race = Some(RaceReason::Hedge);
            return self.next(at);
        }
        Step::Continue
    }

    fn recover<G>(&mut self, delivered: Delivered, at: &Situation<G>) -> Option<Step> {
        let recovery = self.recovery(delivered, at.config)?;
        self.retries.renew(at.now + self.time_limit);
        // Another provider goes first, whatever `tries` says: this one has just wasted a part of an answer.
        self.retries.retry_first = None;
        Some(Step::Recover(recovery))
    }

    fn are_all_overdue(&self) -> bool {
        self.running.iter().all(|attempt| attempt.race.is_some())
    }

    /// The next attempt or wait, if one is needed.
    fn next(&mut self, at: &mut Situation<impl Rng>) -> Step {
        if !self.are_all_overdue() {
            return Step::Continue;
        }
        self.wait_ends = None;
        let is_race = !self.running.is_empty();
        let is_hedge = is_race && self.running.iter().all(|attempt| attempt.race == Some(RaceReason::Hedge));
        let keeps_model = |attempt: &RunningAttempt| {
            let is_down = (at.is_down)(self.candidates()[attempt.candidate].target);
            attempt.race == Some(RaceReason::Straggler)
                && !is_down
                && at.now < attempt.started + STRAGGLER_FAILOVER_AFTER
        };
        if is_race && self.running.iter().all(keeps_model) {
            return self.race_later(at.now + RACE_RETRY_DELAY);
        }
        match self.retries.schedule_next(at) {
            Next::Admit(candidate) => self.admit(candidate, at),
            _ if is_hedge => self.race_later(at.now),
            Next::Wait { .. } if !is_race && at.has_stale_answer => give_up(ErrorKind::Unavailable),
            Next::Wait { queues, wake_at } => {
                self.wait_ends = Some(wake_at);
                let join = |candidate| (candidate, self.retries.terms_to_queue(candidate, self.purpose(), at));
                Step::Wait(queues.into_iter().map(join).collect())
            }
            Next::GiveUp if is_race => self.race_later(at.now + RACE_RETRY_DELAY),
            Next::GiveUp => self.retries.conclusion(at.now),
        }
    }

    fn admit<G>(&mut self, candidate: usize, at: &Situation<G>) -> Step {
        self.wait_ends = None;
        Step::Admit(candidate, self.retries.terms(candidate, self.purpose(), at))
    }

    fn race_later(&mut self, from: Instant) -> Step {
        for attempt in &mut self.running {
            attempt.race = None;
        }
        Step::RaceLater(from)
    }

    fn purpose(&self) -> Purpose {
        match self.next_id {
            _ if !self.running.is_empty() => Purpose::Race,
            0 => Purpose::First,
            _ => Purpose::Retry,
        }
    }
}

fn give_up(kind: ErrorKind) -> Step {
    Step::GiveUp { kind, retry_after: None }
}
