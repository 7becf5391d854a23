//! What providers' errors mean. Status and error code decide first; narrow phrases only where those cannot.

use serde_json::Value;

use crate::types::{
    ErrorClass::{self, *},
    Scope, Verdict,
};

/// An error's codes and message, in lower case.
pub(super) struct Signals<'a> {
    pub codes: Vec<String>,
    pub message: String,
    pub error: &'a Value,
    pub has_no_quota: bool,
}

/// Codes that mean the same whatever the status. The more particular come first.
#[rustfmt::skip]
const CODES: &[(ErrorClass, &[&str])] = &[
    (Throttled, &["openrouter_in_flight_budget", "capacity_exceeded", "no_capacity", "modelnotreadyexception"]),
    (ContextOverflow, &["context_length_exceeded", "exceed_context_size_error", "context_window_exceeded"]),
    (TooLarge, &["weight_exceeds_budget", "request_too_large", "payload_too_large"]),
    (NoCredit, &["insufficient_quota", "credit_balance_exhausted", "organization_spend_limit_exceeded",
        "project_spend_limit_exceeded", "organization_usage_limit_exceeded", "enforced_spend_limit_reached",
        "contract_spend_limit_reached", "billing_error", "billing_not_active", "blocked_api_access"]),
    (BadKey, &["invalid_api_key", "authentication_error", "expiredtokenexception", "unrecognizedclientexception",
        "invalidsignatureexception", "unauthenticated"]),
    (Blocked, &["organization_on_hold", "organization_restricted", "access_terminated"]),
    (Filtered, &["content_filter", "content_policy_violation", "invalid_prompt", "bio_policy", "refusal",
        "responsibleaipolicyviolation", "image_content_policy_violation", "misalignment_policy_violation",
        "cyber_policy", "data_inspection_failed"]),
    (BadRequest, &["previous_response_not_found", "constraint_filtered", "image_not_found"]),
    (UnknownModel, &["model_not_found", "deploymentnotfound", "no_endpoints", "model_deprecated", "invalid_model",
        "unknown_model", "model_decommissioned"]),
    (NoAccess, &["failed_precondition", "model_terms_required", "model_permission_blocked_org",
        "unsupported_country_region_territory", "region_restricted"]),
    (Unsupported, &["unsupported_parameter", "unsupported_value", "unknown_parameter", "invalid_encrypted_content",
        "3230", "3280"]),
];

/// Phrases, each only for the statuses that it is known to come with.
#[rustfmt::skip]
const PHRASES: &[(ErrorClass, &[u16], &[&str])] = &[
    (TooLarge, &[402], &["fewer max_tokens"]),
    (TooLarge, &[429], &["request too large for"]),
    (ContextOverflow, &[400, 413, 422], &["prompt is too long", "exceed context limit", "exceeds the maximum number of tokens",
        "input is too long", "maximum context length", "maximum prompt length", "exceeds the available context size",
        "exceeds the context window", "context length exceeded", "context window exceeded", "maximum model length",
        "reduce the length of the messages"]),
    (NoCredit, &[400], &["credit balance is too low", "reached your specified"]),
    (NoCredit, &[403, 429], &["account is not active", "prepayment credits", "spending cap", "used all available credits",
        "key limit exceeded", "budget limit exceeded"]),
    (DailyQuota, &[429], &["(tpd)", "(rpd)", "tokens per day", "limit: 0,"]),
    (BadKey, &[400, 403], &["valid api key", "api key expired", "incorrect api key", "reported as leaked",
        "authentication failed"]),
    (Filtered, &[400, 403, 422], &["blocked by guardrail", "content management policy", "content filtering policy",
        "safety system", "usage policy", "content exists risk"]),
    (Broken, &[403], &["used cloudflare to restrict access"]),
    (UnknownModel, &[400], &["model identifier is invalid", "model not exist", "is not a valid model id"]),
    (BadRequest, &[404], &["previous response with id", "item with id"]),
    (Unsupported, &[403, 429, 498], &["service tier is", "service_tier", "flex tier", "flex processing"]),
    // llama.cpp answers 500 when a chat template or a grammar refuses the request.
    (BadRequest, &[500], &["jinja", "conversation roles must", "system message must be", "unsupported tool type",
        "json schema conversion failed", "image input is not supported"]),
    (Throttled, &[503], &["loading model", "server busy", "max-num-queued-reqs"]),
    (Unsupported, &[400, 422], &["extra_forbidden", "extra inputs are not permitted", "unknown name", "unknown variant",
        "unrecognized request argument", "is unsupported", "not supported", "does not support", "isn't supported",
        "missing a thought_signature", "must be passed back", "function tools with reasoning_effort",
        "assistant message prefill", "expected last role", "bound to a different conversation", "stream_options"]),
];

impl Signals<'_> {
    fn has_code(&self, codes: &[&str]) -> bool {
        self.codes.iter().any(|code| codes.contains(&code.as_str()))
    }

    fn says(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.message.contains(phrase))
    }

    /// The status that an error inside a 200 would have had on its own.
    pub fn implied_status(&self) -> u16 {
        let stated = self.codes.iter().find_map(|code| code.parse().ok().filter(|status| (400..600).contains(status)));
        stated.unwrap_or_else(|| match () {
            () if self.has_code(&["rate_limit_exceeded", "rate_limit_error", "slow_down", "throttlingexception"]) => {
                429
            }
            () if self.has_code(&["invalid_request_error", "validationexception"])
                || CODES.iter().any(|(_, codes)| self.has_code(codes)) =>
            {
                400
            }
            () if PHRASES.iter().any(|(class, _, phrases)| *class == ContextOverflow && self.says(phrases)) => 400,
            () => 500,
        })
    }

    fn names_a_daily_quota(&self) -> bool {
        let details = self.error["details"].as_array().into_iter().flatten();
        let mut violations = details.filter_map(|detail| detail["violations"].as_array()).flatten();
        self.has_no_quota
            || violations.any(|violation| violation["quotaId"].as_str().is_some_and(|id| id.contains("PerDay")))
    }

    fn names_a_filter(&self) -> bool {
        ["reasons", "patterns"].iter().any(|field| !self.error["metadata"][field].is_null())
    }
}

impl ErrorClass {
    pub(super) fn of(status: u16, signals: &Signals) -> Self {
        let by_code = || CODES.iter().find(|(_, codes)| signals.has_code(codes)).map(|(class, _)| *class);
        let by_phrase = || {
            PHRASES
                .iter()
                .find(|(_, statuses, phrases)| statuses.contains(&status) && signals.says(phrases))
                .map(|rule| rule.0)
        };
        // An empty reply or a web page comes from something in front of the API, and says nothing of the request.
        let is_from_api = !signals.message.trim().is_empty() || !signals.codes.is_empty();
        let by_status = || match status {
            401 => BadKey,
            402 => NoCredit,
            413 | 414 | 431 => TooLarge,
            429 if signals.names_a_daily_quota() => DailyQuota,
            429 | 498 => Throttled,
            _ if !is_from_api => Broken,
            400 | 422 => BadRequest,
            403 if signals.names_a_filter() => Filtered,
            403 | 451 => NoAccess,
            404 | 410 => UnknownModel,
            415 => Unsupported,
            _ => Broken,
        };
        // OpenRouter has one code for a model that is gone and for a request that none of its hosts can take.
        if status == 404 && signals.message.contains("no endpoints found that") {
            return Unsupported;
        }
        (400..500).contains(&status).then(by_code).flatten().or_else(by_phrase).unwrap_or_else(by_status)
    }

    /// The verdict, whom it speaks against, and what to call it where the status is not enough.
    pub(super) fn consequences(self) -> (Verdict, Scope, Option<&'static str>) {
        match self {
            Broken => (Verdict::Fault, Scope::Model, None),
            Throttled => (Verdict::Throttled, Scope::Model, None),
            BadKey => (Verdict::Unusable, Scope::Account, Some("the key was refused")),
            NoCredit => (Verdict::Unusable, Scope::Account, Some("no credit is left")),
            Blocked => (Verdict::Unusable, Scope::Account, Some("the account is blocked")),
            NoAccess => (Verdict::Unusable, Scope::Model, Some("no access to the model")),
            DailyQuota => (Verdict::Unusable, Scope::Model, Some("the day's quota is spent")),
            UnknownModel => (Verdict::Unusable, Scope::UnknownModel, Some("unknown model")),
            ContextOverflow => (Verdict::CannotServe, Scope::Model, Some("the context is full")),
            TooLarge => (Verdict::CannotServe, Scope::Model, Some("too large")),
            Unsupported => (Verdict::CannotServe, Scope::Model, Some("not supported there")),
            Filtered => (Verdict::CallersFault, Scope::Model, Some("content filter")),
            BadRequest => (Verdict::CallersFault, Scope::Model, None),
        }
    }
}
