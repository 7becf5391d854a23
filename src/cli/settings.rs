//! Finds the settings, and the `.env` that goes with them.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use crate::{Config, ConfigError};

#[derive(Clone, clap::Args)]
pub(super) struct SettingsFile {
    /// The settings file. Variables that are not set come from a `.env` beside it or in the current folder
    #[arg(long = "config", short = 'c', value_name = "FILE", default_value = "understudy.toml")]
    pub path: PathBuf,
}

impl SettingsFile {
    pub fn load(&self) -> Result<Config, ConfigError> {
        self.with_variables(Config::from_file(&self.path)?)
    }

    /// For a command that keeps to the shared limits, and leaves the durable queue to the gateways.
    pub fn load_for_one_task(&self) -> Result<Config, ConfigError> {
        let mut config = self.load()?;
        if let Some(redis) = &mut config.redis {
            redis.concurrency = 0;
        }
        Ok(config)
    }

    pub fn with_variables(&self, config: Config) -> Result<Config, ConfigError> {
        Ok(config.variables(dotenv(Path::new(".env"))?).variables(dotenv(&self.path.with_file_name(".env"))?))
    }
}

fn dotenv(path: &Path) -> Result<Vec<(String, String)>, ConfigError> {
    let text = match fs::read_to_string(path) {
        // A folder of that name is a Python environment.
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::IsADirectory) => {
            return Ok(Vec::new());
        }
        text => text.map_err(|error| ConfigError::unreadable(path, &error))?,
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    dotenvy::from_read_iter(text.as_bytes()).collect::<Result<_, _>>().map_err(|error| {
        // The parser's own message would quote the line, key and all.
        let is_bad = |line: &str| matches!(&error, dotenvy::Error::LineParse(bad, _) if bad.lines().take(1).any(|bad| line.contains(bad.trim())));
        let place = text.lines().position(is_bad).map_or_default(|index| format!(":{}", index + 1));
        ConfigError::new("", format!("{}{place}: this is not a variable", path.display()))
            .fix("write NAME=value, with quotes around a value that has spaces")
    })
}
