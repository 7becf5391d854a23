//! The `[redis]` table.

use std::{path::PathBuf, time::Duration};

use secrecy::SecretString;

use super::{
    Config, ConfigError,
    sections::section,
    settings::{positive, require, span},
    units::duration,
};

section! {
    /// `[redis]`: Redis or Valkey, alone, as a cluster or behind Sentinel.
    Redis {
        /// Such as `redis://HOST:6379`, or `rediss://` for TLS. One with a password belongs in `url_env`.
        /// For a cluster or for Sentinel, it may be several with commas between them.
        url: Option<String> = None,
        /// The variable that holds the URL.
        url_env: Option<String> = None,
        /// The master's name, if the URLs are those of Sentinels.
        sentinel_master: Option<String> = None,
        /// Routers with the same prefix share limits, budgets and jobs.
        prefix: String = "understudy".into(),
        /// A PEM file of certificates to trust.
        ca_file: Option<PathBuf> = None,
        /// The most jobs that may be unfinished.
        max_jobs: u64 = 100_000,
        /// The most jobs that this process runs at once; 0 leaves them all to others.
        concurrency: usize = 128,
        /// How long a job may wait for its answer.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        jobs_expire_after: Duration = Duration::from_hours(24),
        /// How long a finished job can be read.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        keep_results_for: Duration = Duration::from_hours(24),
        /// How long a router may be silent before its jobs go to another.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        reclaim_after: Duration = Duration::from_secs(15),
    }
}

impl Redis {
    pub(super) fn check(&self, config: &Config) -> Result<(), ConfigError> {
        require(cfg!(feature = "redis"), "redis", "left out, since this build lacks the feature `redis`")?;
        require(
            !self.prefix.trim().is_empty() && !self.prefix.contains(['{', '}']),
            "redis.prefix",
            "a name without braces",
        )?;
        require(self.concurrency <= 4096, "redis.concurrency", "at most 4096")?;
        positive("redis.max_jobs", self.max_jobs)?;
        span("redis.jobs_expire_after", self.jobs_expire_after)?;
        span("redis.keep_results_for", self.keep_results_for)?;
        span("redis.reclaim_after", self.reclaim_after)?;
        self.url(config).map(drop)
    }

    pub(crate) fn url(&self, config: &Config) -> Result<SecretString, ConfigError> {
        match (&self.url, &self.url_env) {
            (Some(url), None) if url.contains('@') => Err(ConfigError::new("redis.url", "`url` holds a password")
                .fix("put the URL in an environment variable, and write that variable's name as `url_env`")),
            (Some(url), None) => Ok(url.as_str().into()),
            (None, Some(variable)) => config.key_from("redis.url_env", variable),
            _ => Err(ConfigError::new("redis", "`[redis]` needs one of `url` and `url_env`")),
        }
    }
}
