//! Every documented error of every vendor, as one table.

use serde_json::json;

use super::*;
use crate::types::{Scope, Verdict::*};

fn judged(status: u16, body: &str) -> Result<Accepted, Failure> {
    let head = Head { status, headers: &HeaderMap::new(), now: SystemTime::UNIX_EPOCH };
    classify_reply(Api::Chat, &head, Bytes::copy_from_slice(body.as_bytes()), &Redactor::default())
}

fn code(code: &str) -> String {
    json!({"error": {"message": "no", "type": "invalid_request_error", "code": code}}).to_string()
}

fn kind(kind: &str) -> String {
    json!({"type": "error", "error": {"type": kind, "message": "no"}}).to_string()
}

fn says(message: &str) -> String {
    json!({"error": {"message": message, "type": "invalid_request_error", "code": null}}).to_string()
}

fn error(error: Value) -> String {
    json!({"error": error}).to_string()
}

fn detail(code: &str) -> String {
    error(json!({"type": "rate_limit_error", "message": "no", "details": {"error_code": code}}))
}

fn gemini_quota(id: &str) -> String {
    let details = json!([{"violations": [{"quotaId": id}]}]);
    json!([{"error": {"code": 429, "message": "You exceeded your current quota", "status": "RESOURCE_EXHAUSTED", "details": details}}])
        .to_string()
}

fn finish(reason: &str) -> String {
    json!({"choices": [{"message": {"content": ""}, "finish_reason": reason}]}).to_string()
}

#[test]
#[rustfmt::skip]
fn every_documented_error_gets_its_verdict() {
    let model = Scope::Model;
    let account = Scope::Account;
    let unknown = Scope::UnknownModel;
    let metadata = |metadata: Value| error(json!({"message": "no", "metadata": metadata}));
    let table = vec![
        ("rate limit", Throttled, model, vec![
            (429, code("rate_limit_exceeded")), (429, code("slow_down")), (429, kind("rate_limit_error")),
            (429, detail("ramp_limit_exceeded")), (429, gemini_quota("RequestsPerMinute")), (429, String::new()),
            (429, r#"{"object":"error","message":"no","code":"1300"}"#.into()), (429, code("ThrottlingException")),
            (402, metadata(json!({"limit_source": "openrouter_in_flight_budget"}))),
        ]),
        ("daily quota", Unusable, model, vec![
            (429, gemini_quota("RequestsPerDay")), (429, says("on tokens per day (TPD)")), (429, says("requests (RPD)")),
            (429, says("Quota exceeded, limit: 0, model: x")),
        ]),
        ("no money", Unusable, account, vec![
            (429, kind("insufficient_quota")), (429, code("credit_balance_exhausted")),
            (429, code("organization_spend_limit_exceeded")), (429, code("project_spend_limit_exceeded")),
            (429, code("organization_usage_limit_exceeded")), (429, says("Your account is not active")),
            (400, says("Your credit balance is too low")), (400, says("You have reached your specified limits")),
            (429, detail("enforced_spend_limit_reached")), (429, detail("contract_spend_limit_reached")),
            (402, kind("billing_error")), (402, says("prepayment credits are gone")), (429, says("past its spending cap")),
            (402, says("Insufficient Balance")), (400, code("blocked_api_access")),
            (403, r#"{"code":"denied","error":"Your team has used all available credits"}"#.into()),
            (429, says("used all available credits")), (402, metadata(json!({"limit_source": "openrouter_credits"}))),
            (403, says("Key limit exceeded")), (403, says("Budget limit exceeded")),
        ]),
        ("unaffordable request", CannotServe, model, vec![
            (402, code("weight_exceeds_budget")), (402, says("requires more credits, or fewer max_tokens")),
        ]),
        ("bad key", Unusable, account, vec![
            (401, code("invalid_api_key")), (401, kind("authentication_error")), (401, code("401")),
            (401, r#"{"error":"Unauthorized"}"#.into()), (400, says("Please pass a valid API key")),
            (400, says("API key expired")), (403, says("Your API key was reported as leaked")),
            (400, r#"{"code":"invalid-argument","error":"Incorrect API key provided"}"#.into()),
            (403, r#"{"message":"Authentication failed"}"#.into()), (403, says("Invalid API Key format")),
            (403, code("ExpiredTokenException")),
        ]),
        ("account blocked", Unusable, account, vec![
            (400, detail("organization_on_hold")), (400, code("organization_restricted")), (403, code("access_terminated")),
        ]),
        ("region or permission", Unusable, model, vec![
            (403, code("unsupported_country_region_territory")), (403, kind("permission_error")),
            (400, error(json!({"code": 400, "message": "no", "status": "FAILED_PRECONDITION"}))),
            (403, code("region_restricted")), (403, code("AccessDeniedException")), (403, says("firewall rules")),
            (403, code("model_permission_blocked_org")), (400, code("model_terms_required")),
        ]),
        ("unknown model", Unusable, unknown, vec![
            (404, code("model_not_found")), (403, code("model_not_found")), (404, code("DeploymentNotFound")),
            (404, kind("not_found_error")), (404, code("no_endpoints")), (404, code("model_deprecated")), (410, says("gone")),
            (400, error(json!({"message": "no", "availability": {"code": "model_not_found"}}))),
            (400, r#"{"object":"error","message":"no","type":"invalid_model"}"#.into()), (400, code("unknown_model")),
            (400, code("model_decommissioned")), (400, says("The provided model identifier is invalid")),
            (400, says("Model Not Exist")),
        ]),
        ("the request's own 404", CallersFault, model, vec![
            (404, says("Previous response with id 'x' not found")), (404, code("constraint_filtered")),
            (404, metadata(json!({"error_type": "image_not_found"}))),
        ]),
        ("context too long", CannotServe, model, vec![
            (400, code("context_length_exceeded")), (400, metadata(json!({"error_type": "context_length_exceeded"}))),
            (400, says("prompt is too long")), (400, says("input and max_tokens exceed context limit")),
            (400, says("input exceeds the maximum number of tokens")), (400, says("Input is too long")),
            (400, says("maximum context length is 8")), (400, kind("exceed_context_size_error")),
            (400, says("maximum prompt length is 8")),
        ]),
        ("content filter", CallersFault, model, vec![
            (400, code("content_filter")), (400, code("content_policy_violation")), (400, code("invalid_prompt")),
            (400, code("bio_policy")), (403, metadata(json!({"reasons": ["x"]}))), (403, metadata(json!({"patterns": []}))),
            (403, metadata(json!({"error_type": "refusal"}))), (403, says("Content blocked by guardrail")),
        ]),
        ("too large", CannotServe, model, vec![
            (413, kind("request_too_large")), (413, "<html>".into()), (413, code("rate_limit_exceeded")),
            (429, says("Request too large for this model")),
        ]),
        ("overload", Fault, model, vec![
            (529, kind("overloaded_error")), (503, code("server_is_overloaded")), (503, code("UNAVAILABLE")),
        ]),
        ("no capacity, or loading", Throttled, model, vec![
            (498, code("capacity_exceeded")), (429, code("3505")), (429, code("no_capacity")), (503, says("server busy")),
            (503, says("Loading model")), (429, code("ModelNotReadyException")), (503, says("over --max-num-queued-reqs")),
        ]),
        ("server, proxy or page", Fault, model, vec![
            (500, "plain text".into()), (502, "<html>".into()), (504, kind("timeout_error")), (408, says("late")),
            (522, String::new()), (302, String::new()), (403, "<html>".into()), (400, String::new()), (404, "<html>".into()),
            (403, says("the owner used Cloudflare to restrict access")), (500, says("maximum context length")),
        ]),
        ("dialect", CannotServe, model, vec![
            (400, code("unsupported_parameter")), (400, code("unsupported_value")), (400, code("unknown_parameter")),
            (422, r#"{"object":"error","message":{"detail":[{"type":"extra_forbidden"}]}}"#.into()),
            (400, says("Unknown name \"store\"")), (422, says("unknown variant `developer`")), (400, code("3280")),
            (400, says("Function call is missing a thought_signature")), (400, says("reasoning_content must be passed back")),
            (400, says("property 'x' is unsupported")), (400, says("Function tools with reasoning_effort are off")),
            (400, says("no assistant message prefill")), (400, says("Expected last role User")), (400, code("3230")),
            (400, says("block is bound to a different conversation")), (400, code("invalid_encrypted_content")),
        ]),
        ("malformed", CallersFault, model, vec![
            (400, says("roles must alternate")), (422, r#"{"detail":"bad"}"#.into()), (400, "bad request".into()),
            (200, error(json!({"code": 400, "message": "bad"}))),
        ]),
        ("a failure inside a 200", Fault, model, vec![
            (200, error(json!({"code": 502, "message": "no"}))), (200, r#"{"error":"no"}"#.into()), (200, "null".into()),
            (200, "{}".into()), (200, r#"{"choices":[]}"#.into()), (200, "<html>".into()), (200, "\n\n".into()), (204, String::new()),
            (200, finish("error")), (200, finish("insufficient_system_resource")), (200, finish("aborted")),
            (200, r#"{"choices":[{"message":{}}],"x_groq":{"error":"over_capacity"}}"#.into()),
        ]),
        ("throttling inside a 200", Throttled, model, vec![
            (200, r#"{"choices":[{"error":{"code":429,"message":"no"},"finish_reason":"error"}]}"#.into()),
            (200, code("rate_limit_exceeded")),
        ]),
    ];
    for (class, verdict, scope, cases) in table {
        for (status, body) in cases {
            let failure = judged(status, &body).expect_err(&body);
            assert_eq!((failure.verdict, failure.scope), (verdict, scope), "{class}: {status} {body}");
        }
    }
}

#[test]
fn the_other_protocols_have_their_own_failures_inside_a_200() {
    let head = Head { status: 200, headers: &HeaderMap::new(), now: SystemTime::UNIX_EPOCH };
    for (api, body, verdict) in [
        (Api::Responses, r#"{"status":"failed","output":[],"error":{"code":"server_error"}}"#, Fault),
        (Api::Responses, r#"{"status":"failed","output":[],"error":{"code":"rate_limit_exceeded"}}"#, Throttled),
        (Api::Responses, r#"{"status":"incomplete","output":[],"error":null}"#, Success),
        (Api::Messages, r#"{"type":"error","error":{"type":"overloaded_error"}}"#, Fault),
        (Api::Messages, r#"{"content":[],"stop_reason":"refusal"}"#, Success),
        (Api::Messages, r#"{"content":[],"stop_reason":"model_context_window_exceeded"}"#, Success),
        (Api::Embeddings, r#"{"data":[]}"#, Fault),
    ] {
        let judged = classify_reply(api, &head, body.into(), &Redactor::default());
        assert_eq!(judged.map_or_else(|failure| failure.verdict, |_| Success), verdict, "{body}");
    }
}

#[test]
fn any_ordinary_finish_is_a_success_even_without_text() {
    for reason in ["stop", "length", "content_filter", "model_length", "eos"] {
        assert!(judged(200, &format!("\n\n{}", finish(reason))).is_ok(), "{reason}");
    }
    assert!(judged(200, r#"{"error":null,"choices":[{"message":{"content":"a"}}],"usage":"odd"}"#).is_ok());
}
