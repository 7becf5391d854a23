//! Getting a permit: from the Provider and then, if limits are shared, from the cluster.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::sync::oneshot;

use super::failover::FailoverLoop;
use crate::{
    actors::{
        messages::{Admit, ClusterUpdate, Progress, Waiter},
        now,
        provider::{Permit, ProviderHandle},
        shared::Shared,
    },
    cluster::QuotaRequest,
    policy::{AdmissionRequest, QueuePosition, Refusal, Terms},
    types::{Priority, Usd},
};

/// A permit that has waited longer than this for the cluster is checked again, since an outage may have begun.
const PERMIT_TTL: Duration = Duration::from_millis(50);

/// `None` if the Provider has stopped.
pub(super) type Admission = Option<Result<Box<Permit>, Refusal>>;

/// A request for a permit that has not been answered. Dropping it leaves the Provider's queue.
pub(super) struct PendingAdmission {
    pub candidate: usize,
    terms: Terms,
    stage: Stage,
    queued: Option<(Arc<ProviderHandle>, Arc<str>, QueuePosition)>,
}

enum Stage {
    Provider(oneshot::Receiver<Result<Box<Permit>, Refusal>>),
    Cluster(LocalBoxFuture<'static, Result<Box<Permit>, Refusal>>),
}

impl PendingAdmission {
    /// The request has `committed` some money to other attempts.
    pub fn ask_provider(failover: &FailoverLoop, candidate: usize, terms: Terms, committed: Usd) -> Self {
        let FailoverLoop { context, request, plan, .. } = failover;
        let target = context.target(&plan.candidates()[candidate]);
        let admission = AdmissionRequest {
            api: target.settings().api_for(request.api).unwrap_or_default(),
            model: target.model_for(&request.model).clone(),
            is_stream: request.is_stream,
            position: QueuePosition::new(context.options.priority, terms.purpose, context.serial),
            input_tokens: request.input_tokens,
            output_cap: request.output_cap.map(|cap| cap.min(target.rules.max_output_tokens.unwrap_or(cap))),
            terms,
        };
        let queued = terms.queues_until.map(|_| (target.provider.clone(), admission.model.clone(), admission.position));
        let (reply, answer) = oneshot::channel();
        target.provider.tell(Admit(admission, Waiter { reply, committed, has_cap: request.output_cap.is_some() }));
        Self { candidate, terms, stage: Stage::Provider(answer), queued }
    }

    /// Whether the cluster still has to agree to the Provider's `permit`.
    pub fn needs_cluster(&self, failover: &FailoverLoop, permit: &Permit) -> bool {
        let has_quota = failover.context.shared().cluster.has_quota(self.provider_index(failover), &permit.grant.model);
        matches!(self.stage, Stage::Provider(_)) && (has_quota || job_with_side_effects(failover).is_some())
    }

    pub fn ask_cluster(mut self, failover: &FailoverLoop, permit: Box<Permit>) -> Self {
        let quota = QuotaRequest {
            provider: self.provider_index(failover),
            model: permit.grant.model.clone(),
            tokens: permit.grant.tokens,
            committed: permit.charge.committed_today,
            waits_until: self.terms.quota_waits_until,
            is_background: failover.context.options.priority == Priority::Background,
        };
        let shared = failover.context.router.shared.clone();
        self.stage =
            Stage::Cluster(reserve(permit, quota, job_with_side_effects(failover).cloned(), shared).boxed_local());
        self
    }

    fn provider_index(&self, failover: &FailoverLoop) -> usize {
        failover.context.target(&failover.plan.candidates()[self.candidate]).provider_index
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Admission> {
        let admission = ready!(match &mut self.stage {
            Stage::Provider(answer) => answer.poll_unpin(cx).map(Result::ok),
            Stage::Cluster(reserving) => reserving.poll_unpin(cx).map(Some),
        });
        self.queued = None;
        Poll::Ready(admission)
    }
}

impl Drop for PendingAdmission {
    fn drop(&mut self) {
        if let Some((provider, model, position)) = self.queued.take() {
            provider.tell(Progress::LeftQueue(model, position));
        }
    }
}

fn job_with_side_effects(failover: &FailoverLoop) -> Option<&String> {
    failover.context.options.job.as_ref().filter(|_| failover.request.has_side_effects())
}

/// Reserves shared capacity, and waits for it. A `job` is marked as sent last, so that a crash during the wait does
/// not leave its outcome unknown.
async fn reserve(
    mut permit: Box<Permit>,
    quota: QuotaRequest,
    job: Option<String>,
    shared: Arc<Shared>,
) -> Result<Box<Permit>, Refusal> {
    let asked_at = now();
    let lease = shared.cluster.reserve(quota).await;
    if let Err(Refusal::OverBudget { kind, .. }) = lease {
        permit.provider.tell(ClusterUpdate::BudgetSpent(kind));
    }
    permit.lease = lease?;
    if now() >= asked_at + PERMIT_TTL
        && let Some(refusal) = permit.recheck().await
    {
        return Err(refusal);
    }
    match job {
        Some(id) if !shared.cluster.mark_job_sent(&id).await => Err(Refusal::JobNotRecorded),
        _ => Ok(permit),
    }
}
