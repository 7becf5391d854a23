//! Opens connections: name lookup, TCP and TLS. awc only ever sees the plain HTTP inside.

use std::{
    cell::Cell,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use rustls::pki_types::ServerName;
use secrecy::ExposeSecret;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::{Notify, Semaphore, SemaphorePermit},
    time::sleep,
};
use tokio_rustls::TlsConnector;

use super::{
    RootCertificates,
    repairs::KnownRepairs,
    resolver::Resolver,
    socket::{Io, Socket},
};
use crate::{
    clock,
    config::{BaseUrl, ConfigError, Credentials, ProviderSettings, Proxy},
    store::lock,
    types::Authorize,
};

const MAX_PROXY_REPLY_SIZE: usize = 16 << 10;
/// In a mass failover, thousands of TLS handshakes at once would all be too slow, and blame a healthy provider.
const MAX_HANDSHAKES: usize = 64;
/// How long one address has before the next is tried beside it, so that a dead IPv6 route costs little.
const HEAD_START: Duration = Duration::from_millis(250);
/// How much longer it has for TLS, once it has accepted the connection.
const TLS_HEAD_START: Duration = Duration::from_secs(1);
/// A connection whose packets go unacknowledged for this long is dead, as when a NAT has dropped it.
pub(super) const ACK_TIMEOUT: Duration = Duration::from_secs(10);
/// Keeps NAT mappings alive under a model that thinks for minutes. Several fit in `ACK_TIMEOUT`, so some may be lost.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(5)).with_interval(Duration::from_secs(1));

/// Ends a dial that was waiting for its turn, so that its request takes a pooled connection instead.
#[derive(Debug, thiserror::Error)]
#[error("a pooled connection has come free")]
pub(super) struct ConnectionFreed;

/// What all threads share about reaching one provider.
pub(crate) struct Connector {
    pub provider: Arc<ProviderSettings>,
    /// The user's own hook, or the one for the cloud's usual credentials.
    pub(super) authorizer: Option<Arc<dyn Authorize>>,
    tls: Option<TlsConnector>,
    /// For the proxy, if there is one.
    resolver: Resolver,
    handshakes: Semaphore,
    last_connected: Mutex<Option<Instant>>,
    pub(super) repairs: KnownRepairs,
}

impl Connector {
    pub fn new(provider: Arc<ProviderSettings>, roots: &RootCertificates) -> Result<Self, ConfigError> {
        let tls = || {
            let mut config = roots.client_config(&provider.extra_roots, &format!("provider `{}`", provider.name))?;
            config.alpn_protocols = vec![b"http/1.1".to_vec()];
            Ok(Arc::new(config).into())
        };
        let resolver = match &provider.proxy {
            Some(proxy) => Resolver::new(&proxy.host, proxy.port),
            None => Resolver::new(&provider.url.host, provider.url.port),
        };
        let authorizer = match &provider.credentials {
            Credentials::Hook(hook) => Some(hook.clone()),
            #[cfg(any(feature = "aws", feature = "azure", feature = "gcp"))]
            Credentials::Cloud(cloud) => Some(super::cloud::authorizer(cloud, &provider, roots)?),
            _ => None,
        };
        Ok(Self {
            authorizer,
            tls: provider.url.is_https.then(tls).transpose()?,
            provider,
            resolver,
            handshakes: Semaphore::new(MAX_HANDSHAKES),
            last_connected: Mutex::new(None),
            repairs: KnownRepairs::default(),
        })
    }

    /// Opens a connection. `freed` announces those that return to the caller's pool. A health check has no pool, and
    /// does not wait for a turn.
    pub(super) async fn dial(&self, freed: Option<&Notify>) -> io::Result<Socket> {
        let began = clock::now();
        let _turn = match freed.filter(|_| self.tls.is_some()) {
            Some(freed) => Some(self.wait_for_turn(freed, began).await?),
            None => None,
        };
        let io = clock::timeout_at(self.deadline(began), self.connect()).await.ok_or_else(timed_out)??;
        *lock(&self.last_connected) = Some(clock::now());
        Ok(Socket::new(io))
    }

    /// Time in the queue does not count toward `connect` while other dials succeed.
    fn deadline(&self, began: Instant) -> Instant {
        lock(&self.last_connected).map_or(began, |last| last.max(began)) + self.provider.timeouts.connect
    }

    async fn wait_for_turn(&self, freed: &Notify, began: Instant) -> io::Result<SemaphorePermit<'_>> {
        let no_progress = async {
            while clock::now() < self.deadline(began) {
                clock::sleep_until(self.deadline(began)).await;
            }
        };
        tokio::select! {
            biased;
            turn = self.handshakes.acquire() => turn.map_err(io::Error::other),
            () = freed.notified() => Err(io::Error::other(ConnectionFreed)),
            () = no_progress => Err(timed_out()),
        }
    }

    /// Tries the addresses in turn, each after a head start for the one before, and takes the first that works.
    async fn connect(&self) -> io::Result<Box<dyn Io>> {
        #[cfg(feature = "testing")]
        if let Some(io) = in_memory::dial(&self.provider.url.host) {
            return io;
        }
        let mut untried = self.resolver.addresses().await?.into_iter();
        let has_tcp = &Cell::new(false);
        let mut connecting = FuturesUnordered::new();
        let mut failures = Vec::new();
        loop {
            connecting.extend(untried.next().map(|address| self.connect_to(address, has_tcp)));
            let head_start = async {
                sleep(HEAD_START).await;
                if has_tcp.take() {
                    sleep(TLS_HEAD_START).await;
                }
            };
            tokio::select! {
                connected = connecting.next() => match connected {
                    Some(Ok(io)) => return Ok(io),
                    Some(Err(error)) => failures.push(error),
                    None => return Err(most_telling(failures)),
                },
                () = head_start, if untried.len() > 0 => {}
            }
        }
    }

    async fn connect_to(&self, address: SocketAddr, has_tcp: &Cell<bool>) -> io::Result<Box<dyn Io>> {
        let url = &self.provider.url;
        let mut tcp = TcpStream::connect(address).await?;
        has_tcp.set(true);
        tcp.set_nodelay(true)?;
        SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE)?;
        #[cfg(target_os = "linux")]
        SockRef::from(&tcp).set_tcp_user_timeout(Some(ACK_TIMEOUT))?;
        if let Some(proxy) = &self.provider.proxy {
            tunnel(&mut tcp, proxy, url).await?;
        }
        let io: Box<dyn Io> = match &self.tls {
            Some(tls) => {
                let name = ServerName::try_from(url.host.clone()).map_err(io::Error::other)?;
                Box::new(tls.connect(name, tcp).await?)
            }
            None => Box::new(tcp),
        };
        self.resolver.prefer(address);
        Ok(io)
    }
}

fn timed_out() -> io::Error {
    io::ErrorKind::TimedOut.into()
}

/// Has a proxy join us to the provider. Its reply is read a byte at a time, so that nothing after it is taken.
async fn tunnel(tcp: &mut TcpStream, proxy: &Proxy, url: &BaseUrl) -> io::Result<()> {
    let target = if url.host.contains(':') {
        format!("[{}]:{}", url.host, url.port)
    } else {
        format!("{}:{}", url.host, url.port)
    };
    let credentials =
        proxy.credentials.as_ref().map(|value| format!("proxy-authorization: {}\r\n", value.expose_secret()));
    tcp.write_all(
        format!("CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n{}\r\n", credentials.unwrap_or_default()).as_bytes(),
    )
    .await?;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_PROXY_REPLY_SIZE {
        head.push(tcp.read_u8().await?);
    }
    match String::from_utf8_lossy(&head).split_whitespace().nth(1).and_then(|status| status.parse::<u16>().ok()) {
        Some(200..300) => Ok(()),
        Some(status) => Err(io::Error::other(format!("the proxy answered {status}"))),
        None => Err(io::Error::other("the proxy's answer was not HTTP")),
    }
}

/// An address of a family that this machine cannot use says least about the provider.
fn most_telling(failures: Vec<io::Error>) -> io::Error {
    let weight = |error: &io::Error| match error.kind() {
        io::ErrorKind::NetworkUnreachable => 0,
        io::ErrorKind::AddrNotAvailable => 1,
        _ => 2 + u8::from(is_our_shortage(error)),
    };
    failures.into_iter().max_by_key(weight).unwrap_or_else(|| io::Error::other("the name has no address"))
}

/// We are out of descriptors, ports or memory, which is no fault of the provider's.
pub(super) fn is_our_shortage(error: &io::Error) -> bool {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::AddrNotAvailable)
        || (cfg!(unix) && matches!(error.raw_os_error(), Some(ENFILE | EMFILE)))
}

/// Connections without sockets, so that whole systems can be tested on a paused clock.
#[cfg(feature = "testing")]
pub(crate) mod in_memory {
    use std::{cell::RefCell, io};

    use super::Io;

    type Network = Box<dyn Fn(&str) -> io::Result<Box<dyn Io>>>;

    thread_local!(static NETWORK: RefCell<Option<Network>> = RefCell::default());

    /// Sends this thread's connections to `accept`, which is given the host's name.
    pub(crate) fn install<T: Io + 'static>(accept: impl Fn(&str) -> io::Result<T> + 'static) {
        NETWORK.set(Some(Box::new(move |host| Ok(Box::new(accept(host)?)))));
    }

    pub(crate) fn uninstall() {
        NETWORK.set(None);
    }

    pub(crate) fn is_installed() -> bool {
        NETWORK.with_borrow(Option::is_some)
    }

    pub(super) fn dial(host: &str) -> Option<io::Result<Box<dyn Io>>> {
        NETWORK.with_borrow(|network| network.as_ref().map(|accept| accept(host)))
    }
}
