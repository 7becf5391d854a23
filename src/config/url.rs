//! A provider's base URL, taken apart once.

use std::net::IpAddr;

use awc::http::Uri;

use super::{
    ConfigError,
    error::{KEYS_STAY_OUT, names_a_secret},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BaseUrl {
    pub is_https: bool,
    /// A name or an address, without the brackets of IPv6.
    pub host: String,
    pub port: u16,
    /// As the `Host` header has it.
    pub authority: String,
    /// Without a trailing slash.
    pub path: String,
    pub query: Option<String>,
}

/// Whether `host`, a name or an address without brackets, is this machine.
pub(super) fn is_loopback(host: &str) -> bool {
    let name = host.trim_end_matches('.').to_ascii_lowercase();
    name == "localhost"
        || name.ends_with(".localhost")
        || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

impl BaseUrl {
    /// A caller's query with its `?`, without any key and without the parameters that this URL sets itself.
    pub fn callers_query(&self, query: &str) -> String {
        fn name_of(pair: &str) -> &str {
            pair.split_once('=').map_or(pair, |(name, _)| name)
        }
        let is_own = |name: &str| self.query.iter().flat_map(|own| own.split('&')).any(|own| name_of(own) == name);
        let kept: Vec<_> =
            query.split('&').filter(|pair| !names_a_secret(name_of(pair)) && !is_own(name_of(pair))).collect();
        if kept.is_empty() { String::new() } else { format!("?{}", kept.join("&")) }
    }

    /// Whether the path ends in a version of the API, such as `/v1`.
    pub(super) fn ends_in_version(&self) -> bool {
        let last = self.path.rsplit('/').next().unwrap_or_default();
        last.strip_prefix(['v', 'V']).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    }

    /// The path and query of a request to `path`, which may have a query of its own.
    pub fn target(&self, path: &str) -> String {
        let separator = if path.contains('?') { '&' } else { '?' };
        let query = self.query.as_ref().map_or_default(|query| format!("{separator}{query}"));
        format!("{}{path}{query}", self.path)
    }

    pub(super) fn parse(text: &str) -> Result<Self, ConfigError> {
        let mistake = |cause: &str| ConfigError::new("base_url", format!("`base_url` {cause}"));
        let malformed = || mistake("is not an http or https URL").fix(r#"write it like "https://api.openai.com/v1""#);
        if text.trim().is_empty() {
            return Err(mistake("is missing").fix(r#"add a line like `base_url = "https://api.openai.com/v1"`"#));
        }
        let uri: Uri = text.trim().parse().map_err(|_| malformed())?;
        let is_https = match uri.scheme_str() {
            Some("https") => true,
            Some("http") => false,
            _ => return Err(malformed()),
        };
        let authority = uri.authority().filter(|authority| !authority.host().is_empty()).ok_or_else(malformed)?;
        let mut parameters = uri.query().into_iter().flat_map(|query| query.split('&'));
        if authority.as_str().contains('@') || parameters.any(|pair| pair.split('=').take(1).any(names_a_secret)) {
            return Err(mistake("holds a key or a password").fix(KEYS_STAY_OUT));
        }
        if authority.port().is_none() && authority.as_str() != authority.host() {
            return Err(mistake("has a port that is not a number up to 65535"));
        }
        let path = uri.path().trim_end_matches('/');
        let endpoints = ["/chat/completions", "/completions", "/embeddings", "/responses", "/messages", "/models"];
        if let Some(ending) = endpoints.iter().find(|ending| path.to_lowercase().ends_with(*ending)) {
            let fix = "remove that ending, since each endpoint's path is added to the URL";
            return Err(mistake(&format!("ends in `{ending}`")).fix(fix));
        }
        Ok(Self {
            is_https,
            host: authority.host().trim_matches(['[', ']']).to_lowercase(),
            port: authority.port_u16().unwrap_or(if is_https { 443 } else { 80 }),
            authority: authority.as_str().to_lowercase(),
            path: path.into(),
            query: uri.query().map(Into::into),
        })
    }
}
