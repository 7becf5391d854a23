//! One attempt: from sending a request to a whole reply, a stream's first content, or a failure.

use std::{
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use actix_http::header::HeaderMap;

use super::{Client, Destination, Flow, body::Body, client::Response};
use crate::{
    store::{Held, unix_time},
    types::{Failure, Repair, Verdict},
    wire::{self, Accepted, AnswerOptions, Outgoing, Recipient, Request, StreamReader, protocol},
};

/// What an attempt needs.
pub(crate) struct Exchange {
    pub client: Rc<Client>,
    pub request: Rc<Request>,
    /// The provider's own name for the model.
    pub model: Arc<str>,
    pub role: Role,
    /// The repairs that earlier attempts of this request have called for at this provider.
    pub repairs: Vec<Repair>,
    /// Counts the reply's bytes while they are read.
    pub held: Held,
}

/// A provider's place in the route, as far as the form of a request depends on it. See [`Recipient`].
#[derive(Clone, Copy)]
pub(crate) struct Role {
    pub is_stand_in: bool,
    pub owns_unsealed: bool,
}

impl Role {
    pub const PRIMARY: Self = Self { is_stand_in: false, owns_unsealed: true };
}

/// What a caller sent beside its body.
#[derive(Clone, Default)]
pub(crate) struct Forwarded {
    pub headers: HeaderMap,
    pub query: Option<String>,
}

/// The beginning of an answer, in the caller's API.
pub(crate) enum Answered {
    Whole(Accepted, ResponseMeta),
    Stream(Box<Flow>),
}

/// What a response's headers say.
#[derive(Clone, Debug, Default)]
pub(crate) struct ResponseMeta {
    /// The cooldown that its rate-limit headers call for.
    pub cooldown: Option<Duration>,
    pub request_id: Option<String>,
}

impl Exchange {
    /// Builds the request as this provider gets it. Returns what that leaves out, and the attempt, which has not begun.
    pub fn start(
        mut self,
        forwarded: &Forwarded,
        now: Instant,
    ) -> (Vec<String>, impl Future<Output = Result<Answered, Failure>> + use<>) {
        let mut repairs = self.client.remote.repairs.of(&self.model, now);
        repairs.extend_from_slice(&self.repairs);
        let mut outgoing = Outgoing::new(&self.request, &self.recipient(repairs.clone()));
        let left_out = outgoing.as_mut().map_or_default(|outgoing| std::mem::take(&mut outgoing.left_out.0));
        let native_api = outgoing.as_ref().ok().filter(|outgoing| !outgoing.is_translated()).map(|one| one.api);
        let headers = wire::headers::for_provider(&forwarded.headers, native_api);
        let query = forwarded.query.clone().filter(|_| native_api.is_some());
        let attempt = async move {
            let mut outgoing = outgoing?;
            let to = Destination::Model { api: outgoing.api, is_compaction: outgoing.is_compaction, query };
            let may_resend = !self.request.has_side_effects();
            let response = self.client.send(&to, &headers, &outgoing.pieces, may_resend).await?;
            match self.receive(response, &mut outgoing).await {
                Ok(answered) => {
                    self.client.remote.repairs.remember(&self.model, &self.repairs, now);
                    Ok(answered)
                }
                Err(failure) => Err(self.explain(failure, &outgoing, repairs)),
            }
        };
        (left_out, attempt)
    }

    fn recipient(&self, repairs: Vec<Repair>) -> Recipient<'_> {
        let Role { is_stand_in, owns_unsealed } = self.role;
        Recipient { endpoint: &self.client.remote.endpoint, model: &self.model, is_stand_in, owns_unsealed, repairs }
    }

    async fn receive(&mut self, mut response: Response, outgoing: &mut Outgoing) -> Result<Answered, Failure> {
        let head = response.head();
        let meta = ResponseMeta { cooldown: wire::quota_cooldown(&head), request_id: head.request_id() };
        let is_json = head.header("content-type").is_some_and(|kind| kind.starts_with("application/json"));
        let is_event_stream = head.is_ok() && self.request.is_stream && !is_json;
        let options = || AnswerOptions {
            unix_time: unix_time().as_secs(),
            nonce: rand::random(),
            shows_usage: self.request.asks_for_usage(),
            is_compaction: self.request.is_compaction,
        };
        let filter = outgoing.take_answer_filter(&self.request, &self.recipient(Vec::new()), options);
        let unreadable = |_| Failure::fault("the reply cannot be put in the caller's protocol");
        if !is_event_stream {
            let body = response.whole(&mut self.held).await?;
            let mut reply = wire::classify_reply(outgoing.api, &response.head(), body, &response.redactor)?;
            if !self.request.is_stream {
                if let Some(filter) = filter {
                    reply.body = filter.reply(reply.body).map_err(unreadable)?;
                }
                return Ok(Answered::Whole(reply, meta));
            }
            response.body = Body::of(wire::as_stream(&reply.body, outgoing.api).map_err(unreadable)?);
        }
        let reader = StreamReader::new(outgoing.api, self.request.choices, outgoing.hides_usage);
        Flow::new(response.redactor, response.body, reader, filter, meta, self.held.another()).until_content().await
    }

    /// Adds the repair that a refusal calls for, and puts its body in the caller's protocol.
    fn explain(&self, mut failure: Failure, outgoing: &Outgoing, repairs: Vec<Repair>) -> Failure {
        if failure.class.is_none() {
            return failure;
        }
        if !failure.is_final {
            failure.repair = wire::diagnose(&failure, &self.request, outgoing, &self.recipient(repairs));
        }
        // A translated request may be refused for our translation of it, which says nothing against the request.
        let may_be_our_fault =
            outgoing.is_translated() && failure.verdict == Verdict::CallersFault && !failure.is_final;
        if may_be_our_fault || failure.repair.is_some() {
            failure.verdict = Verdict::CannotServe;
        }
        if failure.verdict != Verdict::Fault {
            failure.body = Some(protocol::refusal_body(self.request.api, outgoing.api, &failure));
        }
        failure
    }
}
