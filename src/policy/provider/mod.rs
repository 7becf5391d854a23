//! One provider's whole state: which attempts may start, who waits, and what its attempts have shown.
//!
//! The provider has an [`AdmissionControl`], and so has each of its models. One failing model thus leaves the others
//! alone, while a dead host or a bad key takes out all at once. Events go in through the methods. Work comes out of
//! [`tick`](ProviderState::tick), which must be called when [`wake_at`](ProviderState::wake_at) has come.
//!
//! | Question | File |
//! |---|---|
//! | May this attempt start? | this one, with `admission_control.rs`, `limiter.rs` and `queue.rs` |
//! | How many attempts can a model take at once? | `adaptive_limit.rs` |
//! | What does an attempt's end do to the breakers? | `outcomes.rs`; the breaker itself is `breaker.rs` |
//! | When is a ping or a probe wanted? | `health_checks.rs` |
//! | Does the model hang, and which attempts are raced? | `hangs/` |

mod adaptive_limit;
mod admin;
mod admission_control;
mod breaker;
mod cooldown;
mod daily_budget;
mod hangs;
mod health_checks;
mod impairments;
pub(crate) mod limiter;
mod model;
mod outcomes;
pub(crate) mod output;
mod queue;
mod stats;
mod status;
mod tokens;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

pub(super) use self::breaker::{Generation, Outage, OutageCause};
use self::{admission_control::AdmissionControl, limiter::Load, model::ModelState};
pub(crate) use self::{
    daily_budget::{Allowance, BudgetLevel, Committed, DailyBudget, affordable_cap},
    hangs::{LastActivity, PROBE_TIMEOUT, RaceResult},
    impairments::{Impairment, Severity},
    outcomes::{FirstContent, Report},
    output::UsualOutput,
    status::HealthSnapshot,
    tokens::{Counting, TokenKind, Tokens},
};
use super::{AdmissionRequest, Grant, QueuePosition, RaceReason, Refusal};
use crate::{
    config::{Cloud, Config, Limits, ProviderSettings, Settings},
    types::{Protocol, Usage},
};

/// Callers choose the names of unlisted models, so their number and their lifetime are bounded.
const MAX_UNLISTED: usize = 256;
const UNLISTED_TTL: Duration = Duration::from_mins(10);
/// Requests avoid a model that is down, so their absence says little then. Its siblings are kept as long, since they
/// show that the provider is up.
const UNLISTED_OUTAGE_TTL: Duration = Duration::from_hours(24);

/// Work for the Provider actor. `W` answers a request that waits, and `R` tells an attempt that it is to be raced.
#[derive(Debug)]
pub(crate) enum Action<W, R> {
    Answer(W, Result<Grant, Refusal>),
    Probe(Grant),
    Race { model: Arc<str>, watcher: R, reason: RaceReason },
    Stalled { model: Arc<str>, evidence: Arc<str> },
}

#[derive(Debug)]
pub(crate) struct ProviderState<W, R> {
    settings: Arc<Settings>,
    provider: Arc<ProviderSettings>,
    control: AdmissionControl,
    models: BTreeMap<Arc<str>, ModelState<W, R>>,
    queued: usize,
    grants: u64,
    /// The model that is probed while the provider's own breaker is open: the one whose attempt last failed it.
    probe_model: Option<Arc<str>>,
    last_success: Option<Instant>,
    /// An attempt has ended, or a ping has shown something.
    is_tried: bool,
    /// How its last ping went. A failure has the HTTP status, if one came.
    last_ping: Option<Result<(), Option<u16>>>,
    /// Why its last ping failed, until an attempt has shown more. This is for status only, and keeps out no request.
    ping_problem: Option<Arc<str>>,
    /// A reload has removed it from the settings.
    pub is_retired: bool,
    wake_at: Option<Instant>,
}

impl<W, R> ProviderState<W, R> {
    pub fn new(settings: Arc<Settings>, provider: Arc<ProviderSettings>, now: Instant) -> Self {
        let mut state = Self {
            control: AdmissionControl::new(&settings.config, &provider.limits),
            settings,
            provider,
            models: BTreeMap::new(),
            queued: 0,
            grants: 0,
            probe_model: None,
            last_success: None,
            is_tried: false,
            last_ping: None,
            ping_problem: None,
            is_retired: false,
            wake_at: None,
        };
        state.add_listed_models(now);
        state
    }

    fn config(&self) -> &Config {
        &self.settings.config
    }

    fn counting(&self) -> Counting {
        let preset = self.provider.preset;
        // Bedrock reserves the whole output cap, for Claude too.
        let is_anthropic = preset.protocol == Protocol::Anthropic && preset.cloud != Some(Cloud::Aws);
        if is_anthropic { Counting::Anthropic } else { Counting::Standard }
    }

    pub fn in_flight(&self) -> u64 {
        self.control.in_flight
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.wake_at
    }

    pub fn wake_by(&mut self, at: impl Into<Option<Instant>>) {
        self.wake_at = self.wake_at.into_iter().chain(at.into()).min();
    }

    fn add_listed_models(&mut self, now: Instant) {
        for name in &self.provider.clone().models.listed {
            self.add_model(name, now);
        }
        self.record_health(now);
        self.wake_by(now);
    }

    /// Does nothing if the model is known.
    fn add_model(&mut self, name: &Arc<str>, now: Instant) {
        if self.models.contains_key(name) {
            return;
        }
        if self.models.len() >= self.provider.models.listed.len() + MAX_UNLISTED {
            let idle = self.models.iter().filter(|(_, model)| model.may_be_forgotten());
            if let Some(oldest) = idle.min_by_key(|(_, model)| model.last_requested).map(|(name, _)| name.clone()) {
                self.models.remove(&oldest);
            }
        }
        let limits = self.provider.model_limits.get(&**name);
        let mut control = AdmissionControl::new(self.config(), limits.unwrap_or(&Limits::default()));
        control.stats.record_health(self.control.health(now), now);
        let mut model = ModelState::new(control, self.counting(), now);
        model.is_listed = self.provider.lists(name);
        self.models.insert(name.clone(), model);
    }

    /// The usage for which `request` would reserve money.
    pub fn reservation(&mut self, request: &AdmissionRequest, now: Instant) -> Usage {
        self.add_model(&request.model, now);
        self.models[&request.model].reservation(request)
    }

    /// Answers `request` at once, or queues `waiter` if the request is willing to wait and waiting can help.
    pub fn admit(&mut self, request: AdmissionRequest, waiter: W, now: Instant) -> Option<Action<W, R>> {
        self.add_model(&request.model, now);
        let model = &self.models[&request.model];
        let tokens = model.reserved_tokens(&request);
        let controls = [
            (&self.control, self.load_ahead_of(&request, now)),
            (&model.control, model.queue.ahead_of(request.position)),
        ];
        let Some(refusal) = model.refusal(&request, &controls, now) else {
            return Some(Action::Answer(waiter, Ok(self.grant(&request, now)?)));
        };
        self.models.get_mut(&request.model)?.record_request(&request, now);
        if refusal == Refusal::NoSuccessYet {
            self.probe_soon(&request.model, now);
        }
        if !may_wait_out(&request, &refusal) {
            return Some(Action::Answer(waiter, Err(refusal)));
        }
        if self.queued >= self.config().queue.capacity {
            return Some(Action::Answer(waiter, Err(Refusal::QueueFull)));
        }
        let queue = &mut self.models.get_mut(&request.model)?.queue;
        // Only a queue's head and tail are looked at, so a new tail behind others changes nothing that is due.
        let overtakes = queue.tail().is_none_or(|(tail, _)| request.position < tail.position);
        self.queued -= queue.len();
        queue.push(request, tokens, waiter);
        self.queued += queue.len();
        if overtakes {
            self.wake_by(now);
        }
        None
    }

    /// What is queued ahead of `request` for the provider's own limits. A model that its own limits hold up does not
    /// hold up the others.
    fn load_ahead_of(&self, request: &AdmissionRequest, now: Instant) -> Load {
        if self.queued == 0 {
            return Load::default();
        }
        let rivals = self.models.iter().filter(|(name, model)| **name == request.model || model.waits_on_provider(now));
        rivals.fold(Load::default(), |ahead, (_, model)| ahead + model.queue.ahead_of(request.position))
    }

    fn grant(&mut self, request: &AdmissionRequest, now: Instant) -> Option<Grant> {
        let detects_hangs = self.detects_hangs();
        let model = self.models.get_mut(&request.model)?;
        self.grants += 1;
        let grant = Grant {
            api: request.api,
            model: request.model.clone(),
            purpose: request.terms.purpose,
            reserved: model.reservation(request),
            tokens: model.reserved_tokens(request),
            counting: model.counting,
            usual_output: model.usual_output,
            issued: now,
            last_activity: model.hangs.last_activity.clone(),
            id: self.grants,
            concurrency: model.control.in_flight + 1,
            counts_for_breaker: request.terms.counts_for_breaker,
            provider_generation: self.control.breaker.admit(),
            model_generation: model.control.breaker.admit(),
        };
        self.control.acquire(&grant);
        model.control.acquire(&grant);
        model.record_request(request, now);
        if detects_hangs {
            model.hangs.on_started(grant.id, request, now);
            let wake_at = model.hangs.wake_at();
            self.wake_by(wake_at);
        }
        Some(grant)
    }

    /// Why a grant would be refused now, if an outage, a drain or a cooldown has come since it was issued.
    pub fn recheck(&self, grant: &Grant, now: Instant) -> Option<Refusal> {
        let model = self.models.get(&grant.model)?;
        (self.control.recheck(grant.provider_generation, now))
            .or_else(|| model.control.recheck(grant.model_generation, now))
    }

    pub fn cooldown_end(&self, model: &str, now: Instant) -> Option<Instant> {
        self.models.get(model)?.control.cooldown.until(now)
    }

    /// Applies a cooldown that another process was given.
    pub fn cool_down(&mut self, model: &Arc<str>, until: Instant, now: Instant) {
        if self.provider.models.takes_unlisted {
            self.add_model(model, now);
        }
        if let Some(model) = self.models.get_mut(model) {
            model.control.cooldown.extend_to(until);
        }
        self.wake_by(now);
    }

    /// The request at `position` no longer waits.
    pub fn leave_queue(&mut self, model: &str, position: QueuePosition, now: Instant) {
        if self.models.get_mut(model).and_then(|model| model.queue.remove(position)).is_some() {
            self.queued -= 1;
            self.wake_by(now);
        }
    }

    /// Does everything that is due.
    pub fn tick(&mut self, now: Instant) -> Vec<Action<W, R>> {
        self.wake_at = None;
        let has_outage = self.models.values().any(|model| model.control.breaker.outage().is_some());
        let ttl = if has_outage { UNLISTED_OUTAGE_TTL } else { UNLISTED_TTL };
        let is_expired = |model: &ModelState<W, R>| model.last_requested.is_some_and(|at| at + ttl <= now);
        self.models.retain(|_, model| !(model.may_be_forgotten() && is_expired(model)));
        // Probes go first, or a long queue would leave them no room within the limits.
        let mut actions = self.check_health(now);
        self.control.breaker.close_if_idle(now);
        for model in self.models.values_mut() {
            model.control.breaker.close_if_idle(now);
            let is_suspended = self.control.is_suspended(now) || model.control.is_suspended(now);
            model.capacity.set_suspended(is_suspended, model.control.in_flight, now);
        }
        actions.extend(std::iter::from_fn(|| self.next_answer(now)));
        self.record_health(now);
        let controls = self.models.values().map(|model| &model.control).chain([&self.control]);
        self.wake_by(controls.filter_map(|control| control.changes_at(now)).min());
        actions
    }

    /// Answers the next waiter that can start, or that has no chance left. None overtakes an older one, so a large
    /// request is not starved.
    fn next_answer(&mut self, now: Instant) -> Option<Action<W, R>> {
        let mut heads: Vec<_> = self.models.values().filter_map(|model| Some((model.queue.head()?, model))).collect();
        heads.sort_by_key(|(request, _)| request.position);
        let mut older_waits_on_provider = false;
        let mut limits_lift_at = Vec::new();
        let mut decided = None;
        for (request, model) in heads {
            let nobody = Load::default();
            match model.refusal(request, &[(&self.control, nobody), (&model.control, nobody)], now) {
                None if older_waits_on_provider => {}
                Some(refusal) if may_wait_out(request, &refusal) => {
                    older_waits_on_provider |= model.waits_on_provider(now);
                    match refusal {
                        Refusal::Cooldown(at) | Refusal::RateLimited(at) => limits_lift_at.push(at),
                        Refusal::Busy => limits_lift_at.extend(model.capacity.grows_at(now)),
                        _ => {}
                    }
                }
                refusal => {
                    decided = Some((request, refusal));
                    break;
                }
            }
        }
        let Some((request, refusal)) = decided.or_else(|| self.displaced(now)) else {
            self.wake_by(limits_lift_at.into_iter().min());
            return None;
        };
        let name = request.model.clone();
        let position = request.position;
        let (request, waiter) = self.models.get_mut(&name)?.queue.remove(position)?;
        self.queued -= 1;
        let answer = match refusal {
            Some(refusal) => Err(refusal),
            None => Ok(self.grant(&request, now)?),
        };
        Some(Action::Answer(waiter, answer))
    }

    /// A last waiter that others have pushed past its time limit. It is refused now, and not when the time has run out.
    fn displaced(&self, now: Instant) -> Option<(&AdmissionRequest, Option<Refusal>)> {
        self.models.values().find_map(|model| {
            let (request, ahead) = model.queue.tail()?;
            let refusal = model.refusal(request, &[(&self.control, ahead), (&model.control, ahead)], now)?;
            (!may_wait_out(request, &refusal)).then_some((request, Some(refusal)))
        })
    }
}

/// Whether `request` queues, and `refusal` can lift while it does.
fn may_wait_out(request: &AdmissionRequest, refusal: &Refusal) -> bool {
    request.terms.queues_until.is_some_and(|until| match refusal {
        Refusal::Down(outage, _) => request.terms.waits_out_outage && outage.is_worth_waiting,
        Refusal::Cooldown(at) | Refusal::RateLimited(at) => *at <= until,
        Refusal::Busy | Refusal::OnTrial | Refusal::Slow | Refusal::NoSuccessYet => true,
        Refusal::Drained | Refusal::QueueFull | Refusal::JobNotRecorded => false,
        Refusal::OverBudget { .. } | Refusal::BudgetReserved | Refusal::BudgetShareSpent | Refusal::Unpriced => false,
    })
}
