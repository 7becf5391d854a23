//! How `reqsign` reaches variables, files, programs and token servers.

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use reqsign_command_execute_tokio::TokioCommandExecute;
use reqsign_core::{Context, Env, Error, HttpSend, OsEnv, StaticEnv};
use reqsign_file_read_tokio::TokioFileRead;
use reqsign_sleep_tokio::TokioSleep;
use secrecy::ExposeSecret;

use super::crypto::AwsLc;
use crate::{
    config::{CloudSettings, ConfigError, ProviderSettings},
    upstream::RootCertificates,
};

/// Off its cloud, a metadata address often never answers.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn new(
    cloud: &CloudSettings,
    provider: &ProviderSettings,
    roots: &RootCertificates,
) -> Result<Context, ConfigError> {
    let set = std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let envs = variables(cloud, set);
    let tls = roots.client_config(&provider.extra_roots, &format!("provider `{}`", provider.name))?;
    let client = http_client(tls, &envs).map_err(|_| ConfigError::new("", "`HTTPS_PROXY` is not a proxy's address"))?;
    Ok(Context::new()
        .with_env(StaticEnv { home_dir: OsEnv.home_dir(), envs })
        .with_file_read(TokioFileRead)
        .with_command_execute(TokioCommandExecute)
        .with_sleep(TokioSleep)
        .with_http_send(TokenClient(client))
        .with_crypto(AwsLc))
}

/// The variables that credentials are looked for in: those of the settings, and those that are `set` in the process.
fn variables(cloud: &CloudSettings, set: impl Iterator<Item = (String, String)>) -> HashMap<String, String> {
    let given = cloud.variables.iter().map(|(name, value)| (name.clone(), value.expose_secret().to_owned()));
    let mut envs: HashMap<_, _> = given.chain(set).filter(|(_, value)| !value.trim().is_empty()).collect();
    // A profile that the settings name must not give way to a pod's own role.
    if cloud.profile.is_some() {
        envs.remove("AWS_ROLE_ARN");
        envs.remove("AWS_WEB_IDENTITY_TOKEN_FILE");
    }
    envs
}

/// Only HTTPS goes through a proxy: plain HTTP is for metadata addresses, which belong to this machine.
fn http_client(tls: rustls::ClientConfig, envs: &HashMap<String, String>) -> reqwest::Result<reqwest::Client> {
    let read = |name: &str| envs.get(name).or_else(|| envs.get(&name.to_lowercase()));
    let mut builder = reqwest::Client::builder()
        .tls_backend_preconfigured(tls)
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(REQUEST_TIMEOUT)
        .pool_max_idle_per_host(0)
        .no_proxy();
    if let Some(address) = read("HTTPS_PROXY") {
        let exceptions = read("NO_PROXY").and_then(|list| reqwest::NoProxy::from_string(list));
        builder = builder.proxy(reqwest::Proxy::https(address.trim())?.no_proxy(exceptions));
    }
    builder.build()
}

#[derive(Debug)]
struct TokenClient(reqwest::Client);

impl HttpSend for TokenClient {
    async fn http_send(&self, request: http::Request<Bytes>) -> reqsign_core::Result<http::Response<Bytes>> {
        let exchange = async {
            let answer = self.0.execute(request.try_into()?).await?;
            let mut response = http::Response::new(());
            *response.status_mut() = answer.status();
            *response.headers_mut() = answer.headers().clone();
            let body = answer.bytes().await?;
            Ok(response.map(|()| body))
        };
        let failed = |error: reqwest::Error| Error::unexpected("no answer came").with_source(error.without_url());
        exchange.await.map_err(failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Cloud;

    #[test]
    fn a_named_profile_does_not_give_way_to_a_pods_role() {
        let has_role = |profile: Option<&str>| {
            let cloud = CloudSettings {
                cloud: Cloud::Aws,
                region: "us-east-1".into(),
                profile: profile.map(Into::into),
                uses_instance_metadata: false,
                variables: Default::default(),
            };
            variables(&cloud, [("AWS_ROLE_ARN".into(), "role".into())].into_iter()).contains_key("AWS_ROLE_ARN")
        };
        assert!(has_role(None) && !has_role(Some("own")));
    }
}
