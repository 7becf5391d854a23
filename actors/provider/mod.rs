//! The Provider actor: the one owner of a provider's health, breakers, limits, queue and spend.
//!
//! The rules are in [`ProviderState`]. This actor gives them a mailbox and a timer. No body ever passes through here.

mod announce;
mod charge;
mod handle;
mod permit;
mod spend;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, MessageResult, SpawnHandle};
use tokio::sync::oneshot;

use self::{
    announce::Announced,
    spend::{Demand, Spend},
};
pub(super) use self::{
    charge::Settlement,
    handle::ProviderHandle,
    permit::{DeferredCharge, Permit, RacePermit},
};
use super::{
    Supervisor, catch_panic,
    messages::{
        Admin, Admit, CheckHealth, ClusterUpdate, GetProviderStatus, HealthChanged, Outcome, Ping, PingResult,
        Progress, Republish, Stop, Waiter,
    },
    now,
    shared::Shared,
};
use crate::{
    config::Settings,
    policy::{
        Grant, Refusal,
        provider::{Action, HealthSnapshot, ProviderState, RaceResult, Report},
    },
    types::{Attempt, Event, Failure, Usage, Verdict},
    upstream::Connector,
};

/// How often a retired Provider looks whether any request still knows of it.
const RETIREMENT_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The first ping shows soon whether a new provider is there. One that gets traffic at once needs none.
const FIRST_PING_DELAY: Duration = Duration::from_secs(2);
const UNREACHABLE_PING_DELAY: Duration = Duration::from_secs(5);

pub(super) struct Provider {
    handle: Arc<ProviderHandle>,
    shared: Arc<Shared>,
    supervisor: Addr<Supervisor>,
    state: ProviderState<Waiter, oneshot::Sender<RacePermit>>,
    spend: Spend,
    timer: Option<(Instant, SpawnHandle)>,
    /// What the Routers were last told.
    published: HealthSnapshot,
    announced: Announced,
    is_pinging: bool,
    /// The next ping of an unreachable provider.
    ping_timer: Option<SpawnHandle>,
}

impl Actor for Provider {
    type Context = Context<Self>;

    fn started(&mut self, actor: &mut Context<Self>) {
        self.update(actor, |_, _| {});
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        // The Routers keep nothing for a healthy provider.
        self.publish(HealthSnapshot::default());
        let outages = self.shared.telemetry.on_provider_stopped(&self.name());
        if self.state.is_retired {
            outages.into_iter().for_each(|outage| self.emit(Event::OutageEnded(outage)));
        }
    }
}

impl Provider {
    /// Starts a Provider on this thread.
    pub fn launch(
        connector: Connector,
        settings: &Arc<Settings>,
        shared: Arc<Shared>,
        supervisor: Addr<Supervisor>,
    ) -> Arc<ProviderHandle> {
        let mut actor: Context<Self> = super::unbounded_context();
        // Not in `started`, which actix also calls when it drops an actor that never ran, with no timers left.
        actor.notify_later(Ping, FIRST_PING_DELAY);
        let handle = ProviderHandle::new(shared.next_serial(), connector, actor.address());
        actor.run(Self {
            handle: handle.clone(),
            state: ProviderState::new(settings.clone(), handle.settings().clone(), now()),
            spend: Spend::new(shared.clone(), settings.clone(), handle.settings().clone()),
            shared,
            supervisor,
            timer: None,
            published: HealthSnapshot::default(),
            announced: Default::default(),
            is_pinging: false,
            ping_timer: None,
        });
        handle
    }

    /// Makes a change, and then does whatever has become due.
    fn update(&mut self, actor: &mut Context<Self>, change: impl FnOnce(&mut Self, Instant)) {
        let now = now();
        catch_panic(|| change(self, now));
        while self.state.wake_at().is_some_and(|at| at <= now) && catch_panic(|| self.tick(now)).is_some() {}
        self.handle.set_in_flight(self.state.in_flight());
        self.set_timer(actor, now);
    }

    fn set_timer(&mut self, actor: &mut Context<Self>, now: Instant) {
        let is_earlier = |at: &Instant| self.timer.is_none_or(|(set_for, _)| *at < set_for);
        let Some(at) = self.state.wake_at().filter(is_earlier) else { return };
        let timer = actor.run_later(at.saturating_duration_since(now), |provider, actor| {
            provider.timer = None;
            provider.update(actor, |_, _| {});
        });
        if let Some((_, later)) = self.timer.replace((at, timer)) {
            actor.cancel_future(later);
        }
    }

    fn tick(&mut self, now: Instant) {
        for action in self.state.tick(now) {
            self.perform(action, now);
        }
        let snapshot = self.state.snapshot(now);
        if snapshot != self.published {
            self.publish(snapshot);
        }
        self.announce_changes(now);
    }

    fn perform(&mut self, action: Action<Waiter, oneshot::Sender<RacePermit>>, now: Instant) {
        match action {
            Action::Answer(waiter, answer) => {
                let permit = answer.and_then(|grant| self.permit(grant, &waiter, now));
                // If the request has left, the permit is dropped, and so returned.
                let _ = waiter.reply.send(permit);
            }
            Action::Probe(grant) => {
                // No budget stops a probe: it costs next to nothing, and an outage must be able to end.
                let charge = self.spend.unreserved(&grant.model, now);
                self.supervisor.do_send(CheckHealth::Probe(Permit::new(self.handle.clone(), grant, charge)));
            }
            Action::Stalled { model, evidence } => {
                self.emit(Event::Stalled { provider: self.name(), model, reason: evidence });
            }
            Action::Race { model, watcher, reason } => {
                let _ = watcher.send(RacePermit {
                    provider: self.handle.clone(),
                    model,
                    reason,
                    result: RaceResult::Undecided,
                });
            }
        }
    }

    /// Reserves the money for a grant. A budget may have run out while its request waited.
    fn permit(&mut self, grant: Grant, waiter: &Waiter, now: Instant) -> Result<Box<Permit>, Refusal> {
        match self.spend.reserve(&waiter.demand(&grant.model, grant.reserved), now) {
            Ok(charge) => Ok(Permit::new(self.handle.clone(), grant, charge)),
            Err(refusal) => {
                self.state.on_attempt_ended(&grant, &Report::unused(now), now);
                Err(refusal)
            }
        }
    }

    fn on_outcome(&mut self, outcome: Outcome, now: Instant) {
        let Outcome { grant, settlement, report, attempt } = outcome;
        let is_unusable =
            |failure: &&Failure| matches!(failure.verdict, Verdict::Fault | Verdict::Unusable) && !failure.is_local();
        if let Some(failure) = report.failure.as_ref().filter(is_unusable)
            && self.state.is_standby_check(&grant)
        {
            self.emit(Event::StandbyFailed {
                provider: self.name(),
                model: grant.model.clone(),
                cause: failure.what.as_ref().into(),
            });
        }
        self.state.on_attempt_ended(&grant, &report, now);
        self.spend.on_settled(settlement);
        let is_throttled = report.failure.as_ref().is_some_and(|failure| failure.verdict == Verdict::Throttled);
        if (is_throttled || report.cooldown.is_some())
            && let Some(until) = self.state.cooldown_end(&grant.model, now)
        {
            self.shared.cluster.share_cooldown(&self.name(), &grant.model, until);
        }
        match attempt {
            Some(probe) if grant.is_probe() => self.spend.on_probe(&probe, &grant),
            Some(attempt) => self.announce_attempt(attempt, &report),
            None => {}
        }
    }

    fn announce_attempt(&self, attempt: Attempt, report: &Report) {
        if let Some(latency) = report.answered_after {
            self.handle.record_latency(latency);
        }
        if attempt.verdict == Verdict::Throttled {
            let hint = report.failure.as_ref().and_then(|failure| failure.retry_after);
            let request = attempt.request.clone().unwrap_or_default();
            self.emit(Event::Throttled { request, provider: self.name(), model: attempt.model.clone(), hint });
        }
        if attempt.verdict.is_failure() {
            self.emit(Event::AttemptFailed(attempt));
        }
    }

    fn publish(&mut self, health: HealthSnapshot) {
        for router in self.shared.routers() {
            router.do_send(HealthChanged { provider: self.handle.id, health: health.clone() });
        }
        self.published = health;
    }

    fn name(&self) -> Arc<str> {
        self.handle.settings().name.clone()
    }

    /// A `tracing` subscriber that panics must not cost the waiters whose answers are still to be sent.
    fn emit(&self, event: Event) {
        catch_panic(|| self.shared.telemetry.emit(event));
    }
}

impl Waiter {
    fn demand<'a>(&self, model: &'a Arc<str>, usage: Usage) -> Demand<'a> {
        Demand { model, usage, has_cap: self.has_cap, committed: self.committed }
    }
}

impl Handler<Admit> for Provider {
    type Result = ();

    fn handle(&mut self, Admit(request, waiter): Admit, actor: &mut Context<Self>) {
        self.update(actor, |provider, now| {
            // No request should queue for a provider that it cannot pay.
            if request.terms.queues_until.is_some() {
                let usage = provider.state.reservation(&request, now);
                if let Err(refusal) = provider.spend.check(&waiter.demand(&request.model, usage), now) {
                    return provider.perform(Action::Answer(waiter, Err(refusal)), now);
                }
            }
            if let Some(answer) = provider.state.admit(request, waiter, now) {
                provider.perform(answer, now);
            }
        });
    }
}

impl Handler<Outcome> for Provider {
    type Result = ();

    fn handle(&mut self, outcome: Outcome, actor: &mut Context<Self>) {
        self.update(actor, |provider, now| provider.on_outcome(outcome, now));
    }
}

impl Handler<Progress> for Provider {
    type Result = ();

    fn handle(&mut self, progress: Progress, actor: &mut Context<Self>) {
        self.update(actor, |Self { state, handle, spend, .. }, now| match progress {
            Progress::Settled(settlement) => spend.on_settled(settlement),
            Progress::LeftQueue(model, position) => state.leave_queue(&model, position, now),
            Progress::FirstContent(grant, first) => {
                state.on_first_content(&grant, &first, now);
                handle.record_latency(first.at - grant.issued);
            }
            Progress::Pace(grant, per_token) => state.on_pace(&grant, per_token, now),
            Progress::Watch(grant, watcher) => state.watch(&grant, watcher),
            Progress::RaceEnded { model, reason, result } => state.on_race_ended(&model, reason, result, now),
            Progress::Overruled(model) => state.on_overruled(&model, now),
            Progress::Recheck(grant, reply) => {
                if let Some(refusal) = state.recheck(&grant, now) {
                    let _ = reply.send(refusal);
                }
            }
        });
    }
}

impl Handler<ClusterUpdate> for Provider {
    type Result = ();

    fn handle(&mut self, update: ClusterUpdate, actor: &mut Context<Self>) {
        self.update(actor, |provider, now| match update {
            ClusterUpdate::Cooldown { model, until } => provider.state.cool_down(&model, until, now),
            ClusterUpdate::BudgetSpent(kind) => provider.spend.on_refused(kind),
        });
    }
}

impl Handler<Ping> for Provider {
    type Result = ();

    fn handle(&mut self, _: Ping, _: &mut Context<Self>) {
        if !self.is_pinging && self.state.wants_ping(now()) {
            self.is_pinging = true;
            self.supervisor.do_send(CheckHealth::Ping(self.handle.clone()));
        }
    }
}

impl Handler<PingResult> for Provider {
    type Result = ();

    fn handle(&mut self, PingResult(result): PingResult, actor: &mut Context<Self>) {
        self.is_pinging = false;
        self.update(actor, |provider, now| provider.state.on_ping(result.as_ref().err(), now));
        let next = self.state.is_unreachable().then(|| actor.notify_later(Ping, UNREACHABLE_PING_DELAY));
        if let Some(earlier) = std::mem::replace(&mut self.ping_timer, next) {
            actor.cancel_future(earlier);
        }
    }
}

impl Handler<Republish> for Provider {
    type Result = ();

    fn handle(&mut self, _: Republish, _: &mut Context<Self>) {
        if self.published != HealthSnapshot::default() {
            self.publish(self.published.clone());
        }
    }
}

impl Handler<GetProviderStatus> for Provider {
    type Result = MessageResult<GetProviderStatus>;

    fn handle(&mut self, _: GetProviderStatus, _: &mut Context<Self>) -> Self::Result {
        MessageResult(catch_panic(|| {
            let mut status = self.state.status(now());
            self.spend.fill_in(&mut status, now());
            status
        }))
    }
}

impl Handler<Admin> for Provider {
    type Result = ();

    fn handle(&mut self, admin: Admin, actor: &mut Context<Self>) {
        if let Admin::Retire = admin {
            actor.run_interval(RETIREMENT_POLL_INTERVAL, |provider, actor| {
                if provider.handle.is_last() {
                    actor.stop();
                }
            });
        }
        self.update(actor, |provider, now| match admin {
            Admin::Drain => provider.state.drain(now),
            Admin::Enable => provider.state.enable(now),
            Admin::ResetBreakers => provider.state.reset_breakers(now),
            Admin::Retire => provider.state.retire(),
            Admin::Reconfigure(handle, settings) => {
                provider.state.reconfigure(settings.clone(), handle.settings().clone(), now);
                provider.spend.reconfigure(settings, handle.settings().clone());
                provider.handle = handle;
            }
        });
    }
}

impl Handler<Stop> for Provider {
    type Result = ();

    fn handle(&mut self, _: Stop, actor: &mut Context<Self>) {
        actor.stop();
    }
}
