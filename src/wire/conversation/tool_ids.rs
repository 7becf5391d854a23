//! Tool-call ids that one vendor issued, made acceptable to another.

use std::{borrow::Cow, collections::HashMap};

use aws_lc_rs::digest::{SHA256, digest};

use crate::config::ToolIds;

const ALPHANUMERICS: &[u8; 62] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

/// `id` if `rule` accepts it, or else its hash. So a call and its result stay paired, and look the same at every turn.
pub(crate) fn fit(id: &str, rule: ToolIds) -> Cow<'_, str> {
    let fits = match rule {
        ToolIds::Any => !id.is_empty(),
        ToolIds::UpTo40 => (1..=40).contains(&id.len()),
        ToolIds::UpTo64 => (1..=64).contains(&id.len()),
        ToolIds::NineAlphanumerics => id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()),
        ToolIds::WordCharacters => is_word(id),
    };
    if fits { id.into() } else { hash(id).into() }
}

/// Nine alphanumerics, which every vendor accepts as an id.
pub(crate) fn hash(text: &str) -> String {
    let digest = digest(&SHA256, text.as_bytes());
    digest.as_ref()[..9].iter().map(|byte| char::from(ALPHANUMERICS[usize::from(*byte) % 62])).collect()
}

pub(super) fn is_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

/// Issues ids that are legal and unique within one conversation. Some models number their calls afresh in each turn.
#[derive(Debug, Default)]
pub(super) struct UniqueIds {
    rule: ToolIds,
    /// Each id in use, and how often it has been asked for again.
    repeats: HashMap<String, u32>,
}

impl UniqueIds {
    pub fn new(rule: ToolIds) -> Self {
        Self { rule, repeats: HashMap::new() }
    }

    pub fn reserve(&mut self, id: &str) {
        self.repeats.entry(id.into()).or_default();
    }

    pub fn issue(&mut self, wanted: &str) -> String {
        let wanted = fit(wanted, self.rule);
        let mut id = wanted.to_string();
        while self.repeats.contains_key(&id) {
            let repeats = self.repeats.entry(wanted.to_string()).or_default();
            *repeats += 1;
            id = hash(&format!("{wanted} {repeats}"));
        }
        self.reserve(&id);
        id
    }
}
