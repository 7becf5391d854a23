//! The vocabulary that every layer shares.

mod answer;
mod api;
mod attempt;
mod authorize;
mod custom;
mod effort;
mod error;
mod event;
mod failure;
mod issuer;
#[cfg(feature = "redis")]
mod job;
mod metrics;
mod money;
mod outage;
mod repair;
mod report;
mod request;
mod status;
mod text;
mod turn;

pub use answer::{Cached, FinishReason, ToolCall, Usage};
pub(crate) use api::Api;
pub use api::Protocol;
pub use attempt::{Attempt, Priority, Purpose, Race, Verdict};
pub use authorize::{AuthHeaders, AuthRequest, Authorize, BoxError};
pub(crate) use custom::CustomContent;
pub use custom::{CustomError, CustomProvider, CustomReply, CustomRequest};
pub use effort::Effort;
pub use error::{Error, ErrorKind};
pub use event::{Ending, Event};
pub(crate) use failure::{Delivery, ErrorClass, Failure, Scope};
pub(crate) use issuer::Issuer;
#[cfg(feature = "redis")]
pub use job::{Job, JobState};
pub use metrics::{MetricFamily, MetricKind, MetricSample, Metrics};
pub use money::{Cost, Usd};
pub(crate) use money::{Rates, ServiceTier, Surcharges};
pub use outage::{Outage, RouteStatus, TargetStatus};
pub(crate) use repair::Repair;
pub use report::{CostReport, CostRow, Totals};
pub use request::RequestInfo;
pub use status::{
    BreakerState, Health, Incident, ModelStatus, Percentiles, ProviderStatus, RedisStatus, Requests, Slice, Status,
    Vitals,
};
#[cfg(feature = "cli")]
pub(crate) use text::steers;
pub(crate) use text::{format_duration, one_line, seconds};
pub use turn::{Turn, TurnState};
