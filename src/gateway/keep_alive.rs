//! Keep-alives for a stream's caller, while a provider is silent or none has been found yet.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use actix_web::http::header::HeaderMap;
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::time::{Instant, Sleep, sleep};

use crate::{
    types::Api,
    wire::{protocol, sse},
};

/// Proxies in front close a connection that is silent for much longer.
pub(super) const INTERVAL: Duration = Duration::from_secs(15);

/// The keep-alive for this caller. Codex counts only events. OpenAI's SDKs count bytes, and refuse a stream whose
/// first event is not `response.created`.
pub(super) fn event_for(api: Api, headers: &HeaderMap) -> Bytes {
    let is_openai_sdk = api == Api::Responses && headers.contains_key("x-stainless-lang");
    if is_openai_sdk { sse::COMMENT } else { protocol::keep_alive(api) }
}

/// Whole events, with a keep-alive between them after each long silence.
pub(super) struct KeptAlive<S> {
    events: S,
    keep_alive: Bytes,
    silence: Pin<Box<Sleep>>,
}

impl<S> KeptAlive<S> {
    pub fn new(events: S, keep_alive: Bytes) -> Self {
        Self { events, keep_alive, silence: Box::pin(sleep(INTERVAL)) }
    }
}

impl<S: Stream<Item = Bytes> + Unpin> Stream for KeptAlive<S> {
    type Item = Result<Bytes, Infallible>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = match self.events.poll_next_unpin(cx) {
            Poll::Ready(next) => next,
            Poll::Pending => {
                ready!(self.silence.poll_unpin(cx));
                Some(self.keep_alive.clone())
            }
        };
        self.silence.as_mut().reset(Instant::now() + INTERVAL);
        Poll::Ready(next.map(Ok))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_keep_alive_comes_after_each_long_silence() {
        let events = futures_util::stream::iter([10, 40]).then(async |seconds| {
            sleep(Duration::from_secs(seconds)).await;
            Bytes::from("event")
        });
        let began = Instant::now();
        let sent = KeptAlive::new(Box::pin(events), "alive".into()).map(|Ok(sent)| (began.elapsed().as_secs(), sent));
        let expected = [(10, "event"), (25, "alive"), (40, "alive"), (50, "event")].map(|(at, sent)| (at, sent.into()));
        assert_eq!(sent.collect::<Vec<_>>().await, expected);
    }
}
