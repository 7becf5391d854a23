//! Everything that is known about an attempt that did not succeed.

use std::{
    borrow::Cow,
    ops::{Deref, DerefMut},
    time::Duration,
};

use bytes::Bytes;

use super::{Repair, Verdict};

/// What a failure counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The model that was asked; its siblings may be well.
    Model,
    /// The model that was asked, which the provider does not know.
    UnknownModel,
    /// The provider as a whole: its host, our key or our credit.
    Account,
    /// Our own machine, such as a lack of descriptors.
    Ours,
}

/// How far the request got, which decides whether it may be sent again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    /// No connection was made.
    Unsent,
    /// The provider turned it away without running it.
    Rejected,
    /// The provider may have run it.
    Sent,
    /// The provider may be running it still.
    TimedOut,
}

/// What a provider's error means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorClass {
    Broken,
    Throttled,
    BadKey,
    NoCredit,
    Blocked,
    NoAccess,
    DailyQuota,
    UnknownModel,
    ContextOverflow,
    TooLarge,
    Unsupported,
    Filtered,
    BadRequest,
}

/// Boxed, so that the `Result` of every read from a provider stays small.
#[derive(Clone, Debug)]
pub(crate) struct Failure(Box<FailureDetails>);

impl Deref for Failure {
    type Target = FailureDetails;

    fn deref(&self) -> &FailureDetails {
        &self.0
    }
}

impl DerefMut for Failure {
    fn deref_mut(&mut self) -> &mut FailureDetails {
        &mut self.0
    }
}

#[derive(Clone, Debug)]
pub(crate) struct FailureDetails {
    pub verdict: Verdict,
    pub scope: Scope,
    pub delivery: Delivery,
    pub status: Option<u16>,
    /// What happened, in our words. Safe to log.
    pub what: Cow<'static, str>,
    /// The provider's words. They may quote the prompt, so they are never logged.
    pub said: Option<String>,
    /// The wait that the provider asked for, as in `Retry-After`.
    pub retry_after: Option<Duration>,
    /// The provider said that asking it again is useless.
    pub is_final: bool,
    /// Its model was running many other attempts when it began.
    pub was_under_load: bool,
    /// The provider's error, for a caller who should get it as it came.
    pub body: Option<Bytes>,
    /// Set if the provider sent an error.
    pub class: Option<ErrorClass>,
    /// That error's code, and the field of the request that it names.
    pub code: Option<String>,
    pub param: Option<String>,
    pub request_id: Option<String>,
    /// What the provider was not sent.
    pub left_out: Vec<String>,
    /// The change with which the same provider may accept the request.
    pub repair: Option<Repair>,
}

impl Failure {
    pub fn new(verdict: Verdict, delivery: Delivery, what: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(FailureDetails {
            verdict,
            scope: Scope::Model,
            delivery,
            status: None,
            what: what.into(),
            said: None,
            retry_after: None,
            is_final: false,
            was_under_load: false,
            body: None,
            class: None,
            code: None,
            param: None,
            request_id: None,
            left_out: Vec::new(),
            repair: None,
        }))
    }

    /// The provider took the request and failed it.
    pub fn fault(what: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Verdict::Fault, Delivery::Sent, what)
    }

    pub fn timeout(what: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Verdict::Fault, Delivery::TimedOut, what)
    }

    pub fn abandoned(what: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Verdict::Abandoned, Delivery::Sent, what)
    }

    pub fn within(mut self, scope: Scope) -> Self {
        self.scope = scope;
        self
    }

    /// Whether the provider refused the request for its form, which another provider may not mind.
    pub fn is_rejection(&self) -> bool {
        matches!(self.class, Some(ErrorClass::BadRequest | ErrorClass::Unsupported))
    }

    /// Whether the provider turned the request away in the manner of one that has no room.
    pub fn may_be_overload(&self) -> bool {
        let is_turned_away = matches!(self.status, Some(503 | 529)) || self.delivery == Delivery::Unsent;
        self.verdict == Verdict::Fault && is_turned_away && !self.is_local()
    }

    /// Whether nothing was sent, for want of something on our own machine.
    pub fn is_local(&self) -> bool {
        self.scope == Scope::Ours && self.delivery == Delivery::Unsent
    }

    /// Our words and the provider's.
    pub fn message(&self) -> String {
        match &self.said {
            Some(said) => format!("{}: {said}", self.what),
            None => self.what.to_string(),
        }
    }
}
