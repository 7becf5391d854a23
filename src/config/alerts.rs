//! `[alerts]`.

use std::sync::Arc;

use awc::http::Uri;
use secrecy::{ExposeSecret, SecretString};

use super::{Config, ConfigError, ProviderConfig, ProviderSettings, sections::section};

section! {
    /// `[alerts]`: where outages and spent budgets are posted.
    Alerts {
        /// A URL that takes JSON, such as a Slack webhook.
        webhook_url: Option<String> = None,
        /// The variable that holds that URL, which is often a secret.
        webhook_url_env: Option<String> = None,
    }
}

#[derive(Debug)]
pub(crate) struct Webhook {
    /// Its host, as a provider without a key, since it is reached in the same way.
    pub host: Arc<ProviderSettings>,
    /// Its path and query.
    pub target: SecretString,
}

impl Webhook {
    pub(super) fn new(config: &Config) -> Result<Option<Self>, ConfigError> {
        let (setting, url) = match (&config.alerts.webhook_url, &config.alerts.webhook_url_env) {
            (None, None) => return Ok(None),
            (Some(url), None) => ("alerts.webhook_url", url.trim().into()),
            (None, Some(variable)) => ("alerts.webhook_url_env", config.key_from("alerts.webhook_url_env", variable)?),
            (Some(_), Some(_)) => {
                let cause = "there is both `webhook_url` and `webhook_url_env`";
                return Err(ConfigError::new("alerts.webhook_url_env", cause).fix("keep one"));
            }
        };
        // The URL is never shown, because whoever has it can post.
        let mistake =
            || ConfigError::new(setting, "the webhook's URL must be http or https, without a user or password");
        let url: Uri = url.expose_secret().parse().map_err(|_| mistake())?;
        let (scheme, authority) = url.scheme_str().zip(url.authority()).ok_or_else(mistake)?;
        let host = ProviderConfig::new("the webhook", format!("{scheme}://{authority}"));
        let host = ProviderSettings::new(&host, 0, config).map_err(|_| mistake())?;
        let query = url.query().map_or_default(|query| format!("?{query}"));
        Ok(Some(Self { host: host.into(), target: format!("{}{query}", url.path()).into() }))
    }
}
