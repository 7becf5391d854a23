//! What a fake provider has been told to do, and what it has seen.

use std::{
    collections::VecDeque,
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Instant,
};

use bytes::Bytes;
use serde_json::Value;

use super::Behaviour;
use crate::{store::lock, wire::protocol::PROBE_TEXT};

const REMEMBERED: usize = 10_000;

/// One HTTP request that reached a fake provider.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Received {
    /// Such as `POST`.
    pub method: String,
    /// With its query.
    pub path: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    /// As it came.
    pub body: Bytes,
    /// When it had come in whole.
    pub at: Instant,
    pub(super) is_cancelled: Arc<AtomicBool>,
}

impl Received {
    /// A header's first value.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, value)| &**value)
    }

    /// The body as JSON, or null.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// Whether it is a ping, which asks for the list of models.
    pub fn is_ping(&self) -> bool {
        self.method == "GET" && self.path.contains("/models")
    }

    /// Whether it is one of Understudy's own probes.
    pub fn is_probe(&self) -> bool {
        self.body.len() < 1024 && memchr::memmem::find(&self.body, PROBE_TEXT.as_bytes()).is_some()
    }

    /// Whether it is neither a ping nor a probe.
    pub fn is_request(&self) -> bool {
        !self.is_ping() && !self.is_probe()
    }

    /// Whether the client has closed the connection before the reply was whole.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(SeqCst)
    }
}

type Chooser = Box<dyn FnMut(&Received) -> Behaviour + Send>;

pub(crate) struct Script {
    pub(super) greeting: String,
    queued: Mutex<VecDeque<Behaviour>>,
    chooser: Mutex<Chooser>,
    received: Mutex<VecDeque<Received>>,
}

impl Script {
    pub fn new(name: &str) -> Self {
        let chooser: Chooser = Box::new(|_| Behaviour::healthy());
        Self {
            greeting: format!("Hello from {name}"),
            queued: Mutex::default(),
            chooser: chooser.into(),
            received: Mutex::default(),
        }
    }

    pub fn queue(&self, behaviours: impl IntoIterator<Item = Behaviour>) {
        lock(&self.queued).extend(behaviours);
    }

    pub fn respond_with(&self, choose: impl FnMut(&Received) -> Behaviour + Send + 'static) {
        *lock(&self.chooser) = Box::new(choose);
    }

    pub fn received(&self) -> Vec<Received> {
        lock(&self.received).iter().cloned().collect()
    }

    pub(super) fn receive(&self, request: &Received) -> Behaviour {
        let queued = request.is_request().then(|| lock(&self.queued).pop_front()).flatten();
        let behaviour = queued.unwrap_or_else(|| lock(&self.chooser)(request));
        let mut received = lock(&self.received);
        if received.len() == REMEMBERED {
            received.pop_front();
        }
        received.push_back(request.clone());
        behaviour
    }
}

impl fmt::Debug for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Script").finish_non_exhaustive()
    }
}
