//! One provider's money: what a call may cost before it starts, and what it did cost.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use super::Shared;
use crate::{
    config::{Endpoint, Settings},
    policy::{BudgetKind, Purse, Refusal},
    store::{Entry, Kind, Prices, Tariff, lock, today, until_tomorrow},
    types::{Attempt, Event, ProviderStatus, Totals, Usage, Usd},
};

/// Callers choose the names of unlisted models. Beyond this many they share one line in the books.
const MOST_UNLISTED: usize = 100;
const OTHERS: &str = "(other)";

/// Money set aside for one call.
#[derive(Clone, Debug)]
pub(super) struct Reservation {
    pub tariff: Tariff,
    pub usd: Usd,
    /// All that this process has spent and reserved at the provider today, with this.
    #[cfg(feature = "redis")]
    pub position: Usd,
}

impl Reservation {
    fn new(tariff: Tariff, usd: Usd) -> Self {
        Self {
            tariff,
            usd,
            #[cfg(feature = "redis")]
            position: Usd::ZERO,
        }
    }
}

pub(super) struct Spend {
    shared: Arc<Shared>,
    endpoint: Arc<Endpoint>,
    prices: Prices,
    purse: Purse,
    per_request: Option<Usd>,
    has_budget: bool,
    /// The provider's place in the settings.
    #[cfg(feature = "redis")]
    slot: usize,
    /// The day of the start, and what the ledger had for it.
    #[cfg(feature = "redis")]
    inherited: (i64, Usd),
    /// Since the start.
    by_model: BTreeMap<Arc<str>, Totals>,
}

impl Spend {
    pub fn new(shared: Arc<Shared>, settings: &Arc<Settings>, endpoint: Arc<Endpoint>) -> Self {
        let spent = shared.ledger.spent(today(), Some(&endpoint.name));
        Self {
            #[cfg(feature = "redis")]
            slot: settings.endpoints.iter().position(|other| other.name == endpoint.name).unwrap_or_default(),
            #[cfg(feature = "redis")]
            inherited: (today(), spent),
            prices: Prices::new(settings.clone(), endpoint.clone()),
            purse: Purse::new(endpoint.daily_budget, today(), spent),
            per_request: settings.config.budget.per_request_usd.map(Usd::from_dollars),
            has_budget: settings.has_budget_over(&endpoint),
            by_model: endpoint.models.values().map(|model| (model.clone(), Totals::default())).collect(),
            shared,
            endpoint,
        }
    }

    pub fn reconfigure(&mut self, settings: &Arc<Settings>, endpoint: Arc<Endpoint>) {
        self.purse.set_limit(endpoint.daily_budget);
        self.per_request = settings.config.budget.per_request_usd.map(Usd::from_dollars);
        self.has_budget = settings.has_budget_over(&endpoint);
        (self.prices, self.endpoint) = (Prices::new(settings.clone(), endpoint.clone()), endpoint);
    }

    /// Warns of a daily budget that has just `refused` a request, or else of any that is nearly spent.
    pub fn warn(&mut self, refused: Option<BudgetKind>, day: i64) {
        #[cfg(feature = "redis")]
        self.hear_of_others(day);
        let (is_spent, applies) = (refused.is_some(), |kind| refused.is_none_or(|refused| refused == kind));
        let own = applies(BudgetKind::Provider).then(|| self.purse.warning(is_spent, day)).flatten();
        let total = applies(BudgetKind::Total).then(|| lock(&self.shared.purse).warning(is_spent, day)).flatten();
        for (provider, limit) in own
            .map(|limit| (Some(self.endpoint.name.clone()), limit))
            .into_iter()
            .chain(total.map(|limit| (None, limit)))
        {
            self.shared.telemetry.emit(Event::Budget { provider, limit, is_spent });
        }
    }

    /// What `usage` would cost, unless a budget objects. Its request has `committed` this much to other attempts.
    pub fn quote(
        &mut self,
        model: &Arc<str>,
        usage: &Usage,
        committed: Usd,
        now: Instant,
    ) -> Result<Reservation, Refusal> {
        let tariff = self.prices.tariff(model, now);
        if !self.has_budget {
            return Ok(Reservation::new(tariff, Usd::ZERO));
        }
        let (usd, day) = (tariff.price(usage).ok_or(Refusal::Unpriced)?, today());
        let resets = Some(now + until_tomorrow());
        let objections = [
            (BudgetKind::Request, self.per_request.filter(|limit| committed + usd > *limit), None),
            (BudgetKind::Total, lock(&self.shared.purse).objection(usd, day), resets),
            (BudgetKind::Provider, self.purse.objection(usd, day), resets),
        ];
        // A model that costs nothing is the way on when the money is gone.
        let mut objections = objections.into_iter().filter(|_| usd > Usd::ZERO);
        let objection =
            objections.find_map(|(kind, limit, resets)| Some(Refusal::OverBudget { kind, limit: limit?, resets }));
        if let Some(Refusal::OverBudget { kind, .. }) = objection {
            self.warn(Some(kind), day);
        }
        let has_room =
            || usd == Usd::ZERO || (self.purse.has_room(usd, day) && lock(&self.shared.purse).has_room(usd, day));
        objection
            .or_else(|| (!has_room()).then_some(Refusal::BudgetReserved))
            .map_or(Ok(Reservation::new(tariff, usd)), Err)
    }

    /// Probes are counted, and no budget stops them: they cost next to nothing, and an outage must be able to end.
    pub fn quote_probe(&mut self, model: &Arc<str>, now: Instant) -> Reservation {
        Reservation::new(self.prices.tariff(model, now), Usd::ZERO)
    }

    pub fn reserve(&mut self, reservation: &mut Reservation) {
        if reservation.usd > Usd::ZERO {
            self.purse.reserve(reservation.usd);
            lock(&self.shared.purse).reserve(reservation.usd);
            #[cfg(feature = "redis")]
            (reservation.position = self.share_position());
        }
    }

    /// Tells the other routers what this process has committed today. Earlier runs have told them their own.
    #[cfg(feature = "redis")]
    fn share_position(&self) -> Usd {
        let (day, (first_day, inherited)) = (today(), self.inherited);
        let position = self.purse.committed(day) - if day == first_day { inherited } else { Usd::ZERO };
        self.shared.redis.iter().for_each(|redis| redis.quota.note_position(self.slot, position));
        position
    }

    #[cfg(feature = "redis")]
    fn hear_of_others(&mut self, day: i64) {
        if let Some((here, in_all)) = self.shared.redis.as_ref().and_then(|redis| redis.quota.spent(self.slot, day)) {
            self.purse.shared = (day, here);
            lock(&self.shared.purse).shared = (day, in_all);
        }
    }

    /// Gives back what was `reserved`, and books the `call` if it was made.
    pub fn settle(&mut self, reserved: Usd, call: Option<&Attempt>) {
        let (cost, day) = (call.and_then(|call| call.cost.usd()).unwrap_or_default(), today());
        self.purse.settle(reserved, cost, day);
        lock(&self.shared.purse).settle(reserved, cost, day);
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.shared.redis {
            self.share_position();
            let probe = call.filter(|call| call.purpose == crate::types::Purpose::Probe);
            probe.inspect(|probe| redis.quota.note_call(self.slot, &probe.model, probe.usage.total_tokens()));
        }
        if let Some(call) = call {
            let (model, totals) = (self.label(call), Totals::of_call(call.usage, call.cost, call.duration));
            *self.by_model.entry(model.clone()).or_default() += totals;
            let entry = Entry { day, provider: self.endpoint.name.clone(), model, kind: Kind::Call(call.purpose) };
            self.shared.ledger.record(entry, totals);
        }
        if self.has_budget {
            self.warn(None, day);
        }
    }

    /// A name gets a line of its own once it has used tokens, which a mistyped one never does.
    fn label(&self, call: &Attempt) -> Arc<str> {
        let has_room = self.by_model.len() < self.endpoint.models.len() + MOST_UNLISTED;
        let is_named = self.by_model.contains_key(&call.model) || (has_room && call.usage.total_tokens() > 0);
        if is_named { call.model.clone() } else { OTHERS.into() }
    }

    pub fn fill_in(&mut self, status: &mut ProviderStatus, now: Instant) {
        #[cfg(feature = "redis")]
        self.hear_of_others(today());
        status.cost_usd = self.by_model.values().map(|totals| totals.cost_usd).sum();
        status.budget_left_usd =
            self.purse.left(today()).into_iter().chain(lock(&self.shared.purse).left(today())).min();
        self.by_model.values().for_each(|totals| status.usage += totals.usage);
        status.cost_today_usd = self.purse.spent(today());
        status.unpriced_requests = self.by_model.values().map(|totals| totals.unpriced_requests).sum();
        for model in &mut status.models {
            let spent = self.by_model.get(&model.name).map_or_default(|totals| totals.cost_usd);
            let is_priced = spent > Usd::ZERO || !matches!(self.prices.tariff(&model.name, now), Tariff::Unknown);
            model.cost_usd = is_priced.then_some(spent);
        }
    }
}
