//! Keeps callers' connections from taking the descriptors that calls need, and from being held for ever.

use std::{sync::Arc, time::Duration};

use tokio::{net::TcpStream, sync::Semaphore};

use super::socket::CallerSocket;

/// Descriptors for listeners, threads, files and Redis.
const SET_ASIDE: usize = 32;
/// Connections that may have a large read buffer.
const LARGE_BUFFERS: usize = 128;
/// A caller who has taken nothing for `idle` has this much longer to find the error that says so.
const LAST_CHANCE: Duration = Duration::from_secs(5);

pub(super) struct Connections {
    /// Each open connection holds a clone.
    count: Arc<()>,
    large_buffers: Arc<Semaphore>,
    descriptors: usize,
    idle: Duration,
}

impl Connections {
    pub fn new(idle: Duration) -> Self {
        #[cfg(unix)]
        let limit = rlimit::Resource::NOFILE.get_soft().ok().and_then(|limit| usize::try_from(limit).ok());
        #[cfg(not(unix))]
        let limit = None;
        Self {
            count: Arc::default(),
            large_buffers: Semaphore::new(LARGE_BUFFERS).into(),
            descriptors: limit.unwrap_or(usize::MAX).saturating_sub(SET_ASIDE),
            idle,
        }
    }

    /// Further callers wait in the listener's backlog, which leaves a third of the descriptors for providers.
    pub fn max(&self) -> usize {
        self.descriptors / 3 * 2
    }

    /// If so, a connection is closed after its answer, so that an idle one does not keep a waiting one out.
    pub fn are_crowded(&self) -> bool {
        Arc::strong_count(&self.count) > self.descriptors / 2
    }

    pub fn admit(&self, tcp: TcpStream) -> CallerSocket {
        let _ = tcp.set_nodelay(true);
        // actix-web would wait for ever on a caller who neither reads nor closes.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&tcp).set_tcp_user_timeout(Some(self.idle.saturating_add(LAST_CHANCE)));
        CallerSocket::new(tcp, self.large_buffers.clone(), self.count.clone())
    }
}
