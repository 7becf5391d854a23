//! The messages for requests that run no model: counting tokens, and reading or deleting a stored response.

use actix::Message;
use actix_http::Method;
use bytes::Bytes;

use super::Complete;
use crate::types::Error;

/// Reads, cancels or deletes a stored response: at the provider that issued its id, or in our copy if it was
/// translated. The reply is JSON.
#[derive(Clone)]
pub struct StoredResponse {
    pub(crate) id: String,
    pub(crate) method: Method,
    /// What follows the id in the URL.
    pub(crate) suffix: String,
    pub(crate) credential: Bytes,
}

impl Message for StoredResponse {
    type Result = Result<Bytes, Error>;
}

impl StoredResponse {
    pub(crate) fn new(id: impl Into<String>, method: Method, suffix: impl Into<String>) -> Self {
        Self { id: id.into(), method, suffix: suffix.into(), credential: Bytes::new() }
    }

    /// Reads it.
    pub fn retrieve(id: impl Into<String>) -> Self {
        Self::new(id, Method::GET, "")
    }

    /// Stops one that runs in the background.
    pub fn cancel(id: impl Into<String>) -> Self {
        Self::new(id, Method::POST, "/cancel")
    }

    /// Deletes it.
    pub fn delete(id: impl Into<String>) -> Self {
        Self::new(id, Method::DELETE, "")
    }

    /// The credential that its request was made with, if any. Only that can reach our copy.
    pub fn credential(self, credential: impl Into<Bytes>) -> Self {
        Self { credential: credential.into(), ..self }
    }
}

impl std::fmt::Debug for StoredResponse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("StoredResponse").field("id", &self.id).field("method", &self.method).finish_non_exhaustive()
    }
}

/// Asks how many tokens a Messages or Responses request's prompt has. It is made by [`Complete::count_tokens`].
#[derive(Debug)]
pub struct CountTokens(pub(crate) Complete);

/// The reply to [`CountTokens`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TokenCount {
    /// The tokens in the prompt.
    pub input_tokens: u64,
    /// No provider of the route could count them, so this is a token for every four bytes.
    pub is_estimate: bool,
}

impl Message for CountTokens {
    type Result = Result<TokenCount, Error>;
}
