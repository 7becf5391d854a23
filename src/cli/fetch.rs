//! A GET of JSON from a server that the user names, with the connections that providers get.

use std::time::Duration;

use actix_http::{Method, header::HeaderMap};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::{
    Config, ConfigError, ProviderConfig,
    config::Settings,
    store::MemoryBudget,
    upstream::{Client, Connector, Destination, RootCertificates},
};

const MAX_REPLY_SIZE: usize = 64 << 20;
/// Somebody is waiting at a terminal.
const TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Server(Client);

impl Server {
    pub fn new(url: &str, key: Option<&SecretString>) -> Result<Self, ConfigError> {
        let mut server = ProviderConfig::new("server", url).with(|server| server.proxy = Some(false));
        if let Some(key) = key {
            server = server.api_key(key.expose_secret());
        }
        let settings = Settings::new(Config::new().provider(server))?;
        let connector = Connector::new(settings.providers[0].clone(), &RootCertificates::default())?;
        Ok(Self(Client::for_health_check(connector.into())))
    }

    /// The JSON at `path` below its URL, or else why none came.
    pub async fn get(&self, path: &str) -> Result<Value, String> {
        let to = Destination::Path(Method::GET, path.into());
        let memory = MemoryBudget::new(MAX_REPLY_SIZE).permit();
        let body = self.0.pass_through_within(TIMEOUT, to, &HeaderMap::new(), &[], memory).await;
        let body = body.map_err(|failure| failure.what.to_string())?;
        serde_json::from_slice(&body).map_err(|_| "its answer is not JSON".into())
    }
}
