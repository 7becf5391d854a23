//! Requests that run no model: counting tokens, and reading, cancelling or deleting a stored response.
//!
//! They take no permit. They cost nothing and count against no limit, and their quick answers would make a hung model
//! look alive.

use actix::{Context, Handler, ResponseFuture};
use actix_http::{Method, header::HeaderMap};
use bytes::Bytes;

use super::{Router, RouterContext};
use crate::{
    actors::{catch_panic, request::locate},
    api::{Complete, CountTokens, Options, ReplyForm, StoredResponse, TokenCount},
    blocking,
    config::Envelope,
    types::{Api, Error, ErrorKind, Failure, Health, Verdict, one_line},
    upstream::Destination,
    wire::{self, Object, Request, Stored, StoredTurn},
};

impl RouterContext {
    /// Sends a request that runs no model to the provider with this index.
    pub async fn pass_through(
        &self,
        provider: usize,
        to: Destination,
        headers: &HeaderMap,
        body: &[Bytes],
    ) -> Result<Bytes, Failure> {
        self.clients[provider].pass_through(to, headers, body, self.shared.memory.permit()).await
    }

    async fn stored_response(&self, message: StoredResponse) -> Result<Bytes, Error> {
        let StoredResponse { id, method, suffix, credential } = message;
        let stored = Stored::response(id);
        let path = stored
            .path()
            .ok_or_else(|| Error::invalid(format!("`{}` is not a response's id", one_line(&stored.id))))?;
        let copy = self.shared.conversations.find(&credential, &stored.id).await;
        if method == Method::DELETE {
            self.shared.conversations.remove(&credential, &stored.id).await?;
        }
        if let Some(copy) = copy.filter(|copy| copy.holder().is_none()) {
            return answer_from_copy(&stored.id, &copy, &method, &suffix);
        }
        let providers = &self.table.settings.providers;
        let able: Vec<_> = (0..providers.len()).filter(|index| providers[*index].speaks(Api::Responses)).collect();
        let holder = able[locate(self, &stored, &able, &HeaderMap::new()).await?];
        let answer = self.pass_through(holder, Destination::Path(method, path + &suffix), &HeaderMap::new(), &[]).await;
        answer.map_err(|failure| error_of(&providers[holder].name, &failure))
    }
}

fn error_of(provider: &str, failure: &Failure) -> Error {
    let message = format!("{provider} answered: {}", failure.message());
    match failure.status {
        Some(status @ (400 | 404 | 409 | 422)) => {
            Error::new(ErrorKind::Rejected, message).with_rejection(status, failure.body.clone())
        }
        _ if failure.verdict == Verdict::Throttled => {
            Error::new(ErrorKind::Throttled, message).with_retry_after(failure.retry_after)
        }
        _ => Error::new(ErrorKind::Unavailable, message),
    }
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

impl Handler<StoredResponse> for Router {
    type Result = ResponseFuture<Result<Bytes, Error>>;

    fn handle(&mut self, message: StoredResponse, _: &mut Context<Self>) -> Self::Result {
        let context = self.context.clone();
        let running = context.shared.begin_request();
        Box::pin(async move {
            let _running = running?;
            context.stored_response(message).await
        })
    }
}

impl Router {
    /// A request to count tokens, and the indexes of the targets that can count them.
    fn token_counters(&mut self, message: Complete) -> Result<(Request, Options, Vec<usize>), Error> {
        let (request, options) = message.into_parts(ReplyForm::Plain)?;
        let route = self.context.table.route(&request.model)?.clone();
        let candidates = self.candidates(&route, &request, &options)?;
        let can_count = |index: &usize| {
            let target = &route.targets[*index];
            let is_up = self.unhealthy.health_of(target, &request.model) != Health::Unavailable;
            let has_endpoint = request.api != Api::Chat && target.settings().preset.envelope == Envelope::Plain;
            is_up && has_endpoint && target.settings().speaks(request.api)
        };
        let counters = candidates.iter().map(|candidate| candidate.target).filter(can_count).collect();
        Ok((request, options, counters))
    }
}

impl Handler<CountTokens> for Router {
    type Result = ResponseFuture<Result<TokenCount, Error>>;

    fn handle(&mut self, CountTokens(message): CountTokens, _: &mut Context<Self>) -> Self::Result {
        if message.unparsed_size() > blocking::MAX_INLINE_SIZE {
            return Box::pin(self.parse_and_resend(message, ReplyForm::Plain, CountTokens));
        }
        let context = self.context.clone();
        let running = context.shared.begin_request();
        let counters = catch_panic(|| self.token_counters(message)).unwrap_or_else(|| Err(Error::internal()));
        Box::pin(async move {
            let _running = running?;
            let (request, options, counters) = counters?;
            let path = if request.api == Api::Responses { "/responses/input_tokens" } else { "/messages/count_tokens" };
            let headers = options.headers_for(request.api);
            let route = context.table.route(&request.model)?;
            for target in counters.into_iter().map(|index| &route.targets[index]) {
                let body = request.object.edited(&[("model", Some(wire::to_json(target.model_for(&request.model))))]);
                let to = Destination::Path(Method::POST, path.into());
                let reply = context.pass_through(target.provider_index, to, &headers, &body).await.ok();
                if let Some(input_tokens) = reply.and_then(|reply| Object::parse(reply).ok()?.get("input_tokens")) {
                    return Ok(TokenCount { input_tokens, is_estimate: false });
                }
            }
            Ok(TokenCount { input_tokens: request.input_tokens, is_estimate: true })
        })
    }
}
