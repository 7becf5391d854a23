//! The Provider actor: the one owner of a provider's health, breaker, limits, queue and spend.
//!
//! The rules are in [`Account`]. This actor gives it a mailbox and a timer. No body ever passes through here.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message, MessageResult, SpawnHandle};
use actix_http::{Method, header::HeaderMap};
use tokio::sync::oneshot;

use super::{
    Shared, Supervisor, contained, now,
    permit::{Permit, RaceSlot},
    router::HealthChanged,
    spend::Spend,
    supervisor::{Stop, Suspect},
};
use crate::{
    config::{Endpoint, Settings},
    policy::{Account, Action, Ask, FirstContent, Place, Refusal, Report, Ticket},
    types::{Attempt, BreakerState, Delivery, Failure, Health, ProviderStatus, Purpose, Usage, Usd, Verdict},
    upstream::{Client, Destination, Remote},
};

/// A Provider as the other actors know it.
pub(super) struct Handle {
    pub remote: Arc<Remote>,
    address: Addr<Provider>,
    /// These two change with every call, too often to publish by message.
    in_flight: AtomicU64,
    latency_micros: AtomicU64,
}

impl Handle {
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.remote.endpoint
    }

    /// Sends without waiting. Unlike `send`, this is delivered even if the sender is gone by then.
    pub fn tell<M: Message<Result: Send> + Send + 'static>(&self, message: M)
    where
        Provider: Handler<M>,
    {
        self.address.do_send(message);
    }

    pub fn status(&self) -> impl Future<Output = Option<ProviderStatus>> + use<> {
        let asked = self.address.send(GetProviderStatus);
        async { asked.await.ok().flatten() }
    }

    pub fn in_flight(&self) -> u64 {
        self.in_flight.load(Relaxed)
    }

    /// A moving average of the time to first content, of answers only.
    pub fn latency(&self) -> Duration {
        Duration::from_micros(self.latency_micros.load(Relaxed))
    }

    fn note_latency(&self, sample: Duration) {
        let average = if self.latency().is_zero() { sample } else { (self.latency() * 7 + sample) / 8 };
        self.latency_micros.store(average.as_micros() as u64, Relaxed);
    }
}

/// A provider's health for routing, and that of each of its models which is worse off.
pub(super) type Standing = (Health, BTreeMap<Arc<str>, Health>);

/// Asks for a permit. The answer may come at once, or after a wait in the queue.
pub(super) struct Admit(pub Ask, pub Waiter);

pub(super) struct Waiter {
    pub reply: oneshot::Sender<Result<Box<Permit>, Refusal>>,
    pub purpose: Purpose,
    /// What its request has spent or reserved on other attempts.
    pub committed: Usd,
}

/// The end of a permit.
pub(super) struct Outcome {
    pub ticket: Ticket,
    pub reserved: Usd,
    pub report: Report,
    /// `None` if the permit was never used.
    pub call: Option<Attempt>,
}

/// News of a request between its `Admit` and its `Outcome`.
pub(super) enum Progress {
    LeftQueue(Arc<str>, Place),
    Began(Ticket, FirstContent),
    Waiting(Ticket, oneshot::Sender<RaceSlot>),
    RaceEnded {
        model: Arc<str>,
        was_won: bool,
    },
    /// Another router has been told to leave this model alone until then.
    #[cfg(feature = "redis")]
    RestsElsewhere(Arc<str>, Instant),
}

/// The Supervisor's call to check on the provider, at no cost.
pub(super) struct Ping;

/// How a ping went; a failure has the status, if one came.
struct Pong(Result<(), Option<u16>>);

/// A new Router needs to hear the provider's standing.
pub(super) struct Republish;

struct GetProviderStatus;

super::notices!(Admit, Outcome, Progress, Ping, Pong, Republish);

impl Message for GetProviderStatus {
    type Result = Option<ProviderStatus>;
}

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
        let (remote, address) = (Arc::new(remote), context.address());
        let handle = Arc::new(Handle { remote, address, in_flight: 0.into(), latency_micros: 0.into() });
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
        self.handle.in_flight.store(self.account.in_flight(), Relaxed);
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
                    &Report { failure, usage: Usage::default(), answered_after: None, rest: None, at: now },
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
            let reason = self.account.reason(now);
            contained(|| {
                self.shared.telemetry.health_changed(&self.handle.endpoint().name, health, breaker, reason.as_deref())
            });
        }
    }

    fn republish(&self) {
        for router in self.shared.routers() {
            router.do_send(HealthChanged(self.handle.endpoint().name.clone(), self.published.clone()));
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
            let is_request = outcome.call.is_some_and(|call| call.purpose != Purpose::Probe);
            outcome.report.answered_after.filter(|_| is_request).inspect(|after| provider.handle.note_latency(*after));
        });
    }
}

impl Handler<Progress> for Provider {
    type Result = ();

    fn handle(&mut self, progress: Progress, context: &mut Context<Self>) {
        self.step(context, |Self { account, handle, .. }, now| match progress {
            Progress::LeftQueue(model, place) => account.leave(&model, place, now),
            Progress::Began(ticket, first) => {
                account.stream_began(&ticket, &first, now);
                handle.note_latency(first.at - ticket.issued);
            }
            Progress::Waiting(ticket, entrant) => account.enter_race(&ticket, entrant, now),
            Progress::RaceEnded { model, was_won } => account.race_ended(&model, was_won, now),
            #[cfg(feature = "redis")]
            Progress::RestsElsewhere(model, until) => account.rest(&model, until, now),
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

impl Handler<Stop> for Provider {
    type Result = ();

    fn handle(&mut self, _: Stop, context: &mut Context<Self>) {
        context.stop();
    }
}
