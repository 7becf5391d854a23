//! Opens connections: name lookup, TCP and TLS. awc only ever sees the plain HTTP inside.

use std::{cell::OnceCell, io, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName},
};
use secrecy::ExposeSecret;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream, lookup_host},
    sync::Mutex,
    time::{Instant, sleep},
};
use tokio_rustls::TlsConnector;

use super::{
    repairs::KnownRepairs,
    socket::{Io, Socket},
};
use crate::config::{BaseUrl, ConfigError, ProviderSettings, Proxy};

const LOOKUP_TTL: Duration = Duration::from_secs(30);
const MAX_PROXY_REPLY_SIZE: usize = 16 << 10;
/// How long one address has before the next is tried beside it, so that a dead IPv6 route costs little.
const HEAD_START: Duration = Duration::from_millis(250);
/// Keeps NAT mappings alive under a model that thinks for minutes, and finds dead peers.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));

/// The system's roots, read once and only if some provider needs TLS.
#[derive(Default)]
pub(crate) struct RootCertificates(OnceCell<Arc<RootCertStore>>);

impl RootCertificates {
    /// A TLS client that trusts the system's roots and `extra`. `user` names whom it is for, in a mistake.
    pub fn client_config(&self, extra: &[CertificateDer<'static>], user: &str) -> Result<ClientConfig, ConfigError> {
        let mut roots = Arc::clone(self.0.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            Arc::new(roots)
        }));
        if !extra.is_empty() {
            Arc::make_mut(&mut roots).add_parsable_certificates(extra.iter().cloned());
        }
        let mistake = |why: &str| ConfigError::new("", format!("{user} cannot use TLS: {why}"));
        if roots.is_empty() {
            return Err(
                mistake("this system has no root certificates").fix("install `ca-certificates`, or set `ca_file`")
            );
        }
        // An application's own choice comes first. Ours is rustls's default, which has post-quantum key exchange.
        let aws_lc = || Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let crypto = rustls::crypto::CryptoProvider::get_default().cloned().unwrap_or_else(aws_lc);
        let versions = ClientConfig::builder_with_provider(crypto).with_safe_default_protocol_versions();
        Ok(versions.map_err(|error| mistake(&error.to_string()))?.with_root_certificates(roots).with_no_client_auth())
    }

    fn connector(&self, provider: &ProviderSettings) -> Result<TlsConnector, ConfigError> {
        let mut config = self.client_config(&provider.extra_roots, &format!("provider `{}`", provider.name))?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }
}

/// What all threads share about reaching one provider.
pub(crate) struct Connector {
    pub provider: Arc<ProviderSettings>,
    tls: Option<TlsConnector>,
    /// Held during a lookup, so that a burst of connections makes one.
    addresses: Mutex<Option<(Instant, Vec<SocketAddr>)>>,
    pub(super) repairs: KnownRepairs,
}

impl Connector {
    pub fn new(provider: Arc<ProviderSettings>, roots: &RootCertificates) -> Result<Self, ConfigError> {
        let tls = provider.url.is_https.then(|| roots.connector(&provider)).transpose()?;
        Ok(Self { provider, tls, addresses: Mutex::new(None), repairs: KnownRepairs::default() })
    }

    pub(super) async fn dial(&self) -> io::Result<Socket> {
        let url = &self.provider.url;
        #[cfg(test)]
        if let Some(io) = in_memory::dial(&url.host) {
            return io.map(Socket::new);
        }
        let proxy = self.provider.proxy.as_ref();
        let (host, port) = proxy.map_or((&url.host, url.port), |proxy| (&proxy.host, proxy.port));
        let mut tcp = first_to_connect(self.look_up(host, port).await?).await?;
        if let Some(proxy) = proxy {
            tunnel(&mut tcp, proxy, url).await?;
        }
        tcp.set_nodelay(true)?;
        SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE)?;
        let io: Box<dyn Io> = match &self.tls {
            Some(tls) => {
                Box::new(tls.connect(ServerName::try_from(url.host.clone()).map_err(io::Error::other)?, tcp).await?)
            }
            None => Box::new(tcp),
        };
        Ok(Socket::new(io))
    }

    async fn look_up(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let mut known = self.addresses.lock().await;
        if let Some((_, addresses)) = known.as_ref().filter(|(at, _)| at.elapsed() < LOOKUP_TTL) {
            return Ok(addresses.clone());
        }
        // Old addresses are a better bet than none when only the resolver is down.
        let found = lookup_host((host, port)).await.map(Vec::from_iter);
        let addresses = found.or_else(|error| known.take().map(|(_, old)| old).ok_or(error));
        // A resolver that cannot open its own files only says that it knows no such name.
        let addresses = addresses.map_err(|error| TcpSocket::new_v4().err().unwrap_or(error))?;
        *known = Some((Instant::now(), addresses.clone()));
        Ok(addresses)
    }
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

async fn first_to_connect(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut untried = addresses.into_iter();
    let mut connecting = FuturesUnordered::new();
    let mut failures = Vec::new();
    loop {
        connecting.extend(untried.next().map(TcpStream::connect));
        tokio::select! {
            connected = connecting.next() => match connected {
                Some(Ok(tcp)) => return Ok(tcp),
                Some(Err(error)) => failures.push(error),
                None => return Err(most_telling(failures)),
            },
            () = sleep(HEAD_START), if untried.len() > 0 => {}
        }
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
#[cfg(test)]
pub(crate) mod in_memory {
    use std::{cell::RefCell, io};

    use super::Io;

    type Network = Box<dyn Fn(&str) -> io::Result<Box<dyn Io>>>;

    thread_local!(static NETWORK: RefCell<Option<Network>> = RefCell::default());

    /// Sends this thread's connections to `accept`, which is given the host's name.
    pub(crate) fn install<T: Io + 'static>(accept: impl Fn(&str) -> io::Result<T> + 'static) {
        NETWORK.set(Some(Box::new(move |host| Ok(Box::new(accept(host)?)))));
    }

    pub(super) fn dial(host: &str) -> Option<io::Result<Box<dyn Io>>> {
        NETWORK.with_borrow(|network| network.as_ref().map(|accept| accept(host)))
    }
}
