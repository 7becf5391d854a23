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
use tokio::sync::mpsc;

use super::{Reply, reply::ReplyMeta};
use crate::{
    types::{Api, Attempt, Cached, Error, ErrorKind},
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
    api: Api,
    decoder: Decoder,
    decoded: VecDeque<Delta>,
    answer: Answer,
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

impl ReplyStream {
    pub(crate) fn new(api: Api, meta: ReplyMeta, items: mpsc::Receiver<StreamItem>) -> Self {
        Self {
            meta,
            items: Items(Some(items)),
            api,
            decoder: Decoder::new(api),
            decoded: VecDeque::new(),
            answer: Answer::default(),
        }
    }

    /// A stream that replays the `events` of a cached one.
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

    /// Server-sent events in the request's API, undecoded, for passing on over HTTP. Call it before reading any event.
    pub fn into_sse(self) -> SseStream {
        SseStream(self.items, self.api)
    }

    fn event(&mut self, delta: Delta) -> Option<StreamEvent> {
        self.answer.add(&delta);
        match delta {
            Delta::Text(text) => Some(StreamEvent::Text(text)),
            Delta::Reasoning(text) => Some(StreamEvent::Reasoning(text)),
            Delta::Refusal(text) => Some(StreamEvent::Refusal(text)),
            Delta::Call { index, call } => {
                Some(StreamEvent::ToolCall { index, id: call.id, name: call.name, arguments: String::new() })
            }
            Delta::Arguments { index, text } => {
                Some(StreamEvent::ToolCall { index, id: String::new(), name: String::new(), arguments: text })
            }
            Delta::Start { .. } | Delta::State(_) | Delta::Summary(_) | Delta::Finish(_) | Delta::Usage(_) => None,
        }
    }

    fn receive(&mut self, item: StreamItem) -> Option<Result<StreamEvent, Error>> {
        match item {
            StreamItem::Events(run) => {
                self.decoder.decode_run(&run, &mut self.decoded).err()?;
                self.items.0 = None;
                self.decoded = VecDeque::new();
                Some(Err(Error::new(ErrorKind::Cut, "the stream held an unreadable event")))
            }
            StreamItem::Continued(provider) => Some(Ok(StreamEvent::Continued { provider })),
            StreamItem::Restart(provider) => {
                self.decoder = Decoder::new(self.api);
                self.answer = Answer::default();
                Some(Ok(StreamEvent::Restart { provider }))
            }
            StreamItem::End(end) => {
                let answer = std::mem::take(&mut self.answer);
                Some(end.map(|meta| StreamEvent::Finish(Reply::of_stream(answer, meta).into())))
            }
        }
    }
}

impl Stream for ReplyStream {
    type Item = Result<StreamEvent, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            let item = match self.decoded.pop_front() {
                Some(delta) => self.event(delta).map(Ok),
                None => match ready!(self.items.poll(cx)) {
                    Some(item) => self.receive(item),
                    None => return Poll::Ready(None),
                },
            };
            if item.is_some() {
                return Poll::Ready(item);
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
pub struct SseStream(Items, Api);

impl Stream for SseStream {
    type Item = Bytes;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        self.0.poll(cx).map(|item| match item? {
            StreamItem::Events(run) => Some(run),
            StreamItem::Continued(provider) => Some(format!(": understudy: continued by {provider}\n\n").into()),
            StreamItem::Restart(provider) => Some(format!(": understudy: restarted by {provider}\n\n").into()),
            StreamItem::End(end) => end.err().map(|error| protocol::error_events(self.1, &error)),
        })
    }
}

impl fmt::Debug for SseStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SseStream").finish_non_exhaustive()
    }
}
