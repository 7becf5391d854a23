//! Where a call meets the cache: before it starts, and in place of a wait or an error.

use std::sync::Arc;

use super::{Call, Found};
use crate::{
    actors::{now, reply::Receipt},
    store::{Cache, CacheKey, Copy, Entry, Kind, Lookup, today},
    types::{Cached, Error, ErrorKind, Event, Totals},
};

pub(super) struct Cacheable(Arc<Cache>, CacheKey);

impl Cacheable {
    /// A request's key, if there is a cache and the request may use it.
    pub fn of(call: &Call) -> Option<Self> {
        let (cache, request, options) = (call.running.shared.cache.clone()?, &call.request, &call.options);
        if options.skips_cache
            || request.has_side_effects()
            || request.stored.is_some()
            || request.links.is_some()
            || request.is_compaction
        {
            return None;
        }
        // An answer must not come from a provider that the request ruled out, nor from under other beta flags.
        let providers = options.providers.iter().flatten().map(String::as_bytes);
        let mut flags: Vec<_> = options
            .forwarded
            .headers
            .iter()
            .filter(|(name, _)| crate::wire::headers::affects_answer(name.as_str()))
            .collect();
        flags.sort_by_key(|(name, _)| name.as_str());
        let flags = flags
            .into_iter()
            .flat_map(|(name, value)| [name.as_ref(), value.as_bytes()])
            .chain(options.forwarded.query.as_deref().map(str::as_bytes));
        let parts = [&*options.credential, request.api.path().as_bytes(), request.object.bytes()]
            .into_iter()
            .chain(providers)
            .chain([&b""[..]])
            .chain(flags);
        Some(Self(cache, CacheKey::of(parts)))
    }
}

impl Call {
    /// A fresh copy, or the outcome of the same request in flight. With neither, this call leads.
    pub(super) async fn consult_cache(&mut self, Cacheable(cache, key): Cacheable) -> Result<Option<Found>, Error> {
        loop {
            let mut leader = match cache.look_up(key, !self.options.refreshes_cache, now()) {
                Lookup::Fresh(copy) => return Ok(Some(self.serve(copy, Cached::Fresh))),
                Lookup::Follow(leader) => leader,
                Lookup::Lead(lead) => {
                    self.lead = Some(lead);
                    return Ok(None);
                }
            };
            if tokio::time::timeout_at(self.deadline.into(), leader.changed()).await.is_err() {
                return Err(self.past_deadline());
            }
            let outcome = leader.borrow().clone();
            if let Some(outcome) = outcome {
                return Ok(Some(self.serve(outcome?, Cached::Fresh)));
            }
        }
    }

    /// A copy within `stale_for`, if there is one.
    pub(super) fn stale_copy(&mut self) -> Option<Found> {
        let copy = self.lead.as_ref()?.stale(now())?;
        self.lead = None;
        Some(self.serve(copy, Cached::Stale))
    }

    /// A stale copy in place of an error that is not the request's own fault.
    pub(super) fn stand_in_for(&mut self, error: Error) -> Result<Found, Error> {
        if error.kind() != ErrorKind::Rejected
            && let Some(Found::Cached(copy, receipt)) = self.stale_copy()
        {
            return Ok(Found::Cached(copy, Receipt { attempts: error.attempts().into(), ..receipt }));
        }
        // A follower may have more time than its leader had.
        if let Some(lead) = self.lead.take().filter(|_| self.options.deadline.is_none()) {
            lead.tell(Err(error.clone()));
        }
        Err(error)
    }

    fn serve(&mut self, copy: Arc<Copy>, how: Cached) -> Found {
        self.home.shared.telemetry.emit(Event::CacheStoodIn(how));
        let origin = &copy.origin;
        let entry = Entry { day: today(), provider: origin.provider.clone(), model: "".into(), kind: Kind::Saved };
        self.running.shared.ledger.record(entry, Totals::of_call(origin.usage, origin.cost, origin.duration));
        let receipt = Receipt::new(origin, std::mem::take(&mut self.attempts), Some(how));
        Found::Cached(copy, receipt)
    }
}
