//! The one place where a provider's reply becomes a verdict.

pub(super) mod retry_after;
mod rules;
#[cfg(test)]
mod tests;

use std::time::SystemTime;

use actix_http::header::HeaderMap;
use bytes::Bytes;
use serde_json::Value;

pub(crate) use self::retry_after::quota_cooldown;
use self::{
    retry_after::hint,
    rules::{Class, Evidence},
};
use super::{Billing, Redactor, protocol};
use crate::types::{Api, Delivery, Failure, Verdict, one_line};

/// An error is parsed into a tree, so a huge one is judged by its status alone.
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
}

/// A reply that passed.
#[derive(Debug)]
pub(crate) struct Accepted {
    /// Without any key in it.
    pub body: Bytes,
    pub billing: Option<Billing>,
    /// The id under which the provider keeps it.
    pub stored_id: Option<String>,
}

/// Judges a whole reply to a call of `api`.
pub(crate) fn classify_reply(api: Api, head: &Head, body: Bytes, redactor: &Redactor) -> Result<Accepted, Failure> {
    if !head.is_ok() {
        let failure = classify_refusal(head, body, redactor);
        // Many servers lack this endpoint, and that says nothing against the model.
        let is_missing =
            api == Api::Responses && matches!(head.status, 404 | 405 | 501) && failure.verdict != Verdict::CallersFault;
        return Err(if is_missing {
            Failure { verdict: Verdict::CannotServe, delivery: Delivery::Rejected, ..failure }
        } else {
            failure
        });
    }
    match protocol::summarize(api, &body)
        .map(|summary| (summary.is_error, summary.is_reply, summary.billing, summary.stored_id))
    {
        Ok((false, true, billing, stored_id)) => Ok(Accepted { body: redactor.answer(body), billing, stored_id }),
        Ok((true, ..)) => Err(classify_embedded(head, redactor.error(body))),
        _ => Err(Failure {
            status: Some(head.status),
            ..Failure::fault(format!("HTTP {} without a reply in it", head.status))
        }),
    }
}

/// Judges a reply whose status is not a success.
pub(crate) fn classify_refusal(head: &Head, body: Bytes, redactor: &Redactor) -> Failure {
    classify_error(head, Some(head.status), redactor.error(body))
}

/// Judges an error that came inside a 200, by the status that it should have had.
pub(super) fn classify_embedded(head: &Head, body: Bytes) -> Failure {
    classify_error(head, None, body)
}

fn classify_error(head: &Head, status: Option<u16>, body: Bytes) -> Failure {
    let text = String::from_utf8_lossy(&body[..body.len().min(MAX_ERROR_SIZE)]);
    let tree: Value = serde_json::from_str(&text).unwrap_or_default();
    let root = tree.get(0).unwrap_or(&tree);
    let error =
        [&root["error"], &root["choices"][0]["error"], &root["response"]["error"]].into_iter().find(|e| e.is_object());
    let error = error.unwrap_or(root);

    let said = match [&error["message"], &root["error"], &root["detail"], &root["x_groq"]["error"]]
        .into_iter()
        .find(|v| !v.is_null())
    {
        Some(Value::String(message)) => message.clone(),
        Some(other) => other.to_string(),
        // A page from a proxy explains nothing, and a broken answer is no explanation.
        None if text.trim_start().starts_with('<')
            || ["choices", "output"].iter().any(|answer| root.get(answer).is_some()) =>
        {
            String::new()
        }
        None => text.to_string(),
    };
    let codes = [
        &error["code"],
        &error["type"],
        &error["status"],
        &error["details"]["error_code"],
        &error["metadata"]["error_type"],
        &error["metadata"]["limit_source"],
        &error["availability"]["code"],
    ];
    let codes =
        codes.into_iter().filter_map(|code| code.as_str().map(Into::into).or_else(|| Some(code.as_u64()?.to_string())));
    let aws_code = head.header("x-amzn-errortype").and_then(|code| code.split(':').next()).map(Into::into);
    let evidence = Evidence {
        codes: codes.chain(aws_code).map(|code: String| code.to_lowercase()).collect(),
        message: said.to_lowercase(),
        error,
        has_no_quota: head.header("x-ratelimit-limit-req-minute") == Some("0"),
    };
    let meant = status.unwrap_or_else(|| evidence.implied_status());
    let class = Class::of(meant, &evidence);

    let (verdict, scope, meaning) = class.consequences();
    let lead = if status.is_some() { format!("HTTP {meant}") } else { format!("an error inside HTTP {}", head.status) };
    let was_turned_away = status.is_some() && (verdict != Verdict::Fault || meant == 529);
    Failure {
        verdict,
        scope,
        delivery: if was_turned_away { Delivery::Rejected } else { Delivery::Sent },
        status: Some(if verdict == Verdict::Fault { head.status } else { meant }),
        what: meaning.map_or(lead.clone(), |meaning| format!("{lead}, {meaning}")).into(),
        said: (!said.trim().is_empty()).then(|| one_line(&said)),
        hint: hint(head, error),
        is_final: class == Class::Filtered
            || (verdict != Verdict::CallersFault && head.header("x-should-retry") == Some("false")),
        body: (!tree.is_null()).then(|| body.clone()),
    }
}
