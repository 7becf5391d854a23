//! A connection to a provider. It writes large request bodies, and tells a pooled connection that had gone stale from
//! a provider that has failed.

use std::{
    fmt, io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use actix_rt::net::{ActixStream, Ready};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::Instant,
};

use super::{connector::ACK_TIMEOUT, upload::Upload};

/// A close that crosses our request arrives within a round trip. A later one is the provider's doing.
const CROSSING: Duration = Duration::from_secs(1);

pub(crate) trait Io: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}

#[derive(Debug, thiserror::Error)]
#[error("the provider closed an idle connection as it was being reused")]
pub(super) struct Stale;

pub(super) struct Socket {
    io: Box<dyn Io>,
    /// When the current request began, until the first byte of its response.
    asked_at: Option<Instant>,
    /// Only a connection that is being reused can be stale.
    has_answered: bool,
    /// The rest of the current request's body, if that is large.
    upload: Upload,
}

impl Socket {
    pub fn new(io: Box<dyn Io>) -> Self {
        Self { io, asked_at: None, has_answered: false, upload: Upload::default() }
    }

    fn is_stale(&self) -> bool {
        self.has_answered && self.was_asked_within(CROSSING)
    }

    fn was_asked_within(&self, time: Duration) -> bool {
        self.asked_at.is_some_and(|at| at.elapsed() < time)
    }

    fn explain(&self, error: io::Error) -> io::Error {
        // No acknowledgement came for the request, so a NAT has dropped the connection while it was idle.
        let is_dropped = self.has_answered
            && error.kind() == io::ErrorKind::TimedOut
            && self.was_asked_within(ACK_TIMEOUT + CROSSING);
        if self.is_stale() || is_dropped { io::Error::other(Stale) } else { error }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        match ready!(Pin::new(&mut self.io).poll_read(cx, buf)) {
            // Many servers close without TLS's farewell. Lengths and end markers show whether the body was whole.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            result => result.map_err(|error| self.explain(error))?,
        }
        if buf.filled().len() > before {
            self.asked_at = None;
            self.has_answered = true;
        } else if self.is_stale() {
            return Poll::Ready(Err(io::Error::other(Stale)));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.asked_at.get_or_insert_with(Instant::now);
        let Self { io, upload, .. } = &mut *self;
        if upload.is_empty() {
            *upload = Upload::take_current();
        }
        let io = Pin::new(io);
        let written = if upload.is_empty() { io.poll_write(cx, buf) } else { upload.poll_write(io, cx, buf) };
        written.map_err(|error| self.explain(error))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.upload.is_empty() {
            let Self { io, upload, .. } = &mut *self;
            ready!(upload.poll_write(Pin::new(io), cx, &[])).map_err(|error| self.explain(error))?;
        }
        Pin::new(&mut self.io).poll_flush(cx).map_err(|error| self.explain(error))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

// awc demands this trait and never calls it. Readiness may always be claimed: the read or write then waits.
impl ActixStream for Socket {
    fn poll_read_ready(&self, _: &mut Context<'_>) -> Poll<io::Result<Ready>> {
        Poll::Ready(Ok(Ready::READABLE))
    }

    fn poll_write_ready(&self, _: &mut Context<'_>) -> Poll<io::Result<Ready>> {
        Poll::Ready(Ok(Ready::WRITABLE))
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Socket")
    }
}
