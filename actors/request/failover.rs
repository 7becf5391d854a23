//! The failover loop: carries out the Router's steps and reports what happens, until an answer begins.
//!
//! It decides nothing. A race is nothing special to it: a step may start an attempt while others are still running.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Poll, ready},
    time::{Duration, Instant},
};

use tokio::time::{Sleep, sleep_until};

use super::{
    RequestContext, acceptance,
    admission::{Admission, PendingAdmission},
    cache::CacheAccess,
    errors,
    in_flight::{AttemptEvent, InFlight},
    trace::RequestTrace,
};
use crate::{
    actors::{
        messages::{Failover, Progress},
        now,
        provider::Permit,
    },
    clock::timer_for,
    policy::{
        Terms,
        provider::RaceResult,
        request::{Cause, Plan, Step},
    },
    types::{Error, ErrorKind, Failure, Repair, Usd},
    upstream::{FirstResponse, UpstreamRequest},
    wire::Request,
};

pub(super) struct FailoverLoop {
    pub context: RequestContext,
    pub request: Arc<Request>,
    pub plan: Plan,
    /// More than one only in a race.
    pub in_flight: Vec<InFlight>,
    /// More than one only while the request waits in several queues.
    admissions: Vec<PendingAdmission>,
    pub trace: RequestTrace,
}

/// Numbers are indexes in `admissions` and `in_flight`.
enum LoopEvent {
    Admission(usize, Admission),
    Attempt(usize, AttemptEvent),
    Timer,
}

impl FailoverLoop {
    pub fn new(context: RequestContext, request: Request, plan: Plan, trace: RequestTrace) -> Self {
        Self { context, request: request.into(), plan, in_flight: Vec::with_capacity(1), admissions: Vec::new(), trace }
    }

    /// Carries out `step` and those that follow. Returns the attempt that answered, with the beginning of its answer.
    pub async fn run(&mut self, step: Step, cache: &CacheAccess) -> Result<(InFlight, FirstResponse), Error> {
        let mut timer = pin!(sleep_until(timer_for(self.plan.deadline())));
        self.carry_out(step)?;
        loop {
            let cause = match self.next_event(timer.as_mut()).await {
                LoopEvent::Admission(index, admission) => {
                    let pending = self.admissions.swap_remove(index);
                    match admission.ok_or_else(Error::internal)? {
                        Ok(permit) => {
                            self.on_admitted(pending, permit)?;
                            continue;
                        }
                        Err(refusal) => Cause::Refused(pending.candidate, refusal),
                    }
                }
                LoopEvent::Attempt(index, AttemptEvent::Answered(mut response)) => {
                    let verdict = match &mut response {
                        FirstResponse::Plain(reply, _) => acceptance::check(self, &self.in_flight[index], reply),
                        FirstResponse::Stream(_) => Ok(()),
                    };
                    match verdict {
                        Ok(()) => return Ok((self.on_success(index), response)),
                        Err(failure) => self.on_failure(index, failure),
                    }
                }
                LoopEvent::Attempt(index, AttemptEvent::Failed(failure)) => self.on_failure(index, failure),
                LoopEvent::Attempt(index, AttemptEvent::Overdue(reason)) => {
                    Cause::Overdue(self.in_flight[index].id, reason)
                }
                LoopEvent::Timer => Cause::Timer,
            };
            let step = Box::pin(self.report(cause, cache)).await?;
            self.carry_out(step)?;
        }
    }

    /// Tells the Router what has happened, and returns its decision.
    pub async fn report(&mut self, cause: Cause, cache: &CacheAccess) -> Result<Step, Error> {
        // The plan travels in the message. If this future is dropped meanwhile, the request is over anyway.
        let failover = Failover {
            cause,
            plan: std::mem::replace(&mut self.plan, Plan::new(Vec::new(), Duration::ZERO, now())),
            route: self.context.route.clone(),
            model: self.request.model.clone(),
            has_stale_answer: cache.has_stale(self),
        };
        let (plan, step) = self.context.address.send(failover).await?.ok_or_else(Error::internal)?;
        self.plan = plan;
        Ok(step)
    }

    fn carry_out(&mut self, step: Step) -> Result<(), Error> {
        if step != Step::Continue {
            self.admissions.clear();
        }
        match step {
            Step::Admit(candidate, terms) => self.ask_for_admission(candidate, terms),
            Step::Wait(queues) => {
                for (candidate, terms) in queues {
                    self.ask_for_admission(candidate, terms);
                }
            }
            Step::Continue => {}
            Step::RaceLater(from) => self.in_flight.iter_mut().for_each(|attempt| attempt.watch_from(from)),
            Step::GiveUp { kind, retry_after } => return Err(self.give_up(kind).with_retry_after(retry_after)),
            Step::Recover(_) => return Err(Error::internal()),
        }
        Ok(())
    }

    async fn next_event(&mut self, mut timer: Pin<&mut Sleep>) -> LoopEvent {
        poll_fn(|cx| {
            loop {
                let now = now();
                for (index, attempt) in self.in_flight.iter_mut().enumerate() {
                    if let Poll::Ready(event) = attempt.poll(cx, now) {
                        return Poll::Ready(LoopEvent::Attempt(index, event));
                    }
                }
                if now >= self.plan.deadline() {
                    return Poll::Ready(LoopEvent::Timer);
                }
                for (index, pending) in self.admissions.iter_mut().enumerate() {
                    if let Poll::Ready(admission) = pending.poll(cx) {
                        return Poll::Ready(LoopEvent::Admission(index, admission));
                    }
                }
                let Some(plan_wakes_at) = self.plan.wake_at() else { return Poll::Pending };
                if plan_wakes_at <= now {
                    return Poll::Ready(LoopEvent::Timer);
                }
                let wake_at = timer_for(self.in_flight.iter().map(InFlight::wake_at).fold(plan_wakes_at, Instant::min));
                if timer.deadline() != wake_at {
                    timer.as_mut().reset(wake_at);
                }
                ready!(timer.as_mut().poll(cx));
            }
        })
        .await
    }

    fn ask_for_admission(&mut self, candidate: usize, terms: Terms) {
        let spent = self.trace.attempts.iter().filter_map(|attempt| attempt.cost.usd());
        let committed: Usd = spent.chain(self.in_flight.iter().map(|attempt| attempt.permit.charge.reserved)).sum();
        self.admissions.push(PendingAdmission::ask_provider(self, candidate, terms, committed));
    }

    fn on_admitted(&mut self, pending: PendingAdmission, permit: Box<Permit>) -> Result<(), Error> {
        self.admissions.clear();
        self.plan.admitted();
        if pending.needs_cluster(self, &permit) {
            self.admissions.push(pending.ask_cluster(self, permit));
        } else if self.context.options.dispatch_guard.as_ref().is_none_or(|guard| guard.dispatch(&self.request)) {
            self.start_attempt(pending.candidate, permit);
        } else {
            return Err(Error::new(ErrorKind::Throttled, "the request was withdrawn"));
        }
        Ok(())
    }

    fn start_attempt(&mut self, index: usize, mut permit: Box<Permit>) {
        permit.request = Some(self.trace.request.clone());
        let now = now();
        let id = self.plan.started(index, now);
        let candidate = &self.plan.candidates()[index];
        let target = self.context.target(candidate);
        let lower_cap = permit.charge.output_cap.or(target.rules.max_output_tokens);
        let lower_cap = lower_cap.map(|tokens| Repair::CapOutput { tokens, is_model_limit: false });
        let upstream = UpstreamRequest {
            request: self.request.clone(),
            model: permit.grant.model.clone(),
            role: self.context.route.role(candidate.target, self.request.api),
            repairs: candidate.repairs.iter().cloned().chain(lower_cap).collect(),
            fields: target.rules.fields.clone(),
            forwarded: self.context.options.forwarded.clone(),
        };
        let client = self.context.router.clients[target.provider_index].clone();
        let response = upstream.send(client, self.context.shared().memory.permit(), now);
        let span = self.trace.on_attempt(&permit, self.in_flight.last(), now);
        self.in_flight.push(InFlight::start(id, index, permit, &self.request, response, span, now));
        if self.in_flight.len() > 1 {
            self.in_flight.iter_mut().for_each(|attempt| attempt.was_raced = true);
        }
    }

    /// Ends every attempt but the one that has answered, and returns that one.
    fn on_success(&mut self, index: usize) -> InFlight {
        let now = now();
        let mut winner = self.in_flight.remove(index);
        if self.context.config().hedge.is_some() {
            self.context.route.record_latency(&self.request, now - winner.started);
        }
        for candidate in self.plan.candidates().iter().filter(|candidate| candidate.has_rejected) {
            let target = self.context.target(candidate);
            target.provider.tell(Progress::Overruled(target.model_for(&self.request.model).clone()));
        }
        for mut loser in self.in_flight.drain(..) {
            let failure = if self.plan.was_stuck(loser.id, winner.id) {
                Failure::fault("it was stuck: a later copy of the request was answered first")
            } else {
                Failure::abandoned("another attempt was answered first")
            };
            loser.end_race(if loser.id < winner.id { RaceResult::RacerWon } else { RaceResult::Undecided });
            self.trace.attempts.push(loser.finish(Some(&failure), now));
        }
        winner.end_race(RaceResult::OriginalWon);
        self.admissions.clear();
        self.plan.answered(winner.id);
        winner
    }

    fn on_failure(&mut self, index: usize, mut failure: Failure) -> Cause {
        let mut attempt = self.in_flight.remove(index);
        failure.was_under_load =
            attempt.permit.grant.concurrency > self.context.config().breaker.failure_threshold.into();
        // We are short of descriptors, so the other providers' idle connections go.
        if failure.is_local() {
            let own = self.context.target(&self.plan.candidates()[attempt.candidate]).provider_index;
            let others = self.context.router.clients.iter().enumerate().filter(|(index, _)| *index != own);
            others.for_each(|(_, client)| client.close_idle());
        }
        self.trace.on_failure(attempt.finish(Some(&failure), now()), &failure);
        Cause::Failed(attempt.id, failure)
    }

    /// Words the error. Attempts can still be running only when the deadline has passed, and are then cancelled.
    pub fn give_up(&mut self, kind: ErrorKind) -> Error {
        let may_have_run = self.request.has_side_effects() && !self.in_flight.is_empty();
        for mut attempt in self.in_flight.drain(..) {
            self.trace.attempts.push(attempt.finish(Some(&Failure::abandoned("the deadline passed")), now()));
        }
        let error = errors::explain(kind, self).with_attempts(std::mem::take(&mut self.trace.attempts));
        if may_have_run { error.with_side_effects() } else { error }
    }
}
