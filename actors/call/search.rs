//! From a request to the beginning of its answer: asking for permits, failing over, waiting and racing.
//!
//! The plan decides and this loop acts. A race is nothing special to it: the plan goes on while an attempt is
//! still running, whether that attempt is stalled, merely late, or a stream that has fallen silent.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
    time::{Duration, Instant},
};

use tokio::time::{Sleep, sleep_until};

use super::{
    Call, Found,
    flight::{Asking, Flight, News, WATCH_AFTER, Watch},
};
use crate::{
    actors::{now, permit::Permit, provider::Progress, router::Failover},
    config::HedgeAfter,
    policy::{Ask, Need, Place, Refusal, Step},
    store::lock,
    types::{Delivery, Error, ErrorKind, Failure, Purpose, Scope, Usd, Verdict, one_line},
    upstream::{Answered, Exchange},
};

/// A stalled call that found nobody to race it looks again after this long.
const RACE_AGAIN_AFTER: Duration = Duration::from_secs(5);
/// Fewer answers than this say too little about what is late.
const ENOUGH_TO_HEDGE: usize = 20;

/// What a search waits on, beside the call's flights.
#[derive(Default)]
struct Search {
    askings: Vec<Asking>,
    /// When the plan's current wait is over.
    wait_ends: Option<Instant>,
    hedge_at: Option<Instant>,
    /// The seat that last failed, and how.
    last_failure: Option<(usize, Failure)>,
}

enum Happening {
    Answer(usize, Result<Box<Permit>, Refusal>),
    Flight(usize, News),
    WaitEnded,
    Late,
    Deadline,
    ProviderGone,
}

impl Call {
    pub(super) async fn search(&mut self) -> Result<Found, Error> {
        let (mut search, mut timer) = (Search::default(), pin!(sleep_until(self.deadline.into())));
        loop {
            if let Some(step) = self.step.take()
                && let Some(end) = self.follow(step, &mut search)
            {
                return end;
            }
            let needs_step = match self.next_happening(&mut search, timer.as_mut()).await {
                #[cfg(feature = "redis")]
                Happening::Answer(seat, Ok(permit)) if self.needs_booking(seat, &permit) => {
                    search.askings = self.book(seat, permit, search.wait_ends.take().is_some());
                    false
                }
                Happening::Answer(seat, Ok(permit)) => !self.take_off(seat, permit, &mut search),
                Happening::Answer(seat, Err(refusal)) => {
                    self.plan.refused(seat, refusal);
                    true
                }
                Happening::Flight(index, News::Landed(Ok(answered))) => return Ok(self.win(index, answered)),
                Happening::Flight(index, News::Landed(Err(failure))) => self.lose(index, failure, &mut search)?,
                Happening::Flight(_, News::Stalled) => {
                    self.plan.renew(self.deadline);
                    true
                }
                Happening::Late => self.hedge(),
                Happening::WaitEnded => {
                    self.plan.ask_again();
                    true
                }
                Happening::Deadline => return Err(self.past_deadline()),
                Happening::ProviderGone => return Err(Error::internal()),
            };
            if needs_step && self.flights.iter().all(Flight::is_raced) {
                (search.askings, search.wait_ends) = (Vec::new(), None);
                Box::pin(self.fail_over()).await?;
            }
        }
    }

    /// Asks the Router for the next step.
    pub(super) async fn fail_over(&mut self) -> Result<(), Error> {
        let (plan, route, model) = (std::mem::take(&mut self.plan), self.route.clone(), self.request.model.clone());
        let (plan, step) = self.home.router.send(Failover { plan, route, model }).await?.ok_or_else(Error::internal)?;
        (self.plan, self.step) = (plan, Some(step));
        Ok(())
    }

    /// Sets a step in motion, unless it ends the search.
    fn follow(&mut self, step: Step, search: &mut Search) -> Option<Result<Found, Error>> {
        let is_hedge =
            !self.flights.is_empty() && self.flights.iter().all(|flight| matches!(flight.watch, Watch::Raced(None)));
        match step {
            Step::Ask(seat) => search.askings.push(self.ask(seat, None)),
            Step::Wait { queues, until, wake } if !is_hedge => {
                if let Some(copy) = self.flights.is_empty().then(|| self.stale_copy()).flatten() {
                    return Some(Ok(copy));
                }
                search.askings.extend(queues.into_iter().map(|seat| self.ask(seat, Some(until))));
                search.wait_ends = Some(wake);
            }
            _ if self.flights.is_empty() => return Some(Err(self.give_up())),
            // A race that cannot start leaves the original running.
            _ => {
                let again = now() + if is_hedge { Duration::ZERO } else { RACE_AGAIN_AFTER };
                self.flights.iter_mut().for_each(|flight| flight.watch = Watch::From(again));
            }
        }
        None
    }

    fn ask(&self, index: usize, waits_until: Option<Instant>) -> Asking {
        let (seat, target, is_race) = (&self.plan.seats()[index], self.target(index), !self.flights.is_empty());
        let ask = Ask {
            api: target.provider.endpoint().api_for(self.request.api).unwrap_or_default(),
            model: target.model.as_ref().unwrap_or(&self.request.model).clone(),
            place: Place::new(self.options.priority, is_race, self.running.serial),
            // One who waits has nowhere else to go.
            need: seat.need.max(waits_until.map_or(Need::Ordinary, |_| Need::LastChoice)),
            input_tokens: self.request.input_tokens,
            output_cap: self.request.output_cap,
            counts: !seat.has_failed,
            waits_until,
            waits_out_outage: matches!(seat.refusal(), Some(Refusal::Down(..) | Refusal::Unproven)),
            needs_success_after: self.plan.needs_success_after(index, self.config(), now()),
        };
        let purpose = match (is_race, self.attempts.is_empty()) {
            (true, _) => Purpose::Race,
            (false, true) => Purpose::First,
            (false, false) => Purpose::Retry,
        };
        let spent = self.attempts.iter().filter_map(|attempt| attempt.cost.usd());
        let committed: Usd = spent.chain(self.flights.iter().map(|flight| flight.permit.reservation().usd)).sum();
        Asking::new(index, &target.provider, ask, purpose, committed)
    }

    async fn next_happening(&mut self, search: &mut Search, mut timer: Pin<&mut Sleep>) -> Happening {
        poll_fn(|cx| {
            loop {
                let now = now();
                for (index, flight) in self.flights.iter_mut().enumerate() {
                    if let Poll::Ready(news) = flight.poll(cx, now) {
                        return Poll::Ready(Happening::Flight(index, news));
                    }
                }
                if now >= self.deadline {
                    return Poll::Ready(Happening::Deadline);
                }
                for asking in &mut search.askings {
                    if let Poll::Ready(answer) = asking.poll(cx) {
                        return Poll::Ready(
                            answer.map_or(Happening::ProviderGone, |answer| Happening::Answer(asking.seat, answer)),
                        );
                    }
                }
                if search.wait_ends.take_if(|at| *at <= now).is_some() {
                    return Poll::Ready(Happening::WaitEnded);
                }
                if search.hedge_at.take_if(|at| *at <= now).is_some() {
                    return Poll::Ready(Happening::Late);
                }
                // A Provider answers a plain ask at once, so that alone needs no timer.
                let times = self.flights.iter().map(Flight::wake_at).chain(search.wait_ends).chain(search.hedge_at);
                let Some(wake_at) = times.min().map(|at| at.min(self.deadline).into()) else { return Poll::Pending };
                if timer.deadline() != wake_at {
                    timer.as_mut().reset(wake_at);
                }
                std::task::ready!(timer.as_mut().poll(cx));
            }
        })
        .await
    }

    /// Starts an attempt, unless the request is withdrawn, or it is a repeat for which the retry budget has no room.
    fn take_off(&mut self, seat: usize, mut permit: Box<Permit>, search: &mut Search) -> bool {
        let (shared, now) = (&self.running.shared, now());
        search.askings.clear();
        search.wait_ends = None;
        let is_withdrawn = self.options.goes_out.as_ref().is_some_and(|goes_out| !goes_out.get_or_init(|| true));
        if is_withdrawn || (self.plan.seats()[seat].calls > 0 && !lock(&shared.retries).spend(now)) {
            self.plan.give_up_on(seat);
            return false;
        }
        self.plan.started(seat, now);
        self.log_failover(seat, search.last_failure.take(), now);
        if self.flights.is_empty() {
            search.hedge_at = self.hedge_delay(now).map(|delay| now + delay);
        }

        let (target, request) = (&self.route.targets[self.plan.seats()[seat].index], self.request.clone());
        let endpoint = target.provider.endpoint();
        let limit = if request.is_stream {
            ("first_token", endpoint.timeouts.first_token)
        } else {
            ("request", endpoint.timeouts.request)
        };
        let watch = if request.has_side_effects() { Watch::Off } else { Watch::From(now + WATCH_AFTER) };
        let (client, model) = (self.home.clients[target.slot].clone(), permit.model().clone());
        let index = self.plan.seats()[seat].index;
        let role = self.route.role(index, request.api);
        let repairs = self.plan.seats()[seat].repairs.clone();
        let exchange = Exchange { client, request, model, role, repairs, held: shared.buffers.share() };
        let (left_out, attempt) = exchange.start(&self.options.forwarded, now);
        permit.left_out = left_out;
        permit.send(now);
        let span = self.story.attempt(self.request.api, endpoint, permit.model(), now);
        self.flights.push(Flight::new(seat, permit, watch, span, now).awaiting(attempt, limit, now));
        if self.flights.len() > 1 {
            self.flights.iter_mut().for_each(|flight| flight.was_raced = true);
        }
        true
    }

    fn log_failover(&self, to: usize, failure: Option<(usize, Failure)>, now: Instant) {
        let (from, verdict, cause) = match (&failure, self.flights.last()) {
            (Some((seat, failure)), _) => (*seat, Some(failure.verdict), &*failure.what),
            (None, Some(flight)) if matches!(flight.watch, Watch::Raced(None)) => {
                (flight.seat, None, "the call is late")
            }
            (None, Some(flight)) => (flight.seat, None, "the provider is stalled"),
            (None, None) => return,
        };
        let name = |seat| &self.target(seat).provider.endpoint().name;
        if from != to {
            self.running.shared.telemetry.failover(
                name(from),
                name(to),
                verdict,
                cause,
                self.options.request_id(),
                now,
            );
        }
    }

    fn hedge_delay(&self, now: Instant) -> Option<Duration> {
        let hedge =
            self.config().hedge.as_ref().filter(|hedge| {
                hedge.budget > 0.0 && !self.request.has_side_effects() && self.plan.seats().len() > 1
            })?;
        lock(&self.running.shared.hedges).note_request(now);
        match hedge.after {
            HedgeAfter::Fixed(delay) => Some(delay),
            HedgeAfter::Auto => {
                let usual = lock(&self.route.first_content[usize::from(self.request.is_stream)])
                    .percentile(90, ENOUGH_TO_HEDGE)?;
                Some(usual * 3 / 2)
            }
        }
    }

    /// Lets the one running attempt be raced, if the hedge budget has room.
    fn hedge(&mut self) -> bool {
        let [flight] = &mut self.flights[..] else { return false };
        let may_race = !flight.is_raced() && lock(&self.running.shared.hedges).spend(now());
        if may_race {
            flight.watch = Watch::Raced(None);
        }
        may_race
    }

    fn win(&mut self, index: usize, answered: Answered) -> Found {
        let mut winner = self.flights.swap_remove(index);
        if self.config().hedge.is_some() {
            lock(&self.route.first_content[usize::from(self.request.is_stream)]).push(now() - winner.began);
        }
        for flight in &mut self.flights {
            if let Watch::Raced(Some(slot)) = &mut flight.watch {
                slot.was_won = true;
            }
        }
        for refuser in (0..self.plan.seats().len()).filter(|seat| self.plan.seats()[*seat].has_refused) {
            let target = self.target(refuser);
            target.provider.tell(Progress::Overruled(target.model.as_ref().unwrap_or(&self.request.model).clone()));
        }
        self.cancel_flights("another provider answered first");
        winner.watch = Watch::Off;
        Found::Live(winner, answered)
    }

    /// Books a failed attempt, and says that the search goes on, unless nothing may follow this failure.
    fn lose(&mut self, index: usize, mut failure: Failure, search: &mut Search) -> Result<bool, Error> {
        let mut flight = self.flights.remove(index);
        // What was not found is more likely the file or the response that the request names.
        if failure.scope == Scope::UnknownModel && self.request.stored.is_some() {
            failure.verdict = Verdict::CannotServe;
        }
        // A model that the settings list is one that the provider ought to know.
        if failure.scope == Scope::UnknownModel && self.target(flight.seat).model.is_some() {
            failure.scope = Scope::Model;
        }
        if failure.is_shortage() {
            self.home.close_idle_except(self.target(flight.seat).slot);
        }
        self.book_failure(&mut flight, &failure);
        if self.request.has_side_effects() && matches!(failure.delivery, Delivery::Sent | Delivery::TimedOut) {
            let headline = "the request can act and failed after it was sent, so it was not sent again";
            return Err(self.error(ErrorKind::OutcomeUnknown, headline));
        }
        search.last_failure = Some((flight.seat, failure));
        Ok(true)
    }

    pub(super) fn book_failure(&mut self, flight: &mut Flight, failure: &Failure) {
        let now = now();
        self.attempts.push(flight.finish(Some(failure), now));
        self.plan.failed(flight.seat, failure, &self.home.settings.config, now);
        // A race may have given up on providers that deserve another chance now that the original is gone.
        if flight.was_raced && self.flights.is_empty() {
            self.plan.renew(self.deadline);
        }
    }

    pub(super) fn cancel_flights(&mut self, why: &'static str) {
        for mut flight in self.flights.drain(..) {
            self.attempts.push(flight.finish(Some(&Failure::abandoned(why)), now()));
            self.plan.cancelled(flight.seat);
        }
    }

    pub(super) fn error(&mut self, kind: ErrorKind, headline: impl Into<String>) -> Error {
        Error::new(kind, headline).with_attempts(std::mem::take(&mut self.attempts))
    }

    fn rejected(&mut self, failure: Failure) -> Error {
        let notes = self.notes();
        self.error(ErrorKind::Rejected, "the request was rejected")
            .with_rejection(failure.status.unwrap_or(400), failure.body.clone())
            .with_notes(notes)
    }

    pub(super) fn past_deadline(&mut self) -> Error {
        let may_have_run = self.request.has_side_effects() && !self.flights.is_empty();
        self.cancel_flights("the deadline passed");
        let (notes, route) = (self.notes(), one_line(&self.request.model));
        let headline = format!("the deadline passed before any provider of `{route}` answered");
        let error = self.error(ErrorKind::Deadline, headline).with_notes(notes);
        if may_have_run { error.with_side_effects() } else { error }
    }

    fn give_up(&mut self) -> Error {
        let ((kind, retry_after), notes, route) =
            (self.plan.conclusion(now()), self.notes(), one_line(&self.request.model));
        let headline = match (kind, self.plan.rejection.take()) {
            (ErrorKind::Rejected, Some(failure)) => return self.rejected(failure),
            (ErrorKind::Rejected, None) => format!("no provider of `{route}` can serve this request"),
            (ErrorKind::Throttled, _) => format!("every provider of `{route}` is at a limit"),
            (ErrorKind::OverBudget, _) => format!("the budgets leave no room for this request to `{route}`"),
            _ => format!("no provider of `{route}` could answer"),
        };
        self.error(kind, headline).with_notes(notes).with_retry_after(retry_after)
    }

    /// Why each provider that refused the request did so.
    fn notes(&self) -> Vec<String> {
        let note = |(index, seat): (usize, &crate::policy::Seat)| {
            Some(format!("{} {}", self.target(index).provider.endpoint().name, seat.refusal()?.explain(now())))
        };
        let mut notes: Vec<_> = self.plan.seats().iter().enumerate().filter_map(note).collect();
        for (index, target) in self.route.targets.iter().enumerate() {
            if self.plan.seats().iter().all(|seat| seat.index != index) {
                notes.push(format!("{} {}", target.provider.endpoint().name, self.why_ruled_out(target)));
            }
        }
        notes
    }

    fn why_ruled_out(&self, target: &crate::actors::table::Target) -> String {
        let endpoint = target.provider.endpoint();
        let is_named = |names: &Vec<String>| names.iter().any(|name| name.trim().eq_ignore_ascii_case(&endpoint.name));
        match &self.plan.held_state {
            _ if !self.options.providers.as_ref().is_none_or(is_named) => {
                "is not among the providers that the request allows".into()
            }
            _ if endpoint.api_for(self.request.api).is_none() => {
                format!("has no endpoint `{}`", self.request.api.path())
            }
            Some(id) => format!("does not hold `{}`, and this gateway has no copy of it", one_line(id)),
            None => "has another embedding model".into(),
        }
    }
}
