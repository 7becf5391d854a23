//! A request in the durable queue.

use bytes::Bytes;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum JobState {
    /// No router has taken it yet.
    Queued,
    /// A router is calling for it, or waiting until it can.
    Running,
    /// It has its answer.
    Succeeded,
    /// It can never succeed, and has its error.
    Failed,
    /// It was cancelled.
    Cancelled,
    /// Nobody answered it in time.
    Expired,
    /// It has side effects and may have run, so it was not repeated.
    OutcomeUnknown,
}

impl JobState {
    /// Whether it will stay as it is.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

/// The reply to [`GetJob`](crate::GetJob).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Job {
    /// As `Submit` gave it.
    pub id: String,
    /// Where it stands.
    pub state: JobState,
    /// The HTTP status that goes with `result`.
    pub status: Option<u16>,
    /// Who answered.
    pub provider: Option<String>,
    /// The answer or the error, as JSON in the request's own protocol.
    #[serde(serialize_with = "verbatim")]
    pub result: Option<Bytes>,
}

fn verbatim<S: Serializer>(json: &Option<Bytes>, serializer: S) -> Result<S::Ok, S::Error> {
    json.as_deref().and_then(|json| serde_json::from_slice::<&RawValue>(json).ok()).serialize(serializer)
}
