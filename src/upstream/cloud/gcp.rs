//! Google Cloud: an access token from the application default credentials.

use reqsign_core::{Context, ProvideCredential, time::Timestamp};
use reqsign_google::{
    Credential, EnvCredentialProvider, ServiceAccount, ServiceAccountTokenCredentialProvider,
    VmMetadataCredentialProvider, WellKnownCredentialProvider,
};

use super::refresh::{Expiring, Refreshed};
use crate::{
    config::CloudSettings,
    types::{AuthHeaders, BoxError},
};

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const NOT_FOUND: &str = "Google's application default credentials were not found";

pub(super) fn default_credentials(context: Context, cloud: &CloudSettings) -> Refreshed<AuthHeaders> {
    let uses_instance_metadata = cloud.uses_instance_metadata;
    Refreshed::new(move || {
        let context = context.clone();
        async move {
            let mut credential = from_files(&context).await?;
            if credential.is_none() && uses_instance_metadata {
                let instance = VmMetadataCredentialProvider::new().with_scope(SCOPE);
                credential = instance.provide_credential(&context).await.ok().flatten();
            }
            if let Some(account) = credential.as_ref().and_then(Credential::service_account) {
                credential = exchange(account.clone(), &context).await?;
            }
            headers(&credential.ok_or(NOT_FOUND)?)
        }
    })
}

/// A file that is there and does not work is an error, as in Google's own libraries. `reqsign`'s chain would hide it.
async fn from_files(context: &Context) -> reqsign_core::Result<Option<Credential>> {
    match EnvCredentialProvider::new().with_scope(SCOPE).provide_credential(context).await? {
        Some(credential) => Ok(Some(credential)),
        None => WellKnownCredentialProvider::new().with_scope(SCOPE).provide_credential(context).await,
    }
}

/// Trades a service account's key for a token.
async fn exchange(account: ServiceAccount, context: &Context) -> reqsign_core::Result<Option<Credential>> {
    let token_uri = account.token_uri().map(String::from);
    let mut provider = ServiceAccountTokenCredentialProvider::new(account).with_scope(SCOPE);
    if let Some(uri) = token_uri {
        provider = provider.with_token_uri(uri)?;
    }
    provider.provide_credential(context).await
}

fn headers(credential: &Credential) -> Result<Expiring<AuthHeaders>, BoxError> {
    let token = credential.token().ok_or(NOT_FOUND)?;
    let mut value = AuthHeaders::bearer(token.access_token());
    if let Some(project) = credential.quota_project_id() {
        value = value.header("x-goog-user-project", project);
    }
    Ok(Expiring { value, expires_at: token.expires_at().map(Timestamp::as_system_time) })
}
