//! One attempt at one provider, and its verdict.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Cost, RequestInfo, Usage, format_duration, seconds};

/// The classification of one attempt. It decides what happens to both the request and the provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The provider answered.
    Success,
    /// The provider or the network failed. The request goes on, and the breaker counts it.
    Fault,
    /// The provider is throttling. The request goes on, and the model gets a cooldown.
    Throttled,
    /// A bad key, no credit or an unknown model. The request goes on, and the account or model is out.
    Unusable,
    /// This provider cannot take this request, though another may.
    CannotServe,
    /// The provider says that the request itself is wrong. At most one other provider is asked.
    CallersFault,
    /// Nobody needed the answer any more.
    Abandoned,
}

impl Verdict {
    pub(crate) const ALL: [Self; 7] = [
        Self::Success,
        Self::Fault,
        Self::Throttled,
        Self::Unusable,
        Self::CannotServe,
        Self::CallersFault,
        Self::Abandoned,
    ];

    pub(crate) fn is_failure(self) -> bool {
        !matches!(self, Self::Success | Self::Abandoned)
    }

    /// The name used in JSON, logs and labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Fault => "fault",
            Self::Throttled => "throttled",
            Self::Unusable => "unusable",
            Self::CannotServe => "cannot_serve",
            Self::CallersFault => "callers_fault",
            Self::Abandoned => "abandoned",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Why an attempt was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Purpose {
    /// The first attempt for a request.
    First,
    /// An attempt after an earlier one failed, at any provider.
    Retry,
    /// An attempt beside an earlier one that was stalled or late.
    Race,
    /// A request of our own, to see whether a provider is alive.
    Probe,
}

/// How an attempt fared when it ran beside another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Race {
    /// It answered first.
    Won,
    /// It failed by itself.
    Lost,
    /// It was still running when the race ended, and we closed it.
    Cancelled,
}

/// Who goes first when requests have to wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    /// Somebody is waiting for the answer.
    #[default]
    Interactive,
    /// It may wait behind every interactive request.
    Background,
}

/// One HTTP request to one provider.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Attempt {
    /// Its number within its request. It is set when the attempt has ended.
    #[serde(skip)]
    pub(crate) id: u32,
    /// The provider's name in the settings.
    pub provider: Arc<str>,
    /// The provider's own name for the model.
    pub model: Arc<str>,
    /// Why it was made.
    pub purpose: Purpose,
    /// Its verdict.
    pub verdict: Verdict,
    /// The HTTP status, if one came.
    pub status: Option<u16>,
    /// What went wrong, with the provider's own words and without any key.
    pub message: Option<String>,
    /// How much of `message` is in our own words.
    #[serde(skip)]
    pub(crate) own_words: usize,
    /// From sending to the end of the reply. For a stream that still flows, to its first content.
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub duration: Duration,
    /// How it fared, if it ran beside another attempt.
    pub race: Option<Race>,
    /// The tokens used: as reported, or estimated where [`Cost::Estimated`] says so.
    pub usage: Usage,
    /// What it cost.
    pub cost: Cost,
    /// What this provider was not sent: hints such as `seed`, other providers' reasoning, and every repair.
    pub left_out: Vec<String>,
    /// The provider's own id for the request, if it gave one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    /// The request that it was made for; `None` for a probe.
    #[serde(skip)]
    pub request: Option<Arc<RequestInfo>>,
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let happened = match (self.verdict, self.race) {
            (Verdict::Success, Some(_)) => "won the race",
            (Verdict::Success, None) => "answered",
            (Verdict::Fault, _) => "failed",
            (Verdict::Throttled, _) => "was throttled",
            (Verdict::Unusable, _) => "was unusable",
            (Verdict::CannotServe, _) => "could not serve this request",
            (Verdict::CallersFault, _) => "rejected the request",
            (Verdict::Abandoned, _) => "was cancelled",
        };
        write!(f, "{} ({}) {happened} after {}", self.provider, self.model, format_duration(self.duration))?;
        self.message.iter().try_for_each(|message| write!(f, ": {message}"))
    }
}
