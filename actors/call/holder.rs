//! Stored state: finds our copy of what a request names, or else keeps the request with the provider that holds it.

use std::rc::Rc;

use bytes::Bytes;

use super::Call;
use crate::{
    actors::errands::{Site, locate},
    types::{Attempt, Error, Issuer},
    wire::Stored,
};

impl Call {
    /// Remembers who issued a response's id.
    pub(super) fn pin(&self, id: Option<String>, origin: &Attempt) {
        if let Some(id) = id {
            self.home.shared.pins.insert(&id, origin.provider.clone());
        }
    }

    pub(super) async fn keep_copy(&self, response: Bytes, issuer: Issuer) {
        self.home.shared.conversations.keep(&self.options.credential, &self.request, response, issuer).await;
    }

    pub(super) async fn resolve_stored_state(&mut self) -> Result<(), Error> {
        let mut stored = self.request.stored.as_deref().cloned();
        if let Some(links) = &self.request.links {
            match self.home.shared.conversations.history(&self.options.credential, links).await {
                Some(history) => {
                    let holds = |seat: &usize| Some(self.target(*seat).provider.endpoint().issuer) == history.holder;
                    if let Some(holder) = (0..self.plan.seats().len()).find(holds) {
                        self.plan.prefer(holder);
                    }
                    let request = Rc::make_mut(&mut self.request);
                    request.set_history(history);
                    request.trust_as_read_only(&self.home.settings.config.retry.read_only_tools);
                }
                None => stored = links.previous.clone().map(Stored::response),
            }
        }
        if let Some(stored) = stored {
            self.keep_to_holder(&stored).await?;
            Rc::make_mut(&mut self.request).stored = Some(stored.into());
        }
        self.fail_over().await
    }

    async fn keep_to_holder(&mut self, stored: &Stored) -> Result<(), Error> {
        let api = self.request.api;
        let speaks = |seat: &usize| self.target(*seat).provider.endpoint().speaks(api);
        let seats: Vec<_> = (0..self.plan.seats().len()).filter(speaks).collect();
        let site = |seat: &usize| Site::new(&self.home, self.target(*seat).slot, self.options.headers_for(api));
        let sites: Vec<Site> = seats.iter().map(site).collect();
        let locating = tokio::time::timeout_at(self.deadline.into(), locate(stored, &sites, &self.home.shared));
        let holder = match locating.await {
            Err(_) => return Err(self.past_deadline()),
            Ok(Ok(site)) => seats[site],
            Ok(Err(error)) if stored.collection == Some(Stored::RESPONSES) => return Err(error),
            // It may only look like a file's id, or the key may not read files. Whoever lacks it will say so.
            Ok(Err(_)) if stored.collection == Some("files") => return Ok(()),
            // With no way to ask, the same provider is chosen every time, whatever its health.
            Ok(Err(_)) => {
                let rank = |seat: &usize| (self.target(*seat).provider.endpoint().priority, self.target(*seat).slot);
                seats.into_iter().min_by_key(rank).unwrap_or_default()
            }
        };
        self.plan.keep_only(holder, &stored.id);
        Ok(())
    }
}
