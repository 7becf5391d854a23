//! The vocabulary that every layer shares.

mod answer;
mod api;
mod attempt;
mod authorize;
mod error;
mod event;
mod failure;
mod issuer;
#[cfg(feature = "redis")]
mod job;
mod money;
mod repair;
mod report;
mod status;
mod text;

pub use answer::{Cached, FinishReason, ToolCall, Usage};
pub(crate) use api::Api;
pub use api::Protocol;
pub use attempt::{Attempt, Priority, Purpose, Race, Verdict};
pub use authorize::{AuthHeaders, AuthRequest, Authorize, BoxError};
pub use error::{Error, ErrorKind};
pub use event::{Ending, Event};
pub(crate) use failure::{Delivery, ErrorClass, Failure, Scope};
pub(crate) use issuer::Issuer;
#[cfg(feature = "redis")]
pub use job::{Job, JobState};
pub use money::{Cost, Usd};
pub(crate) use money::{Rates, ServiceTier, Surcharges};
pub(crate) use repair::Repair;
pub use report::{CostReport, CostRow, Totals};
pub use status::{
    BreakerState, Health, Incident, ModelStatus, Percentiles, ProviderStatus, RedisStatus, Requests, Slice, Status,
    Vitals,
};
#[cfg(feature = "cli")]
pub(crate) use text::steers;
pub(crate) use text::{format_duration, one_line, seconds};
