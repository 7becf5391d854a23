//! A connection to Redis, alone or in a Redis Cluster, that is made again whenever it fails.

use std::{
    io,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, FromRedisValue, IntoConnectionInfo, RedisResult,
    ScriptInvocation, TlsCertificates, aio::MultiplexedConnection, cluster::ClusterClient,
    cluster_async::ClusterConnection,
};
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject};
use secrecy::ExposeSecret;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;

use crate::{
    config::{Config, ConfigError, Redis},
    store::lock,
    types::one_line,
    upstream::RootCertificates,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Where Redis is, and what this process is called there.
pub(super) struct Server {
    address: ConnectionInfo,
    /// Our own, because the Redis client's TLS uses rustls's process-wide provider, which is the application's to set.
    tls: Option<TlsConnector>,
    ca_file: Option<Vec<u8>>,
    prefix: String,
    pub process_id: String,
}

impl Server {
    pub fn new(rules: &Redis, config: &Config) -> Result<Arc<Self>, ConfigError> {
        // The parser's own message might show the password.
        let address = rules.url(config)?.expose_secret().trim().into_connection_info().map_err(|_| {
            ConfigError::new("redis.url", "the Redis URL cannot be read")
                .fix("write it like redis://HOST:6379 or rediss://HOST:6380")
        })?;
        let ca_file = rules.ca_file.as_ref().map(|path| std::fs::read(config.beside_file(path))).transpose();
        let ca_file =
            ca_file.map_err(|error| ConfigError::new("redis.ca_file", format!("`ca_file` cannot be read: {error}")))?;
        let roots: Vec<_> = ca_file.iter().flat_map(|pem| CertificateDer::pem_slice_iter(pem)).flatten().collect();
        let has_tls = matches!(address.addr(), ConnectionAddr::TcpTls { .. });
        if ca_file.is_some() && (roots.is_empty() || !has_tls) {
            return Err(ConfigError::new("redis.ca_file", "`ca_file` needs PEM certificates and a rediss:// URL"));
        }
        let tls = has_tls.then(|| RootCertificates::default().client_config(&roots, "Redis")).transpose()?;
        Ok(Arc::new(Self {
            address,
            tls: tls.map(|config| Arc::new(config).into()),
            ca_file,
            prefix: rules.prefix.trim().into(),
            process_id: format!("{:016x}", rand::random::<u64>()),
        }))
    }

    pub fn key(&self, name: &str) -> String {
        format!("{{{}}}:v1:{name}", self.prefix)
    }

    async fn connect(&self) -> RedisResult<Transport> {
        let mut single = self.connect_to_node().await?;
        let info: String = redis::cmd("INFO").arg("cluster").query_async(&mut single).await.unwrap_or_default();
        if info.contains("cluster_enabled:1") {
            self.connect_to_cluster().await.map(Transport::Cluster)
        } else {
            Ok(Transport::Single(single))
        }
    }

    async fn connect_to_node(&self) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let (Some(tls), ConnectionAddr::TcpTls { host, port, .. }) = (&self.tls, self.address.addr()) else {
            return Client::open(self.address.clone())?.get_multiplexed_async_connection_with_config(&config).await;
        };
        let tcp = TcpStream::connect((&**host, *port)).await?;
        tcp.set_nodelay(true)?;
        let stream = tls.connect(ServerName::try_from(host.clone()).map_err(io::Error::other)?, tcp).await?;
        let (connection, driver) =
            MultiplexedConnection::new_with_config(self.address.redis_settings(), stream, config).await?;
        tokio::spawn(driver);
        Ok(connection)
    }

    /// The cluster client dials its nodes itself. With TLS it panics if rustls cannot choose a provider.
    async fn connect_to_cluster(&self) -> RedisResult<ClusterConnection> {
        let mut cluster = ClusterClient::builder([self.address.clone()]);
        if let Some(pem) = &self.ca_file {
            cluster = cluster.certs(TlsCertificates { client_tls: None, root_cert: Some(pem.clone()) });
        }
        let no_provider =
            |_| io::Error::other("rustls has no default provider: call `CryptoProvider::install_default`");
        AssertUnwindSafe(cluster.build()?.get_async_connection()).catch_unwind().await.map_err(no_provider)?
    }
}

#[derive(Clone)]
enum Transport {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

pub(super) struct Connection {
    pub server: Arc<Server>,
    transport: Mutex<Option<Transport>>,
    /// Held while connecting, so that a burst of requests makes one connection.
    connecting: tokio::sync::Mutex<()>,
}

impl Connection {
    pub fn new(server: Arc<Server>) -> Self {
        Self { server, transport: Mutex::new(None), connecting: Default::default() }
    }

    /// Connects unless it is connected. The connection lives on the calling thread's runtime.
    pub async fn connect(&self) -> Result<(), String> {
        let connecting = async {
            let _connecting = self.connecting.lock().await;
            if lock(&self.transport).is_none() {
                let transport = self.server.connect().await?;
                *lock(&self.transport) = Some(transport);
            }
            Ok(())
        };
        within(CONNECT_TIMEOUT, connecting).await
    }

    /// Runs a script, and loads it first if Redis has lost it. Any failure drops the connection.
    pub async fn run<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>, limit: Duration) -> Result<T, String> {
        let transport = lock(&self.transport).clone().ok_or("it is not connected")?;
        let result = match transport {
            Transport::Single(mut single) => within(limit, script.invoke_async(&mut single)).await,
            Transport::Cluster(mut cluster) => within(limit, script.invoke_async(&mut cluster)).await,
        };
        if result.is_err() {
            *lock(&self.transport) = None;
        }
        result
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = RedisResult<T>>) -> Result<T, String> {
    let result = timeout(limit, work).await.map_err(|_| format!("it did not answer in {} ms", limit.as_millis()))?;
    result.map_err(|error| one_line(&error.to_string()))
}
