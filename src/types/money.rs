//! Exact amounts of money, and the rates that turn tokens into them.

use std::{
    fmt,
    iter::Sum,
    ops::{Add, AddAssign, Sub},
};

use serde::{Serialize, Serializer};

use super::Usage;

const PICO: f64 = 1e12;

/// US dollars, held as a whole number of 10⁻¹² dollars so that sums are exact. JSON shows it in dollars.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Usd(u128);

impl Usd {
    /// No money.
    pub const ZERO: Self = Self(0);

    /// The nearest amount; zero for anything that is not a positive number.
    pub fn from_dollars(dollars: f64) -> Self {
        Self((dollars * PICO).round() as u128)
    }

    /// The amount for display and charts.
    pub fn as_dollars(self) -> f64 {
        self.0 as f64 / PICO
    }

    /// An exact amount in 10⁻¹² dollars.
    pub fn from_picodollars(picodollars: u128) -> Self {
        Self(picodollars)
    }

    /// The exact amount in 10⁻¹² dollars.
    pub fn as_picodollars(self) -> u128 {
        self.0
    }

    fn times(self, count: u64) -> Self {
        Self(self.0.saturating_mul(count.into()))
    }
}

impl Add for Usd {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Usd {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// Stops at zero.
impl Sub for Usd {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Usd {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = format!("${:.6}", self.as_dollars());
        let cents_end = digits.len() - 4;
        f.pad(&digits[..digits.trim_end_matches('0').len().max(cents_end)])
    }
}

impl Serialize for Usd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.as_dollars())
    }
}

/// What a call cost, and how well that is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case", tag = "basis", content = "usd")]
pub enum Cost {
    /// From the provider's own figure, or from its token counts and a price. A call that was turned away costs zero.
    Exact(Usd),
    /// The provider reported no usage, as when a call is cut or cancelled, so the tokens are our estimate.
    Estimated(Usd),
    /// No price is known for the model. It was not free.
    Unpriced,
}

impl Cost {
    pub(crate) const FREE: Self = Self::Exact(Usd::ZERO);

    /// The amount, unless the model has no price.
    pub fn usd(self) -> Option<Usd> {
        match self {
            Self::Exact(usd) | Self::Estimated(usd) => Some(usd),
            Self::Unpriced => None,
        }
    }
}

/// A sum is only as well known as its least known part.
impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::FREE, |sum, cost| match (sum, cost) {
            (Self::Unpriced, _) | (_, Self::Unpriced) => Self::Unpriced,
            (Self::Exact(a), Self::Exact(b)) => Self::Exact(a + b),
            (Self::Exact(a) | Self::Estimated(a), Self::Exact(b) | Self::Estimated(b)) => Self::Estimated(a + b),
        })
    }
}

/// What changes a call's price beside its token counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Surcharges {
    /// The part of the cache writes that is kept for an hour.
    pub hour_cache_write_tokens: u32,
    pub input_audio_tokens: u32,
    pub output_audio_tokens: u32,
    pub web_searches: u16,
    pub file_searches: u16,
    pub tier: Option<ServiceTier>,
    /// Anthropic's fast mode.
    pub is_fast: bool,
    /// Anthropic's inference in the United States only.
    pub is_us_only: bool,
}

/// A `service_tier` with prices of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ServiceTier {
    Flex,
    Priority,
    Fast,
}

impl ServiceTier {
    pub const ALL: [Self; 3] = [Self::Flex, Self::Priority, Self::Fast];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Flex => "flex",
            Self::Priority => "priority",
            Self::Fast => "fast",
        }
    }
}

/// The price of one call, and of one token of each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rates {
    pub call: Usd,
    pub input: Usd,
    pub cached: Usd,
    pub cache_write: Usd,
    pub output: Usd,
}

impl Rates {
    /// Each prompt token is priced once: as fresh, as read from the cache, or as written to it.
    pub fn price(&self, usage: &Usage) -> Usd {
        let fresh = usage.input_tokens.saturating_sub(usage.cached_tokens).saturating_sub(usage.cache_write_tokens);
        self.call
            + self.input.times(fresh)
            + self.cached.times(usage.cached_tokens)
            + self.cache_write.times(usage.cache_write_tokens)
            + self.output.times(usage.output_tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_tokens_are_priced_once() {
        let rates = Rates { call: Usd(0), input: Usd(100), cached: Usd(10), cache_write: Usd(125), output: Usd(400) };
        let usage = Usage { cached_tokens: 600, cache_write_tokens: 300, ..Usage::new(1000, 2) };
        assert_eq!(rates.price(&usage), Usd(100 * 100 + 600 * 10 + 300 * 125 + 2 * 400));
    }

    #[test]
    fn amounts_show_cents_and_no_more_zeros() {
        let shown = [0.0, 50.0, 0.006, 1.2345678].map(|dollars| Usd::from_dollars(dollars).to_string());
        assert_eq!(shown, ["$0.00", "$50.00", "$0.006", "$1.234568"]);
    }
}
