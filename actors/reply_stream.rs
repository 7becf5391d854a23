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

use super::{Reply, reply::Receipt};
use crate::{
    types::{Api, Attempt, Cached, Error, ErrorKind},
    wire::{Answer, Decoder, Delta, protocol},
};

/// What a call sends its caller.
pub(super) enum Piece {
    /// Whole events.
    Events(Bytes),
    Continued(Arc<str>),
    Restart(Arc<str>),
    End(Box<Result<Receipt, Error>>),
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
    /// The stream broke off, and under `on_cut = "continue"` another model writes the rest.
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
    receipt: Receipt,
    pieces: Pieces,
    api: Api,
    decoder: Decoder,
    decoded: VecDeque<Delta>,
    answer: Answer,
}

/// Makes sure that there is exactly one end.
struct Pieces(Option<mpsc::Receiver<Piece>>);

impl Pieces {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Piece>> {
        let Some(receiver) = &mut self.0 else { return Poll::Ready(None) };
        let piece = ready!(receiver.poll_recv(cx)).unwrap_or_else(|| Piece::End(Box::new(Err(Error::internal()))));
        if matches!(piece, Piece::End(_)) {
            self.0 = None;
        }
        Poll::Ready(Some(piece))
    }
}

impl ReplyStream {
    pub(super) fn new(api: Api, receipt: Receipt, pieces: mpsc::Receiver<Piece>) -> Self {
        let (decoder, (decoded, answer)) = (Decoder::new(api), Default::default());
        Self { receipt, pieces: Pieces(Some(pieces)), api, decoder, decoded, answer }
    }

    /// The next event, or `None` after the last.
    pub async fn next(&mut self) -> Option<Result<StreamEvent, Error>> {
        std::future::poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    /// The name of the provider that began the answer.
    pub fn provider(&self) -> &str {
        &self.receipt.provider
    }

    /// The calls made until the answer began.
    pub fn attempts(&self) -> &[Attempt] {
        &self.receipt.attempts
    }

    /// Whether it is replayed from the cache.
    pub fn cached(&self) -> Option<Cached> {
        self.receipt.cached
    }

    /// Server-sent events in the request's API, undecoded, for passing on over HTTP. Call it before reading any event.
    pub fn into_sse(self) -> SseStream {
        SseStream(self.pieces, self.api)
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

    fn take_in(&mut self, piece: Piece) -> Option<Result<StreamEvent, Error>> {
        match piece {
            Piece::Events(run) => {
                self.decoder.decode_run(&run, &mut self.decoded).err()?;
                (self.pieces.0, self.decoded) = (None, VecDeque::new());
                Some(Err(Error::new(ErrorKind::Cut, "the stream held an unreadable event")))
            }
            Piece::Continued(provider) => Some(Ok(StreamEvent::Continued { provider })),
            Piece::Restart(provider) => {
                (self.decoder, self.answer) = (Decoder::new(self.api), Answer::default());
                Some(Ok(StreamEvent::Restart { provider }))
            }
            Piece::End(end) => {
                let answer = std::mem::take(&mut self.answer);
                Some(end.map(|receipt| StreamEvent::Finish(Reply::of_stream(answer, receipt).into())))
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
                None => match ready!(self.pieces.poll(cx)) {
                    Some(piece) => self.take_in(piece),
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

/// A stream as server-sent events. A cut ends it with an error event, which SDKs raise, and a seam is a comment.
pub struct SseStream(Pieces, Api);

impl Stream for SseStream {
    type Item = Bytes;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        self.0.poll(cx).map(|piece| match piece? {
            Piece::Events(run) => Some(run),
            Piece::Continued(provider) => Some(format!(": understudy: continued by {provider}\n\n").into()),
            Piece::Restart(provider) => Some(format!(": understudy: restarted by {provider}\n\n").into()),
            Piece::End(end) => end.err().map(|error| protocol::error_events(self.1, &error)),
        })
    }
}

impl fmt::Debug for SseStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SseStream").finish_non_exhaustive()
    }
}
