//! A caller's connection, which bounds the memory in actix-web's read buffers.
//!
//! actix-web reads up to 128 KB before it hands any of it on, and keeps that buffer for as long as the connection is
//! open. So only a few may have such a buffer, each until it closes. Any other is read in small parts with a yield
//! after each, which is slower.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore},
};

/// A part ends with the read that brings it to this size.
const PART_SIZE: usize = 8 << 10;

pub(super) struct CallerSocket {
    tcp: TcpStream,
    read_since_yield: usize,
    large_buffers: Arc<Semaphore>,
    large_buffer: Option<OwnedSemaphorePermit>,
    /// Counts it as open.
    _count: Arc<()>,
}

impl CallerSocket {
    pub fn new(tcp: TcpStream, large_buffers: Arc<Semaphore>, count: Arc<()>) -> Self {
        Self { tcp, read_since_yield: 0, large_buffers, large_buffer: None, _count: count }
    }

    fn take_large_buffer(&mut self) -> bool {
        if self.large_buffer.is_none() {
            self.large_buffer = self.large_buffers.clone().try_acquire_owned().ok();
        }
        self.large_buffer.is_some()
    }
}

impl AsyncRead for CallerSocket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let earlier = std::mem::take(&mut self.read_since_yield);
        if earlier >= PART_SIZE && !self.take_large_buffer() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.tcp).poll_read(cx, buf))?;
        self.read_since_yield = earlier + buf.filled().len() - before;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for CallerSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.tcp.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    /// A connection from which one part has been read, and which has another waiting.
    async fn after_one_part(large_buffers: &Arc<Semaphore>) -> CallerSocket {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut caller = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        caller.write_all(&[0; 2 * PART_SIZE]).await.unwrap();
        let mut socket = CallerSocket::new(listener.accept().await.unwrap().0, large_buffers.clone(), Arc::default());
        socket.read_exact(&mut [0; PART_SIZE]).await.unwrap();
        socket
    }

    #[tokio::test]
    async fn a_connection_yields_between_parts_unless_it_gets_a_large_buffer() {
        let large_buffers = Arc::new(Semaphore::new(1));
        let mut first = after_one_part(&large_buffers).await;
        let mut second = after_one_part(&large_buffers).await;
        assert!(first.read_u8().now_or_never().is_some());
        assert!(second.read_u8().now_or_never().is_none());
        assert_eq!(second.read_to_end(&mut Vec::new()).await.unwrap(), PART_SIZE);
        drop(first);
        assert_eq!(large_buffers.available_permits(), 1);
    }
}
