//! A day's budget.

use crate::types::Usd;

/// What has been spent today, and what running calls may still spend. Days are numbered from 1970, in UTC.
#[derive(Debug, Default)]
pub(crate) struct Purse {
    limit: Option<Usd>,
    day: i64,
    spent: Usd,
    reserved: Usd,
    /// A day, and what all routers have committed on it. It is for telling only, since Redis does the refusing.
    pub shared: (i64, Usd),
    /// The last day on which it was said to be nearly spent, and the last on which it was said to be spent.
    warned: [Option<i64>; 2],
}

impl Purse {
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

    /// The limit, the first time in a day that it `is_spent`, or else that it is four fifths spent.
    pub fn warning(&mut self, is_spent: bool, day: i64) -> Option<Usd> {
        let limit =
            self.limit.filter(|limit| is_spent || self.spent_by_all(day).as_dollars() >= 0.8 * limit.as_dollars())?;
        (self.warned[usize::from(is_spent)].replace(day) != Some(day)).then_some(limit)
    }

    fn spent_by_all(&self, day: i64) -> Usd {
        self.spent(day).max(if self.shared.0 == day { self.shared.1 } else { Usd::ZERO })
    }

    pub fn spent(&self, day: i64) -> Usd {
        // A clock that steps back across midnight must not refill the purse.
        if day <= self.day { self.spent } else { Usd::ZERO }
    }

    /// Today's spend and reservations together.
    #[cfg(feature = "redis")]
    pub fn committed(&self, day: i64) -> Usd {
        self.spent(day) + self.reserved
    }

    /// The limit, if it leaves no room for `amount`.
    pub fn objection(&self, amount: Usd, day: i64) -> Option<Usd> {
        self.limit.filter(|limit| self.spent(day) + amount > *limit)
    }

    /// Whether there is room for `amount` beside what running calls have reserved.
    pub fn has_room(&self, amount: Usd, day: i64) -> bool {
        self.objection(self.reserved + amount, day).is_none()
    }

    pub fn reserve(&mut self, amount: Usd) {
        self.reserved += amount;
    }

    pub fn settle(&mut self, reserved: Usd, cost: Usd, day: i64) {
        (self.spent, self.day) = (self.spent(day) + cost, self.day.max(day));
        self.reserved = self.reserved - reserved;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_count_until_settled_and_a_new_day_starts_empty() {
        let usd = Usd::from_dollars;
        let mut purse = Purse::new(Some(usd(10.0)), 7, usd(4.0));
        purse.reserve(usd(5.0));
        assert_eq!([1.0, 1.1].map(|amount| purse.has_room(usd(amount), 7)), [true, false]);
        purse.settle(usd(5.0), usd(2.0), 7);
        assert_eq!([4.0, 4.1].map(|amount| purse.objection(usd(amount), 7).is_some()), [false, true]);
        assert_eq!([6, 7, 8].map(|day| purse.spent(day)), [usd(6.0), usd(6.0), Usd::ZERO]);
    }
}
