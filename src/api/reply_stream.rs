//! The caller's end of a stream. It is decoded on the caller's thread, and only if the caller wants events.

use std::{
    collections::VecDeque,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::Stream;
use tokio::sync::{mpsc, oneshot};

use super::{Reply, reply::ReplyMeta};
use crate::{
    types::{Api, Attempt, Cached, Error, ErrorKind, RequestInfo},
    wire::{Answer, Decoder, Delta, protocol},
};

/// What a request task sends to its caller.
pub(crate) enum StreamItem {
    /// Whole events.
    Events(Bytes),
    Continued(Arc<str>),
    Restart(Arc<str>),
    End(Box<Result<ReplyMeta, Error>>),
}

/// One step of a streamed answer. With several choices, these are the first's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum StreamEvent {
    /// More of the text.
    Text(String),
    /// More of the model's reasoning.
    Reasoning(String),
    /// More of a refusal.
    Refusal(String),
    /// More of a tool call. [`Finish`](Self::Finish) has the calls whole.
    ToolCall {
        /// Which call, from 0.
        index: usize,
        /// Empty after the call's first event.
        id: String,
        /// Empty after the call's first event.
        name: String,
        /// The next part of its JSON arguments.
        arguments: String,
    },
    /// The stream broke off, and another model writes the rest: after reasoning alone, or under `on_cut = "continue"`.
    Continued {
        /// Who writes it.
        provider: Arc<str>,
    },
    /// The stream broke off. Discard what came so far: the answer begins afresh.
    Restart {
        /// Who answers now.
        provider: Arc<str>,
    },
    /// The last event: the whole answer, with its finish reason, usage and attempts.
    Finish(Box<Reply>),
}

/// A stream of events that ends in [`StreamEvent::Finish`] or in an error. Dropping it cancels the call.
pub struct ReplyStream {
    /// As of the first content.
    meta: ReplyMeta,
    items: Items,
    assembler: Assembler,
}

/// Makes sure that there is exactly one end.
struct Items(Option<mpsc::Receiver<StreamItem>>);

impl Items {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<StreamItem>> {
        let Some(receiver) = &mut self.0 else { return Poll::Ready(None) };
        let item = ready!(receiver.poll_recv(cx)).unwrap_or_else(|| StreamItem::End(Box::new(Err(Error::internal()))));
        if matches!(item, StreamItem::End(_)) {
            self.0 = None;
        }
        Poll::Ready(Some(item))
    }
}

/// Decodes a stream's items into events, and adds those up to its reply.
struct Assembler {
    api: Api,
    decoder: Decoder,
    decoded: VecDeque<Delta>,
    answer: Answer,
    end: Option<Result<Reply, Error>>,
}

impl Assembler {
    fn new(api: Api) -> Self {
        Self { api, decoder: Decoder::new(api), decoded: VecDeque::new(), answer: Answer::default(), end: None }
    }

    /// The next event among the deltas that have been decoded.
    fn next_decoded(&mut self) -> Option<StreamEvent> {
        while let Some(delta) = self.decoded.pop_front() {
            self.answer.add(&delta);
            return Some(match delta {
                Delta::Text(text) => StreamEvent::Text(text),
                Delta::Reasoning(text) => StreamEvent::Reasoning(text),
                Delta::Refusal(text) => StreamEvent::Refusal(text),
                Delta::Call { index, call } => {
                    StreamEvent::ToolCall { index, id: call.id, name: call.name, arguments: String::new() }
                }
                Delta::Arguments { index, text } => {
                    StreamEvent::ToolCall { index, id: String::new(), name: String::new(), arguments: text }
                }
                Delta::Start { .. } | Delta::State(_) | Delta::Summary(_) | Delta::Finish(_) | Delta::Usage(_) => {
                    continue;
                }
            });
        }
        None
    }

    /// Takes the next item, once [`next_decoded`](Self::next_decoded) has no more. Returns the event that it is, if any.
    fn receive(&mut self, item: &StreamItem) -> Option<Result<StreamEvent, Error>> {
        let end = match item {
            StreamItem::Events(run) => {
                self.answer.collect_details_of_run(self.api, run);
                self.decoder.decode_run(run, &mut self.decoded).err()?;
                self.decoded.clear();
                Err(Error::new(ErrorKind::Cut, "the stream held an unreadable event"))
            }
            StreamItem::Continued(provider) => {
                self.answer.forget_state();
                return Some(Ok(StreamEvent::Continued { provider: provider.clone() }));
            }
            StreamItem::Restart(provider) => {
                *self = Self::new(self.api);
                return Some(Ok(StreamEvent::Restart { provider: provider.clone() }));
            }
            StreamItem::End(end) => {
                let answer = Arc::new(std::mem::take(&mut self.answer));
                Result::clone(end).map(|meta| Reply::new(self.api, Bytes::new(), Some(answer), meta))
            }
        };
        Some(self.end.insert(end).clone().map(|reply| StreamEvent::Finish(reply.into())))
    }
}

impl ReplyStream {
    pub(crate) fn new(api: Api, meta: ReplyMeta, items: mpsc::Receiver<StreamItem>) -> Self {
        Self { meta, items: Items(Some(items)), assembler: Assembler::new(api) }
    }

    /// A stream of `events` that are all known already.
    pub(crate) fn replay(api: Api, events: Bytes, meta: ReplyMeta) -> Self {
        let (sender, receiver) = mpsc::channel(2);
        for item in [StreamItem::Events(events), StreamItem::End(Box::new(Ok(meta.clone())))] {
            let _ = sender.try_send(item);
        }
        Self::new(api, meta, receiver)
    }

    /// The next event, or `None` after the last.
    pub async fn next(&mut self) -> Option<Result<StreamEvent, Error>> {
        std::future::poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    /// The next piece of text, or `None` at the end. It passes over all other events.
    pub async fn next_text(&mut self) -> Result<Option<String>, Error> {
        while let Some(event) = self.next().await {
            if let StreamEvent::Text(text) | StreamEvent::Refusal(text) = event? {
                return Ok(Some(text));
            }
        }
        Ok(None)
    }

    /// Reads whatever is left, and returns the whole answer.
    pub async fn finish(mut self) -> Result<Reply, Error> {
        while self.next().await.is_some() {}
        self.assembler.end.unwrap_or_else(|| Err(Error::internal()))
    }

    /// The name of the provider that began the answer.
    pub fn provider(&self) -> &str {
        &self.meta.provider
    }

    /// The calls made until the answer began.
    pub fn attempts(&self) -> &[Attempt] {
        &self.meta.attempts
    }

    /// Whether it is replayed from the cache.
    pub fn cached(&self) -> Option<Cached> {
        self.meta.cached
    }

    /// The request's id, route and tags.
    pub fn request(&self) -> &RequestInfo {
        &self.meta.request
    }

    /// Server-sent events in the request's API, undecoded, for passing on over HTTP. Call it before reading any event.
    pub fn into_sse(self) -> SseStream {
        SseStream { items: self.items, api: self.assembler.api, copy: None }
    }

    /// The same events, and a future for the whole answer, which ends once they have all been read.
    ///
    /// The future gives an error if the stream breaks off, or is dropped before its end.
    pub fn into_sse_and_reply(self) -> (SseStream, impl Future<Output = Result<Reply, Error>> + Send + 'static) {
        let (sender, end) = oneshot::channel();
        let events =
            SseStream { items: self.items, api: self.assembler.api, copy: Some(Box::new((self.assembler, sender))) };
        let dropped = |_| Error::new(ErrorKind::Cut, "the stream was dropped before its end");
        (events, async move { end.await.map_err(dropped)? })
    }
}

impl Stream for ReplyStream {
    type Item = Result<StreamEvent, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            if let Some(event) = self.assembler.next_decoded() {
                return Poll::Ready(Some(Ok(event)));
            }
            let Some(item) = ready!(self.items.poll(cx)) else { return Poll::Ready(None) };
            if let Some(event) = self.assembler.receive(&item) {
                if event.is_err() {
                    self.items.0 = None;
                }
                return Poll::Ready(Some(event));
            }
        }
    }
}

impl fmt::Debug for ReplyStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplyStream").field("provider", &self.provider()).finish_non_exhaustive()
    }
}

/// A stream as server-sent events. A cut ends it with an error event, which SDKs raise, and a change of provider is a comment.
pub struct SseStream {
    items: Items,
    api: Api,
    /// Set while somebody waits for the whole answer too.
    copy: Option<Box<(Assembler, ReplySender)>>,
}

type ReplySender = oneshot::Sender<Result<Reply, Error>>;

impl SseStream {
    fn add_to_copy(&mut self, item: &StreamItem) {
        let Some((assembler, _)) = self.copy.as_deref_mut() else { return };
        assembler.receive(item);
        while assembler.next_decoded().is_some() {}
        if let Some(end) = assembler.end.take()
            && let Some(copy) = self.copy.take()
        {
            let _ = copy.1.send(end);
        }
    }
}

impl Stream for SseStream {
    type Item = Bytes;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        let Some(item) = ready!(self.items.poll(cx)) else { return Poll::Ready(None) };
        self.add_to_copy(&item);
        Poll::Ready(match item {
            StreamItem::Events(run) => Some(run),
            StreamItem::Continued(provider) => Some(format!(": understudy: continued by {provider}\n\n").into()),
            StreamItem::Restart(provider) => Some(format!(": understudy: restarted by {provider}\n\n").into()),
            StreamItem::End(end) => end.err().map(|error| protocol::error_events(self.api, &error)),
        })
    }
}

impl fmt::Debug for SseStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SseStream").finish_non_exhaustive()
    }
}
