//! A provider at AWS, Google Cloud or Azure: its region, its project and the URL that follows from them.

use std::collections::BTreeMap;

use secrecy::{ExposeSecret, SecretString};

use super::{BaseUrl, Config, ConfigError, Envelope, Preset, ProviderConfig, settings::require};

/// A cloud whose usual credentials stand in for a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cloud {
    Aws,
    Azure,
    Gcp,
}

/// What it takes to find a cloud's credentials.
#[derive(Debug)]
#[cfg_attr(not(feature = "_cloud"), expect(dead_code, reason = "only the clouds read its fields"))]
pub(crate) struct CloudSettings {
    pub cloud: Cloud,
    /// Empty at Azure.
    pub region: String,
    pub profile: Option<String>,
    pub uses_instance_metadata: bool,
    /// Variables for when the process's environment lacks them.
    pub variables: BTreeMap<String, SecretString>,
}

impl CloudSettings {
    pub(super) fn new(
        cloud: Cloud,
        provider: &ProviderConfig,
        url: &BaseUrl,
        config: &Config,
    ) -> Result<Self, ConfigError> {
        let (feature, is_built) = match cloud {
            Cloud::Aws => ("aws", cfg!(feature = "aws")),
            Cloud::Azure => ("azure", cfg!(feature = "azure")),
            Cloud::Gcp => ("gcp", cfg!(feature = "gcp")),
        };
        if !is_built {
            let cause = format!("the provider has no key, and its cloud's credentials need the feature `{feature}`");
            return Err(ConfigError::new("preset", cause).fix("turn that feature on, or set `api_key_env`"));
        }
        Ok(Self {
            cloud,
            region: if cloud == Cloud::Aws { aws_region(provider, Some(url), config)? } else { String::new() },
            profile: provider.profile.as_ref().map(|profile| profile.trim().into()),
            uses_instance_metadata: provider.instance_metadata,
            variables: config.variables.clone(),
        })
    }

    /// Whether both find the same credentials.
    pub(super) fn is_same_account(&self, other: &Self) -> bool {
        self.cloud == other.cloud && self.region == other.region && self.profile == other.profile
    }
}

/// Refuses a setting that this preset would ignore.
pub(super) fn check_applies(provider: &ProviderConfig, preset: &Preset) -> Result<(), ConfigError> {
    let is_aws = preset.cloud == Some(Cloud::Aws);
    let is_gcp = preset.cloud == Some(Cloud::Gcp);
    require(provider.region.is_none() || is_aws || is_gcp, "region", "left out, but for Bedrock and Vertex")?;
    require(provider.project.is_none() || is_gcp, "project", "left out, but for Vertex")?;
    require(provider.profile.is_none() || is_aws, "profile", "left out, but for Bedrock")?;
    if preset.envelope == Envelope::BedrockInvoke && !cfg!(feature = "aws") {
        return Err(ConfigError::new("preset", "this preset needs the feature `aws`"));
    }
    Ok(())
}

/// The URL of a preset: the provider's own `base_url`, or else the one for its region.
pub(super) fn base_url(provider: &ProviderConfig, preset: &Preset, config: &Config) -> Result<String, ConfigError> {
    let own = Some(provider.base_url.trim().trim_end_matches('/')).filter(|url| !url.is_empty());
    match (preset.cloud, own) {
        (Some(Cloud::Gcp), _) if own.is_none_or(|url| !url.contains("/projects/")) => {
            let region = gcp_region(provider, config)?;
            let project = gcp_project(provider, config)?;
            let root = own.map_or_else(|| vertex_root(&region), String::from);
            Ok(format!("{root}/projects/{project}/locations/{region}{}", preset.url))
        }
        (_, Some(url)) => Ok(url.into()),
        (Some(Cloud::Aws), None) => Ok(preset.url.replace("REGION", &aws_region(provider, None, config)?)),
        (_, None) => Ok(preset.url.into()),
    }
}

fn vertex_root(region: &str) -> String {
    match region {
        "global" => "https://aiplatform.googleapis.com/v1".into(),
        "us" | "eu" => format!("https://aiplatform.{region}.rep.googleapis.com/v1"),
        _ => format!("https://{region}-aiplatform.googleapis.com/v1"),
    }
}

fn aws_region(provider: &ProviderConfig, url: Option<&BaseUrl>, config: &Config) -> Result<String, ConfigError> {
    let in_host = url.and_then(|url| url.host.split('.').skip_while(|label| !label.starts_with("bedrock-")).nth(1));
    let own = provider.region.as_deref().or(in_host);
    name("region", own, &["AWS_REGION", "AWS_DEFAULT_REGION"], config)?.ok_or_else(|| missing("region", "us-east-1"))
}

fn gcp_region(provider: &ProviderConfig, config: &Config) -> Result<String, ConfigError> {
    let region = name("region", provider.region.as_deref(), &["CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION"], config)?;
    Ok(region.unwrap_or_else(|| "global".into()))
}

fn gcp_project(provider: &ProviderConfig, config: &Config) -> Result<String, ConfigError> {
    let variables = ["ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"];
    name("project", provider.project.as_deref(), &variables, config)?.ok_or_else(|| missing("project", "my-project"))
}

/// A setting's `own` value, or else the first of `variables` that is set. It goes into a URL, so it must be plain.
fn name(setting: &str, own: Option<&str>, variables: &[&str], config: &Config) -> Result<Option<String>, ConfigError> {
    let from_variables = || variables.iter().find_map(|name| Some(config.variable(name)?.expose_secret().to_owned()));
    let Some(value) = own.map(String::from).or_else(from_variables) else { return Ok(None) };
    let value = value.trim().to_lowercase();
    // An old project's id begins with its domain.
    let others = if setting == "project" { "-.:" } else { "-" };
    let is_plain = value.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c));
    let is_name = is_plain && value.starts_with(|c: char| c.is_ascii_alphanumeric());
    require(is_name, setting, "a name of letters, digits and hyphens")?;
    Ok(Some(value))
}

fn missing(setting: &str, sample: &str) -> ConfigError {
    ConfigError::new(setting, format!("`{setting}` is missing"))
        .fix(format!("add a line like `{setting} = \"{sample}\"`"))
}

#[cfg(all(test, feature = "cli"))]
mod tests {
    use crate::config::{Config, Settings};

    fn url_of(lines: &str) -> Result<String, String> {
        let config = Config::from_toml(&format!("[[provider]]\n{lines}")).unwrap();
        let settings = Settings::new(config).map_err(|error| error.to_string())?;
        let url = &settings.providers[0].url;
        Ok(format!("{}{}", url.authority, url.path))
    }

    #[test]
    fn a_region_and_a_project_make_the_url() {
        let claude = "/v1/projects/p/locations/REGION/publishers/anthropic";
        for (preset, region, expected) in [
            ("bedrock", "eu-west-1", "bedrock-mantle.eu-west-1.api.aws/openai/v1".into()),
            ("bedrock-anthropic", " US-east-1", "bedrock-runtime.us-east-1.amazonaws.com".into()),
            ("vertex-anthropic", "global", format!("aiplatform.googleapis.com{claude}")),
            ("vertex-anthropic", "eu", format!("aiplatform.eu.rep.googleapis.com{claude}")),
            ("vertex-anthropic", "us-east5", format!("us-east5-aiplatform.googleapis.com{claude}")),
            (
                "vertex-gemini",
                "global",
                "aiplatform.googleapis.com/v1/projects/p/locations/global/endpoints/openapi".into(),
            ),
        ] {
            let project = if preset.starts_with("vertex") { "project = 'p'" } else { "" };
            let url = url_of(&format!("preset = '{preset}'\nregion = '{region}'\n{project}"));
            assert_eq!(url, Ok(expected.replace("REGION", region)));
        }
    }

    #[test]
    fn a_mistake_names_its_setting() {
        for (lines, told) in [
            ("preset = 'bedrock'\nregion = 'evil.example/'", "`region` must be a name"),
            ("preset = 'vertex-gemini'\nproject = '..'", "`project` must be a name"),
            ("preset = 'vllm'\nregion = 'eu'", "`region` must be left out"),
        ] {
            assert!(url_of(lines).unwrap_err().contains(told), "{lines}");
        }
    }
}
