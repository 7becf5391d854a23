//! A request that may have to be sent many times, such as a job or a line of a batch.

use std::{
    pin::pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use actix::Addr;
use bytes::Bytes;
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};

use super::{Complete, Reply, Router};
use crate::{
    types::{Api, Error, ErrorKind, Priority, Verdict},
    wire::Request,
};

const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// In Redis, format 1 is this as one line of JSON, followed by the request's bytes.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Order {
    pub api: Api,
    providers: Option<Vec<String>>,
    affinity: Option<String>,
    headers: Vec<(String, String)>,
    /// Stands in for the credential, so that callers still do not share cached answers.
    owner: String,
    skips_cache: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_compaction: bool,
    #[serde(skip)]
    pub body: Bytes,
    #[cfg(feature = "redis")]
    #[serde(skip)]
    pub job: Option<String>,
}

impl Order {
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
        let api = url.map_or(Some(Api::Chat), |url| Api::at(url.trim_start_matches('/').strip_prefix("v1")?));
        let api = api.ok_or_else(|| {
            Error::invalid("`url` must be /v1/chat/completions, /v1/messages, /v1/embeddings or /v1/responses")
        });
        let body = line.value("body").unwrap_or_else(|| line.edited(&[("custom_id", None)]).concat().into());
        (line.value("custom_id"), api.map(|api| Self { api, body, ..Self::default() }))
    }

    pub(super) fn write(request: &Request, options: &super::complete::Options, owner: &str) -> Vec<u8> {
        let headers = options
            .forwarded
            .headers
            .iter()
            .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into()));
        let order = Self {
            api: request.api,
            providers: options.providers.clone(),
            affinity: options.affinity.clone(),
            headers: headers.collect(),
            owner: owner.into(),
            skips_cache: options.skips_cache || options.refreshes_cache,
            is_compaction: request.is_compaction,
            ..Self::default()
        };
        [&*crate::wire::to_json(&order), b"\n", request.object.bytes()].concat()
    }

    pub(super) fn read(stored: Bytes) -> Option<Self> {
        let end = memchr::memchr(b'\n', &stored)?;
        Some(Self { body: stored.slice(end + 1..), ..serde_json::from_slice(&stored[..end]).ok()? })
    }

    pub fn message(&self) -> Complete {
        let message = Complete::from_json(self.body.clone())
            .speaking(self.api)
            .priority(Priority::Background)
            .credential(self.owner.clone());
        let message = self.headers.iter().fold(message, |message, (name, value)| message.header(name, value));
        let message =
            self.affinity.iter().fold(self.providers.iter().fold(message, Complete::providers), Complete::affinity);
        let message = if self.is_compaction { message.compact() } else { message };
        if self.skips_cache { message.skip_cache() } else { message }
    }

    /// Sends it until it is answered, until it is clear that it never will be, or until `stop` comes while it waits.
    /// `goes_on` hears each passing error, with the number of rounds in which providers have failed this very request.
    pub async fn persist(
        &self,
        router: &Addr<Router>,
        stop: impl Future,
        goes_on: impl AsyncFn(&Error, u32) -> bool,
    ) -> Result<Reply, Error> {
        let (stop, mut failed_rounds) = (stop.map(drop).shared(), 0);
        loop {
            let error = match self.send(router, stop.clone()).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            failed_rounds += u32::from(error.attempts().iter().any(|attempt| attempt.verdict == Verdict::Fault));
            if !self.may_pass(&error) || !goes_on(&error, failed_rounds).await {
                return Err(error);
            }
            let pause = error.retry_after().unwrap_or_default().max(Duration::from_secs(1 << failed_rounds.min(6)) / 2);
            tokio::select! {
                () = stop.clone() => return Err(error),
                () = tokio::time::sleep(pause.min(LONGEST_PAUSE).mul_f64(rand::random_range(0.5..1.0))) => {}
            }
        }
    }

    /// One round. If `stop` comes before any provider has been called, the request is withdrawn.
    async fn send(&self, router: &Addr<Router>, stop: impl Future) -> Result<Reply, Error> {
        let (mut message, goes_out) = (self.message(), Arc::new(OnceLock::new()));
        message.options.goes_out = Some(goes_out.clone());
        #[cfg(feature = "redis")]
        message.options.job.clone_from(&self.job);
        let mut reply = pin!(router.send(message));
        tokio::select! {
            biased;
            reply = &mut reply => reply?,
            _ = stop => match goes_out.get_or_init(|| false) {
                true => reply.await?,
                false => Err(Error::new(ErrorKind::Throttled, "no provider had room for it in time")),
            },
        }
    }

    /// Whether sending it again is both safe and hopeful.
    pub fn may_pass(&self, error: &Error) -> bool {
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
