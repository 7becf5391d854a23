//! A connection to Redis, alone or in a cluster, that is made again whenever it fails.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use redis::{
    AsyncConnectionConfig, Client, ConnectionInfo, FromRedisValue, IntoConnectionInfo, RedisResult, ScriptInvocation,
    TlsCertificates, aio::MultiplexedConnection, cluster::ClusterClient, cluster_async::ClusterConnection,
};
use secrecy::ExposeSecret;
use tokio::time::timeout;

use crate::{
    config::{Config, ConfigError, Redis},
    store::lock,
    types::one_line,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Where Redis is, and what this process is called there.
pub(crate) struct Server {
    address: ConnectionInfo,
    client: Client,
    roots: Option<TlsCertificates>,
    prefix: String,
    pub(super) router: String,
}

impl Server {
    pub fn new(rules: &Redis, config: &Config) -> Result<Arc<Self>, ConfigError> {
        let url = rules.url(config)?;
        // The parser's own message might show the password.
        let malformed = |_| {
            ConfigError::new("redis.url", "the Redis URL cannot be read")
                .fix("write it like redis://HOST:6379 or rediss://HOST:6380")
        };
        let address = url.expose_secret().trim().into_connection_info().map_err(malformed)?;
        let read = |path: &std::path::PathBuf| {
            std::fs::read(config.beside_file(path))
                .map_err(|error| ConfigError::new("redis.ca_file", format!("`ca_file` cannot be read: {error}")))
        };
        let roots = rules
            .ca_file
            .as_ref()
            .map(read)
            .transpose()?
            .map(|pem| TlsCertificates { client_tls: None, root_cert: Some(pem) });
        let client = match &roots {
            Some(roots) => Client::build_with_tls(address.clone(), roots.clone()).map_err(|_| {
                ConfigError::new("redis.ca_file", "`ca_file` needs PEM certificates and a rediss:// URL")
            })?,
            None => Client::open(address.clone()).map_err(malformed)?,
        };
        if url.expose_secret().trim().starts_with("rediss") {
            // The Redis client only uses the process's default, and panics if that is ambiguous.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        Ok(Arc::new(Self {
            address,
            client,
            roots,
            prefix: rules.prefix.trim().into(),
            router: format!("{:016x}", rand::random::<u64>()),
        }))
    }

    pub(super) fn key(&self, name: &str) -> String {
        format!("{{{}}}:v1:{name}", self.prefix)
    }

    async fn connect(&self) -> RedisResult<Connection> {
        let unhurried = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let mut single = self.client.get_multiplexed_async_connection_with_config(&unhurried).await?;
        let info: String = redis::cmd("INFO").arg("cluster").query_async(&mut single).await.unwrap_or_default();
        if !info.contains("cluster_enabled:1") {
            return Ok(Connection::Single(single));
        }
        let cluster = self
            .roots
            .iter()
            .cloned()
            .fold(ClusterClient::builder([self.address.clone()]), |cluster, roots| cluster.certs(roots));
        cluster.build()?.get_async_connection().await.map(Connection::Cluster)
    }
}

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

pub(super) struct Link {
    pub server: Arc<Server>,
    connection: Mutex<Option<Connection>>,
    connecting: tokio::sync::Mutex<()>,
}

impl Link {
    pub fn new(server: Arc<Server>) -> Self {
        Self { server, connection: Mutex::new(None), connecting: Default::default() }
    }

    /// Connects unless it is connected. The connection lives on the calling thread's runtime.
    pub async fn connect(&self) -> Result<(), String> {
        let connecting = async {
            let _alone = self.connecting.lock().await;
            if lock(&self.connection).is_none() {
                let connection = self.server.connect().await?;
                *lock(&self.connection) = Some(connection);
            }
            Ok(())
        };
        within(CONNECT_TIMEOUT, connecting).await
    }

    /// Runs a script, and loads it first if Redis has lost it. Any failure drops the connection.
    pub async fn run<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>, limit: Duration) -> Result<T, String> {
        let connection = lock(&self.connection).clone().ok_or("it is not connected")?;
        let result = match connection {
            Connection::Single(mut single) => within(limit, script.invoke_async(&mut single)).await,
            Connection::Cluster(mut cluster) => within(limit, script.invoke_async(&mut cluster)).await,
        };
        result.inspect_err(|_| *lock(&self.connection) = None)
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = RedisResult<T>>) -> Result<T, String> {
    let result = timeout(limit, work).await.map_err(|_| format!("it did not answer in {} ms", limit.as_millis()))?;
    result.map_err(|error| one_line(&error.to_string()))
}
