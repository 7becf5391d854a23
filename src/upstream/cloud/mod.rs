//! The usual credentials of AWS, Google Cloud and Azure, each as an [`Authorize`] hook. `reqsign` finds them.

#[cfg(feature = "aws")]
mod aws;
#[cfg(feature = "azure")]
mod azure;
mod context;
mod crypto;
#[cfg(feature = "aws")]
pub(super) mod event_stream;
#[cfg(feature = "gcp")]
mod gcp;
mod refresh;

use std::sync::Arc;

use super::RootCertificates;
use crate::{
    config::{Cloud, CloudSettings, ConfigError, ProviderSettings},
    types::Authorize,
};

/// The hook for a provider that has no key. It looks for no credentials until it is first used.
pub(super) fn authorizer(
    cloud: &CloudSettings,
    provider: &ProviderSettings,
    roots: &RootCertificates,
) -> Result<Arc<dyn Authorize>, ConfigError> {
    let context = context::new(cloud, provider, roots)?;
    match cloud.cloud {
        #[cfg(feature = "aws")]
        Cloud::Aws => Ok(Arc::new(aws::SigV4::new(context, cloud, provider))),
        #[cfg(feature = "azure")]
        Cloud::Azure => Ok(Arc::new(azure::entra_token(context, cloud, provider))),
        #[cfg(feature = "gcp")]
        Cloud::Gcp => Ok(Arc::new(gcp::default_credentials(context, cloud))),
        #[cfg(not(all(feature = "aws", feature = "azure", feature = "gcp")))]
        _ => Err(ConfigError::new("preset", "this build lacks the feature for the provider's cloud")),
    }
}
