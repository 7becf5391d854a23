//! Where a provider's key comes from, each time that it is needed.

use std::{
    fmt, fs,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use secrecy::{ExposeSecret, SecretString};

/// How long a key read from a file is used before the file is read again.
const FILE_LIFE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) enum Key {
    Fixed(SecretString),
    File(PathBuf, Arc<Mutex<(Instant, SecretString)>>),
    Callback(Arc<dyn Fn() -> String + Send + Sync>),
}

/// A key without the space around it, or what is wrong with it.
pub(super) fn clean(key: &str) -> Result<SecretString, &'static str> {
    match key.trim_start_matches('\u{feff}').trim() {
        "" => Err("is empty"),
        key if key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(key.into()),
        _ => Err("has a space, a line break or another character that no key has"),
    }
}

fn read(path: &PathBuf) -> Result<SecretString, String> {
    let text = SecretString::from(fs::read_to_string(path).map_err(|error| format!("cannot be read: {error}"))?);
    Ok(clean(text.expose_secret())?)
}

impl Key {
    pub(super) fn from_file(path: PathBuf) -> Result<Self, String> {
        let key = read(&path)?;
        Ok(Self::File(path, Arc::new(Mutex::new((Instant::now(), key)))))
    }

    /// The key as it is now, or what is wrong with it.
    pub fn current(&self) -> Result<SecretString, &'static str> {
        match self {
            Self::Fixed(key) => Ok(key.clone()),
            Self::Callback(callback) => clean(SecretString::from(callback()).expose_secret()),
            Self::File(path, last) => {
                let mut last = last.lock().unwrap_or_else(PoisonError::into_inner);
                if last.0.elapsed() >= FILE_LIFE {
                    // A file that is being replaced may be missing or empty for a moment.
                    *last = (Instant::now(), read(path).unwrap_or_else(|_| last.1.clone()));
                }
                Ok(last.1.clone())
            }
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[redacted]")
    }
}
