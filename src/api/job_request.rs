//! A request that may have to be sent many times: a job, or a line of a batch.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Complete, Options, SideEffectsHook};
use crate::{
    types::{Api, Error, ErrorKind, Priority},
    wire::Request,
};

/// In Redis, format 1 is this as one line of JSON, followed by the request's bytes.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct JobRequest {
    pub api: Api,
    providers: Option<Vec<String>>,
    affinity: Option<String>,
    headers: Vec<(String, String)>,
    /// Stands in for the credential, so that callers still do not share cached answers.
    owner: String,
    skips_cache: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_compaction: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    tags: BTreeMap<String, String>,
    #[serde(skip)]
    pub body: Bytes,
    /// Set for a job from the queue.
    #[serde(skip)]
    pub id: Option<String>,
    /// Set for a line of a batch.
    #[serde(skip)]
    pub before_side_effects: Option<SideEffectsHook>,
}

impl JobRequest {
    /// Reads a bare request, or one in the envelope of OpenAI's batch files, whose `custom_id` is given too.
    #[cfg(feature = "gateway")]
    pub fn from_line(line: Bytes) -> (Option<Bytes>, Result<Self, Error>) {
        let line = match crate::wire::Object::parse(line) {
            Ok(line) => line,
            Err(error) => return (None, Err(Request::unreadable(error))),
        };
        let url = line
            .get::<String>("url")
            .filter(|_| line.has("body"))
            .map(|url| url.trim().trim_end_matches('/').to_lowercase());
        let is_at = |api: &Api| {
            // Azure's batch files leave out the version.
            url.as_ref().is_none_or(|url| url.trim_start_matches('/').trim_start_matches("v1/") == &api.path()[1..])
        };
        let api = Api::ALL.into_iter().find(is_at);
        let api = api.ok_or_else(|| {
            Error::invalid("`url` must be /v1/chat/completions, /v1/messages, /v1/embeddings or /v1/responses")
        });
        let body = line.value("body").unwrap_or_else(|| line.edited(&[("custom_id", None)]).concat().into());
        (line.value("custom_id"), api.map(|api| Self { api, body, ..Self::default() }))
    }

    pub fn write(request: &Request, options: &Options, owner: &str) -> Vec<u8> {
        let headers = options
            .forwarded
            .headers
            .iter()
            .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into()));
        let job = Self {
            api: request.api,
            providers: options.providers.clone(),
            affinity: options.affinity.clone(),
            headers: headers.collect(),
            owner: owner.into(),
            skips_cache: options.skips_cache || options.refreshes_cache,
            is_compaction: request.is_compaction,
            tags: options.tags.clone(),
            ..Self::default()
        };
        [&*crate::wire::to_json(&job), b"\n", request.object.bytes()].concat()
    }

    pub fn read(stored: Bytes) -> Option<Self> {
        let end = memchr::memchr(b'\n', &stored)?;
        Some(Self { body: stored.slice(end + 1..), ..serde_json::from_slice(&stored[..end]).ok()? })
    }

    pub fn message(&self) -> Complete {
        let mut message = Complete::from_json(self.body.clone())
            .with_api(self.api)
            .priority(Priority::Background)
            .credential(self.owner.clone());
        message.options.tags = self.tags.clone();
        message.options.is_passed_on = true;
        let message = self.headers.iter().fold(message, |message, (name, value)| message.header(name, value));
        let message =
            self.affinity.iter().fold(self.providers.iter().fold(message, Complete::providers), Complete::affinity);
        let message = if self.is_compaction { message.compact() } else { message };
        if self.skips_cache { message.skip_cache() } else { message }
    }

    /// Whether it may be sent again after `error`.
    pub fn is_retryable(&self, error: &Error) -> bool {
        match error.kind() {
            ErrorKind::Throttled | ErrorKind::Unavailable | ErrorKind::Overloaded => true,
            ErrorKind::OverBudget => error.retry_after().is_some(),
            ErrorKind::Deadline => {
                Request::parse(self.api, self.body.clone()).is_ok_and(|request| !request.has_side_effects())
            }
            _ => false,
        }
    }
}
