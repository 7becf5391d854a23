//! One request's way through its candidates: the "request" column of the verdict table.
//!
//! Every candidate that has not been tried is asked at once, in order. Only when none is left does the request wait:
//! out a backoff for those that failed, and in the queues of those that refused. It gives up when no wait has a
//! chance.

use std::time::{Duration, Instant};

use rand::Rng;

use super::{Need, Refusal, backoff::backoff, breaker::Cause};
use crate::{
    config::{Config, Endpoint, OnLimit},
    types::{Delivery, ErrorClass, ErrorKind, Failure, Repair, Scope, Verdict},
};

/// A permit that is due just as patience ends must have time to arrive.
const IN_TRANSIT: Duration = Duration::from_millis(50);

/// Repairs that one request may try at one provider.
const MAX_REPAIRS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// To be asked at once.
    Ready,
    Running,
    /// To be asked again in the next round.
    Failed,
    /// To be asked again then.
    Due(Instant),
    Refused,
    /// Not worth another wait, or out of repeats for now.
    GivenUp,
    /// Never to be asked again.
    Barred,
}

/// What last kept a candidate from answering.
#[derive(Clone, Debug)]
enum Obstacle {
    Refusal(Refusal),
    /// A call failed, perhaps with a hint to stay away until then.
    Failure(Verdict, Option<Instant>),
    /// The request itself does not suit it.
    Mismatch,
}

/// One candidate, as this request has found it.
#[derive(Clone, Debug)]
pub(crate) struct Seat {
    /// Its index in the route.
    pub index: usize,
    pub need: Need,
    pub calls: u32,
    /// A call of this request has counted against its breaker.
    pub has_failed: bool,
    /// The repairs that its refusals have called for.
    pub repairs: Vec<Repair>,
    /// It refused the request for its form.
    pub has_refused: bool,
    /// When it last had a fault.
    faulted_at: Option<Instant>,
    tries: u32,
    on_limit: OnLimit,
    state: State,
    obstacle: Option<Obstacle>,
}

impl Seat {
    pub fn new(index: usize, endpoint: &Endpoint) -> Self {
        let (tries, on_limit, need) = (endpoint.tries, endpoint.on_limit, Need::Ordinary);
        Self {
            index,
            need,
            calls: 0,
            has_failed: false,
            repairs: Vec::new(),
            has_refused: false,
            faulted_at: None,
            tries,
            on_limit,
            state: State::Ready,
            obstacle: None,
        }
    }

    pub fn refusal(&self) -> Option<&Refusal> {
        match &self.obstacle {
            Some(Obstacle::Refusal(refusal)) => Some(refusal),
            _ => None,
        }
    }

    fn open_refusal(&self) -> Option<&Refusal> {
        self.refusal().filter(|_| self.state == State::Refused)
    }

    /// Whether it is at a limit and wants to be waited for, so that those after it go unasked.
    fn keeps_overflow(&self, until: Instant) -> bool {
        self.on_limit == OnLimit::Wait
            && match self.open_refusal() {
                // A rest that outlasts our patience is the provider's outage, not an overflow of ours.
                Some(Refusal::Resting(end)) => *end <= until,
                refusal => matches!(refusal, Some(Refusal::Limited(_) | Refusal::Busy | Refusal::QueueFull)),
            }
    }

    fn hint(&self) -> Option<Instant> {
        match self.obstacle {
            Some(Obstacle::Failure(_, hint)) => hint,
            _ => None,
        }
    }
}

/// What the request does next. Numbers are places in [`Plan::seats`].
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    /// Ask this one, for an answer at once.
    Ask(usize),
    /// Join these queues, of which there may be none, and come back at `wake` if none has answered.
    Wait {
        queues: Vec<usize>,
        until: Instant,
        wake: Instant,
    },
    GiveUp,
}

/// What a Router knows and a plan does not.
pub(crate) struct Situation<'a, G> {
    pub config: &'a Config,
    pub now: Instant,
    pub rng: &'a mut G,
    pub has_retry_budget: &'a dyn Fn() -> bool,
    /// Whether the candidate with this index in the route is known to be down.
    pub is_down: &'a dyn Fn(usize) -> bool,
}

#[derive(Debug, Default)]
pub(crate) struct Plan {
    seats: Vec<Seat>,
    deadline: Option<Instant>,
    calls: u32,
    pauses: u32,
    /// The seat that has just failed and is worth another try although others are untried, by `tries` or `on_limit`.
    favourite: Option<usize>,
    waited: Duration,
    waiting_since: Option<Instant>,
    first_fault: Option<Instant>,
    /// The seat to ask next, whatever the order: it holds the conversation, or it is owed a repaired request.
    preferred: Option<usize>,
    opinion: Opinion,
    /// The provider's error that the caller gets if nobody answers.
    pub rejection: Option<Failure>,
    /// Why the other providers of the route were ruled out.
    pub held_state: Option<String>,
}

/// What providers have said about the request itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Opinion {
    #[default]
    None,
    /// One has called it invalid, and one other may be asked.
    Doubted,
    Invalid,
}

impl Plan {
    pub fn new(seats: Vec<Seat>, deadline: Instant) -> Self {
        Self { seats, deadline: Some(deadline), ..Self::default() }
    }

    pub fn seats(&self) -> &[Seat] {
        &self.seats
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Gives the request a new deadline and a full `max_wait`, for a race or for taking over a stream.
    pub fn renew(&mut self, deadline: Instant) {
        (self.deadline, self.waited, self.waiting_since) = (Some(deadline), Duration::ZERO, None);
        self.seats.iter_mut().filter(|seat| seat.state == State::GivenUp).for_each(|seat| seat.state = State::Failed);
        self.ask_again();
    }

    /// Refusals go stale as time passes.
    pub fn ask_again(&mut self) {
        self.seats.iter_mut().filter(|seat| seat.state == State::Refused).for_each(|seat| seat.state = State::Ready);
    }

    pub fn started(&mut self, seat: usize, now: Instant) {
        (self.seats[seat].state, self.favourite) = (State::Running, None);
        self.seats[seat].calls += 1;
        self.calls += 1;
        self.waited += self.waiting_since.take().map_or(Duration::ZERO, |since| now - since);
    }

    /// Rules out every candidate but this one, before anything has been asked.
    pub fn keep_only(&mut self, seat: usize, id: &str) {
        self.seats = vec![self.seats.swap_remove(seat)];
        self.preferred = None;
        self.held_state = Some(id.into());
    }

    pub fn prefer(&mut self, seat: usize) {
        self.preferred = Some(seat);
    }

    /// A request's last round waits for a sign that the provider is back, so that it lasts through `outage_wait`.
    pub fn needs_success_after(&self, seat: usize, config: &Config, now: Instant) -> Option<Instant> {
        let repeatable = self.seats.iter().filter(|seat| seat.calls > 0 && seat.state != State::Barred).count();
        let is_last_round = self.calls + repeatable as u32 >= config.retry.max_attempts;
        let is_early = self.first_fault.is_some_and(|first| now < first + config.queue.outage_wait);
        let is_waiting_useful = self.favourite.is_none() && !self.is_context_full();
        self.seats[seat].faulted_at.filter(|_| is_last_round && is_early && is_waiting_useful)
    }

    fn is_context_full(&self) -> bool {
        self.rejection.as_ref().is_some_and(|failure| failure.class == Some(ErrorClass::ContextOverflow))
    }

    /// Keeps the first refusal that no named repair answers. A full context outranks a mere mismatch.
    fn note_rejection(&mut self, failure: &Failure) {
        let is_answered = failure.repair.as_ref().is_some_and(|repair| !matches!(repair, Repair::Portable { .. }));
        let is_about_request = matches!(failure.verdict, Verdict::CannotServe | Verdict::CallersFault)
            || failure.scope == Scope::UnknownModel;
        let outranks = match failure.class {
            Some(ErrorClass::Filtered) => true,
            Some(ErrorClass::ContextOverflow) => self.opinion == Opinion::None && !self.is_context_full(),
            _ => {
                failure.verdict == Verdict::CallersFault
                    && self.opinion == Opinion::None
                    && !self.is_context_full()
                    && self.rejection.as_ref().is_some_and(|held| !held.is_refusal())
            }
        };
        if failure.class.is_some() && is_about_request && !is_answered && (self.rejection.is_none() || outranks) {
            self.rejection = Some(failure.clone());
        }
    }

    fn note_opinion(&mut self, failure: &Failure, config: &Config) {
        // Beside a running attempt, a refusal only ends the race.
        if self.seats.iter().any(|seat| seat.state == State::Running) {
            return;
        }
        self.opinion = match (self.opinion, failure.verdict) {
            (Opinion::Doubted, _) if failure.is_refusal() || failure.verdict == Verdict::CallersFault => {
                Opinion::Invalid
            }
            (_, Verdict::CallersFault) if failure.is_final || !config.retry.second_opinion => Opinion::Invalid,
            (_, Verdict::CallersFault) => Opinion::Doubted,
            (opinion, _) => opinion,
        };
    }

    pub fn give_up_on(&mut self, seat: usize) {
        self.seats[seat].state = State::GivenUp;
    }

    /// A call that we closed says nothing against its provider, and uses up none of the request's attempts.
    pub fn cancelled(&mut self, seat: usize) {
        self.seats[seat].state = State::Ready;
        self.seats[seat].calls -= 1;
        self.calls -= 1;
    }

    pub fn refused(&mut self, seat: usize, refusal: Refusal) {
        self.favourite = None;
        (self.seats[seat].state, self.seats[seat].obstacle) = (State::Refused, Some(Obstacle::Refusal(refusal)));
    }

    pub fn failed(&mut self, index: usize, failure: &Failure, config: &Config, now: Instant) {
        self.note_rejection(failure);
        if let Some(repair) = failure.repair.clone().filter(|_| self.seats[index].repairs.len() < MAX_REPAIRS) {
            self.seats[index].repairs.push(repair);
            self.preferred = Some(index);
            return self.cancelled(index);
        }
        // Our own shortage is waited out as a limit is, and uses up no attempt.
        if failure.is_shortage() && now < self.patience_ends(config, now) {
            self.cancelled(index);
        }
        let seat = &mut self.seats[index];
        let is_mismatch = matches!(failure.verdict, Verdict::CannotServe | Verdict::CallersFault)
            || failure.scope == Scope::UnknownModel;
        let is_hopeless = failure.is_final
            || failure.delivery == Delivery::TimedOut
            || (failure.verdict == Verdict::Unusable && seat.has_failed);
        let is_passing = match failure.verdict {
            Verdict::Fault => failure.hint.is_none_or(|hint| hint <= config.retry.max_delay),
            Verdict::Throttled => failure.hint.is_some_and(|hint| hint <= config.retry.max_delay),
            _ => false,
        };
        seat.state = if is_mismatch || is_hopeless { State::Barred } else { State::Failed };
        seat.has_failed |= matches!(failure.verdict, Verdict::Fault | Verdict::Unusable) && !failure.is_shortage();
        let hint = failure.hint.map(|hint| now + hint);
        seat.obstacle = Some(if is_mismatch { Obstacle::Mismatch } else { Obstacle::Failure(failure.verdict, hint) });
        let is_worth_waiting = failure.verdict == Verdict::Throttled && seat.on_limit == OnLimit::Wait;
        self.favourite = (is_worth_waiting || (is_passing && seat.calls < seat.tries)).then_some(index);
        seat.has_refused = failure.is_refusal();
        seat.faulted_at = (failure.verdict == Verdict::Fault && !failure.is_shortage()).then_some(now);
        self.first_fault = self.first_fault.or(seat.faulted_at);
        self.note_opinion(failure, config);
        self.ask_again();
    }

    pub fn next(&mut self, at: &mut Situation<impl Rng>) -> Step {
        if let Some(seat) = self.preferred.take() {
            return Step::Ask(seat);
        }
        match self.opinion {
            Opinion::None => {}
            // A second opinion is not worth waiting for.
            Opinion::Doubted => return self.ask_now(at).unwrap_or(Step::GiveUp),
            Opinion::Invalid => return Step::GiveUp,
        }
        // The caller can mend a full context at once, so each other provider gets only one retry.
        if self.is_context_full() {
            let is_retried = |seat: &&mut Seat| seat.calls > 1 && seat.state == State::Failed;
            self.seats.iter_mut().filter(is_retried).for_each(|seat| seat.state = State::GivenUp);
        }
        if self.calls > 0 && (self.calls >= at.config.retry.max_attempts || !(at.has_retry_budget)()) {
            let is_repeat = |seat: &&mut Seat| seat.calls > 0 && !matches!(seat.state, State::Running | State::Barred);
            self.seats.iter_mut().filter(is_repeat).for_each(|seat| seat.state = State::GivenUp);
        }
        let step = self.stay_with_favourite(at).or_else(|| self.ask_now(at)).unwrap_or_else(|| self.wait(at));
        if matches!(step, Step::Wait { .. }) {
            self.waiting_since.get_or_insert(at.now);
        }
        step
    }

    /// The end of all waiting for limits, cooldowns and outages.
    pub fn patience_ends(&self, config: &Config, now: Instant) -> Instant {
        let ends = self.waiting_since.unwrap_or(now) + config.queue.max_wait.saturating_sub(self.waited);
        self.deadline.map_or(ends, |deadline| deadline.min(ends))
    }

    fn stay_with_favourite(&mut self, at: &mut Situation<impl Rng>) -> Option<Step> {
        let (favourite, until) = (self.favourite?, self.patience_ends(at.config, at.now));
        if (at.is_down)(self.seats[favourite].index) {
            return None;
        }
        if self.seats[favourite].state == State::Failed {
            self.schedule(Some(favourite), at);
        }
        let State::Due(due) = self.seats[favourite].state else { return None };
        Some(if due > at.now { Step::Wait { queues: Vec::new(), until, wake: due } } else { Step::Ask(favourite) })
    }

    fn ask_now<G>(&mut self, at: &Situation<G>) -> Option<Step> {
        let until = self.patience_ends(at.config, at.now);
        let in_play = self.seats.iter().take_while(|seat| !seat.keeps_overflow(until));
        let is_ready =
            |seat: &Seat| seat.state == State::Ready || matches!(seat.state, State::Due(due) if due <= at.now);
        let first = |test: &dyn Fn(&Seat) -> bool| in_play.clone().position(test);
        let ready = first(&|seat| is_ready(seat) && !(at.is_down)(seat.index)).or_else(|| first(&is_ready));
        ready.map(Step::Ask).or_else(|| self.insist(Need::LastChoice, |refusal| *refusal == Refusal::OnTrial))
    }

    /// Asks again, with greater need, the first that refused in a way which need can overcome.
    fn insist(&mut self, need: Need, yields: impl Fn(&Refusal) -> bool) -> Option<Step> {
        let seat = self.seats.iter().position(|seat| seat.need < need && seat.open_refusal().is_some_and(&yields))?;
        self.seats[seat].need = need;
        Some(Step::Ask(seat))
    }

    /// Gives the failed seats, or just `only`, their time: after one backoff, and never before a hint.
    fn schedule(&mut self, only: Option<usize>, at: &mut Situation<impl Rng>) {
        let (until, deadline) = (self.patience_ends(at.config, at.now), self.deadline);
        let mut failed = (self.seats.iter_mut().enumerate())
            .filter(|(index, seat)| seat.state == State::Failed && only.is_none_or(|only| only == *index))
            .peekable();
        if failed.peek().is_none() {
            return;
        }
        // While no call has gone out, nobody but ourselves is spared by a longer pause.
        let pauses = if self.calls == 0 { self.pauses.min(2) } else { self.pauses };
        let resume = at.now + backoff(&at.config.retry, pauses, at.rng);
        self.pauses += 1;
        for (_, seat) in failed {
            let is_too_late = seat.hint().is_some_and(|hint| hint > until) || deadline.is_some_and(|end| resume >= end);
            seat.state = if is_too_late {
                State::GivenUp
            } else {
                State::Due(seat.hint().map_or(resume, |hint| hint.max(resume)))
            };
        }
    }

    fn wait(&mut self, at: &mut Situation<impl Rng>) -> Step {
        self.schedule(None, at);
        let (now, patience_ends) = (at.now, self.patience_ends(at.config, at.now));
        let refusals = || self.seats.iter().enumerate().filter_map(|(index, seat)| Some((index, seat.open_refusal()?)));
        let hopeful = || refusals().filter(|(_, refusal)| has_chance(refusal, patience_ends, now));

        // Of the queues whose wait is known only the shortest is joined, so that each predicts from its true length.
        let timed = hopeful().filter(|(_, refusal)| **refusal != Refusal::Busy);
        let shortest = timed.min_by_key(|(_, refusal)| refusal.lifts_at(now));
        let mut queues: Vec<_> = hopeful()
            .filter(|(_, refusal)| **refusal == Refusal::Busy)
            .chain(shortest)
            .map(|(index, _)| index)
            .collect();
        let mut hope_ends = (!queues.is_empty()).then_some(patience_ends + IN_TRANSIT);
        for (index, refusal) in refusals() {
            if let Refusal::Down(outage, _) = refusal
                && outage.is_worth_waiting
                && !self.is_context_full()
            {
                queues.push(index);
                let ends = patience_ends.min(outage.since + at.config.queue.outage_wait);
                hope_ends = hope_ends.max(Some(ends).filter(|ends| *ends > now && outage.cause != Cause::Stall));
            }
            if let (Refusal::Unproven, Some(first)) = (refusal, self.first_fault) {
                queues.push(index);
                hope_ends = hope_ends.max(Some(first + at.config.queue.outage_wait));
            }
        }
        queues.sort_unstable();

        let in_play = self.seats.iter().take_while(|seat| !seat.keeps_overflow(patience_ends));
        let due = in_play.filter_map(|seat| if let State::Due(due) = seat.state { Some(due) } else { None }).min();
        if let Some(wake) = due.into_iter().chain(hope_ends).min() {
            return Step::Wait { queues, until: patience_ends, wake };
        }
        // A stall never takes out the last provider, but a race gains nothing from a second one.
        let is_race = self.seats.iter().any(|seat| seat.state == State::Running);
        let is_stalled =
            |refusal: &Refusal| matches!(refusal, Refusal::Down(outage, _) if outage.cause == Cause::Stall);
        (!is_race).then(|| self.insist(Need::LastHope, is_stalled)).flatten().unwrap_or(Step::GiveUp)
    }

    /// Why the request had to give up, and how soon another would have a chance.
    pub fn conclusion(&self, now: Instant) -> (ErrorKind, Option<Duration>) {
        if self.opinion != Opinion::None || self.is_context_full() {
            return (ErrorKind::Rejected, None);
        }
        let obstacles = || self.seats.iter().filter_map(|seat| seat.obstacle.as_ref());
        let kind = |obstacle: &Obstacle| match obstacle {
            Obstacle::Mismatch => ErrorKind::Rejected,
            Obstacle::Refusal(Refusal::OverBudget { .. } | Refusal::BudgetReserved | Refusal::Unpriced) => {
                ErrorKind::OverBudget
            }
            Obstacle::Refusal(Refusal::Down(..) | Refusal::OnTrial | Refusal::Unproven | Refusal::Drained) => {
                ErrorKind::Unavailable
            }
            Obstacle::Refusal(_) | Obstacle::Failure(Verdict::Throttled, _) => ErrorKind::Throttled,
            Obstacle::Failure(..) => ErrorKind::Unavailable,
        };
        let gravest = [ErrorKind::Unavailable, ErrorKind::Throttled, ErrorKind::OverBudget, ErrorKind::Rejected]
            .into_iter()
            .find(|wanted| obstacles().any(|obstacle| kind(obstacle) == *wanted));
        let chances = obstacles().filter_map(|obstacle| match obstacle {
            Obstacle::Refusal(refusal) => refusal.lifts_at(now),
            Obstacle::Failure(_, hint) => Some(hint.unwrap_or(now)),
            Obstacle::Mismatch => None,
        });
        let retry_after = chances.min().map(|at| at.saturating_duration_since(now).max(Duration::from_secs(1)));
        (gravest.unwrap_or(ErrorKind::Unavailable), retry_after)
    }
}

/// Whether a limit or a rest can lift by `until`.
fn has_chance(refusal: &Refusal, until: Instant, now: Instant) -> bool {
    match refusal {
        Refusal::Resting(at) | Refusal::Limited(at) => now < until && *at <= until,
        Refusal::Busy => now < until,
        _ => false,
    }
}
