//! A request's use of the cache: before it is sent, in place of an error, and after its answer.

use std::sync::Arc;

use bytes::Bytes;

use super::failover::FailoverLoop;
use crate::{
    actors::now,
    api::{Reply, ReplyMeta},
    clock::timeout_at,
    policy::request::Candidate,
    store::{CacheKey, CacheMode, CachedResponse, Kind, Leader, Lookup},
    types::{Attempt, Cached, Error, ErrorKind, Event, Totals},
    wire::headers::affects_answer,
};

/// The default is a request whose answer is not cached.
#[derive(Default)]
pub(super) struct CacheAccess {
    leader: Option<Leader>,
}

/// An answer from the cache.
pub(super) struct Hit {
    pub body: Bytes,
    pub meta: ReplyMeta,
}

impl CacheAccess {
    /// The request's key, if there is a cache and the request may use it.
    pub fn key(failover: &FailoverLoop) -> Option<CacheKey> {
        let request = &failover.request;
        let options = &failover.context.options;
        let has_state = request.stored.is_some() || request.links.is_some() || request.is_compaction;
        if failover.context.shared().cache.is_none() || options.skips_cache || request.has_side_effects() || has_state {
            return None;
        }
        // An answer must not come from a provider that the request ruled out, nor from under other beta flags.
        let providers = options.providers.iter().flatten().map(String::as_bytes);
        let mut flags: Vec<_> =
            options.forwarded.headers.iter().filter(|(name, _)| affects_answer(name.as_str())).collect();
        flags.sort_by_key(|(name, _)| name.as_str());
        let flags = flags.into_iter().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
        let query = options.forwarded.query.as_deref().map(str::as_bytes);
        let own = [&*options.credential, request.api.path().as_bytes(), request.object.bytes()];
        Some(CacheKey::of(own.into_iter().chain(providers).chain([&b""[..]]).chain(flags).chain(query)))
    }

    /// A fresh answer, or the result of an equal request that is in flight. With neither, this request is the leader.
    pub async fn look_up(&mut self, key: CacheKey, failover: &mut FailoverLoop) -> Result<Option<Hit>, Error> {
        let Some(cache) = failover.context.shared().cache.clone() else { return Ok(None) };
        let mode = if failover.context.options.refreshes_cache { CacheMode::Refresh } else { CacheMode::Read };
        loop {
            let mut leader = match cache.look_up(key, mode, |response| is_usable(response, failover), now()) {
                Lookup::Fresh(response) => return Ok(Some(serve(&response, Cached::Fresh, failover))),
                Lookup::Follow(leader) => leader,
                Lookup::Lead(leader) => {
                    self.leader = Some(leader);
                    return Ok(None);
                }
            };
            if timeout_at(failover.plan.deadline(), leader.changed()).await.is_none() {
                return Err(failover.give_up(ErrorKind::Deadline));
            }
            let shared = leader.borrow().clone().transpose()?;
            if let Some(response) = shared.filter(|response| is_usable(response, failover)) {
                return Ok(Some(serve(&response, Cached::Fresh, failover)));
            }
        }
    }

    fn stale(&self, failover: &FailoverLoop) -> Option<Arc<CachedResponse>> {
        self.leader.as_ref()?.stale(now()).filter(|response| is_usable(response, failover))
    }

    /// Whether there is an answer within `stale_for`.
    pub fn has_stale(&self, failover: &FailoverLoop) -> bool {
        self.stale(failover).is_some()
    }

    /// A stale answer in place of an error that is not the request's own fault.
    pub fn fall_back(&mut self, error: Error, failover: &FailoverLoop) -> Result<Hit, Error> {
        let stale = self.stale(failover).filter(|_| error.kind() != ErrorKind::Rejected);
        let leader = self.leader.take();
        if let Some(response) = stale {
            let mut hit = serve(&response, Cached::Stale, failover);
            hit.meta.attempts = error.attempts().into();
            return Ok(hit);
        }
        // A leader with a deadline or checks of its own does not speak for followers, who may ask for less.
        let options = &failover.context.options;
        if let Some(leader) = leader.filter(|_| options.deadline.is_none() && options.checks.is_empty()) {
            leader.share(Err(error.clone()));
        }
        Err(error)
    }

    /// Whether the answer is to be stored.
    pub fn is_leader(&self) -> bool {
        self.leader.is_some()
    }

    pub fn has_followers(&self) -> bool {
        self.leader.as_ref().is_some_and(Leader::has_followers)
    }

    /// For a leader, a future that ends once no other request waits for its answer.
    pub fn no_followers(&self) -> Option<impl Future<Output = ()> + use<>> {
        self.leader.as_ref().map(Leader::no_followers)
    }

    /// Stores the answer that `origin` gave, if it is one for the cache. A last resort's must not outlast the outage.
    pub fn store(&mut self, body: &[u8], origin: &Attempt, candidate: &Candidate) {
        if let Some(leader) = self.leader.take().filter(|_| !candidate.is_last_resort) {
            leader.store(body, origin.clone(), now());
        }
    }
}

/// A reload may have taken the model that gave a response out of the route, and its request may have had no checks.
fn is_usable(response: &CachedResponse, failover: &FailoverLoop) -> bool {
    let FailoverLoop { context, request, trace, .. } = failover;
    let reply = || {
        Reply::new(
            request.api,
            response.body.clone(),
            None,
            ReplyMeta::new(&response.origin, Vec::new(), None, &trace.request),
        )
    };
    context.route.includes(&response.origin, &request.model)
        && context.options.checks.iter().all(|check| check(&reply()).is_ok())
}

fn serve(response: &CachedResponse, how: Cached, failover: &FailoverLoop) -> Hit {
    let shared = failover.context.shared();
    let origin = &response.origin;
    shared.telemetry.emit(Event::CacheStoodIn(how));
    let saved = Totals::of_call(origin.usage, origin.cost, origin.duration);
    shared.ledger.transact(|accounts| accounts.record(&origin.provider, &"".into(), Kind::Saved, saved));
    Hit { body: response.body.clone(), meta: ReplyMeta::new(origin, Vec::new(), Some(how), &failover.trace.request) }
}
