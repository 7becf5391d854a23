//! One attempt: from sending a request to a whole reply, a stream's first content, or a failure.

use std::{
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use actix_http::header::HeaderMap;

use super::{Client, Destination, Flow, body::Body, client::Response};
use crate::{
    store::{Held, unix_time},
    types::{Delivery, Failure, Verdict},
    wire::{self, Accepted, Outgoing, Request, StreamReader, translate},
};

/// What an attempt needs.
pub(crate) struct Exchange {
    pub client: Rc<Client>,
    pub request: Rc<Request>,
    /// The provider's own name for the model.
    pub model: Arc<str>,
    /// The caller's headers that this provider may have.
    pub headers: HeaderMap,
    /// Counts the reply's bytes while they are read.
    pub held: Held,
}

/// The beginning of an answer, in the caller's API.
pub(crate) enum Answered {
    /// With the rest that its rate-limit headers call for.
    Whole(Accepted, Option<Duration>),
    Stream(Box<Flow>),
}

impl Exchange {
    /// The request as this provider gets it, unless it cannot serve it.
    pub fn outgoing(&self) -> Result<Outgoing, Failure> {
        let remote = &self.client.remote;
        Outgoing::new(&self.request, &remote.endpoint, &self.model, !remote.refuses_stream_options.load(Relaxed))
    }

    pub async fn run(mut self, outgoing: Result<Outgoing, Failure>) -> Result<Answered, Failure> {
        let (mut outgoing, mut is_second) = (outgoing?, false);
        loop {
            let (to, may_resend) = (Destination::Api(outgoing.api), !self.request.can_act);
            let response = self.client.send(&to, &self.headers, &outgoing.pieces, may_resend).await?;
            match self.receive(response, &outgoing).await {
                // What we added for our own books must not cost the request.
                Err(failure) if outgoing.asks_for_usage && objects_to_stream_options(&failure) => {
                    (outgoing, is_second) =
                        (Outgoing::new(&self.request, &self.client.remote.endpoint, &self.model, false)?, true);
                }
                Err(failure) if outgoing.api != self.request.api => return Err(of_translation(failure, &self.request)),
                // Only an answer shows that our addition was the trouble, and not the caller's own options.
                Ok(answered) if is_second => {
                    self.client.remote.refuses_stream_options.store(true, Relaxed);
                    return Ok(answered);
                }
                result => return result,
            }
        }
    }

    async fn receive(&mut self, mut response: Response, outgoing: &Outgoing) -> Result<Answered, Failure> {
        let (head, theirs, ours) = (response.head(), outgoing.api, self.request.api);
        let rest = wire::quota_cooldown(&head);
        let is_json = || head.header("content-type").is_some_and(|kind| kind.starts_with("application/json"));
        let unreadable = |_| Failure::fault("the reply cannot be put in the caller's terms");
        if !(head.is_ok() && self.request.is_stream && !is_json()) {
            let body = response.whole(&mut self.held).await?;
            let mut reply = wire::classify_reply(theirs, &response.head(), body, &response.redactor)?;
            if !self.request.is_stream {
                if theirs != ours {
                    reply.body =
                        translate::reply(&reply.body, theirs, ours, unix_time().as_secs()).map_err(unreadable)?;
                }
                return Ok(Answered::Whole(reply, rest));
            }
            response.body = Body::of(wire::as_stream(&reply.body, theirs).map_err(unreadable)?);
        }
        let translator =
            || translate::Translator::new(theirs, ours, unix_time().as_secs(), self.request.asks_for_usage());
        let translator = (theirs != ours).then(translator).transpose().map_err(unreadable)?;
        let reader = StreamReader::new(theirs, self.request.choices, outgoing.hides_usage);
        Flow::new(response.redactor, response.body, reader, translator, rest, self.held.another()).until_content().await
    }
}

fn objects_to_stream_options(failure: &Failure) -> bool {
    let names_it = |said: &String| said.contains("stream_options") || said.contains("include_usage");
    failure.delivery == Delivery::Rejected && failure.said.as_ref().is_some_and(names_it)
}

/// A translated request may be rejected for our translation of it, so another provider gets its chance.
fn of_translation(mut failure: Failure, request: &Request) -> Failure {
    if failure.verdict == Verdict::CallersFault && !failure.is_final {
        failure.verdict = Verdict::CannotServe;
    }
    let (message, status) = (failure.said.as_deref().unwrap_or(&failure.what), failure.status.unwrap_or(400));
    Failure {
        body: Some(wire::to_json(&wire::protocol::error(request.api, message, failure.verdict.as_str(), status))),
        ..failure
    }
}
