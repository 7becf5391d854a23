//! One provider's money: what an attempt may cost before it starts, and what it did cost.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use crate::{
    actors::shared::Shared,
    config::{ProviderSettings, Settings},
    policy::{
        BudgetKind, Refusal,
        provider::{BudgetLevel, DailyBudget},
    },
    store::{Entry, Kind, Prices, Tariff, lock, today, until_tomorrow},
    types::{Attempt, Event, ProviderStatus, Purpose, Totals, Usage, Usd},
};

/// Callers choose the names of unlisted models. Beyond this many, they share one row in the ledger.
const MAX_UNLISTED: usize = 100;
const OTHER_MODELS: &str = "(other)";

pub(super) struct Spend {
    shared: Arc<Shared>,
    settings: Arc<Settings>,
    provider: Arc<ProviderSettings>,
    /// The provider's index in the settings. No reload changes it while Redis shares it.
    index: usize,
    prices: Prices,
    budget: DailyBudget,
    start_day: i64,
    /// What the ledger had for that day at the start.
    spent_before_start: Usd,
    /// Since the start.
    by_model: BTreeMap<Arc<str>, Totals>,
}

impl Spend {
    pub fn new(shared: Arc<Shared>, settings: Arc<Settings>, provider: Arc<ProviderSettings>) -> Self {
        let spent = shared.ledger.spent(today(), Some(&provider.name));
        Self {
            index: settings.providers.iter().position(|other| other.name == provider.name).unwrap_or_default(),
            prices: Prices::new(settings.clone(), provider.clone()),
            budget: DailyBudget::new(provider.daily_budget, today(), spent),
            start_day: today(),
            spent_before_start: spent,
            by_model: provider.models.values().map(|model| (model.clone(), Totals::default())).collect(),
            shared,
            settings,
            provider,
        }
    }

    pub fn reconfigure(&mut self, settings: Arc<Settings>, provider: Arc<ProviderSettings>) {
        self.budget.set_limit(provider.daily_budget);
        self.prices = Prices::new(settings.clone(), provider.clone());
        self.settings = settings;
        self.provider = provider;
    }

    pub fn tariff(&mut self, model: &Arc<str>, now: Instant) -> Tariff {
        self.prices.tariff(model, now)
    }

    /// The money to reserve for `usage`, unless a budget refuses. Its request has `committed` some to other attempts.
    pub fn quote(&mut self, tariff: &Tariff, usage: &Usage, committed: Usd, now: Instant) -> Result<Usd, Refusal> {
        if !self.settings.has_budget_over(&self.provider) {
            return Ok(Usd::ZERO);
        }
        let price = tariff.price(usage).ok_or(Refusal::Unpriced)?;
        // A model that costs nothing still answers when the money is gone.
        if price == Usd::ZERO {
            return Ok(price);
        }
        let per_request = self.settings.config.budget.per_request_usd.map(Usd::from_dollars);
        if let Some(limit) = per_request.filter(|limit| committed + price > *limit) {
            return Err(Refusal::OverBudget { kind: BudgetKind::Request, limit, resets: None });
        }
        let day = today();
        let total = lock(&self.shared.total_budget).exceeded_limit(price, day).map(|limit| (BudgetKind::Total, limit));
        let own = self.budget.exceeded_limit(price, day).map(|limit| (BudgetKind::Provider, limit));
        if let Some((kind, limit)) = total.or(own) {
            self.warn(kind, BudgetLevel::Spent);
            return Err(Refusal::OverBudget { kind, limit, resets: Some(now + until_tomorrow()) });
        }
        let has_room = self.budget.has_room(price, day) && lock(&self.shared.total_budget).has_room(price, day);
        if has_room { Ok(price) } else { Err(Refusal::BudgetReserved) }
    }

    /// Sets `amount` aside. Returns what this process has then committed today, unless the amount is zero.
    pub fn reserve(&mut self, amount: Usd) -> Option<Usd> {
        if amount == Usd::ZERO {
            return None;
        }
        self.budget.reserve(amount);
        lock(&self.shared.total_budget).reserve(amount);
        Some(self.share())
    }

    /// Frees what was `reserved`, and records the `attempt` if it was sent.
    pub fn settle(&mut self, reserved: Usd, attempt: Option<&Attempt>) {
        let cost = attempt.and_then(|attempt| attempt.cost.usd()).unwrap_or_default();
        let day = today();
        self.budget.settle(reserved, cost, day);
        lock(&self.shared.total_budget).settle(reserved, cost, day);
        self.share();
        if let Some(attempt) = attempt {
            self.record(attempt, day);
        }
        if self.settings.has_budget_over(&self.provider) {
            self.warn(BudgetKind::Provider, BudgetLevel::NearlySpent);
            self.warn(BudgetKind::Total, BudgetLevel::NearlySpent);
        }
    }

    fn record(&mut self, attempt: &Attempt, day: i64) {
        if attempt.purpose == Purpose::Probe {
            self.shared.cluster.count_unreserved(self.index, &attempt.model, attempt.usage.total_tokens());
        }
        // A name gets a row of its own once it has used tokens, which a mistyped one never does.
        let has_room = self.by_model.len() < self.provider.models.len() + MAX_UNLISTED;
        let has_own_row = self.by_model.contains_key(&attempt.model) || (has_room && attempt.usage.total_tokens() > 0);
        let model = if has_own_row { attempt.model.clone() } else { OTHER_MODELS.into() };
        let totals = Totals::of_call(attempt.usage, attempt.cost, attempt.duration);
        *self.by_model.entry(model.clone()).or_default() += totals;
        let entry = Entry { day, provider: self.provider.name.clone(), model, kind: Kind::Call(attempt.purpose) };
        self.shared.ledger.record(entry, totals);
    }

    /// Emits an event, if this is the first time today that a daily budget has reached `level`.
    pub fn warn(&mut self, kind: BudgetKind, level: BudgetLevel) {
        let day = today();
        self.read_shared_spend(day);
        let limit = match kind {
            BudgetKind::Provider => self.budget.warning(level, day),
            BudgetKind::Total => lock(&self.shared.total_budget).warning(level, day),
            BudgetKind::Request => None,
        };
        if let Some(limit) = limit {
            let provider = (kind == BudgetKind::Provider).then(|| self.provider.name.clone());
            self.shared.telemetry.emit(Event::Budget { provider, limit, is_spent: level == BudgetLevel::Spent });
        }
    }

    /// Tells the cluster what this process has committed today, and returns that. Earlier runs have told their own.
    fn share(&self) -> Usd {
        let day = today();
        let inherited = if day == self.start_day { self.spent_before_start } else { Usd::ZERO };
        let committed = self.budget.committed(day) - inherited;
        self.shared.cluster.share_spend(self.index, committed);
        committed
    }

    fn read_shared_spend(&mut self, day: i64) {
        if let Some(spend) = self.shared.cluster.spend(self.index, day) {
            self.budget.shared = (day, spend.at_provider);
            lock(&self.shared.total_budget).shared = (day, spend.in_total);
        }
    }

    pub fn fill_in(&mut self, status: &mut ProviderStatus, now: Instant) {
        let day = today();
        self.read_shared_spend(day);
        let left_in_total = lock(&self.shared.total_budget).left(day);
        status.budget_left_usd = self.budget.left(day).into_iter().chain(left_in_total).min();
        status.cost_today_usd = self.budget.spent(day);
        for totals in self.by_model.values() {
            status.cost_usd += totals.cost_usd;
            status.usage += totals.usage;
            status.unpriced_requests += totals.unpriced_requests;
        }
        for model in &mut status.models {
            let spent = self.by_model.get(&model.name).map_or_default(|totals| totals.cost_usd);
            let is_priced = spent > Usd::ZERO || !matches!(self.prices.tariff(&model.name, now), Tariff::Unknown);
            model.cost_usd = is_priced.then_some(spent);
        }
    }
}
