//! What was spent, and on what.

use std::{ops::AddAssign, sync::Arc, time::Duration};

use serde::Serialize;

use super::{Cost, Usage, Usd, seconds};

/// The sum of some calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// Calls made, whatever became of them.
    pub requests: u64,
    /// Their tokens.
    #[serde(flatten)]
    pub usage: Usage,
    /// What the priced ones cost.
    pub cost_usd: Usd,
    /// The part of `cost_usd` that is an estimate.
    pub estimated_usd: Usd,
    /// Calls to a model without a price, which `cost_usd` leaves out.
    pub unpriced_requests: u64,
    /// The time that they took, added up.
    #[serde(rename = "total_seconds", serialize_with = "seconds")]
    pub time: Duration,
}

impl Totals {
    pub(crate) fn of_call(usage: Usage, cost: Cost, time: Duration) -> Self {
        let cost_usd = cost.usd().unwrap_or_default();
        let estimated_usd = if matches!(cost, Cost::Estimated(_)) { cost_usd } else { Usd::ZERO };
        Self { requests: 1, usage, cost_usd, estimated_usd, unpriced_requests: (cost == Cost::Unpriced).into(), time }
    }

    /// The mean time of one call.
    pub fn mean_latency(&self) -> Duration {
        self.time.div_f64(self.requests.max(1) as f64)
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.requests = self.requests.saturating_add(other.requests);
        self.usage += other.usage;
        self.cost_usd += other.cost_usd;
        self.estimated_usd += other.estimated_usd;
        self.unpriced_requests = self.unpriced_requests.saturating_add(other.unpriced_requests);
        self.time = self.time.saturating_add(other.time);
    }
}

/// All calls to one model at one provider on one day.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CostRow {
    /// The day in UTC, as `2027-01-31`.
    pub day: String,
    /// The provider's name in the settings.
    pub provider: Arc<str>,
    /// The provider's own name for the model.
    pub model: Arc<str>,
    /// What the calls add up to.
    #[serde(flatten)]
    pub totals: Totals,
    /// The mean time of one call.
    #[serde(rename = "mean_seconds", serialize_with = "seconds")]
    pub mean_latency: Duration,
}

/// The reply to [`GetCostReport`](crate::GetCostReport).
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CostReport {
    /// By day, then provider, then model.
    pub rows: Vec<CostRow>,
    /// The sum of the rows.
    pub total: Totals,
    /// The part of `total` that went to calls after a failure.
    pub retries: Totals,
    /// The part of `total` that went to races and hedges.
    pub races: Totals,
    /// The part of `total` that went to probes.
    pub probes: Totals,
    /// What the answers from the cache had cost when they were new. Not part of `total`.
    pub cache_saved: Totals,
}
