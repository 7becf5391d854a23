//! Calls that run no model: counting tokens, and finding, reading, cancelling or deleting what a provider stores.
//!
//! They take no permit. They cost nothing and count against no limit, and their quick answers would make a hung model
//! look alive.

use std::{rc::Rc, sync::Arc};

use actix::{Context, Handler, Message, ResponseFuture};
use actix_http::{Method, header::HeaderMap};
use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};

use super::{Complete, Router, Shared, call::Home};
use crate::{
    config::Endpoint,
    types::{Api, Error, ErrorKind, Failure, Verdict, one_line},
    upstream::{Client, Destination},
    wire::{self, Object, Stored, StoredTurn, is_our_id},
};

/// One provider, as an errand reaches it.
pub(super) struct Site {
    endpoint: Arc<Endpoint>,
    client: Rc<Client>,
    headers: HeaderMap,
}

/// A provider that can count tokens, with its name for the model.
pub(super) type Counter = (Site, Arc<str>);

impl Site {
    pub fn new(home: &Home, slot: usize, headers: HeaderMap) -> Self {
        Self { endpoint: home.settings.endpoints[slot].clone(), client: home.clients[slot].clone(), headers }
    }

    async fn ask(&self, method: Method, path: String, body: &[Bytes], shared: &Shared) -> Result<Bytes, Failure> {
        self.client.errand(Destination::Path(method, path), &self.headers, body, shared.buffers.share()).await
    }

    fn error(&self, failure: Failure) -> Error {
        let told = format!("{} answered: {}", self.endpoint.name, failure.message());
        match failure.status {
            Some(status @ (400 | 404 | 409 | 422)) => {
                Error::new(ErrorKind::Rejected, told).with_rejection(status, failure.body.clone())
            }
            _ if failure.verdict == Verdict::Throttled => {
                Error::new(ErrorKind::Throttled, told).with_retry_after(failure.hint)
            }
            _ => Error::new(ErrorKind::Unavailable, told),
        }
    }
}

/// Which of `sites` holds `stored`: from memory, or else by asking them all. So a restart, or another gateway's id,
/// only costs a look-up.
pub(super) async fn locate(stored: &Stored, sites: &[Site], shared: &Shared) -> Result<usize, Error> {
    let id = one_line(&stored.id);
    if is_our_id(&stored.id) {
        return Err(not_found(&id));
    }
    if let Some(holder) = shared.pins.get(&stored.id) {
        let elsewhere = || Error::invalid(format!("`{id}` is held by {holder}, which cannot serve this request"));
        return sites.iter().position(|site| site.endpoint.name == holder).ok_or_else(elsewhere);
    }
    if sites.len() == 1 {
        return Ok(0);
    }
    let path = stored
        .path()
        .ok_or_else(|| Error::invalid(format!("`{id}` is not an id that a provider can be asked about")))?;
    let ask = async |(index, site): (usize, &Site)| (index, site.ask(Method::GET, path.clone(), &[], shared).await);
    let (mut answers, mut unasked): (FuturesUnordered<_>, _) =
        (sites.iter().enumerate().map(ask).collect(), Vec::new());
    while let Some((index, answer)) = answers.next().await {
        let name = &sites[index].endpoint.name;
        match answer.map(|body| Object::parse(body).ok().and_then(|found| found.get::<String>("id"))) {
            Ok(Some(found)) if found == stored.id => {
                shared.pins.insert(&found, name.clone());
                return Ok(index);
            }
            Err(failure) if !matches!(failure.status, Some(400 | 404 | 405 | 501)) => {
                unasked.push(format!("{name} could not be asked: {}", failure.message()));
            }
            _ => {}
        }
    }
    Err(match unasked.is_empty() {
        true => not_found(&id),
        false => Error::new(
            ErrorKind::Unavailable,
            format!("no provider that could be asked holds `{id}`, and this gateway has no copy of it"),
        )
        .with_notes(unasked),
    })
}

fn not_found(id: &str) -> Error {
    let message = format!("no provider holds `{id}`, and this gateway has no copy of it");
    let body = wire::to_json(&wire::protocol::error(Api::Responses, &message, "previous_response_not_found", 404));
    Error::new(ErrorKind::Rejected, message).with_rejection(404, Some(body))
}

/// Answers for a response that was translated, and so exists only as our copy.
fn answer_from_copy(id: &str, copy: &StoredTurn, method: &Method, suffix: &str) -> Result<Bytes, Error> {
    if *method == Method::DELETE {
        Ok(wire::to_json(&serde_json::json!({"id": id, "object": "response", "deleted": true})))
    } else if suffix.starts_with("/input_items") {
        Ok([br#"{"object":"list","has_more":false,"data":"#, copy.input(), b"}"].concat().into())
    } else if *method == Method::GET {
        Ok(copy.response().bytes().clone())
    } else {
        Err(Error::invalid("only a response that runs in the background can be cancelled"))
    }
}

/// Reads, cancels or deletes a stored response: at the provider that issued its id, or in our copy if it was
/// translated. The reply is JSON.
#[derive(Clone)]
pub struct StoredResponse {
    id: String,
    method: Method,
    /// What follows the id in the URL.
    suffix: String,
    credential: Bytes,
}

impl Message for StoredResponse {
    type Result = Result<Bytes, Error>;
}

impl StoredResponse {
    pub(crate) fn new(id: impl Into<String>, method: Method, suffix: impl Into<String>) -> Self {
        Self { id: id.into(), method, suffix: suffix.into(), credential: Bytes::new() }
    }

    /// Reads it.
    pub fn retrieve(id: impl Into<String>) -> Self {
        Self::new(id, Method::GET, "")
    }

    /// Stops one that runs in the background.
    pub fn cancel(id: impl Into<String>) -> Self {
        Self::new(id, Method::POST, "/cancel")
    }

    /// Deletes it.
    pub fn delete(id: impl Into<String>) -> Self {
        Self::new(id, Method::DELETE, "")
    }

    /// The credential that its request was made with, if any. Only that can reach our copy.
    pub fn credential(self, credential: impl Into<Bytes>) -> Self {
        Self { credential: credential.into(), ..self }
    }
}

impl std::fmt::Debug for StoredResponse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("StoredResponse").field("id", &self.id).field("method", &self.method).finish_non_exhaustive()
    }
}

impl Handler<StoredResponse> for Router {
    type Result = ResponseFuture<Result<Bytes, Error>>;

    fn handle(
        &mut self,
        StoredResponse { id, method, suffix, credential }: StoredResponse,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let (home, stored) = (self.home.clone(), Stored { collection: Some(Stored::RESPONSES), id });
        Box::pin(async move {
            let path = stored
                .path()
                .ok_or_else(|| Error::invalid(format!("`{}` is not a response's id", one_line(&stored.id))))?;
            let copy = home.shared.conversations.find(&credential, &stored.id).await;
            if method == Method::DELETE {
                home.shared.conversations.remove(&credential, &stored.id).await?;
            }
            if let Some(copy) = copy.filter(|copy| copy.holder().is_none()) {
                return answer_from_copy(&stored.id, &copy, &method, &suffix);
            }
            let sites = (0..home.clients.len()).map(|slot| Site::new(&home, slot, HeaderMap::new()));
            let sites: Vec<_> = sites.filter(|site| site.endpoint.speaks(Api::Responses)).collect();
            let holder = &sites[locate(&stored, &sites, &home.shared).await?];
            holder.ask(method, path + &suffix, &[], &home.shared).await.map_err(|failure| holder.error(failure))
        })
    }
}

/// Asks how many tokens a Messages or Responses request's prompt has. It is made by [`Complete::count_tokens`].
#[derive(Debug)]
pub struct CountTokens(pub(super) Complete);

/// The reply to [`CountTokens`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TokenCount {
    /// The tokens in the prompt.
    pub input_tokens: u64,
    /// No provider of the route could count them, so this is a token for every four bytes.
    pub is_estimate: bool,
}

impl Message for CountTokens {
    type Result = Result<TokenCount, Error>;
}

impl Handler<CountTokens> for Router {
    type Result = ResponseFuture<Result<TokenCount, Error>>;

    fn handle(&mut self, CountTokens(message): CountTokens, _: &mut Context<Self>) -> Self::Result {
        let counters = super::contained(|| self.token_counters(message)).unwrap_or_else(|| Err(Error::internal()));
        let shared = self.home.shared.clone();
        Box::pin(async move {
            let (request, counters) = counters?;
            let path = if request.api == Api::Responses { "/responses/input_tokens" } else { "/messages/count_tokens" };
            for (site, model) in counters {
                let body = request.object.edited(&[("model", Some(wire::to_json(&model)))]);
                match site.ask(Method::POST, path.into(), &body, &shared).await {
                    Ok(reply) => {
                        if let Some(input_tokens) =
                            Object::parse(reply).ok().and_then(|reply| reply.get("input_tokens"))
                        {
                            return Ok(TokenCount { input_tokens, is_estimate: false });
                        }
                    }
                    Err(_) => {}
                }
            }
            Ok(TokenCount { input_tokens: request.input_tokens, is_estimate: true })
        })
    }
}
