//! What a provider keeps for each of its models.

use std::time::{Duration, Instant};

use super::{
    Counting, Tokens, UsualOutput, adaptive_limit::AdaptiveLimit, admission_control::AdmissionControl,
    hangs::HangDetector, limiter::Load, queue::Queue,
};
use crate::{
    policy::{AdmissionRequest, Need, Refusal},
    types::{Api, Health, Usage},
};

#[derive(Debug)]
pub(super) struct ModelState<W, R> {
    pub control: AdmissionControl,
    pub capacity: AdaptiveLimit,
    pub queue: Queue<W>,
    pub hangs: HangDetector<R>,
    /// The settings name it. Any other is only a name that a caller sent.
    pub is_listed: bool,
    pub last_requested: Option<Instant>,
    /// When a request or a probe last succeeded.
    pub last_success: Option<Instant>,
    /// When it was added or last probed.
    pub last_checked: Instant,
    /// Requests in a row that it rejected and another provider accepted.
    pub overruled: u32,
    pub probes_in_flight: u32,
    /// The grant of the last probe that `standby_interval` called for.
    pub standby_check: Option<u64>,
    /// When to probe it, because a ping or an earlier probe failed.
    pub probe_due_at: Option<Instant>,
    /// The endpoints at which it has been requested, the next one to probe first.
    apis: Vec<Api>,
    /// Whether it gives embeddings and not answers, once a success has shown which.
    embeds: Option<bool>,
    pub usual_output: UsualOutput,
    pub counting: Counting,
}

impl<W, R> ModelState<W, R> {
    pub fn new(control: AdmissionControl, counting: Counting, now: Instant) -> Self {
        Self {
            control,
            capacity: AdaptiveLimit::default(),
            queue: Queue::new(),
            hangs: HangDetector::new(now),
            is_listed: false,
            last_requested: None,
            last_success: None,
            last_checked: now,
            overruled: 0,
            probes_in_flight: 0,
            standby_check: None,
            probe_due_at: None,
            apis: Vec::new(),
            embeds: None,
            usual_output: UsualOutput::default(),
            counting,
        }
    }

    pub fn reservation(&self, request: &AdmissionRequest) -> Usage {
        Usage::new(request.input_tokens, request.output_cap.unwrap_or(self.usual_output.tokens))
    }

    pub fn reserved_tokens(&self, request: &AdmissionRequest) -> Tokens {
        self.counting.reserved(&self.reservation(request), self.usual_output.tokens)
    }

    pub fn record_request(&mut self, request: &AdmissionRequest, now: Instant) {
        self.last_requested = Some(now);
        if !self.apis.contains(&request.api) {
            self.apis.push(request.api);
        }
    }

    pub fn record_success(&mut self, api: Api, now: Instant) {
        self.last_success = Some(now);
        self.overruled = 0;
        self.embeds = Some(api == Api::Embeddings);
    }

    /// Whether the model is meant for requests to `api`; `None` while that is unknown.
    pub fn is_for(&self, api: Api) -> Option<bool> {
        let is_presumed = api != Api::Embeddings && self.last_requested.is_some();
        self.embeds.map(|embeds| embeds == (api == Api::Embeddings)).or(is_presumed.then_some(true))
    }

    /// Sends the next probe to this endpoint.
    pub fn probe_first(&mut self, api: Api) {
        self.apis.sort_by_key(|known| *known != api);
    }

    /// Endpoints take turns, so that one request to the wrong endpoint cannot keep a model out for good.
    pub fn next_api_to_probe(&mut self) -> Api {
        let api = self.apis.first().copied().unwrap_or_default();
        self.apis.sort_by_key(|known| *known == api);
        api
    }

    /// When to probe it, if it has no success for `interval`.
    pub fn standby_probe_at(&self, interval: Option<Duration>) -> Option<Instant> {
        let since = self.last_success.map_or(self.last_checked, |success| success.max(self.last_checked));
        interval.filter(|_| self.is_listed).map(|interval| since + interval)
    }

    pub fn may_be_forgotten(&self) -> bool {
        !self.is_listed && self.control.in_flight == 0 && self.queue.len() == 0
    }

    /// Why `request` cannot start now, if it cannot. Each control comes with the load that is queued ahead there,
    /// and the model's own comes last.
    pub fn refusal(
        &self,
        request: &AdmissionRequest,
        controls: &[(&AdmissionControl, Load)],
        now: Instant,
    ) -> Option<Refusal> {
        let unavailable = controls.iter().filter_map(|(control, _)| control.availability_refusal(request.terms.need));
        if let Some(refusal) = unavailable.min_by_key(|refusal| *refusal == Refusal::OnTrial) {
            return Some(refusal);
        }
        if request.terms.needs_success_after.is_some_and(|failed_at| self.last_success < Some(failed_at)) {
            return Some(Refusal::NoSuccessYet);
        }
        if self.hangs.steers_away(&request.terms, now) {
            return Some(Refusal::Slow);
        }
        let tokens = self.reserved_tokens(request);
        let start = controls.iter().map(|(control, ahead)| control.start_at(*ahead, tokens, now)).max()?;
        if controls.iter().any(|(control, _)| control.cooldown.until(now).is_some()) {
            Some(Refusal::Cooldown(start))
        } else if start > now {
            Some(Refusal::RateLimited(start))
        } else {
            let is_full = controls.iter().any(|(control, ahead)| control.is_full(*ahead));
            let is_at_capacity = controls.last().is_some_and(|(_, ahead)| self.is_at_capacity(request, *ahead, now));
            (is_full || is_at_capacity).then_some(Refusal::Busy)
        }
    }

    /// Whether the model's learned capacity has no room for `request`, after `ahead` has gone first.
    fn is_at_capacity(&self, request: &AdmissionRequest, ahead: Load, now: Instant) -> bool {
        // At a stalled model the capacity is taken by attempts that hang.
        request.terms.need != Need::Bypass && self.capacity.is_full(self.control.in_flight + ahead.calls, now)
    }

    /// Whether only the provider's own limits can be holding up this model's first waiter.
    pub fn waits_on_provider(&self, now: Instant) -> bool {
        self.queue.head().is_some_and(|head| self.refusal(head, &[(&self.control, Load::default())], now).is_none())
    }

    pub fn health(&self, now: Instant) -> Health {
        let by_speed = if self.hangs.slowness().is_some() { Health::Degraded } else { Health::Healthy };
        self.control.health(now).max(by_speed)
    }

    pub fn reason(&self, now: Instant) -> Option<String> {
        let slowness = self.hangs.slowness().filter(|_| self.control.health(now) != Health::Unavailable);
        slowness.map(String::from).or_else(|| self.control.reason(now))
    }
}
