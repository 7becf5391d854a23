//! AWS: the default chain of credentials, and Signature Version 4.

use std::sync::Arc;

use aws_lc_rs::digest;
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use reqsign_aws_v4::{
    Credential, DefaultCredentialProvider, PayloadChecksumMode, PayloadHash, PercentEncodingMode, RequestSigner,
};
use reqsign_core::{Context, ProvideCredential, SignRequest, time::Timestamp};

use super::refresh::{Expiring, Refreshed};
use crate::{
    blocking,
    config::{CloudSettings, Envelope, ProviderSettings},
    types::{AuthHeaders, AuthRequest, Authorize, BoxError},
};

const NOT_FOUND: &str = "`AWS_BEARER_TOKEN_BEDROCK` is not set, and AWS's default chain gave no credentials";

pub(super) struct SigV4 {
    context: Context,
    signer: RequestSigner,
    credential: Refreshed<Arc<Credential>>,
}

impl SigV4 {
    pub fn new(context: Context, cloud: &CloudSettings, provider: &ProviderSettings) -> Self {
        let is_runtime =
            provider.preset.envelope == Envelope::BedrockInvoke || provider.url.host.contains("bedrock-runtime");
        let service = if is_runtime { "bedrock" } else { "bedrock-mantle" };
        let signer = RequestSigner::new(service, &cloud.region)
            .with_percent_encoding_mode(PercentEncodingMode::Double)
            .with_payload_checksum_mode(PayloadChecksumMode::NoHeader);
        let chain = Arc::new(chain(cloud));
        let for_chain = context.clone();
        Self { context, signer, credential: Refreshed::new(move || fetch(chain.clone(), for_chain.clone())) }
    }

    async fn sign(&self, request: AuthRequest) -> Result<AuthHeaders, BoxError> {
        let credential = self.credential.get().await?;
        let AuthRequest { method, url, body } = request;
        let hash = blocking::run_sized(body.iter().map(Bytes::len).sum(), move || sha256_in_hex(&body)).await;
        let unsigned = http::Request::builder().method(&*method).uri(url).extension(PayloadHash::new(hash)?);
        let (mut parts, ()) = unsigned.body(())?.into_parts();
        self.signer.sign_request(&self.context, &mut parts, Some(&credential), None).await?;
        let mut headers = AuthHeaders::new();
        for (name, value) in &parts.headers {
            // An error about a signature quotes every signed header.
            headers = match name.as_str() {
                name @ "x-amz-security-token" => headers.secret(name, value.to_str()?),
                name => headers.header(name, value.to_str()?),
            };
        }
        Ok(headers)
    }
}

impl Authorize for SigV4 {
    fn authorize(&self, request: AuthRequest) -> BoxFuture<'_, Result<AuthHeaders, BoxError>> {
        self.sign(request).boxed()
    }
}

fn chain(cloud: &CloudSettings) -> DefaultCredentialProvider {
    let mut chain = DefaultCredentialProvider::builder();
    // A profile that the settings name must not give way to the keys or the role of another account.
    if let Some(profile) = &cloud.profile {
        chain = chain.with_profile(profile).no_env();
    }
    if cloud.profile.is_some() || !cloud.uses_instance_metadata {
        chain = chain.no_imds().no_ecs();
    }
    chain.build()
}

async fn fetch(chain: Arc<DefaultCredentialProvider>, context: Context) -> Result<Expiring<Arc<Credential>>, BoxError> {
    let credential = chain.provide_credential(&context).await?.ok_or(NOT_FOUND)?;
    Ok(Expiring { expires_at: credential.expires_in.map(Timestamp::as_system_time), value: credential.into() })
}

fn sha256_in_hex(pieces: &[Bytes]) -> String {
    let mut hash = digest::Context::new(&digest::SHA256);
    for piece in pieces {
        hash.update(piece);
    }
    format!("{:x}", Bytes::copy_from_slice(hash.finish().as_ref()))
}
