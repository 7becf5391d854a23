//! Asks a provider's [`Authorize`] hook for one request's headers.

use std::panic::AssertUnwindSafe;

use actix_http::header::{HeaderMap, HeaderName, HeaderValue};
use futures_util::FutureExt;
use secrecy::ExposeSecret;

use crate::{
    clock::timeout,
    config::{ProviderSettings, belongs_to_http_client},
    types::{AuthRequest, Authorize, Delivery, Failure, Scope, Verdict, one_line},
    wire::Redactor,
};

/// Adds the hook's headers to `headers`, and returns the redactor for their secrets.
pub(super) async fn authorize(
    hook: &dyn Authorize,
    provider: &ProviderSettings,
    request: AuthRequest,
    headers: &mut HeaderMap,
) -> Result<Redactor, Failure> {
    let asking = AssertUnwindSafe(async { hook.authorize(request).await }).catch_unwind();
    let granted = match timeout(provider.timeouts.connect, asking).await {
        Some(Ok(Ok(granted))) => granted,
        Some(Ok(Err(error))) => return Err(no_credentials(&error.to_string())),
        Some(Err(_)) => return Err(no_credentials("the hook panicked")),
        None => return Err(no_credentials("none came within `connect`")),
    };
    for (name, value) in &granted.headers {
        let name = HeaderName::try_from(name).ok();
        let value = HeaderValue::from_str(value.expose_secret().trim()).ok();
        let (name, value) = name.zip(value).ok_or_else(|| no_credentials("a header has a forbidden character"))?;
        if !belongs_to_http_client(&name) {
            headers.insert(name, value);
        }
    }
    Ok(Redactor::new(granted.secrets.iter().map(|secret| secret.expose_secret().trim())))
}

fn no_credentials(why: &str) -> Failure {
    let mut failure = Failure::new(Verdict::Unusable, Delivery::Unsent, "it has no credentials").within(Scope::Account);
    failure.said = Some(one_line(why));
    failure
}
