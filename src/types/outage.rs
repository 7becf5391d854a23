//! The record of an outage, and the state of a route.

use std::{fmt, sync::Arc, time::Duration};

use serde::Serialize;

use super::{Health, Usd, format_duration, seconds};

/// A time in which one model, or a whole provider, was down, slow or throttling. Relapses are part of the same record.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Outage {
    /// The provider's name in the settings.
    pub provider: Arc<str>,
    /// The provider's own name for the model; `None` if several are out together.
    pub model: Option<Arc<str>>,
    /// The latest cause, in our own words.
    pub cause: Arc<str>,
    /// Its first failure, in Unix seconds.
    pub began: u64,
    /// When it came back, in Unix seconds. This is set once it has stayed back for 15 s, or longer if it flaps.
    pub ended: Option<u64>,
    /// It is back, but not yet for long enough.
    pub is_recovering: bool,
    /// It ended because a reload removed the provider.
    pub is_removed: bool,
    /// How long it has lasted.
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub duration: Duration,
    /// Requests that it could have had, and that another target answered.
    pub answered_elsewhere: u64,
    /// Such requests that got an error, or whose callers left without an answer.
    pub lost: u64,
    /// The longest that any of these requests waited for its answer to begin.
    #[serde(rename = "longest_wait_seconds", serialize_with = "seconds")]
    pub longest_wait: Duration,
    /// What they cost above this model's price; `None` if a price is unknown.
    pub extra_cost_usd: Option<Usd>,
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.provider)?;
        if let Some(model) = &self.model {
            write!(f, " ({model})")?;
        }
        if self.ended.is_none() {
            return write!(f, " is out: {}", self.cause);
        }
        let duration = format_duration(self.duration);
        let wait = format_duration(self.longest_wait);
        let end = if self.is_removed { "was removed" } else { "is back" };
        write!(f, " {end} after {duration} ({}). ", self.cause)?;
        write!(f, "Answered elsewhere: {}. Lost: {}. Longest wait: {wait}.", self.answered_elsewhere, self.lost)?;
        self.extra_cost_usd.map_or(Ok(()), |cost| write!(f, " Extra cost: {cost}."))
    }
}

/// One route, and who answers it now.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RouteStatus {
    /// Its name or pattern.
    pub name: Arc<str>,
    /// Best first.
    pub targets: Vec<TargetStatus>,
}

/// One target of a route.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TargetStatus {
    /// The provider's name in the settings.
    pub provider: Arc<str>,
    /// `None` where the caller's name passes unchanged.
    pub model: Option<Arc<str>>,
    /// The health of that model there.
    pub health: Health,
    /// A new request would go to it first, or to one of its equals.
    pub is_answering: bool,
    /// It is used only when all others are down.
    pub is_last_resort: bool,
}

impl RouteStatus {
    /// Whether every target but a last resort is down.
    pub fn is_down(&self) -> bool {
        self.targets.iter().all(|target| target.is_last_resort || target.health == Health::Unavailable)
            && self.targets.iter().any(|target| !target.is_last_resort)
    }
}
