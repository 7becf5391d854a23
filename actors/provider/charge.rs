//! One attempt's money, from its reservation to its entry in the ledger.

use std::sync::Arc;

use crate::{
    actors::shared::Shared,
    config::ProviderSettings,
    store::{Kind, Tariff},
    types::{Purpose, Totals, Usd},
};

#[derive(Clone)]
pub(in crate::actors) struct Charge {
    pub(super) shared: Arc<Shared>,
    pub(super) tariff: Tariff,
    /// The money set aside; zero without a budget.
    pub reserved: Usd,
    /// What this process had spent and reserved at the provider today, with this; `None` without a budget.
    pub committed_today: Option<Usd>,
    /// Set if the request's output cap has to be lowered to fit a budget.
    pub output_cap: Option<u64>,
}

/// What the ledger has been told of an attempt.
pub(in crate::actors) struct Settlement {
    pub(super) reserved: Usd,
    /// The model's row, and what was added to it. `None` if the attempt was never sent.
    pub(super) booked: Option<(Arc<str>, Totals)>,
}

impl Charge {
    /// A charge that reserves nothing.
    pub(super) fn new(shared: Arc<Shared>, tariff: Tariff) -> Self {
        Self { shared, tariff, reserved: Usd::ZERO, committed_today: None, output_cap: None }
    }

    /// Replaces the reservation by `totals`. This runs in the request's task, so the ledger has it before the caller
    /// has the answer, and the program may then end at once.
    pub(super) fn settle(
        &mut self,
        provider: &ProviderSettings,
        model: &Arc<str>,
        purpose: Purpose,
        totals: Option<Totals>,
    ) -> Settlement {
        let reserved = std::mem::take(&mut self.reserved);
        let is_listed = provider.lists(model);
        self.shared.ledger.transact(|accounts| {
            accounts.release(&provider.name, reserved);
            let Some(totals) = totals else { return Settlement { reserved, booked: None } };
            let row = if is_listed { model.clone() } else { accounts.row_for_unlisted(&provider.name, model, &totals) };
            accounts.record(&provider.name, &row, Kind::Call(purpose), totals);
            Settlement { reserved, booked: Some((row, totals)) }
        })
    }
}
