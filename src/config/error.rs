//! A mistake in the settings: where it is, what it is, and the likely fix.

use std::{
    fmt, io,
    path::{Path, PathBuf},
};

use toml::de::{DeTable, DeValue};

use crate::types::one_line;

/// The TOML that settings came from.
#[derive(Clone)]
pub(super) struct SettingsText {
    pub path: Option<PathBuf>,
    pub text: String,
}

// The text may hold a key that somebody pasted.
impl fmt::Debug for SettingsText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

impl SettingsText {
    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    /// The line of a dotted path such as `provider.1.name`, or of as much of it as the text has.
    fn line_of(&self, path: &str) -> Option<usize> {
        let root = DeValue::Table(DeTable::parse(&self.text).ok()?.into_inner());
        let mut value = &root;
        let mut offset = None;
        for step in path.split('.') {
            let Some(next) = value.get(step).or_else(|| value.get(step.parse::<usize>().ok()?)) else { break };
            value = next.get_ref();
            offset = Some(next.span().start);
        }
        offset.map(|offset| self.line_at(offset))
    }
}

/// A mistake in the settings, or in something that they name. It never shows a key.
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError {
    file: Option<PathBuf>,
    line: Option<usize>,
    /// The dotted path of the setting, for finding its line.
    setting: String,
    cause: String,
    fix: Option<String>,
}

pub(super) const KEYS_STAY_OUT: &str =
    "put the key in an environment variable, and write that variable's name as `api_key_env = \"MY_KEY\"`";

impl ConfigError {
    pub(crate) fn new(setting: impl Into<String>, cause: impl AsRef<str>) -> Self {
        Self { file: None, line: None, setting: setting.into(), cause: one_line(cause.as_ref()), fix: None }
    }

    pub(crate) fn fix(self, fix: impl AsRef<str>) -> Self {
        Self { fix: Some(one_line(fix.as_ref())), ..self }
    }

    /// The same mistake, in a setting of the table at `path`.
    pub(super) fn under(self, path: &str) -> Self {
        Self { setting: format!("{path}.{}", self.setting), ..self }
    }

    pub(super) fn located(self, source: Option<&SettingsText>) -> Self {
        let Some(source) = source else { return self };
        Self { file: source.path.clone(), line: source.line_of(&self.setting), ..self }
    }

    pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Self {
        let unreadable = Self { file: Some(path.into()), ..Self::new("", format!("cannot be read: {error}")) };
        match error.kind() {
            io::ErrorKind::InvalidData => unreadable.fix("save it as UTF-8"),
            _ => unreadable,
        }
    }

    pub(super) fn malformed(source: &SettingsText, error: &toml::de::Error) -> Self {
        let message = error.message();
        // serde quotes the unknown word first, then the known ones.
        let mut quoted = message.split('`').skip(1).step_by(2);
        let mistake = match (message.split(" `").next(), quoted.next()) {
            (Some("unknown field"), Some(key)) if names_a_secret(key) => {
                Self::new("", format!("`{key}` would put a key in the settings file")).fix(KEYS_STAY_OUT)
            }
            (Some(kind @ ("unknown field" | "unknown variant")), Some(word)) => {
                let noun = if kind == "unknown field" { "key" } else { "value" };
                Self::new("", without_keys(&format!("unknown {noun} `{word}`"))).fix(suggestion(word, quoted.collect()))
            }
            _ if message == "invalid type: map, expected a sequence" => {
                Self::new("", "this must be a list").fix("a provider's heading has double brackets: `[[provider]]`")
            }
            _ => Self::new("", without_keys(message)),
        };
        Self { file: source.path.clone(), line: error.span().map(|span| source.line_at(span.start)), ..mistake }
    }

    /// The line of the mistake, if the settings came from TOML.
    pub fn line(&self) -> Option<usize> {
        self.line
    }
}

/// The nearest known word, or all of them if none is near.
pub(super) fn suggestion(word: &str, known: Vec<&str>) -> String {
    let word = word.trim().to_lowercase();
    let likeness = |other: &str| strsim::jaro_winkler(&word, other) + if other.contains(&word) { 0.8 } else { 0.0 };
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(nearest) > 0.75 => format!("did you mean `{nearest}`?"),
        _ => format!("use one of `{}`", known.join("`, `")),
    }
}

/// Whether a setting, header or query parameter of this name would hold a secret.
pub(super) fn names_a_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    ["key", "token", "secret", "password", "authorization"].iter().any(|word| name.ends_with(word))
        && !name.starts_with("fi") // a misspelt `first_token`
}

pub(super) fn looks_like_a_key(word: &str) -> bool {
    let has = |class: fn(&u8) -> bool| word.as_bytes().iter().any(class);
    word.starts_with("sk-") || (word.len() >= 20 && has(u8::is_ascii_digit) && has(u8::is_ascii_lowercase))
}

fn without_keys(message: &str) -> String {
    let words = message.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
    words.filter(|word| looks_like_a_key(word)).fold(message.into(), |message, key| message.replace(key, "…"))
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{}:{line}: ", file.display())?,
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.cause)?;
        self.fix.iter().try_for_each(|fix| write!(f, "\n  fix: {fix}"))
    }
}

// `main` and `unwrap` print this form.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for ConfigError {}
