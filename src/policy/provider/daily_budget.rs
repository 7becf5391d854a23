//! Budgets: whether an attempt fits them, and when to warn.

use crate::{
    policy::BudgetKind,
    types::{Usage, Usd},
};

/// An output cap is never lowered below this to fit a budget.
const MIN_OUTPUT_CAP: u64 = 4096;

/// What a budget warns of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BudgetLevel {
    /// Four fifths are spent.
    NearlySpent,
    /// It has refused a request.
    Spent,
}

/// What has been spent, and what running attempts may still spend.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Committed {
    pub spent: Usd,
    pub reserved: Usd,
}

/// One budget, as an attempt finds it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance {
    pub kind: BudgetKind,
    pub limit: Usd,
    pub committed: Committed,
}

impl Allowance {
    pub fn free(&self) -> Usd {
        self.limit - self.committed.spent - self.committed.reserved
    }

    /// Whether `amount` would not fit even if no other attempt were running.
    pub fn is_exceeded_by(&self, amount: Usd) -> bool {
        self.committed.spent + amount > self.limit
    }
}

/// A lower output cap, if the one in `usage` would cost more than is `free`.
///
/// Agents always send the model's largest cap, and seldom use it. The lower one takes half of what is free, which
/// leaves room for a race or a retry.
pub(crate) fn affordable_cap(usage: &Usage, free: Usd, price: impl Fn(&Usage) -> Option<Usd>) -> Option<u64> {
    let full = price(usage)?;
    if full <= free || usage.output_tokens <= MIN_OUTPUT_CAP {
        return None;
    }
    let prompt = price(&Usage { output_tokens: 0, ..*usage })?;
    let share = (free.as_dollars() / 2.0 - prompt.as_dollars()) / (full - prompt).as_dollars();
    Some(((usage.output_tokens as f64 * share) as u64).clamp(MIN_OUTPUT_CAP, usage.output_tokens))
}

/// A day's limit, and the warnings that it has given. Days are numbered from 1970, in UTC.
#[derive(Debug, Default)]
pub(crate) struct DailyBudget {
    limit: Option<Usd>,
    /// The day of the last warning, for each level.
    warned: [Option<i64>; 2],
    /// The day on which it last refused an attempt, unless it has admitted one since.
    refusing_on: Option<i64>,
}

impl DailyBudget {
    pub fn new(limit: Option<Usd>) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn set_limit(&mut self, limit: Option<Usd>) {
        if self.limit != limit {
            *self = Self::new(limit);
        }
    }

    pub fn on_refused(&mut self, day: i64) {
        self.refusing_on = self.limit.map(|_| day);
    }

    pub fn on_admitted(&mut self) {
        self.refusing_on = None;
    }

    /// Whether it is used up, or has refused the last attempt today.
    pub fn is_spent(&self, spent: Usd, day: i64) -> bool {
        self.limit.is_some_and(|limit| spent >= limit) || self.refusing_on == Some(day)
    }

    /// The limit, the first time in a day that the budget reaches `level`.
    pub fn warning(&mut self, level: BudgetLevel, spent: Usd, day: i64) -> Option<Usd> {
        let limit = self.limit?;
        let is_reached = level == BudgetLevel::Spent || spent.as_dollars() >= 0.8 * limit.as_dollars();
        (is_reached && self.warned[level as usize].replace(day) != Some(day)).then_some(limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_counts_as_spent_from_a_refusal_to_the_next_admission_or_day() {
        let mut budget = DailyBudget::new(Some(Usd::from_dollars(1.0)));
        budget.on_refused(7);
        assert!(budget.is_spent(Usd::ZERO, 7) && !budget.is_spent(Usd::ZERO, 8));
        budget.on_admitted();
        assert!(!budget.is_spent(Usd::ZERO, 7));
    }

    #[test]
    fn a_cap_is_lowered_only_if_it_does_not_fit_and_never_to_a_useless_one() {
        let price = |usage: &Usage| Some(Usd::from_picodollars(u128::from(usage.total_tokens()) << 20));
        let cap = |tokens, free_tokens: u128| {
            affordable_cap(&Usage::new(1000, tokens), Usd::from_picodollars(free_tokens << 20), price)
        };
        assert_eq!(cap(128_000, 129_000), None);
        assert!(cap(128_000, 50_000).is_some_and(|cap| cap.abs_diff(24_000) <= 1));
        assert_eq!(cap(128_000, 100), Some(MIN_OUTPUT_CAP));
        assert_eq!(cap(2000, 100), None);
    }
}
