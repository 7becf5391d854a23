//! State that only its issuer can read: signatures, encrypted reasoning and item ids.
//!
//! Such a value travels through the caller and comes back in a later request, perhaps after a restart or at another
//! replica. So the value itself says who issued it, in a suffix that we call its seal:
//!
//! | Value | Issuer |
//! |---|---|
//! | no seal | the route's first provider that speaks the caller's protocol, whose answers therefore pass untouched |
//! | `VALUE_understudy_ISSUER` | that provider, in the caller's protocol |
//! | `BASE64_understudy_ISSUER_w` | that provider, in another protocol: a [`Wrapped`] |
//! | ends in `understudy` | none: we made it up for a translated answer |
//!
//! [`answer`] seals values on their way to the caller. [`history`] unseals them for their issuer, and leaves them out
//! for everyone else.

pub(super) mod answer;
pub(super) mod history;
pub(super) mod turn;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use serde::{Deserialize, Serialize};

use super::{conversation::Part, json::to_json};
use crate::types::Api;
pub(crate) use crate::types::Issuer;

/// Ends a value that no provider issued.
pub(super) const NO_ISSUER: &str = "understudy";
const SEAL: &str = "_understudy_";
const WRAPPED: &str = "_w";

impl Issuer {
    pub(super) fn seal(self, value: &str) -> String {
        format!("{value}{SEAL}{:08x}", self.0)
    }
}

/// Whose a value is, by its seal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Owner {
    Unsealed,
    Sealed(Issuer),
    Wrapped(Issuer),
    Nobody,
}

impl Owner {
    /// A value's owner, and the value without its seal.
    pub fn of(value: &str) -> (Self, &str) {
        if value.is_empty() || value.ends_with(NO_ISSUER) {
            return (Self::Nobody, value);
        }
        let unsealed = || {
            let (inner, seal) = value.rsplit_once(SEAL)?;
            let (digits, ending) = seal.split_at_checked(8)?;
            let issuer = Issuer(u32::from_str_radix(digits, 16).ok()?);
            match ending {
                "" => Some((Self::Sealed(issuer), inner)),
                WRAPPED => Some((Self::Wrapped(issuer), inner)),
                _ => None,
            }
        };
        unsealed().unwrap_or((Self::Unsealed, value))
    }
}

/// One piece of a provider's state, in that provider's own protocol.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    /// A thinking block's signature. Encoders put this variant, and no other, in their protocol's place for state.
    Signature(String),
    Redacted(String),
    Encrypted {
        id: String,
        content: String,
    },
    /// Google's signature on a tool call.
    ThoughtSignature(String),
}

/// State on its way through a caller that speaks another protocol. Callers store it, so its JSON form is fixed.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wrapped {
    #[serde(skip)]
    pub issuer: Issuer,
    /// The reasoning that it belongs to, which must go back unchanged whatever the caller keeps of it.
    pub text: String,
    pub state: State,
}

impl Wrapped {
    pub fn seal(&self) -> String {
        self.issuer.seal(&BASE64.encode(to_json(self))) + WRAPPED
    }

    /// The part that `value` stands for, if it is wrapped state.
    pub fn part(value: &str) -> Option<Part<'static>> {
        let (Owner::Wrapped(issuer), payload) = Owner::of(value) else { return None };
        let wrapped: Self = serde_json::from_slice(&BASE64.decode(payload).ok()?).ok()?;
        Some(Part::State(Box::new(Self { issuer, ..wrapped })))
    }

    pub fn api(&self) -> Api {
        match self.state {
            State::Signature(_) | State::Redacted(_) => Api::Messages,
            State::Encrypted { .. } => Api::Responses,
            State::ThoughtSignature(_) => Api::Chat,
        }
    }
}

/// The `encrypted_content` of a compaction item that we had a model write. Every provider can be given its text.
pub(super) fn seal_summary(text: &str) -> String {
    format!("{}_{NO_ISSUER}", BASE64.encode(text))
}

pub(super) fn open_summary(value: &str) -> Option<String> {
    let payload = value.strip_suffix(NO_ISSUER)?.strip_suffix('_')?;
    String::from_utf8(BASE64.decode(payload).ok()?).ok()
}
