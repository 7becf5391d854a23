//! `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, in upper case or else in lower case.

use hyper_util::client::proxy::matcher::Matcher;
use secrecy::{ExposeSecret, SecretString};

use super::{BaseUrl, Config, ConfigError};

/// The proxy that a provider is reached through.
#[derive(Debug)]
pub(crate) struct Proxy {
    pub host: String,
    pub port: u16,
    /// The value of `Proxy-Authorization`.
    pub credentials: Option<SecretString>,
}

impl Proxy {
    pub(super) fn for_url(url: &BaseUrl, config: &Config) -> Result<Option<Self>, ConfigError> {
        let read = |name: &str| config.variable(name).or_else(|| config.variable(&name.to_lowercase()));
        let name = if url.is_https { "HTTPS_PROXY" } else { "HTTP_PROXY" };
        let Some(address) = read(name) else { return Ok(None) };
        // The variable's value may hold a password, so it is never shown.
        let mistake = || {
            ConfigError::new("base_url", format!("`{name}` is not an HTTP proxy's address"))
                .fix("write it like http://user:password@proxy:3128")
        };
        let exceptions = read("NO_PROXY").unwrap_or_default();
        let matcher =
            Matcher::builder().all(address.expose_secret().trim()).no(exceptions.expose_secret()).build_strict();
        let target = format!("http://{}", url.authority).parse().map_err(|_| mistake())?;
        let Some(proxy) = matcher.map_err(|_| mistake())?.intercept(&target) else { return Ok(None) };
        let host = proxy.uri().host().filter(|_| proxy.uri().scheme_str() == Some("http")).ok_or_else(mistake)?;
        Ok(Some(Self {
            host: host.trim_matches(['[', ']']).into(),
            port: proxy.uri().port_u16().unwrap_or(80),
            credentials: proxy.basic_auth().and_then(|value| value.to_str().ok()).map(Into::into),
        }))
    }
}
