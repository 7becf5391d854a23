//! One attempt over HTTP: from sending a request to a whole reply, a stream's first content, or a failure.

use std::{
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use actix_http::header::HeaderMap;

use super::{Client, Destination, UpstreamStream, body::Body, client::Response};
use crate::{
    blocking,
    config::{Envelope, FieldChanges, ProviderSettings},
    store::{MemoryBudget, MemoryPermit, unix_time},
    types::{Failure, Repair, Scope, Verdict},
    wire::{self, Accepted, AnswerOptions, Outgoing, Recipient, Request, StreamReader, protocol},
};

/// A request on its way to one provider.
pub(crate) struct UpstreamRequest {
    pub request: Arc<Request>,
    /// The provider's own name for the model.
    pub model: Arc<str>,
    pub role: Role,
    /// The repairs that earlier attempts of this request have called for at this provider.
    pub repairs: Vec<Repair>,
    /// The target's own `set` and `drop`.
    pub fields: Option<Arc<FieldChanges>>,
    pub forwarded: Forwarded,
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

/// The beginning of an answer, in the caller's protocol.
pub(crate) enum FirstResponse {
    Plain(Accepted, ResponseMeta),
    Stream(Box<UpstreamStream>),
}

/// What is known of a response beside its body.
#[derive(Clone, Debug, Default)]
pub(crate) struct ResponseMeta {
    /// The cooldown that its rate-limit headers call for.
    pub cooldown: Option<Duration>,
    pub request_id: Option<String>,
    /// What its request was sent without.
    pub left_out: Vec<String>,
}

/// What writing an answer to `request` takes from the clock and from chance.
pub(crate) fn answer_options(request: &Request) -> AnswerOptions {
    AnswerOptions {
        unix_time: unix_time().as_secs(),
        nonce: rand::random(),
        shows_usage: request.asks_for_usage(),
        is_compaction: request.is_compaction,
    }
}

/// Everything that decides the bytes which a provider gets. It can go to another thread, for very large requests.
#[derive(Clone)]
struct Encoding {
    request: Arc<Request>,
    provider: Arc<ProviderSettings>,
    model: Arc<str>,
    role: Role,
    repairs: Vec<Repair>,
    fields: Option<Arc<FieldChanges>>,
    headers: HeaderMap,
}

impl UpstreamRequest {
    /// Sends it. `memory` counts the reply's bytes while they are read.
    pub async fn send(self, client: Rc<Client>, memory: MemoryPermit, now: Instant) -> Result<FirstResponse, Failure> {
        let Self { request, model, role, repairs: new_repairs, fields, forwarded } = self;
        let mut repairs = client.connector.repairs.of(&model, now);
        repairs.extend_from_slice(&new_repairs);
        let size = request.size();
        // A translation is a second copy of the body, which is held until the answer begins.
        let mut translation_memory = memory.another();
        if !client.connector.provider.speaks(request.api) && !translation_memory.grow(size) {
            return Err(MemoryBudget::no_room_for_translation());
        }
        let provider = client.connector.provider.clone();
        let encoding = Encoding { request, provider, model, role, repairs, fields, headers: forwarded.headers };
        let (outgoing, encoding) =
            blocking::run_sized(size, move || (Outgoing::new(&encoding.request, &encoding.recipient()), encoding))
                .await;
        let mut outgoing = outgoing?;

        let query = forwarded
            .query
            .filter(|_| !outgoing.is_translated() && encoding.provider.preset.envelope == Envelope::Plain);
        let to = Destination::Model { api: outgoing.api, path: outgoing.path.take(), query };
        let result = match client.send(&to, &outgoing.headers, &outgoing.pieces, encoding.request.idempotency()).await {
            Ok(response) => encoding.receive(response, &mut outgoing, memory).await,
            Err(failure) => Err(failure),
        };
        match result {
            Ok(response) => {
                client.connector.repairs.remember(&encoding.model, &new_repairs, now);
                Ok(response)
            }
            Err(failure) => Err(blocking::run_sized(size, move || encoding.diagnose(failure, outgoing)).await),
        }
    }
}

impl Encoding {
    fn recipient(&self) -> Recipient<'_> {
        let Role { is_stand_in, owns_unsealed } = self.role;
        Recipient {
            provider: &self.provider,
            model: &self.model,
            is_stand_in,
            owns_unsealed,
            repairs: self.repairs.clone(),
            fields: self.fields.as_deref(),
            headers: Some(&self.headers),
        }
    }

    async fn receive(
        &self,
        mut response: Response,
        outgoing: &mut Outgoing,
        mut memory: MemoryPermit,
    ) -> Result<FirstResponse, Failure> {
        let head = response.head();
        let meta = ResponseMeta {
            cooldown: wire::quota_cooldown(&head),
            request_id: head.request_id(),
            left_out: outgoing.left_out.0.clone(),
        };
        let is_json = head.header("content-type").is_some_and(|kind| kind.starts_with("application/json"));
        let is_event_stream = head.is_ok() && self.request.is_stream && !is_json;
        let filter = outgoing.take_answer_filter(&self.request, &self.recipient(), || answer_options(&self.request));
        let unreadable = |_| Failure::fault("the reply cannot be put in the caller's protocol");
        if !is_event_stream {
            let body = response.whole(&mut memory).await?;
            let mut reply = wire::classify_reply(outgoing.api, &response.head(), body, &response.redactor)?;
            if !self.request.is_stream {
                if let Some(filter) = filter {
                    reply.body = filter.reply(reply.body).map_err(unreadable)?;
                }
                return Ok(FirstResponse::Plain(reply, meta));
            }
            response.body = Body::of(wire::as_stream(&reply.body, outgoing.api).map_err(unreadable)?);
        }
        let mut reader = StreamReader::new(outgoing.api, self.request.choices);
        reader.hides_usage = outgoing.hides_usage;
        UpstreamStream::new(response.redactor, response.body, reader, filter, meta, memory).until_content().await
    }

    /// Completes a failure with what depends on the request: its repair, its verdict, and its body for the caller.
    fn diagnose(&self, mut failure: Failure, outgoing: Outgoing) -> Failure {
        if failure.class.is_some() {
            if !failure.is_final {
                failure.repair = wire::diagnose(&failure, &self.request, &outgoing, &self.recipient());
            }
            // A translated request may be rejected for our translation of it, which says nothing against the request.
            let may_be_our_fault =
                outgoing.is_translated() && failure.verdict == Verdict::CallersFault && !failure.is_final;
            // What was not found is more likely the file or the response that the request names than the model.
            let lacks_stored = failure.scope == Scope::UnknownModel && self.request.stored.is_some();
            if may_be_our_fault || lacks_stored || failure.repair.is_some() {
                failure.verdict = Verdict::CannotServe;
            }
            if failure.verdict != Verdict::Fault {
                failure.body = Some(protocol::rejection_body(self.request.api, outgoing.api, &failure));
            }
        }
        // A provider ought to know every model that its settings list.
        if failure.scope == Scope::UnknownModel && self.provider.models.listed.contains(&self.model) {
            failure.scope = Scope::Model;
        }
        failure.left_out = outgoing.left_out.0;
        failure
    }
}
