//! A connection, as awc must see it.
//!
//! awc takes an interim (1xx) response for the final one and pools the connection with the real answer still to come,
//! which the next caller would then get. So interim responses are dropped here, above TLS. This is also the only
//! place that can tell a pooled connection which had gone stale from a provider that failed.

use std::{
    fmt, io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use actix_rt::net::{ActixStream, Ready};
use bytes::{Buf, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::Instant,
};

use super::connector::ACK_TIMEOUT;

/// A close that crosses our request arrives within a round trip. A later one is the provider's doing.
const CROSSING: Duration = Duration::from_secs(1);
const MAX_INTERIM_SIZE: usize = 64 << 10;
/// Where a status line has the first digit of its code.
const FIRST_DIGIT: usize = "HTTP/1.1 ".len();

pub(crate) trait Io: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}

#[derive(Debug, thiserror::Error)]
#[error("the provider closed an idle connection as it was being reused")]
pub(super) struct Stale;

pub(super) struct Socket {
    io: Box<dyn Io>,
    /// When the request began whose final response has not.
    asked_at: Option<Instant>,
    /// It has answered before, and not a byte since it was last asked.
    may_be_stale: bool,
    /// Bytes that were read while looking for the final response.
    held: BytesMut,
}

impl Socket {
    pub fn new(io: Box<dyn Io>) -> Self {
        Self { io, asked_at: None, may_be_stale: false, held: BytesMut::new() }
    }

    fn is_stale(&self) -> bool {
        self.may_be_stale && self.was_asked_within(CROSSING)
    }

    fn was_asked_within(&self, time: Duration) -> bool {
        self.asked_at.is_some_and(|at| at.elapsed() < time)
    }

    fn explain(&self, error: io::Error) -> io::Error {
        // No acknowledgement came for the request, so a NAT has dropped the connection while it was idle.
        let is_dropped = self.may_be_stale
            && error.kind() == io::ErrorKind::TimedOut
            && self.was_asked_within(ACK_TIMEOUT + CROSSING);
        if self.is_stale() || is_dropped { io::Error::other(Stale) } else { error }
    }

    fn read(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf).map(|result| match result {
            // Many servers close without TLS's farewell. Lengths and end markers show whether the body was whole.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            result => result.map_err(|error| self.explain(error)),
        })
    }

    fn final_response_began(&mut self) {
        self.asked_at = None;
        self.may_be_stale = true;
    }
}

fn is_final(bytes: &[u8]) -> bool {
    bytes.len() > FIRST_DIGIT && !bytes[0].is_ascii_whitespace() && bytes[FIRST_DIGIT] != b'1'
}

fn drop_interim_responses(held: &mut BytesMut) {
    loop {
        held.advance(held.len() - held.trim_ascii_start().len());
        let ends = [&b"\n\r\n"[..], b"\n\n"].map(|blank| memchr::memmem::find(held, blank).map(|at| at + blank.len()));
        match ends.into_iter().flatten().min() {
            Some(end) if !is_final(held) => held.advance(end),
            _ => return,
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.asked_at.is_some() {
            let before = buf.filled().len();
            ready!(self.read(cx, buf))?;
            let new = &buf.filled()[before..];
            if new.is_empty() {
                return Poll::Ready(if self.is_stale() { Err(io::Error::other(Stale)) } else { Ok(()) });
            }
            if self.held.is_empty() && is_final(new) {
                self.final_response_began();
                return Poll::Ready(Ok(()));
            }
            self.may_be_stale = false;
            self.held.extend_from_slice(new);
            buf.set_filled(before);
            drop_interim_responses(&mut self.held);
            if is_final(&self.held) {
                self.final_response_began();
            } else if self.held.len() > MAX_INTERIM_SIZE {
                return Poll::Ready(Err(io::Error::other("an interim response does not end")));
            }
        }
        if self.held.is_empty() {
            return self.read(cx, buf);
        }
        let length = self.held.len().min(buf.remaining());
        buf.put_slice(&self.held.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.asked_at.get_or_insert_with(Instant::now);
        Pin::new(&mut self.io).poll_write(cx, buf).map_err(|error| self.explain(error))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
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
