//! One attempt: from sending a request to a whole reply, a stream's first content, or a failure.

use std::{
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use actix_http::header::HeaderMap;
use awc::http::Method;
use bytes::Bytes;

use super::{Client, Flow, body::Body, client::Response};
use crate::{
    store::{Held, unix_time},
    types::{Delivery, Failure},
    wire::{self, Billing, Request, StreamReader, chat},
};

const LARGEST_REPLY: usize = 256 << 20;
const LARGEST_ERROR: usize = 1 << 20;
/// A provider that has said no gets this long to say why.
const ERROR_TIMEOUT: Duration = Duration::from_secs(2);

/// What an attempt needs.
pub(crate) struct Exchange {
    pub client: Rc<Client>,
    pub request: Rc<Request>,
    /// The provider's own name for the model.
    pub model: Arc<str>,
    /// The caller's headers that may go upstream.
    pub headers: HeaderMap,
    /// Counts the reply's bytes while they are read.
    pub held: Held,
}

pub(crate) enum Answered {
    Whole { body: Bytes, billing: Option<Billing>, rest: Option<Duration> },
    Stream(Box<Flow>),
}

impl Exchange {
    pub async fn run(mut self) -> Result<Answered, Failure> {
        let remote = self.client.remote.clone();
        loop {
            let outgoing = self.request.outgoing(&self.model, !remote.refuses_stream_options.load(Relaxed));
            let may_resend = !self.request.can_act;
            let response = self
                .client
                .send(Method::POST, "/chat/completions", &self.headers, &outgoing.pieces, may_resend)
                .await?;
            match self.receive(response, outgoing.hides_usage).await {
                // What we added for our own books must not cost the request.
                Err(failure) if outgoing.hides_usage && objects_to_stream_options(&failure) => {
                    remote.refuses_stream_options.store(true, Relaxed);
                }
                result => return result,
            }
        }
    }

    async fn receive(&mut self, mut response: Response, hides_usage: bool) -> Result<Answered, Failure> {
        let head = response.head();
        let (is_ok, rest) = (head.is_ok(), wire::quota_rest(&head));
        let is_json = || head.header("content-type").is_some_and(|kind| kind.starts_with("application/json"));
        let reader = || StreamReader::new(self.request.choices, hides_usage);
        if is_ok && self.request.is_stream && !is_json() {
            return Flow::new(self.client.clone(), response.body, reader(), rest).until_content().await;
        }
        let body = if is_ok {
            response.body.whole(LARGEST_REPLY, &mut self.held).await?
        } else {
            let reading = tokio::time::timeout(ERROR_TIMEOUT, response.body.whole(LARGEST_ERROR, &mut self.held));
            Box::pin(reading).await.ok().and_then(Result::ok).unwrap_or_default()
        };
        let (body, billing) = wire::judge_reply(&response.head(), body, &self.client.redactor)?;
        if self.request.is_stream {
            return Flow::new(self.client.clone(), Body::of(as_stream(&body)?), reader(), rest).until_content().await;
        }
        Ok(Answered::Whole { body, billing, rest })
    }
}

fn objects_to_stream_options(failure: &Failure) -> bool {
    let names_it = |said: &String| said.contains("stream_options") || said.contains("include_usage");
    failure.delivery == Delivery::Rejected && failure.said.as_ref().is_some_and(names_it)
}

/// The stream that a provider owed us when it sent a plain reply.
fn as_stream(reply: &[u8]) -> Result<Bytes, Failure> {
    let (mut deltas, mut events) = (Vec::new(), Vec::new());
    chat::Decoder::default().decode(reply, &mut deltas).map_err(|_| Failure::fault("the reply is unreadable"))?;
    let mut encoder = chat::Encoder::new(unix_time().as_secs(), true);
    deltas.into_iter().for_each(|delta| encoder.encode(delta, &mut events));
    encoder.end(&mut events);
    Ok(events.into())
}
