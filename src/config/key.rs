//! Where a provider's key comes from, each time that it is needed.

use std::{
    fmt, fs,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use secrecy::{ExposeSecret, SecretString};

/// How long a key read from a file is used before the file is read again.
const FILE_TTL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) enum KeySource {
    Fixed(SecretString),
    File(PathBuf, Arc<Mutex<FileKey>>),
    Callback(Arc<dyn Fn() -> String + Send + Sync>),
}

pub(crate) struct FileKey {
    key: SecretString,
    read_at: Instant,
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

impl KeySource {
    pub(super) fn from_file(path: PathBuf) -> Result<Self, String> {
        let key = read(&path)?;
        Ok(Self::File(path, Arc::new(Mutex::new(FileKey { key, read_at: Instant::now() }))))
    }

    /// The key as it is now, or what is wrong with it.
    pub fn current(&self) -> Result<SecretString, &'static str> {
        match self {
            Self::Fixed(key) => Ok(key.clone()),
            Self::Callback(callback) => clean(SecretString::from(callback()).expose_secret()),
            Self::File(_, last) => Ok(lock(last).key.clone()),
        }
    }

    /// Whether the key's file is due to be read again. Only one caller in each interval is told so.
    pub fn take_refresh(&self) -> bool {
        let Self::File(_, last) = self else { return false };
        let mut last = lock(last);
        let is_due = last.read_at.elapsed() >= FILE_TTL;
        if is_due {
            last.read_at = Instant::now();
        }
        is_due
    }

    /// Reads the key's file again, which blocks. A file that is being replaced may be missing or empty for a moment,
    /// so a failure keeps the last key.
    pub fn refresh(&self) {
        if let Self::File(path, last) = self
            && let Ok(key) = read(path)
        {
            lock(last).key = key;
        }
    }
}

fn lock(last: &Mutex<FileKey>) -> MutexGuard<'_, FileKey> {
    last.lock().unwrap_or_else(PoisonError::into_inner)
}

impl fmt::Debug for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[redacted]")
    }
}
