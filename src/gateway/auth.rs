//! Who may use the gateway: holders of its key or, without one, programs on this machine that are not web pages.

use std::net::IpAddr;

use actix_web::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use aws_lc_rs::digest::{Digest, SHA256, digest};
use secrecy::ExposeSecret;
use subtle::ConstantTimeEq;

use super::respond::HttpError;
use crate::{Config, ConfigError};

/// Headers by which a proxy shows that it passes on somebody else's request.
const FORWARDING_HEADERS: [&str; 8] = [
    "forwarded",
    "via",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-real-ip",
    "cf-connecting-ip",
    "true-client-ip",
];

const KEY_HEADERS: [HeaderName; 2] = [HeaderName::from_static("x-api-key"), HeaderName::from_static("api-key")];

pub(super) struct Auth {
    /// Digests are compared, so that not even the key's length shows in the time taken.
    key: Option<Digest>,
    admin_key: Option<Digest>,
    allowed_hosts: Vec<String>,
    /// There is no socket, so every caller is the application itself.
    is_in_process: bool,
}

impl Auth {
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        let server = &config.server;
        let read = |setting, variable: &Option<String>| {
            let key = variable
                .as_ref()
                .map(|variable| config.key_from(setting, variable))
                .transpose()
                .map_err(|error| config.locate(error))?;
            Ok(key.map(|key| digest(&SHA256, key.expose_secret().as_bytes())))
        };
        let key = read("server.api_key_env", &server.api_key_env)?;
        let admin_key = read("server.admin_key_env", &server.admin_key_env)?;
        if key.zip(admin_key).is_some_and(|(key, admin_key)| key.as_ref() == admin_key.as_ref()) {
            return Err(config
                .locate(ConfigError::new("server.admin_key_env", "the admin key must differ from the callers' key")));
        }
        if key.is_none() && !server.listen.ip().is_loopback() {
            let cause =
                format!("listening on {} without a key would let anybody spend through this gateway", server.listen);
            let fix = "set `api_key_env` under `[server]`, or listen on 127.0.0.1";
            return Err(config.locate(ConfigError::new("server.listen", cause).fix(fix)));
        }
        let allowed_hosts = server.allowed_hosts.iter().map(|host| name_of(authority_of(host.trim())).into()).collect();
        Ok(Self { key, admin_key, allowed_hosts, is_in_process: false })
    }

    #[cfg(feature = "tower")]
    pub fn in_process() -> Self {
        Self { key: None, admin_key: None, allowed_hosts: Vec::new(), is_in_process: true }
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), HttpError> {
        match &self.key {
            Some(key) => demand(key, "its key", headers),
            None if self.is_in_process => Ok(()),
            None => self.check_is_local(headers),
        }
    }

    pub fn check_admin(&self, headers: &HeaderMap) -> Result<(), HttpError> {
        let off = || HttpError::new(404, "not_found", "`/admin` is off until `admin_key_env` is set under `[server]`");
        demand(self.admin_key.as_ref().ok_or_else(off)?, "its admin key", headers)
    }

    /// A page on another site sends its own `Origin`, and one that has rebound its name to us sends its own `Host`.
    fn check_is_local(&self, headers: &HeaderMap) -> Result<(), HttpError> {
        let text = |name| headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or("?"));
        let host = text(header::HOST);
        let origin = text(header::ORIGIN).map(authority_of);
        let is_allowed =
            |authority| self.allowed_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(name_of(authority)));
        let is_loopback = |name: &str| {
            name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        let is_forwarded = headers.keys().any(|name| FORWARDING_HEADERS.contains(&name.as_str()));
        if is_forwarded && !host.into_iter().chain(text(header::X_FORWARDED_HOST)).any(is_allowed) {
            let message = "this gateway has no key, so it refuses what a proxy forwards; set `api_key_env`, or name the host in `allowed_hosts`";
            return Err(HttpError::new(403, "foreign_origin", message));
        }
        if host.is_none_or(|host| is_loopback(name_of(host)) || is_allowed(host))
            && origin.is_none_or(|origin| Some(origin) == host || is_allowed(origin))
        {
            return Ok(());
        }
        let message =
            "this gateway has no key, so it refuses a foreign `Host` or `Origin`; `allowed_hosts` can name it";
        Err(HttpError::new(403, "foreign_origin", message))
    }
}

fn demand(key: &Digest, name: &str, headers: &HeaderMap) -> Result<(), HttpError> {
    let is_right = |offered: &[u8]| digest(&SHA256, offered).as_ref().ct_eq(key.as_ref()).into();
    let refusal =
        || HttpError::new(401, "invalid_api_key", format!("this gateway needs {name}, as `Authorization: Bearer KEY`"));
    credentials(headers).any(is_right).ok_or_else(refusal)
}

/// What tells one caller from another, whichever header it is in.
pub(super) fn identity(headers: &HeaderMap) -> Vec<u8> {
    credentials(headers).collect::<Vec<_>>().join(&b'\n')
}

/// The keys that a caller presents, in any of the headers that SDKs use.
fn credentials(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).map(|value| match value.as_bytes().split_at_checked(7) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => key.trim_ascii(),
        _ => value.as_bytes(),
    });
    bearer.into_iter().chain(KEY_HEADERS.into_iter().filter_map(|name| Some(headers.get(name)?.as_bytes())))
}

fn authority_of(url: &str) -> &str {
    url.split_once("://").map_or(url, |(_, rest)| rest).trim_end_matches('/')
}

fn name_of(authority: &str) -> &str {
    match authority.strip_prefix('[') {
        Some(address) => address.split(']').next(),
        None => authority.split(':').next(),
    }
    .unwrap_or(authority)
}
