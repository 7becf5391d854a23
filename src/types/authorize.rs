//! The hook that gives each request to a provider its credentials.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use secrecy::SecretString;

/// Any error, as a hook returns it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Gives each request to a provider its credentials. An async closure is one too.
///
/// It is called for every attempt and health check, so it should keep its tokens. It runs on Understudy's threads and
/// must not block. If it fails, or takes longer than the provider's `connect` timeout, that provider is out until a
/// probe succeeds, and the request goes on to the next.
///
/// ```
/// use understudy::{AuthHeaders, AuthRequest, ProviderConfig};
///
/// # async fn token_from_vault() -> std::io::Result<String> { Ok("token".into()) }
/// let provider = ProviderConfig::new("internal", "https://llm.example.com/v1")
///     .authorize(async |_: AuthRequest| Ok(AuthHeaders::bearer(token_from_vault().await?)));
/// ```
pub trait Authorize: Send + Sync + 'static {
    /// The headers to add to `request`.
    fn authorize(&self, request: AuthRequest) -> BoxFuture<'_, Result<AuthHeaders, BoxError>>;
}

impl<F, R> Authorize for F
where
    F: Fn(AuthRequest) -> R + Send + Sync + 'static,
    R: Future<Output = Result<AuthHeaders, BoxError>> + Send + 'static,
{
    fn authorize(&self, request: AuthRequest) -> BoxFuture<'_, Result<AuthHeaders, BoxError>> {
        self(request).boxed()
    }
}

impl Authorize for Arc<dyn Authorize> {
    fn authorize(&self, request: AuthRequest) -> BoxFuture<'_, Result<AuthHeaders, BoxError>> {
        (**self).authorize(request)
    }
}

impl fmt::Debug for dyn Authorize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Authorize")
    }
}

/// A request that is about to be sent to a provider.
#[derive(Clone)]
#[non_exhaustive]
pub struct AuthRequest {
    /// Such as `POST`.
    pub method: String,
    /// The whole URL, with its query.
    pub url: String,
    /// The body, in the pieces that are sent one after the other.
    pub body: Vec<Bytes>,
}

// Prompts must not reach a log by way of `{:?}`.
impl fmt::Debug for AuthRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AuthRequest").field("method", &self.method).field("url", &self.url).finish_non_exhaustive()
    }
}

/// The headers that authorise one request. Its secrets are taken out of whatever the provider sends back.
#[derive(Clone, Debug, Default)]
pub struct AuthHeaders {
    pub(crate) headers: Vec<(String, SecretString)>,
    pub(crate) secrets: Vec<SecretString>,
}

impl AuthHeaders {
    /// No header yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// `Authorization: Bearer TOKEN`.
    pub fn bearer(token: impl Into<String>) -> Self {
        let token = token.into();
        let mut headers = Self::new().header("authorization", format!("Bearer {token}"));
        headers.secrets.push(token.into());
        headers
    }

    /// Adds a header whose value is a secret.
    pub fn secret(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let value = value.into();
        self.secrets.push(value.as_str().into());
        self.header(name, value)
    }

    /// Adds a header whose value is no secret, such as a date. The HTTP client's own, such as `Expect`, are left out.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into().into()));
        self
    }
}
