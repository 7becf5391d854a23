//! The right to make one attempt. However the attempt ends, its Provider is told, so no slot, trial or money can leak.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::ProviderHandle;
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
    store::Tariff,
    types::{Api, Attempt, Cost, Delivery, Failure, Usage, Usd, Verdict},
    upstream::{FirstResponse, ResponseMeta, UpstreamStream},
    wire::Billing,
};

pub(in crate::actors) struct Permit {
    pub provider: Arc<ProviderHandle>,
    pub grant: Grant,
    /// The money set aside for it; zero without a budget.
    pub reserved: Usd,
    /// What this process had spent and reserved at the provider today, with this; `None` without a budget.
    pub committed_today: Option<Usd>,
    /// Its share of the limits in Redis.
    pub lease: Option<QuotaLease>,
    /// The time for each token, of a stream that was too short to report that while it ran.
    pub pace: Option<Duration>,
    tariff: Tariff,
    response: ResponseMeta,
    /// The usage that the provider has reported so far.
    billing: Option<Billing>,
    /// For when it reports none.
    estimated_output: u64,
    sent_at: Option<Instant>,
    is_streaming: bool,
    is_returned: bool,
}

impl Permit {
    pub(super) fn new(provider: Arc<ProviderHandle>, grant: Grant, tariff: Tariff) -> Box<Self> {
        Box::new(Self {
            provider,
            grant,
            reserved: Usd::ZERO,
            committed_today: None,
            lease: None,
            pace: None,
            tariff,
            response: ResponseMeta::default(),
            billing: None,
            estimated_output: 0,
            sent_at: None,
            is_streaming: false,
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
                self.billing = reply.billing;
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
        if self.is_streaming {
            return self.grant.last_activity.record(now);
        }
        self.is_streaming = true;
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

    fn duration(&self, now: Instant) -> Option<Duration> {
        self.sent_at.map(|sent_at| now - sent_at)
    }

    /// The record of the attempt, if it ended now.
    pub fn attempt(&self, failure: Option<&Failure>, now: Instant) -> Attempt {
        let (usage, cost) = self.charge(failure);
        let left_out = failure.map(|failure| &failure.left_out).filter(|names| !names.is_empty());
        let request_id = failure.and_then(|failure| failure.request_id.as_ref());
        Attempt {
            provider: self.provider.settings().name.clone(),
            model: self.grant.model.clone(),
            purpose: self.grant.purpose,
            verdict: failure.map_or(Verdict::Success, |failure| failure.verdict),
            status: failure.map_or(Some(200), |failure| failure.status),
            message: failure.map(Failure::message),
            duration: self.duration(now).unwrap_or_default(),
            race: None,
            usage,
            cost,
            left_out: left_out.unwrap_or(&self.response.left_out).clone(),
            request_id: request_id.or(self.response.request_id.as_ref()).cloned(),
        }
    }

    fn charge(&self, failure: Option<&Failure>) -> (Usage, Cost) {
        if let Some(Billing { usage, cost, is_early: false }) = self.billing {
            return (usage, cost.or_else(|| self.tariff.price(&usage)).map_or(Cost::Unpriced, Cost::Exact));
        }
        // Providers do not charge for a request that they answer with an error, or that never reached them.
        let is_free = |failure: &Failure| failure.status.is_some() || failure.delivery == Delivery::Unsent;
        if !self.is_streaming && failure.is_some_and(is_free) {
            return (Usage::default(), Cost::FREE);
        }
        let prompt = self.billing.map_or(Usage::new(self.grant.reserved.input_tokens, 0), |early| early.usage);
        let usage = Usage { output_tokens: self.estimated_output, ..prompt };
        (usage, self.tariff.price(&usage).map_or(Cost::Unpriced, Cost::Estimated))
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
            answered_after: self.duration(now).filter(|_| failure.is_none() && !self.is_streaming),
            pace: self.pace,
            cooldown: self.response.cooldown,
            at: now,
        };
        if let Some(lease) = self.lease.take() {
            lease.settle(report.used_tokens());
        }
        let sent = self.sent_at.map(|_| attempt.clone());
        self.provider.tell(Outcome { grant: self.grant.clone(), reserved: self.reserved, report, attempt: sent });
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
