//! The words of the error that a request ends in, with the reason for each provider that was not tried.

use super::failover::FailoverLoop;
use crate::{
    actors::{now, router::Target},
    types::{Error, ErrorKind, one_line},
};

pub(super) fn explain(kind: ErrorKind, failover: &FailoverLoop) -> Error {
    let route = one_line(&failover.request.model);
    let rejection = failover.plan.rejection().filter(|_| kind == ErrorKind::Rejected);
    let headline = match kind {
        ErrorKind::OutcomeUnknown => {
            return Error::new(
                kind,
                "the request has side effects and failed after it was sent, so it was not retried",
            );
        }
        ErrorKind::Rejected if rejection.is_some() => "the request was rejected".into(),
        ErrorKind::Rejected => format!("no provider of `{route}` can serve this request"),
        ErrorKind::Deadline => format!("the deadline passed before any provider of `{route}` answered"),
        ErrorKind::Throttled => format!("every provider of `{route}` is at a limit"),
        ErrorKind::OverBudget => format!("the budgets leave no room for this request to `{route}`"),
        _ => format!("no provider of `{route}` could answer"),
    };
    let error = Error::new(kind, headline).with_notes(notes(failover));
    let Some((id, failure)) = rejection else { return error };
    let origin = failover.trace.attempts.iter().position(|attempt| attempt.id == *id);
    error.with_rejection(failure.status.unwrap_or(400), failure.body.clone()).rejected_by(origin)
}

/// One sentence for each provider that refused the request or was ruled out.
fn notes(failover: &FailoverLoop) -> Vec<String> {
    let candidates = failover.plan.candidates();
    let mut notes = Vec::new();
    for candidate in candidates {
        if let Some(refusal) = candidate.refusal() {
            notes.push(format!("{} {}", failover.context.target(candidate).settings().name, refusal.explain(now())));
        }
    }
    for (index, target) in failover.context.route.targets.iter().enumerate() {
        if candidates.iter().all(|candidate| candidate.target != index) {
            notes.push(format!("{} {}", target.settings().name, why_ruled_out(target, failover)));
        }
    }
    notes
}

fn why_ruled_out(target: &Target, failover: &FailoverLoop) -> String {
    let request = &failover.request;
    if !failover.context.options.allows(&target.settings().name) {
        "is not among the providers that the request allows".into()
    } else if target.settings().api_for(request.api).is_none() {
        format!("has no endpoint `{}`", request.api.path())
    } else if let Some(stored) = &request.stored {
        format!("does not hold `{}`, and this gateway has no copy of it", one_line(&stored.id))
    } else {
        "has another embedding model".into()
    }
}
