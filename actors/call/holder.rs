//! Keeps a request that names stored state with the provider that holds it.

use super::Call;
use crate::{
    actors::errands::{Site, locate},
    types::{Attempt, Error},
    wire::Stored,
};

impl Call {
    /// Remembers who issued a response's id.
    pub(super) fn pin(&self, id: Option<String>, origin: &Attempt) {
        if let Some(id) = id {
            self.home.shared.pins.insert(&id, origin.provider.clone());
        }
    }

    pub(super) async fn keep_to_holder(&mut self, stored: &Stored) -> Result<(), Error> {
        let site = |seat| {
            let target = self.target(seat);
            Site::new(&self.home, target.slot, self.options.headers_for(self.request.api, target.provider.endpoint()))
        };
        let sites: Vec<Site> = (0..self.plan.seats().len()).map(site).collect();
        let locating = tokio::time::timeout_at(self.deadline.into(), locate(stored, &sites, &self.home.shared));
        let holder = match locating.await {
            Err(_) => return Err(self.past_deadline()),
            Ok(Ok(seat)) => seat,
            Ok(Err(error)) if stored.collection == Some(Stored::RESPONSES) => return Err(error),
            // It may only look like a file's id, or the key may not read files. Whoever lacks it will say so.
            Ok(Err(_)) if stored.collection == Some("files") => return Ok(()),
            // With no way to ask, the same provider is chosen every time, whatever its health.
            Ok(Err(_)) => {
                let rank = |seat: &usize| (self.target(*seat).provider.endpoint().priority, self.target(*seat).slot);
                (0..sites.len()).min_by_key(rank).unwrap_or_default()
            }
        };
        self.plan.keep_only(holder);
        self.fail_over().await
    }
}
