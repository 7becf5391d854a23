//! What a request asks of Understudy, as opposed to the model.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use actix_http::header::HeaderMap;
use bytes::Bytes;
use tracing::Span;

use super::checks::Check;
use crate::{
    types::{Api, Priority},
    upstream::Forwarded,
    wire::{self, Request},
};

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub deadline: Option<Duration>,
    pub priority: Priority,
    pub affinity: Option<String>,
    pub providers: Option<Vec<String>>,
    /// The index of the one target of its route that it may use.
    pub target: Option<usize>,
    pub forwarded: Forwarded,
    pub credential: Bytes,
    pub tags: BTreeMap<String, String>,
    pub checks: Vec<Check>,
    /// Its reply is only passed on as bytes, so we need not be able to decode it.
    pub is_passed_on: bool,
    /// It is a stream that is sent as a plain request, and its caller expects no usage.
    pub hides_usage: bool,
    pub skips_cache: bool,
    pub refreshes_cache: bool,
    pub restarts_on_cut: bool,
    /// The id of the job that this request runs.
    pub job: Option<String>,
    pub dispatch_guard: Option<DispatchGuard>,
    /// The span in which the request was made.
    pub parent: Option<Span>,
}

impl Options {
    /// Whether the request may go to the provider with this name.
    pub fn allows(&self, provider: &str) -> bool {
        self.providers.as_ref().is_none_or(|names| names.iter().any(|name| name.trim().eq_ignore_ascii_case(provider)))
    }

    pub fn request_id(&self) -> Option<&str> {
        self.forwarded.headers.get(wire::headers::REQUEST_ID)?.to_str().ok()
    }

    /// The headers for a provider that speaks `api`.
    pub fn headers_for(&self, api: Api) -> HeaderMap {
        wire::headers::for_provider(&self.forwarded.headers, Some(api))
    }
}

/// Decides whether a request is sent or withdrawn. Its first attempt and its sender race for it.
#[derive(Clone, Default)]
pub(crate) struct DispatchGuard {
    is_sent: Arc<OnceLock<bool>>,
    before_side_effects: Option<SideEffectsHook>,
}

/// Is called before a request with side effects is sent, and returns false if it must not be.
#[derive(Clone)]
pub(crate) struct SideEffectsHook(pub Arc<dyn Fn() -> bool + Send + Sync>);

impl DispatchGuard {
    #[cfg(feature = "redis")]
    pub fn new(before_side_effects: Option<SideEffectsHook>) -> Self {
        Self { is_sent: Arc::default(), before_side_effects }
    }

    /// Returns false if the request has been withdrawn.
    pub fn dispatch(&self, request: &Request) -> bool {
        let hook = self.before_side_effects.as_ref().filter(|_| request.has_side_effects());
        *self.is_sent.get_or_init(|| hook.is_none_or(|SideEffectsHook(may_send)| may_send()))
    }

    /// Returns false if the request has been sent.
    #[cfg(feature = "redis")]
    pub fn withdraw(&self) -> bool {
        !*self.is_sent.get_or_init(|| false)
    }
}
