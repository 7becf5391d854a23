//! The one error that a request can end in.

use std::{fmt, time::Duration};

use bytes::Bytes;

use super::{Attempt, format_duration};

/// What kind of end a request met.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request cannot be sent as it is. Nothing was called.
    InvalidRequest,
    /// No provider serves the model that the request names.
    UnknownModel,
    /// There is no job with this id, or it belongs to another credential.
    UnknownJob,
    /// A provider rejected the request, and no other would do better. See [`Error::provider_body`].
    Rejected,
    /// Throttling or our own limits were the only obstacle. See [`Error::retry_after`].
    Throttled,
    /// A budget leaves no room for the request.
    OverBudget,
    /// Every provider failed or is down.
    Unavailable,
    /// The deadline passed before an answer began.
    Deadline,
    /// A request with side effects failed after it was sent. It was not retried, and may have run.
    OutcomeUnknown,
    /// A stream broke off after content had been delivered.
    Cut,
    /// This process holds as many requests as `[queue]` allows.
    Overloaded,
    /// The actors are stopping.
    ShuttingDown,
    /// A bug in Understudy cost this request.
    Internal,
}

impl ErrorKind {
    /// The name used in JSON, logs and labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InvalidRequest => "invalid_request",
            Self::UnknownModel => "model_not_found",
            Self::UnknownJob => "job_not_found",
            Self::Rejected => "rejected",
            Self::Throttled => "rate_limit_exceeded",
            Self::OverBudget => "over_budget",
            Self::Unavailable => "unavailable",
            Self::Deadline => "deadline_exceeded",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::Cut => "stream_cut",
            Self::Overloaded => "overloaded",
            Self::ShuttingDown => "shutting_down",
            Self::Internal => "internal",
        }
    }
}

impl serde::Serialize for ErrorKind {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

/// Why a request got no answer. Match on [`kind`](Self::kind); print it for every attempt.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    headline: String,
    attempts: Vec<Attempt>,
    /// One sentence for each provider that was passed over.
    notes: Vec<String>,
    retry_after: Option<Duration>,
    rejection: Option<(u16, Option<Bytes>)>,
    /// The index of the attempt that the rejection came from.
    rejected_by: Option<usize>,
    has_side_effects: bool,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, headline: impl Into<String>) -> Self {
        let headline = headline.into();
        let attempts = Vec::new();
        let notes = Vec::new();
        Self(Box::new(Details {
            kind,
            headline,
            attempts,
            notes,
            retry_after: None,
            rejection: None,
            rejected_by: None,
            has_side_effects: false,
        }))
    }

    pub(crate) fn invalid(why: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidRequest, why)
    }

    pub(crate) fn internal() -> Self {
        Self::new(ErrorKind::Internal, "an internal error cost this request")
    }

    pub(crate) fn shutting_down() -> Self {
        Self::new(ErrorKind::ShuttingDown, "Understudy is shutting down")
    }

    /// The same attempts and notes, as another kind of error.
    pub(crate) fn with_headline(mut self, kind: ErrorKind, headline: String) -> Self {
        self.0.kind = kind;
        self.0.headline = headline;
        self.0.rejection = None;
        self
    }

    pub(crate) fn with_attempts(mut self, attempts: Vec<Attempt>) -> Self {
        self.0.attempts = attempts;
        self
    }

    pub(crate) fn with_notes(mut self, notes: Vec<String>) -> Self {
        self.0.notes.extend(notes);
        self
    }

    pub(crate) fn with_retry_after(mut self, wait: Option<Duration>) -> Self {
        self.0.retry_after = wait;
        self
    }

    pub(crate) fn rejected_by(mut self, attempt: Option<usize>) -> Self {
        self.0.rejected_by = attempt;
        self
    }

    /// The attempt whose rejection it holds, or else the last one.
    #[cfg(feature = "gateway")]
    pub(crate) fn source_attempt(&self) -> Option<&Attempt> {
        self.0.rejected_by.map_or(self.0.attempts.last(), |index| self.0.attempts.get(index))
    }

    pub(crate) fn with_rejection(mut self, status: u16, body: Option<Bytes>) -> Self {
        self.0.rejection = Some((status, body));
        self
    }

    /// Notes that the request has side effects, and may have reached a provider.
    pub(crate) fn with_side_effects(mut self) -> Self {
        self.0.has_side_effects = true;
        self
    }

    /// Whether sending the same request again is safe and can succeed, perhaps after [`retry_after`](Self::retry_after).
    pub fn is_retryable(&self) -> bool {
        match self.0.kind {
            _ if self.0.has_side_effects => false,
            ErrorKind::InvalidRequest | ErrorKind::UnknownModel | ErrorKind::UnknownJob => false,
            ErrorKind::Rejected | ErrorKind::OutcomeUnknown => false,
            ErrorKind::OverBudget => self.0.retry_after.is_some(),
            _ => true,
        }
    }

    /// What kind of end the request met.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Every attempt that was made, in the order in which they ended.
    pub fn attempts(&self) -> &[Attempt] {
        &self.0.attempts
    }

    /// When sending the request again has a chance.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// For [`ErrorKind::Rejected`], the provider's JSON error with any key removed.
    pub fn provider_body(&self) -> Option<&Bytes> {
        self.0.rejection.as_ref()?.1.as_ref()
    }

    /// The HTTP status that says the same. For [`ErrorKind::Rejected`] it is the provider's.
    pub fn http_status(&self) -> u16 {
        match self.0.kind {
            ErrorKind::Rejected => self.0.rejection.as_ref().map_or(400, |(status, _)| *status),
            ErrorKind::InvalidRequest => 400,
            ErrorKind::UnknownModel | ErrorKind::UnknownJob => 404,
            ErrorKind::Throttled | ErrorKind::OverBudget => 429,
            ErrorKind::Internal => 500,
            ErrorKind::Deadline => 504,
            _ => 503,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.headline)?;
        for (number, attempt) in (1..).zip(&self.0.attempts) {
            write!(f, "\n  {number}. {attempt}")?;
        }
        self.0.notes.iter().try_for_each(|note| write!(f, "\n  {note}"))?;
        self.0.retry_after.iter().try_for_each(|wait| write!(f, "\n  Try again in {}.", format_duration(*wait)))
    }
}

// `main` and `unwrap` print this form, so it lists the attempts too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {}

/// A Router's mailbox only closes at shutdown.
impl From<actix::MailboxError> for Error {
    fn from(error: actix::MailboxError) -> Self {
        match error {
            actix::MailboxError::Closed => Self::shutting_down(),
            actix::MailboxError::Timeout => Self::new(ErrorKind::Deadline, "the message timed out"),
        }
    }
}
