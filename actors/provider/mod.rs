//! The Provider actor: the one owner of a provider's health, breaker, limits, queue and spend.
//!
//! The rules are in [`Account`]. This actor gives it a mailbox and a timer. No body ever passes through here.

mod handle;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, MessageResult, SpawnHandle};
use actix_http::{Method, header::HeaderMap};
use tokio::sync::oneshot;

pub(super) use self::handle::{Admit, Handle, Outcome, Ping, Progress, Republish, Standing, Steer, Waiter};
use self::handle::{GetProviderStatus, Pong};
use super::{
    Shared, Supervisor, contained, now,
    permit::{Permit, RaceSlot},
    router::HealthChanged,
    spend::Spend,
    supervisor::{Stop, Suspect},
};
use crate::{
    config::Settings,
    policy::{Account, Action, Refusal, Report, Ticket},
    types::{BreakerState, Delivery, Event, Failure, Health, Purpose, Usage, Verdict},
    upstream::{Client, Destination, Remote},
};

pub(super) struct Provider {
    handle: Arc<Handle>,
    shared: Arc<Shared>,
    supervisor: Addr<Supervisor>,
    account: Account<Waiter, oneshot::Sender<RaceSlot>>,
    spend: Spend,
    timer: Option<(Instant, SpawnHandle)>,
    published: Standing,
    condition: (Health, BreakerState),
    is_pinging: bool,
    last_pong: Result<(), Option<u16>>,
}

impl Actor for Provider {
    type Context = Context<Self>;
}

impl Provider {
    pub fn launch(
        remote: Remote,
        settings: &Arc<Settings>,
        shared: Arc<Shared>,
        supervisor: Addr<Supervisor>,
    ) -> Arc<Handle> {
        let (context, endpoint) = (super::unbounded_context(), remote.endpoint.clone());
        let handle = Handle::new(remote, context.address());
        context.run(Self {
            handle: handle.clone(),
            account: Account::new(settings.clone(), endpoint.clone(), now()),
            spend: Spend::new(shared.clone(), settings, endpoint),
            shared,
            supervisor,
            timer: None,
            published: Standing::default(),
            condition: Default::default(),
            is_pinging: false,
            last_pong: Ok(()),
        });
        handle
    }

    fn step(&mut self, context: &mut Context<Self>, change: impl FnOnce(&mut Self, Instant)) {
        let now = now();
        contained(|| change(self, now));
        self.catch_up(context, now);
    }

    /// Does whatever a change or the time has made due, and sets the timer for what comes next.
    fn catch_up(&mut self, context: &mut Context<Self>, now: Instant) {
        while self.account.wake_at().is_some_and(|at| at <= now) {
            let ticked = contained(|| {
                self.account.tick(now).into_iter().for_each(|action| self.perform(action, now));
                self.publish(now);
            });
            if ticked.is_none() {
                break;
            }
        }
        self.handle.set_in_flight(self.account.in_flight());
        if let Some(at) = self.account.wake_at().filter(|at| self.timer.is_none_or(|(set_for, _)| *at < set_for)) {
            let timer = context.run_later(at.saturating_duration_since(now), |provider, context| {
                provider.timer = None;
                provider.catch_up(context, super::now());
            });
            if let Some((_, later)) = self.timer.replace((at, timer)) {
                context.cancel_future(later);
            }
        }
    }

    fn perform(&mut self, action: Action<Waiter, oneshot::Sender<RaceSlot>>, now: Instant) {
        match action {
            Action::Answer(waiter, answer) => {
                let permit = answer.and_then(|ticket| self.permit(ticket, &waiter, now));
                // If the caller has left, the permit is dropped and so comes back.
                let _ = waiter.reply.send(permit);
            }
            Action::Probe(ticket) => {
                let reservation = self.spend.quote_probe(&ticket.model, now);
                self.supervisor.do_send(Suspect(Permit::new(self.handle.clone(), ticket, reservation, Purpose::Probe)));
            }
            Action::Stalled(model, reason) => self.emit(Event::Stalled { provider: self.name(), model, reason }),
            Action::Race(model, entrant) => {
                let _ = entrant.send(RaceSlot { provider: self.handle.clone(), model, was_won: false });
            }
        }
    }

    /// Adds the money to a ticket. A budget may have run out while its request waited.
    fn permit(&mut self, ticket: Ticket, waiter: &Waiter, now: Instant) -> Result<Box<Permit>, Refusal> {
        let mut reservation =
            self.spend.quote(&ticket.model, &ticket.reserved, waiter.committed, now).inspect_err(|_| {
                let failure = Some(Failure::new(Verdict::Abandoned, Delivery::Unsent, "over budget"));
                self.account.report(
                    &ticket,
                    &Report { failure, usage: Usage::default(), took: None, answered_after: None, rest: None, at: now },
                    now,
                );
            })?;
        self.spend.reserve(&mut reservation);
        Ok(Permit::new(self.handle.clone(), ticket, reservation, waiter.purpose))
    }

    /// Tells the other routers of a rest that this call brought.
    #[cfg(feature = "redis")]
    fn share_rest(&self, Outcome { ticket, report, .. }: &Outcome, now: Instant) {
        let is_throttled = report.failure.as_ref().is_some_and(|failure| failure.verdict == Verdict::Throttled);
        if let Some(redis) = self.shared.redis.as_ref().filter(|_| is_throttled || report.rest.is_some())
            && let Some(until) = self.account.rest_of(&ticket.model, now)
        {
            redis.quota.note_rest(&self.handle.endpoint().name, &ticket.model, until);
        }
    }

    fn publish(&mut self, now: Instant) {
        let standing = self.account.standing(now);
        if standing != self.published {
            self.published = standing;
            self.republish();
        }
        let (health, breaker) = self.account.condition(now);
        if std::mem::replace(&mut self.condition, (health, breaker)) != (health, breaker) {
            self.emit(Event::HealthChanged {
                provider: self.name(),
                health,
                breaker,
                reason: self.account.reason(now),
            });
        }
    }

    fn name(&self) -> Arc<str> {
        self.handle.endpoint().name.clone()
    }

    /// A subscriber that panics must not cost the waiters whose answers are still to be sent.
    fn emit(&self, event: Event) {
        contained(|| self.shared.telemetry.emit(event));
    }

    fn republish(&self) {
        for router in self.shared.routers() {
            router.do_send(HealthChanged(self.name(), self.published.clone()));
        }
    }
}

impl Handler<Admit> for Provider {
    type Result = ();

    fn handle(&mut self, Admit(ask, waiter): Admit, context: &mut Context<Self>) {
        self.step(context, |provider, now| {
            // Nobody should queue for a provider that they cannot pay.
            let usage = ask.waits_until.map(|_| provider.account.reservation(&ask, now));
            let answer = match usage.map(|usage| provider.spend.quote(&ask.model, &usage, waiter.committed, now)) {
                Some(Err(refusal)) => Some((waiter, Err(refusal))),
                _ => provider.account.admit(ask, waiter, now),
            };
            if let Some((waiter, answer)) = answer {
                provider.perform(Action::Answer(waiter, answer), now);
            }
        });
    }
}

impl Handler<Outcome> for Provider {
    type Result = ();

    fn handle(&mut self, outcome: Outcome, context: &mut Context<Self>) {
        self.step(context, |provider, now| {
            provider.account.report(&outcome.ticket, &outcome.report, now);
            #[cfg(feature = "redis")]
            provider.share_rest(&outcome, now);
            provider.spend.settle(outcome.reserved, outcome.call.as_ref());
            let Some(call) = outcome.call.filter(|call| call.purpose != Purpose::Probe) else { return };
            outcome.report.answered_after.inspect(|after| provider.handle.note_latency(*after));
            if let Some(failure) = outcome.report.failure.filter(|failure| failure.verdict.is_failure()) {
                if failure.verdict == Verdict::Throttled {
                    provider.emit(Event::Throttled {
                        provider: provider.name(),
                        model: call.model.clone(),
                        hint: failure.hint,
                    });
                }
                provider.emit(Event::AttemptFailed(call));
            }
        });
    }
}

impl Handler<Progress> for Provider {
    type Result = ();

    fn handle(&mut self, progress: Progress, context: &mut Context<Self>) {
        self.step(context, |provider, now| match progress {
            Progress::LeftQueue(model, place) => provider.account.leave(&model, place, now),
            Progress::Overruled(model) => provider.account.overruled(&model, now),
            Progress::Began(ticket, first) => {
                provider.account.stream_began(&ticket, &first, now);
                provider.handle.note_latency(first.at - ticket.issued);
            }
            Progress::Waiting(ticket, entrant) => provider.account.enter_race(&ticket, entrant, now),
            Progress::RaceEnded { model, was_won } => provider.account.race_ended(&model, was_won, now),
            #[cfg(feature = "redis")]
            Progress::RestsElsewhere(model, until) => provider.account.rest(&model, until, now),
            #[cfg(feature = "redis")]
            Progress::SpentElsewhere(kind) => provider.spend.warn(Some(kind), crate::store::today()),
            #[cfg(feature = "redis")]
            Progress::Delayed(ticket, objector) => {
                drop(provider.account.late_objection(&ticket, now).map(|refusal| objector.send(refusal)))
            }
        });
    }
}

impl Handler<Ping> for Provider {
    type Result = ();

    fn handle(&mut self, _: Ping, _: &mut Context<Self>) {
        if let Some(path) =
            self.handle.endpoint().preset.ping.filter(|_| !self.is_pinging && self.account.wants_ping(now()))
        {
            self.is_pinging = true;
            let (handle, to, held) =
                (self.handle.clone(), Destination::Path(Method::GET, path.into()), self.shared.buffers.share());
            actix_rt::spawn(async move {
                let answer = Client::new(handle.remote.clone()).errand(to, &HeaderMap::new(), &[], held).await;
                handle.tell(Pong(answer.map(drop).map_err(|failure| failure.status)));
            });
        }
    }
}

impl Handler<Pong> for Provider {
    type Result = ();

    fn handle(&mut self, Pong(pong): Pong, context: &mut Context<Self>) {
        // A provider without a model list, or a key that may not read it, fails every ping alike.
        let is_old_news =
            std::mem::replace(&mut self.last_pong, pong) == pong && matches!(pong, Err(Some(400..=499 | 501)));
        self.is_pinging = false;
        if pong.is_err() && !is_old_news {
            self.step(context, |provider, now| provider.account.ping_failed(now));
        }
    }
}

impl Handler<Republish> for Provider {
    type Result = ();

    fn handle(&mut self, _: Republish, _: &mut Context<Self>) {
        if self.published != Standing::default() {
            self.republish();
        }
    }
}

impl Handler<GetProviderStatus> for Provider {
    type Result = MessageResult<GetProviderStatus>;

    fn handle(&mut self, _: GetProviderStatus, _: &mut Context<Self>) -> Self::Result {
        MessageResult(contained(|| {
            let mut status = self.account.status(now());
            self.spend.fill_in(&mut status, now());
            status
        }))
    }
}

impl Handler<Steer> for Provider {
    type Result = ();

    fn handle(&mut self, steer: Steer, context: &mut Context<Self>) {
        if let Steer::Retire = steer {
            context.run_interval(Duration::from_secs(1), |provider, context| {
                if provider.handle.is_last() {
                    context.stop();
                }
            });
        }
        self.step(context, |provider, now| match steer {
            Steer::SetDrained(is_drained) => provider.account.set_drained(is_drained, now),
            Steer::ResetBreakers => provider.account.reset_breakers(now),
            Steer::Reconfigure(handle, settings) => {
                if !handle.endpoint().is_same_account(provider.handle.endpoint()) {
                    provider.account.reset_breakers(now);
                }
                provider.account.reconfigure(settings.clone(), handle.endpoint().clone(), now);
                provider.spend.reconfigure(&settings, handle.endpoint().clone());
                provider.handle = handle;
            }
            Steer::Retire => {}
        });
    }
}

impl Handler<Stop> for Provider {
    type Result = ();

    fn handle(&mut self, _: Stop, context: &mut Context<Self>) {
        context.stop();
    }
}
