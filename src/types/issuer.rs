//! Names the provider that issued a signature or holds a stored response.

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

/// A provider, by a hash of its name. The name stays the same through restarts, replicas and new keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Issuer(pub u32);

impl Issuer {
    pub fn named(name: &str) -> Self {
        let digest = digest(&SHA256, name.to_lowercase().as_bytes());
        Self(digest.as_ref().first_chunk().map_or(0, |bytes| u32::from_be_bytes(*bytes)))
    }
}
