//! The one place where a provider's reply becomes a verdict.

mod body;
pub(super) mod retry_after;
mod rules;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::SystemTime};

use actix_http::header::{HeaderMap, HeaderName};
use bytes::Bytes;
use serde_json::Value;

pub(crate) use self::retry_after::quota_cooldown;
use self::{body::ErrorBody, retry_after::retry_after, rules::Signals};
use super::{
    Answer, Billing, Redactor,
    protocol::{self, Summary},
};
use crate::types::{Api, Delivery, ErrorClass, Failure, Verdict, one_line};

/// An error is parsed into a tree, so a huge one is classified by its status alone.
const MAX_ERROR_SIZE: usize = 256 << 10;

/// A reply's status and headers, and when it came.
#[derive(Clone, Copy)]
pub(crate) struct Head<'a> {
    pub status: u16,
    pub headers: &'a HeaderMap,
    pub now: SystemTime,
}

impl<'a> Head<'a> {
    pub fn is_ok(&self) -> bool {
        (200..300).contains(&self.status)
    }

    pub fn header(&self, name: &str) -> Option<&'a str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The provider's own id for the request, which its support asks for.
    pub fn request_id(&self) -> Option<String> {
        const NAMES: [HeaderName; 3] = [
            HeaderName::from_static("x-request-id"),
            HeaderName::from_static("request-id"),
            HeaderName::from_static("x-amzn-requestid"),
        ];
        let id = NAMES.into_iter().find_map(|name| self.headers.get(name))?;
        id.to_str().ok().filter(|id| id.len() <= 256).map(Into::into)
    }
}

/// A reply that passed.
#[derive(Debug)]
pub(crate) struct Accepted {
    /// Without any key in it.
    pub body: Bytes,
    pub billing: Option<Box<Billing>>,
    /// The id under which the provider keeps it.
    pub stored_id: Option<String>,
    /// Set once it has been decoded.
    pub answer: Option<Arc<Answer>>,
}

/// Classifies a whole reply to a call of `api`.
pub(crate) fn classify_reply(api: Api, head: &Head, body: Bytes, redactor: &Redactor) -> Result<Accepted, Failure> {
    if !head.is_ok() {
        return Err(classify_error(head, body, redactor));
    }
    let without_reply = |what: &str| {
        let mut failure = Failure::fault(format!("HTTP {} {what}", head.status));
        failure.status = Some(head.status);
        Err(failure)
    };
    match protocol::summarize(api, &body) {
        Ok(summary) if summary.is_error => Err(classify_embedded(head, redactor.error(body))),
        Ok(summary) if summary.has_unknown_finish && summary.content == 0 => {
            without_reply("with an unknown finish reason and no content")
        }
        Ok(Summary { is_reply: true, billing, stored_id, .. }) => {
            Ok(Accepted { body: redactor.answer(body), billing: billing.map(Box::new), stored_id, answer: None })
        }
        _ => without_reply("without a reply in it"),
    }
}

/// Classifies a reply whose status is not a success.
pub(crate) fn classify_error(head: &Head, body: Bytes, redactor: &Redactor) -> Failure {
    failure_of(head, Some(head.status), redactor.error(body))
}

/// Classifies an error that came inside a 200, by the status that it should have had.
pub(super) fn classify_embedded(head: &Head, body: Bytes) -> Failure {
    failure_of(head, None, body)
}

fn failure_of(head: &Head, status: Option<u16>, body: Bytes) -> Failure {
    let text = String::from_utf8_lossy(&body[..body.len().min(MAX_ERROR_SIZE)]);
    let tree: Value = serde_json::from_str(&text).unwrap_or_default();
    let said = ErrorBody::read(&tree, &text);
    let aws_code = head.header("x-amzn-errortype").and_then(|code| code.split(':').next());
    let signals = Signals {
        codes: said.codes.iter().map(String::as_str).chain(aws_code).map(str::to_lowercase).collect(),
        message: said.message.to_lowercase(),
        error: said.error,
        has_no_quota: head.header("x-ratelimit-limit-req-minute") == Some("0"),
    };
    let meant = status.unwrap_or_else(|| signals.implied_status());
    let class = ErrorClass::of(meant, &signals);

    let (verdict, scope, meaning) = class.consequences();
    let lead = if status.is_some() { format!("HTTP {meant}") } else { format!("an error inside HTTP {}", head.status) };
    let was_turned_away = status.is_some() && (verdict != Verdict::Fault || matches!(meant, 404 | 405 | 501 | 529));
    let delivery = if was_turned_away { Delivery::Rejected } else { Delivery::Sent };
    let what = meaning.map_or(lead.clone(), |meaning| format!("{lead}, {meaning}"));
    let mut failure = Failure::new(verdict, delivery, what).within(scope);
    failure.class = Some(class);
    failure.status = Some(match (verdict, class) {
        (Verdict::Fault, _) => head.status,
        (_, ErrorClass::BadRequest) if meant == 500 => 400,
        _ => meant,
    });
    failure.retry_after = retry_after(head, said.error);
    failure.is_final = class == ErrorClass::Filtered
        || (verdict != Verdict::CallersFault && head.header("x-should-retry") == Some("false"));
    failure.said = (!said.message.trim().is_empty()).then(|| one_line(&said.message));
    failure.code = said.error["code"].as_str().map(one_line);
    failure.param = said.param;
    failure.request_id = head.request_id();
    failure.body = (!tree.is_null()).then(|| body.clone());
    failure
}
