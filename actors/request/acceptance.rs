//! Whether a whole reply is one that its caller can use. If not, its attempt has failed.

use std::sync::Arc;

use super::{failover::FailoverLoop, in_flight::InFlight};
use crate::{
    actors::now,
    api::{Reply, ReplyMeta},
    types::{Api, Failure},
    wire::{Accepted, Answer},
};

/// Decodes the reply, unless it is only passed on, and runs the request's checks on it.
pub(super) fn check(failover: &FailoverLoop, attempt: &InFlight, accepted: &mut Accepted) -> Result<(), Failure> {
    let request = &failover.request;
    let options = &failover.context.options;
    let has_answer = request.api != Api::Embeddings && !request.is_compaction && !request.is_background;
    if has_answer && !(options.is_passed_on && options.checks.is_empty()) {
        let answer = Answer::of_reply(request.api, &accepted.body);
        accepted.answer = Some(Arc::new(answer.map_err(|_| Failure::fault("the reply cannot be decoded"))?));
    }
    if options.checks.is_empty() {
        return Ok(());
    }
    let meta = ReplyMeta::new(&attempt.permit.attempt(None, now()), Vec::new(), None, &failover.trace.request);
    let reply = Reply::new(request.api, accepted.body.clone(), accepted.answer.clone(), meta);
    options.checks.iter().try_for_each(|check| check(&reply))
}
