//! Tool-call ids that one vendor issued, made acceptable to another.

use std::borrow::Cow;

use aws_lc_rs::digest::{SHA256, digest};

use crate::config::ToolIds;

const ALPHANUMERICS: &[u8; 62] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

/// `id` if it is acceptable, or else nine alphanumerics, which every vendor accepts. They depend on `id` alone, so a
/// call and its result stay paired, and a conversation looks the same at every turn.
pub(crate) fn fit(id: &str, rule: ToolIds) -> Cow<'_, str> {
    let fits = match rule {
        ToolIds::Any => true,
        ToolIds::UpTo40 => id.len() <= 40,
        ToolIds::NineAlphanumerics => id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()),
        ToolIds::WordCharacters => {
            !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        }
    };
    if fits {
        return id.into();
    }
    digest(&SHA256, id.as_bytes()).as_ref()[..9]
        .iter()
        .map(|byte| char::from(ALPHANUMERICS[usize::from(*byte) % 62]))
        .collect()
}
