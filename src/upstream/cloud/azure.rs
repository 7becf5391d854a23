//! Azure: a token from Microsoft Entra.

use reqsign_azure_storage::{
    AzureCliCredentialProvider, Credential, DefaultCredentialProvider, DefaultCredentialProviderBuilder,
};
use reqsign_core::{Context, ProvideCredential, time::Timestamp};

use super::refresh::{Expiring, Refreshed};
use crate::{
    config::{CloudSettings, ProviderSettings},
    types::AuthHeaders,
};

const NOT_FOUND: &str = "`AZURE_OPENAI_API_KEY` is not set, and Entra gave no token";

pub(super) fn entra_token(
    context: Context,
    cloud: &CloudSettings,
    provider: &ProviderSettings,
) -> Refreshed<AuthHeaders> {
    let scope = scope(&provider.url.host);
    let uses_instance_metadata = cloud.uses_instance_metadata;
    Refreshed::new(move || {
        let context = context.clone();
        let chain = if uses_instance_metadata { application_chain() } else { application_chain().no_imds() };
        async move {
            let mut credential = chain.with_scope(scope)?.build().provide_credential(&context).await?;
            // A developer's own login comes last, as in Microsoft's libraries.
            if credential.is_none() {
                let login = AzureCliCredentialProvider::new().with_scope(scope);
                credential = login.provide_credential(&context).await.ok().flatten();
            }
            let Some(Credential::BearerToken { token, expires_in }) = credential else { return Err(NOT_FOUND.into()) };
            Ok(Expiring { value: AuthHeaders::bearer(token), expires_at: expires_in.map(Timestamp::as_system_time) })
        }
    })
}

/// `reqsign`'s chain without its variables for storage accounts.
fn application_chain() -> DefaultCredentialProviderBuilder {
    DefaultCredentialProvider::builder().no_env().no_azure_cli()
}

fn scope(host: &str) -> &'static str {
    match host.rsplit('.').next() {
        Some("us") => "https://cognitiveservices.azure.us/.default",
        Some("cn") => "https://cognitiveservices.azure.cn/.default",
        _ => "https://cognitiveservices.azure.com/.default",
    }
}
