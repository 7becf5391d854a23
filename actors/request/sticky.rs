//! Sticky routing, for a request that names a stored response or file. With our own copy of it, any provider can serve
//! the request. Without one, it has to go to the provider that holds it.

use std::sync::Arc;

use actix_http::{Method, header::HeaderMap};
use futures_util::{StreamExt, stream::FuturesUnordered};

use super::{RequestContext, failover::FailoverLoop, in_flight::InFlight};
use crate::{
    actors::router::RouterContext,
    clock::timeout_at,
    types::{Api, Error, ErrorKind, one_line},
    upstream::Destination,
    wire::{self, History, Object, Stored, is_our_id},
};

/// Remembers which provider issued a response's id.
pub(super) fn record_holder(context: &RequestContext, id: Option<String>, attempt: &InFlight) {
    if let Some(id) = id {
        context.shared().holders.insert(&id, attempt.permit.provider.settings().name.clone());
    }
}

/// Gives the request our copy of what it names, and keeps it to the holder of anything that we have no copy of.
pub(super) async fn resolve(failover: &mut FailoverLoop) -> Result<(), Error> {
    let mut stored = failover.request.stored.as_deref().cloned();
    if let Some(links) = &failover.request.links {
        match failover.context.shared().conversations.history(&failover.context.options.credential, links).await {
            Some(history) => attach(history, failover),
            None => stored = links.previous.clone().map(Stored::response),
        }
    }
    if let Some(stored) = stored {
        keep_to_holder(&stored, failover).await?;
        Arc::make_mut(&mut failover.request).stored = Some(stored.into());
    }
    Ok(())
}

fn attach(history: History, failover: &mut FailoverLoop) {
    let FailoverLoop { context, request, plan, .. } = failover;
    let mut issuers = plan.candidates().iter().map(|candidate| context.target(candidate).settings().issuer);
    if let Some(holder) = issuers.position(|issuer| Some(issuer) == history.holder) {
        plan.prefer(holder);
    }
    let request = Arc::make_mut(request);
    request.set_history(history);
    request.trust_as_read_only(&context.config().retry.read_only_tools);
    plan.has_side_effects = request.has_side_effects();
}

async fn keep_to_holder(stored: &Stored, failover: &mut FailoverLoop) -> Result<(), Error> {
    let FailoverLoop { context, request, plan, .. } = &*failover;
    let target = |candidate: usize| context.target(&plan.candidates()[candidate]);
    let able: Vec<_> = (0..plan.candidates().len()).filter(|one| target(*one).settings().speaks(request.api)).collect();
    let providers: Vec<_> = able.iter().map(|one| target(*one).provider_index).collect();
    let headers = context.options.headers_for(request.api);
    let locating = locate(&context.router, stored, &providers, &headers);
    let holder = match timeout_at(plan.deadline(), locating).await {
        None => return Err(failover.give_up(ErrorKind::Deadline)),
        Some(Ok(found)) => able[found],
        Some(Err(error)) if stored.collection == Some(Stored::RESPONSES) => return Err(error),
        // It may only look like a file's id, or the key may not read files. A provider that lacks it will say so.
        Some(Err(_)) if stored.collection == Some("files") => return Ok(()),
        // With no way to ask, the same provider is chosen every time, whatever its health.
        Some(Err(_)) => {
            let rank = |one: &usize| (target(*one).rules.priority, target(*one).provider_index);
            able.into_iter().min_by_key(rank).unwrap_or_default()
        }
    };
    failover.plan.keep_only(holder);
    failover.trace.on_candidates(failover.plan.candidates());
    Ok(())
}

/// The position in `providers` of the one that holds `stored`: from memory, or else by asking them all. A restart, or
/// an id from another gateway, thus costs only a look-up.
pub(in crate::actors) async fn locate(
    router: &RouterContext,
    stored: &Stored,
    providers: &[usize],
    headers: &HeaderMap,
) -> Result<usize, Error> {
    let id = one_line(&stored.id);
    let name = |position: usize| &router.table.settings.providers[providers[position]].name;
    if is_our_id(&stored.id) {
        return Err(not_found(&id));
    }
    if let Some(holder) = router.shared.holders.get(&stored.id) {
        let elsewhere = || Error::invalid(format!("`{id}` is held by {holder}, which cannot serve this request"));
        return (0..providers.len()).find(|position| *name(*position) == holder).ok_or_else(elsewhere);
    }
    if providers.len() == 1 {
        return Ok(0);
    }
    let path =
        stored.path().ok_or_else(|| Error::invalid(format!("`{id}` is not an id that a provider can look up")))?;
    let ask = async |position: usize| {
        let to = Destination::Path(Method::GET, path.clone());
        (position, router.pass_through(providers[position], to, headers, &[]).await)
    };
    let mut answers: FuturesUnordered<_> = (0..providers.len()).map(ask).collect();
    let mut unreachable = Vec::new();
    while let Some((position, answer)) = answers.next().await {
        match answer.map(|body| Object::parse(body).ok().and_then(|found| found.get::<String>("id"))) {
            Ok(Some(found)) if found == stored.id => {
                router.shared.holders.insert(&found, name(position).clone());
                return Ok(position);
            }
            Err(failure) if !matches!(failure.status, Some(400 | 404 | 405 | 501)) => {
                unreachable.push(format!("{} could not be asked: {}", name(position), failure.message()));
            }
            _ => {}
        }
    }
    if unreachable.is_empty() {
        return Err(not_found(&id));
    }
    let message = format!("no provider that could be asked holds `{id}`, and this gateway has no copy of it");
    Err(Error::new(ErrorKind::Unavailable, message).with_notes(unreachable))
}

fn not_found(id: &str) -> Error {
    let message = format!("no provider holds `{id}`, and this gateway has no copy of it");
    let body = wire::to_json(&wire::protocol::error(Api::Responses, &message, "previous_response_not_found", 404));
    Error::new(ErrorKind::Rejected, message).with_rejection(404, Some(body))
}
