//! The right to make one attempt. However the attempt ends, its Provider is told, so no slot, trial or money can leak.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{ProviderHandle, charge::Charge};
use crate::{
    actors::{
        messages::{Outcome, Progress},
        now,
    },
    cluster::QuotaLease,
    policy::{
        Grant, RaceReason, Refusal,
        provider::{FirstContent, RaceResult, Report},
    },
    types::{Api, Attempt, Cost, Delivery, Failure, Purpose, RequestInfo, Totals, Usage, Verdict},
    upstream::{FirstResponse, ResponseMeta, UpstreamStream},
    wire::Billing,
};

pub(in crate::actors) struct Permit {
    pub provider: Arc<ProviderHandle>,
    pub grant: Grant,
    pub charge: Charge,
    /// Its share of the limits in Redis.
    pub lease: Option<QuotaLease>,
    /// The time for each token, of a stream that was too short to report that while it ran.
    pub pace: Option<Duration>,
    /// `None` for a probe.
    pub request: Option<Arc<RequestInfo>>,
    response: ResponseMeta,
    /// The usage that the provider has reported so far.
    billing: Option<Billing>,
    /// For when it reports none.
    estimated_output: u64,
    sent_at: Option<Instant>,
    first_content_at: Option<Instant>,
    /// Its cost is not known until a background response has ended.
    is_deferred: bool,
    is_returned: bool,
}

impl Permit {
    pub(super) fn new(provider: Arc<ProviderHandle>, grant: Grant, charge: Charge) -> Box<Self> {
        Box::new(Self {
            provider,
            grant,
            charge,
            lease: None,
            pace: None,
            request: None,
            response: ResponseMeta::default(),
            billing: None,
            estimated_output: 0,
            sent_at: None,
            first_content_at: None,
            is_deferred: false,
            is_returned: false,
        })
    }

    /// The attempt is being sent. Until then the permit is returned unused.
    pub fn on_sent(&mut self, now: Instant) {
        self.sent_at = Some(now);
    }

    pub fn on_response(&mut self, response: &FirstResponse) {
        match response {
            FirstResponse::Plain(reply, meta) => {
                self.response = meta.clone();
                self.billing = reply.billing.as_deref().copied();
                self.estimated_output = if self.grant.api == Api::Embeddings { 0 } else { reply.body.len() as u64 / 4 };
            }
            FirstResponse::Stream(stream) => {
                self.response = stream.meta.clone();
                self.record_usage(stream);
            }
        }
    }

    /// Records what a stream has used so far, in case it ends abruptly.
    pub fn record_usage(&mut self, stream: &UpstreamStream) {
        self.billing = stream.reader.billing;
        self.estimated_output = stream.reader.estimated_output_tokens();
    }

    /// A stream has brought new content. Only the first is a message to the Provider.
    pub fn on_content(&mut self, now: Instant) {
        if self.is_streaming() {
            return self.grant.last_activity.record(now);
        }
        self.first_content_at = Some(now);
        let first = FirstContent { at: now, cooldown: self.response.cooldown.take() };
        self.provider.tell(Progress::FirstContent(self.grant.clone(), first));
        self.grant.end_trial();
    }

    pub fn report_pace(&self, per_token: Duration) {
        self.provider.tell(Progress::Pace(self.grant.clone(), per_token));
    }

    /// Ends when the Provider says that this attempt should be raced.
    pub fn watch(&self) -> oneshot::Receiver<RacePermit> {
        let (watcher, overdue) = oneshot::channel();
        self.provider.tell(Progress::Watch(self.grant.clone(), watcher));
        overdue
    }

    /// The Provider's refusal, if it would no longer issue this permit.
    pub async fn recheck(&self) -> Option<Refusal> {
        let (reply, refusal) = oneshot::channel();
        self.provider.tell(Progress::Recheck(self.grant.clone(), reply));
        refusal.await.ok()
    }

    fn is_streaming(&self) -> bool {
        self.first_content_at.is_some()
    }

    fn duration(&self, now: Instant) -> Option<Duration> {
        self.sent_at.map(|sent_at| now - sent_at)
    }

    /// The record of the attempt, if it ended now.
    pub fn attempt(&self, failure: Option<&Failure>, now: Instant) -> Attempt {
        let (usage, cost) = self.usage_and_cost(failure, now);
        let left_out = failure.map(|failure| &failure.left_out).filter(|names| !names.is_empty());
        let request_id = failure.and_then(|failure| failure.request_id.as_ref());
        Attempt {
            id: 0,
            provider: self.provider.settings().name.clone(),
            model: self.grant.model.clone(),
            purpose: self.grant.purpose,
            verdict: failure.map_or(Verdict::Success, |failure| failure.verdict),
            status: failure.map_or(Some(200), |failure| failure.status),
            message: failure.map(Failure::message),
            own_words: failure.map_or(0, |failure| failure.what.len()),
            duration: self.duration(now).unwrap_or_default(),
            race: None,
            usage,
            cost,
            left_out: left_out.unwrap_or(&self.response.left_out).clone(),
            request_id: request_id.or(self.response.request_id.as_ref()).cloned(),
            request: self.request.clone(),
        }
    }

    fn usage_and_cost(&self, failure: Option<&Failure>, now: Instant) -> (Usage, Cost) {
        if let Some(billing) = self.billing.filter(|billing| !billing.is_early) {
            return price(&self.charge, &billing);
        }
        // Providers do not charge for a request that they answer with an error, or that never reached them.
        let is_free = |failure: &Failure| {
            failure.status.is_some() || matches!(failure.delivery, Delivery::Unsent | Delivery::Rejected)
        };
        if !self.is_streaming() && failure.is_some_and(is_free) {
            return (Usage::default(), Cost::FREE);
        }
        let unseen = match failure {
            _ if self.is_deferred => self.output_limit(),
            Some(_) => self.unseen_output(now),
            None => 0,
        };
        let early = self.billing.unwrap_or(Billing::of(Usage::new(self.grant.reserved.input_tokens, 0)));
        let usage = Usage { output_tokens: self.estimated_output + unseen, ..early.usage };
        (usage, self.charge.tariff.price_with(&usage, &early.surcharges).map_or(Cost::Unpriced, Cost::Estimated))
    }

    /// The output that has been reserved.
    fn output_limit(&self) -> u64 {
        self.charge.output_cap.unwrap_or(self.grant.reserved.output_tokens)
    }

    /// What the model may have written, and will bill, in the time in which it sent nothing.
    fn unseen_output(&self, now: Instant) -> u64 {
        let silence = self.duration(self.first_content_at.unwrap_or(now)).unwrap_or_default();
        self.grant.usual_output.written_in(silence).min(self.output_limit().saturating_sub(self.estimated_output))
    }

    /// Takes over the reservation of a response that goes on in the background; `None` if it has already been billed.
    pub fn defer_charge(&mut self) -> Option<DeferredCharge> {
        if self.billing.is_some_and(|billing| billing.usage.output_tokens > 0) {
            return None;
        }
        self.billing = None;
        self.estimated_output = 0;
        self.is_deferred = true;
        let charge = self.charge.clone();
        self.charge.reserved = Default::default();
        Some(DeferredCharge {
            provider: self.provider.clone(),
            model: self.grant.model.clone(),
            purpose: self.grant.purpose,
            charge,
            estimate: self.usage_and_cost(None, now()),
        })
    }

    /// Returns the permit. The attempt was a success, unless there is a `failure`.
    pub fn finish(&mut self, failure: Option<&Failure>, now: Instant) -> Attempt {
        let attempt = self.attempt(failure, now);
        if std::mem::replace(&mut self.is_returned, true) {
            return attempt;
        }
        let report = Report {
            failure: failure.cloned(),
            usage: attempt.usage,
            duration: self.duration(now),
            answered_after: self.duration(now).filter(|_| failure.is_none() && !self.is_streaming()),
            pace: self.pace,
            cooldown: self.response.cooldown,
            at: now,
        };
        if let Some(lease) = self.lease.take() {
            lease.settle(report.used_tokens(&self.grant));
        }
        let sent = self.sent_at.map(|_| attempt.clone());
        let totals = sent
            .as_ref()
            .filter(|_| !self.is_deferred)
            .map(|sent| Totals::of_call(sent.usage, sent.cost, sent.duration));
        let settlement = self.charge.settle(self.provider.settings(), &self.grant.model, self.grant.purpose, totals);
        self.provider.tell(Outcome { grant: self.grant.clone(), settlement, report, attempt: sent });
        attempt
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if !self.is_returned {
            let delivery = if self.sent_at.is_some() { Delivery::Sent } else { Delivery::Unsent };
            self.finish(Some(&Failure::new(Verdict::Abandoned, delivery, "the caller left")), now());
        }
    }
}

/// What the provider has billed.
fn price(charge: &Charge, billing: &Billing) -> (Usage, Cost) {
    let mut usage = billing.usage;
    usage += billing.side_usage;
    let cost = billing.cost.or_else(|| charge.tariff.price_with(&usage, &billing.surcharges));
    (usage, cost.map_or(Cost::Unpriced, Cost::Exact))
}

/// The charge of a background response. If its usage never becomes known, its reservation is booked.
pub(in crate::actors) struct DeferredCharge {
    provider: Arc<ProviderHandle>,
    model: Arc<str>,
    purpose: Purpose,
    charge: Charge,
    estimate: (Usage, Cost),
}

impl DeferredCharge {
    pub fn settle(mut self, billing: Option<Billing>) {
        let (usage, cost) = billing.map_or(self.estimate, |billing| price(&self.charge, &billing));
        let totals = Totals::of_call(usage, cost, Duration::ZERO);
        let settlement = self.charge.settle(self.provider.settings(), &self.model, self.purpose, Some(totals));
        self.provider.tell(Progress::Settled(settlement));
    }
}

/// One of the races that a model's attempts may run at once. It is returned when dropped.
pub(in crate::actors) struct RacePermit {
    pub(super) provider: Arc<ProviderHandle>,
    pub(super) model: Arc<str>,
    pub reason: RaceReason,
    pub result: RaceResult,
}

impl Drop for RacePermit {
    fn drop(&mut self) {
        self.provider.tell(Progress::RaceEnded { model: self.model.clone(), reason: self.reason, result: self.result });
    }
}
