//! Sends a request's body from the pieces that it is made of.
//!
//! awc copies a body into a buffer that it keeps until the response has ended, which for a stream is minutes. So awc
//! is given only a small body. Of a large one it writes the head, and the [`Socket`](super::socket::Socket) adds the
//! rest without a copy.

use std::{
    cell::Cell,
    collections::VecDeque,
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use actix_http::{
    RequestHeadType,
    body::{BodySize, MessageBody},
    header::{self, HeaderMap},
};
use actix_service::Service;
use awc::{ConnectRequest, FrozenClientRequest, SendClientRequest, middleware::Transform};
use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;

/// With its head, this fits the buffer that awc has anyway.
const MAX_COPIED_SIZE: usize = 7 << 10;
/// Pieces in one write.
const MAX_SLICES: usize = 16;

tokio::task_local! {
    /// Is set only while its own request is being polled, so no other request's socket can take it.
    static BODY: Cell<Upload>;
}

/// Sends `request` with these further `headers`, and waits for the head of its response. Its client must have the
/// middleware [`NoChunking`].
pub(super) async fn send(
    request: &FrozenClientRequest,
    headers: &HeaderMap,
    body: &[Bytes],
) -> <SendClientRequest as Future>::Output {
    let size: usize = body.iter().map(Bytes::len).sum();
    if size <= MAX_COPIED_SIZE {
        let body = Bytes::from(body.concat());
        let sending = if headers.is_empty() {
            request.send_body(body)
        } else {
            request.extra_headers(headers.clone()).send_body(body)
        };
        return sending.await;
    }
    let mut headers = headers.clone();
    headers.insert(header::CONTENT_LENGTH, size.into());
    let sending = request.extra_headers(headers).send_body(Placeholder { is_first_poll: true });
    let upload = Upload(body.iter().filter(|piece| !piece.is_empty()).cloned().collect());
    BODY.scope(Cell::new(upload), sending).await
}

/// An empty body of unknown length, for which awc leaves our `Content-Length` as it is.
struct Placeholder {
    is_first_poll: bool,
}

impl MessageBody for Placeholder {
    type Error = io::Error;

    fn size(&self) -> BodySize {
        BodySize::Stream
    }

    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Bytes, io::Error>>> {
        // A response that comes before the first write ends the scope. The error keeps awc from sending a bare head.
        BODY.try_with(|_| ()).map_err(io::Error::other)?;
        // To a body that ends at once, awc would give the length 0.
        Poll::Ready(std::mem::take(&mut self.is_first_poll).then(|| Ok(Bytes::new())))
    }
}

/// Middleware that keeps awc from framing a [`Placeholder`] in chunks.
pub(super) struct NoChunking;

pub(super) struct NoChunkingService<S>(S);

impl<S: Service<ConnectRequest>> Transform<S, ConnectRequest> for NoChunking {
    type Transform = NoChunkingService<S>;

    fn new_transform(self, service: S) -> Self::Transform {
        NoChunkingService(service)
    }
}

impl<S: Service<ConnectRequest>> Service<ConnectRequest> for NoChunkingService<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&self, mut request: ConnectRequest) -> S::Future {
        if let ConnectRequest::Client(RequestHeadType::Rc(head, _), body, _) = &mut request
            && body.size() == BodySize::Stream
        {
            Rc::make_mut(head).no_chunking(true);
        }
        self.0.call(request)
    }
}

/// What is still to be written of a large body.
#[derive(Default)]
pub(super) struct Upload(VecDeque<Bytes>);

impl Upload {
    /// Takes the large body of the request that is being polled, if it has one.
    pub fn take_current() -> Self {
        BODY.try_with(Cell::take).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes one write of `head` and the body behind it. Returns how much of the head was written.
    pub fn poll_write(
        &mut self,
        io: Pin<&mut impl AsyncWrite>,
        cx: &mut Context<'_>,
        head: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut slices = [IoSlice::new(head); MAX_SLICES];
        for (slice, piece) in slices[1..].iter_mut().zip(&self.0) {
            *slice = IoSlice::new(piece);
        }
        let written = ready!(io.poll_write_vectored(cx, &slices[..MAX_SLICES.min(1 + self.0.len())]))?;
        if written == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        self.advance(written.saturating_sub(head.len()));
        Poll::Ready(Ok(written.min(head.len())))
    }

    fn advance(&mut self, mut count: usize) {
        while let Some(written) = self.0.pop_front_if(|piece| piece.len() <= count) {
            count -= written.len();
        }
        if let Some(piece) = self.0.front_mut() {
            piece.advance(count);
        }
    }
}
