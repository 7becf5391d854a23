//! A day's budget.

use crate::types::Usd;

/// What a budget warns of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BudgetLevel {
    /// Four fifths are spent.
    NearlySpent,
    /// It has refused a request.
    Spent,
}

/// What has been spent today, and what running attempts may still spend. Days are numbered from 1970, in UTC.
#[derive(Debug, Default)]
pub(crate) struct DailyBudget {
    limit: Option<Usd>,
    day: i64,
    spent: Usd,
    reserved: Usd,
    /// A day, and what all processes have committed on it. This is for status and warnings: Redis enforces the limit.
    pub shared: (i64, Usd),
    /// The day of the last warning, for each level.
    warned: [Option<i64>; 2],
}

impl DailyBudget {
    pub fn new(limit: Option<Usd>, day: i64, spent: Usd) -> Self {
        Self { limit, day, spent, ..Self::default() }
    }

    pub fn set_limit(&mut self, limit: Option<Usd>) {
        if std::mem::replace(&mut self.limit, limit) != limit {
            self.warned = [None; 2];
        }
    }

    pub fn left(&self, day: i64) -> Option<Usd> {
        self.limit.map(|limit| limit - self.spent_by_all(day))
    }

    /// The limit, the first time in a day that the budget reaches `level`.
    pub fn warning(&mut self, level: BudgetLevel, day: i64) -> Option<Usd> {
        let limit = self.limit?;
        let is_reached = level == BudgetLevel::Spent || self.spent_by_all(day).as_dollars() >= 0.8 * limit.as_dollars();
        (is_reached && self.warned[level as usize].replace(day) != Some(day)).then_some(limit)
    }

    fn spent_by_all(&self, day: i64) -> Usd {
        self.spent(day).max(if self.shared.0 == day { self.shared.1 } else { Usd::ZERO })
    }

    pub fn spent(&self, day: i64) -> Usd {
        // A clock that steps back across midnight must not refill the budget.
        if day <= self.day { self.spent } else { Usd::ZERO }
    }

    /// Today's spend and reservations together.
    pub fn committed(&self, day: i64) -> Usd {
        self.spent(day) + self.reserved
    }

    /// The limit, if it leaves no room for `amount`.
    pub fn exceeded_limit(&self, amount: Usd, day: i64) -> Option<Usd> {
        self.limit.filter(|limit| self.spent(day) + amount > *limit)
    }

    /// Whether there is room for `amount` beside what running attempts have reserved.
    pub fn has_room(&self, amount: Usd, day: i64) -> bool {
        self.exceeded_limit(self.reserved + amount, day).is_none()
    }

    pub fn reserve(&mut self, amount: Usd) {
        self.reserved += amount;
    }

    pub fn settle(&mut self, reserved: Usd, cost: Usd, day: i64) {
        self.spent = self.spent(day) + cost;
        self.day = self.day.max(day);
        self.reserved = self.reserved - reserved;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_count_until_settled_and_a_new_day_starts_empty() {
        let usd = Usd::from_dollars;
        let mut budget = DailyBudget::new(Some(usd(10.0)), 7, usd(4.0));
        budget.reserve(usd(5.0));
        assert_eq!([1.0, 1.1].map(|amount| budget.has_room(usd(amount), 7)), [true, false]);
        budget.settle(usd(5.0), usd(2.0), 7);
        assert_eq!([4.0, 4.1].map(|amount| budget.exceeded_limit(usd(amount), 7).is_some()), [false, true]);
        assert_eq!([6, 7, 8].map(|day| budget.spent(day)), [usd(6.0), usd(6.0), Usd::ZERO]);
    }
}
