//! One provider's money: what an attempt may cost before it starts, and what its attempts have cost.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use super::charge::{Charge, Settlement};
use crate::{
    actors::shared::Shared,
    cluster::SharedSpend,
    config::{ProviderSettings, Settings},
    policy::{
        BudgetKind, Grant, Refusal,
        provider::{Allowance, BudgetLevel, Committed, DailyBudget, affordable_cap},
    },
    store::{Accounts, Prices, Tariff, lock, today, until_tomorrow},
    types::{Attempt, Event, ProviderStatus, Totals, Usage, Usd},
};

/// What an attempt asks of the budgets.
pub(super) struct Demand<'a> {
    pub model: &'a Arc<str>,
    pub usage: Usage,
    /// The output in `usage` is the request's own cap, and not our estimate.
    pub has_cap: bool,
    /// What its request has spent or reserved on other attempts.
    pub committed: Usd,
}

pub(super) struct Spend {
    shared: Arc<Shared>,
    settings: Arc<Settings>,
    provider: Arc<ProviderSettings>,
    /// The provider's index in the settings. No reload changes it while Redis shares it.
    index: usize,
    prices: Prices,
    budget: DailyBudget,
    /// This process's own part on `day`, for the cluster.
    own: Committed,
    day: i64,
    /// Since the start.
    by_model: BTreeMap<Arc<str>, Totals>,
}

impl Spend {
    pub fn new(shared: Arc<Shared>, settings: Arc<Settings>, provider: Arc<ProviderSettings>) -> Self {
        Self {
            index: settings.providers.iter().position(|other| other.name == provider.name).unwrap_or_default(),
            prices: Prices::new(settings.clone(), provider.clone()),
            budget: DailyBudget::new(provider.daily_budget),
            own: Committed::default(),
            day: today(),
            by_model: BTreeMap::new(),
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

    /// A charge that no budget is asked about.
    pub fn unreserved(&mut self, model: &Arc<str>, now: Instant) -> Charge {
        Charge::new(self.shared.clone(), self.prices.tariff(model, now))
    }

    /// The refusal that [`reserve`](Self::reserve) would give.
    pub fn check(&mut self, demand: &Demand, now: Instant) -> Result<(), Refusal> {
        self.quote(demand, now, |_, _| {}).map(drop)
    }

    /// Sets aside the money for an attempt, unless a budget refuses.
    pub fn reserve(&mut self, demand: &Demand, now: Instant) -> Result<Charge, Refusal> {
        let name = self.provider.name.clone();
        let mut charge = self.quote(demand, now, |accounts, amount| accounts.reserve(&name, amount))?;
        if charge.reserved > Usd::ZERO {
            self.own.reserved += charge.reserved;
            charge.committed_today = Some(self.share());
            self.budget.on_admitted();
            lock(&self.shared.total_budget).on_admitted();
        }
        Ok(charge)
    }

    /// Prices `demand`, and calls `on_fit` with the amount, in the transaction that found room for it.
    fn quote(
        &mut self,
        demand: &Demand,
        now: Instant,
        on_fit: impl FnOnce(&mut Accounts, Usd),
    ) -> Result<Charge, Refusal> {
        let mut charge = self.unreserved(demand.model, now);
        // A model that costs nothing still answers when the money is gone.
        if !self.settings.has_budget_over(&self.provider) || charge.tariff.price(&demand.usage) == Some(Usd::ZERO) {
            return Ok(charge);
        }
        let left_in_cluster = self.left(self.spent_by_all());
        let fitted = self.shared.ledger.transact(|accounts| {
            let allowances = self.allowances(accounts, demand.committed);
            let free = allowances.iter().map(Allowance::free).chain(left_in_cluster).min().unwrap_or_default();
            if demand.has_cap {
                charge.output_cap = affordable_cap(&demand.usage, free, |usage| charge.tariff.price(usage));
            }
            let usage =
                Usage { output_tokens: charge.output_cap.unwrap_or(demand.usage.output_tokens), ..demand.usage };
            charge.reserved = charge.tariff.price(&usage).ok_or(Refusal::Unpriced)?;
            check_allowances(&allowances, charge.reserved, now)?;
            on_fit(accounts, charge.reserved);
            Ok(charge)
        });
        if let Err(Refusal::OverBudget { kind, .. }) = fitted {
            self.on_refused(kind);
        }
        fitted
    }

    fn total_limit(&self) -> Option<Usd> {
        self.settings.config.budget.daily_usd.map(Usd::from_dollars)
    }

    fn allowances(&self, accounts: &Accounts, by_request: Usd) -> Vec<Allowance> {
        let per_request = self.settings.config.budget.per_request_usd.map(Usd::from_dollars);
        let budgets = [
            (BudgetKind::Request, per_request, Committed { spent: by_request, reserved: Usd::ZERO }),
            (BudgetKind::Total, self.total_limit(), accounts.committed(None)),
            (BudgetKind::Provider, self.provider.daily_budget, accounts.committed(Some(&self.provider.name))),
        ];
        budgets
            .into_iter()
            .filter_map(|(kind, limit, committed)| Some(Allowance { kind, limit: limit?, committed }))
            .collect()
    }

    pub fn on_settled(&mut self, settlement: Settlement) {
        self.begin_new_day();
        self.own.reserved = self.own.reserved - settlement.reserved;
        if let Some((row, totals)) = settlement.booked {
            self.own.spent += totals.cost_usd;
            *self.by_model.entry(row).or_default() += totals;
        }
        self.share();
        if self.settings.has_budget_over(&self.provider) {
            self.warn(BudgetKind::Provider, BudgetLevel::NearlySpent);
            self.warn(BudgetKind::Total, BudgetLevel::NearlySpent);
            let spent = self.spent_by_all();
            if self.budget.is_spent(spent.at_provider, today()) {
                self.warn(BudgetKind::Provider, BudgetLevel::Spent);
            }
            if self.total_limit().is_some_and(|limit| spent.in_total >= limit) {
                self.warn(BudgetKind::Total, BudgetLevel::Spent);
            }
        }
    }

    /// Counts a probe toward the shared limits, which it did not ask.
    pub fn on_probe(&self, probe: &Attempt, grant: &Grant) {
        self.shared.cluster.count_unreserved(self.index, &probe.model, grant.counting.used(&probe.usage));
    }

    /// A budget has refused an attempt, here or in the cluster.
    pub fn on_refused(&mut self, kind: BudgetKind) {
        match kind {
            BudgetKind::Provider => self.budget.on_refused(today()),
            BudgetKind::Total => lock(&self.shared.total_budget).on_refused(today()),
            BudgetKind::Request => {}
        }
        self.warn(kind, BudgetLevel::Spent);
    }

    /// Emits an event, if this is the first time today that a daily budget has reached `level`.
    fn warn(&mut self, kind: BudgetKind, level: BudgetLevel) {
        let spent = self.spent_by_all();
        let limit = match kind {
            BudgetKind::Provider => self.budget.warning(level, spent.at_provider, today()),
            BudgetKind::Total => lock(&self.shared.total_budget).warning(level, spent.in_total, today()),
            BudgetKind::Request => None,
        };
        if let Some(limit) = limit {
            let provider = (kind == BudgetKind::Provider).then(|| self.provider.name.clone());
            self.shared.telemetry.emit(Event::Budget { provider, limit, is_spent: level == BudgetLevel::Spent });
        }
    }

    fn begin_new_day(&mut self) {
        let today = today();
        if today > self.day {
            self.day = today;
            self.own.spent = Usd::ZERO;
        }
    }

    /// Tells the cluster what this process has committed today, and returns that.
    fn share(&mut self) -> Usd {
        self.begin_new_day();
        let committed = self.own.spent + self.own.reserved;
        self.shared.cluster.share_spend(self.index, committed);
        committed
    }

    /// Today's spend by the ledger or by the cluster, whichever knows of more.
    fn spent_by_all(&self) -> SharedSpend {
        let in_cluster = self.shared.cluster.spend(self.index, today()).unwrap_or_default();
        let in_ledger = |provider| self.shared.ledger.committed(provider).spent;
        SharedSpend {
            at_provider: in_cluster.at_provider.max(in_ledger(Some(&self.provider.name))),
            in_total: in_cluster.in_total.max(in_ledger(None)),
        }
    }

    /// What the tighter of the two daily budgets leaves.
    fn left(&self, spent: SharedSpend) -> Option<Usd> {
        let own = self.provider.daily_budget.map(|limit| limit - spent.at_provider);
        own.into_iter().chain(self.total_limit().map(|limit| limit - spent.in_total)).min()
    }

    pub fn fill_in(&mut self, status: &mut ProviderStatus, now: Instant) {
        let spent = self.spent_by_all();
        status.is_over_budget = self.budget.is_spent(spent.at_provider, today());
        status.budget_left_usd = self.left(spent);
        status.cost_today_usd = self.shared.ledger.committed(Some(&self.provider.name)).spent;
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

fn check_allowances(allowances: &[Allowance], amount: Usd, now: Instant) -> Result<(), Refusal> {
    if let Some(&Allowance { kind, limit, .. }) = allowances.iter().find(|one| one.is_exceeded_by(amount)) {
        let resets = (kind != BudgetKind::Request).then(|| now + until_tomorrow());
        return Err(Refusal::OverBudget { kind, limit, resets });
    }
    allowances.iter().all(|one| amount <= one.free()).ok_or(Refusal::BudgetReserved)
}
