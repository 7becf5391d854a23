//! Takes a provider's key out of whatever the provider sends back.

use bytes::Bytes;
use memchr::memmem::Finder;

/// Local servers take keys such as "none" or "ollama", which answers may well contain as words.
const MIN_SECRET_LENGTH: usize = 16;
/// Replacing anything shorter would break an error's JSON or its sense.
const MIN_LENGTH_IN_ERRORS: usize = 6;

#[derive(Default)]
pub(crate) struct Redactor {
    /// Each key as it is, and as JSON may escape it.
    spellings: Vec<Finder<'static>>,
}

impl Redactor {
    pub fn new<'a>(keys: impl IntoIterator<Item = &'a str>) -> Self {
        let mut spellings: Vec<_> =
            keys.into_iter().flat_map(|key| [key.to_owned(), key.replace('/', "\\/")]).collect();
        spellings.dedup();
        Self { spellings: spellings.iter().map(|spelling| Finder::new(spelling).into_owned()).collect() }
    }

    pub fn answer(&self, bytes: Bytes) -> Bytes {
        self.without(MIN_SECRET_LENGTH, bytes)
    }

    pub fn error(&self, bytes: Bytes) -> Bytes {
        self.without(MIN_LENGTH_IN_ERRORS, bytes)
    }

    fn without(&self, shortest: usize, bytes: Bytes) -> Bytes {
        self.spellings.iter().filter(|key| key.needle().len() >= shortest).fold(bytes, |bytes, key| {
            let mut clean = Vec::new();
            let mut copied = 0;
            for start in key.find_iter(&bytes) {
                clean.extend_from_slice(&bytes[copied..start]);
                clean.extend_from_slice(b"[redacted]");
                copied = start + key.needle().len();
            }
            if copied == 0 { bytes } else { [&clean, &bytes[copied..]].concat().into() }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_goes_in_every_spelling_but_a_word_stays_in_answers() {
        let echoed = Bytes::from(r#"sk-abc/0123456789xyz and sk-abc\/0123456789xyz."#);
        assert_eq!(Redactor::new(["sk-abc/0123456789xyz"]).answer(echoed), "[redacted] and [redacted].");
        let word = Redactor::new(["ollama"]);
        assert_eq!(word.answer("use ollama".into()), "use ollama");
        assert_eq!(word.error("bad key ollama".into()), "bad key [redacted]");
    }
}
