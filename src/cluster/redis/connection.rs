//! A connection to Redis, alone, in a Redis Cluster or behind Sentinel, that is made again whenever it fails.

use std::{
    collections::BTreeSet,
    io,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::select_ok};
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, FromRedisValue, IntoConnectionInfo,
    RedisConnectionInfo, RedisResult, ScriptInvocation, TlsCertificates, Value, aio::MultiplexedConnection,
    cluster::ClusterClient, cluster_async::ClusterConnection,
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
    /// The nodes that the settings name. Any one of them is enough.
    seeds: Vec<ConnectionInfo>,
    /// The nodes that a cluster had at the last connection, for when every seed has died.
    discovered: Mutex<Vec<ConnectionInfo>>,
    /// The name under which the seeds, which are then Sentinels, know the master.
    sentinel_master: Option<String>,
    /// Our own, because the Redis client's TLS uses rustls's process-wide provider, which is the application's to set.
    tls: Option<TlsConnector>,
    ca_file: Option<Vec<u8>>,
    prefix: String,
    pub process_id: String,
}

impl Server {
    pub fn new(rules: &Redis, config: &Config) -> Result<Arc<Self>, ConfigError> {
        // The parser's own message might show the password.
        let unreadable = |_| {
            ConfigError::new("redis.url", "the Redis URL cannot be read")
                .fix("write it like redis://HOST:6379 or rediss://HOST:6380")
        };
        let urls = rules.url(config)?;
        let seeds = split_urls(urls.expose_secret()).map(IntoConnectionInfo::into_connection_info);
        let seeds: Vec<_> = seeds.collect::<Result<_, _>>().map_err(unreadable)?;
        let ca_file = rules.ca_file.as_ref().map(|path| std::fs::read(config.beside_file(path))).transpose();
        let ca_file =
            ca_file.map_err(|error| ConfigError::new("redis.ca_file", format!("`ca_file` cannot be read: {error}")))?;
        let roots: Vec<_> = ca_file.iter().flat_map(|pem| CertificateDer::pem_slice_iter(pem)).flatten().collect();
        let has_tls = seeds.iter().any(|seed| matches!(seed.addr(), ConnectionAddr::TcpTls { .. }));
        if ca_file.is_some() && (roots.is_empty() || !has_tls) {
            return Err(ConfigError::new("redis.ca_file", "`ca_file` needs PEM certificates and a rediss:// URL"));
        }
        let tls = has_tls.then(|| RootCertificates::default().client_config(&roots, "Redis")).transpose()?;
        Ok(Arc::new(Self {
            seeds,
            discovered: Mutex::default(),
            sentinel_master: rules.sentinel_master.as_ref().map(|name| name.trim().into()),
            tls: tls.map(|config| Arc::new(config).into()),
            ca_file,
            prefix: rules.prefix.trim().into(),
            process_id: format!("{:016x}", rand::random::<u64>()),
        }))
    }

    pub fn key(&self, name: &str) -> String {
        format!("{{{}}}:v1:{name}", self.prefix)
    }

    /// Asks all known nodes at once, since a dead one may never answer.
    async fn connect(&self) -> RedisResult<Transport> {
        let nodes = [self.seeds.clone(), lock(&self.discovered).clone()].concat();
        let connecting = nodes.iter().map(|node| Box::pin(self.connect_through(node)));
        Ok(select_ok(connecting).await?.0)
    }

    async fn connect_through(&self, node: &ConnectionInfo) -> RedisResult<Transport> {
        if let Some(name) = &self.sentinel_master {
            return self.connect_to_master(node, name).await.map(Transport::Single);
        }
        let mut single = self.connect_to_node(node).await?;
        // A cluster's client needs this command anyway, so an ACL that allows the cluster allows this.
        let slots = redis::cmd("CLUSTER").arg("SLOTS").query_async::<Vec<Vec<Value>>>(&mut single).await;
        match slots {
            Ok(slots) => {
                let nodes = slots.iter().flatten().filter_map(host_and_port).collect::<BTreeSet<_>>();
                *lock(&self.discovered) = nodes.into_iter().map(|(host, port)| moved(node, host, port)).collect();
                self.connect_to_cluster(node).await.map(Transport::Cluster)
            }
            Err(error) if error.is_io_error() => Err(error),
            Err(_) => Ok(Transport::Single(single)),
        }
    }

    /// The URL's password and database are the master's. A Sentinel may want the same password, or none.
    async fn connect_to_master(&self, sentinel: &ConnectionInfo, name: &str) -> RedisResult<MultiplexedConnection> {
        let ask = async |settings: RedisConnectionInfo| {
            let mut connection = self.connect_to_node(&sentinel.clone().set_redis_settings(settings)).await?;
            let mut question = redis::cmd("SENTINEL");
            question
                .arg("GET-MASTER-ADDR-BY-NAME")
                .arg(name)
                .query_async::<Option<(String, u16)>>(&mut connection)
                .await
        };
        let master = match ask(RedisConnectionInfo::default()).await {
            Err(error) if !error.is_io_error() => ask(sentinel.redis_settings().clone().set_db(0)).await?,
            master => master?,
        };
        let (host, port) = master.ok_or_else(|| io::Error::other("Sentinel knows no master of that name"))?;
        self.connect_to_node(&moved(sentinel, host, port)).await
    }

    async fn connect_to_node(&self, node: &ConnectionInfo) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let (Some(tls), ConnectionAddr::TcpTls { host, port, .. }) = (&self.tls, node.addr()) else {
            return Client::open(node.clone())?.get_multiplexed_async_connection_with_config(&config).await;
        };
        let tcp = TcpStream::connect((&**host, *port)).await?;
        tcp.set_nodelay(true)?;
        let stream = tls.connect(ServerName::try_from(host.clone()).map_err(io::Error::other)?, tcp).await?;
        let (connection, driver) =
            MultiplexedConnection::new_with_config(node.redis_settings(), stream, config).await?;
        tokio::spawn(driver);
        Ok(connection)
    }

    /// The cluster client dials its nodes itself. With TLS it panics if rustls cannot choose a provider.
    async fn connect_to_cluster(&self, node: &ConnectionInfo) -> RedisResult<ClusterConnection> {
        let mut cluster = ClusterClient::builder([node.clone()]);
        if let Some(pem) = &self.ca_file {
            cluster = cluster.certs(TlsCertificates { client_tls: None, root_cert: Some(pem.clone()) });
        }
        let no_provider =
            |_| io::Error::other("rustls has no default provider: call `CryptoProvider::install_default`");
        AssertUnwindSafe(cluster.build()?.get_async_connection()).catch_unwind().await.map_err(no_provider)?
    }
}

/// The URLs in a list with commas. A comma that no URL follows is part of a password.
fn split_urls(list: &str) -> impl Iterator<Item = &str> {
    let is_separator = |at: &usize| {
        list[at + 1..].trim_start().split_once("://").is_some_and(|(scheme, _)| scheme.chars().all(char::is_alphabetic))
    };
    let ends = list.match_indices(',').map(|(at, _)| at).filter(is_separator).chain([list.len()]).collect::<Vec<_>>();
    let mut start = 0;
    ends.into_iter().map(move |end| list[std::mem::replace(&mut start, end + 1)..end].trim())
}

/// A node in the reply to `CLUSTER SLOTS`.
fn host_and_port(node: &Value) -> Option<(String, u16)> {
    let [host, port, ..] = node.as_sequence()? else { return None };
    Some((String::from_redis_value_ref(host).ok()?, u16::from_redis_value_ref(port).ok()?))
}

/// `node`'s settings at another address.
fn moved(node: &ConnectionInfo, host: String, port: u16) -> ConnectionInfo {
    let address = match node.addr().clone() {
        ConnectionAddr::TcpTls { insecure, tls_params, .. } => {
            ConnectionAddr::TcpTls { host, port, insecure, tls_params }
        }
        _ => ConnectionAddr::Tcp(host, port),
    };
    node.clone().set_addr(address)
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
