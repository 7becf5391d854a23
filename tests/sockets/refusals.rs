//! Refused requests: repairs, second opinions, and what a provider is found to lack.

use serde_json::json;
use understudy::{ErrorKind, GetStatus, Health, testing::Behaviour};

use super::*;

#[actix_rt::test]
async fn a_cap_is_clipped_to_the_limit_that_a_refusal_names_and_stays_clipped() {
    let pair = Pair::new();
    pair.primary.respond_with(|request| match request.json()["max_tokens"].as_u64() {
        Some(4097..) => Behaviour::error(400, "max_tokens is too large: 50000. This model supports at most 4096."),
        _ => Behaviour::healthy(),
    });
    let router = pair.router();
    for expected in ["primary:cannot_serve primary:success", "primary:success"] {
        let reply = router.send(hello().max_tokens(50_000)).await.unwrap().unwrap();
        assert_eq!(verdicts(reply.attempts()), expected);
        assert_eq!(reply.attempts().last().unwrap().left_out, ["max_tokens above 4096"]);
    }
}

#[actix_rt::test]
async fn a_translated_request_is_resent_in_portable_form() {
    let pair = Pair::new();
    pair.primary.respond_with(|request| match request.json()["reasoning_effort"].is_null() {
        true => Behaviour::healthy(),
        false => Behaviour::error(400, "no"),
    });
    let body = json!({"model": "chat", "max_tokens": 9, "output_config": {"effort": "high"},
        "messages": [{"role": "user", "content": "Hi"}]});
    let reply = pair.router().send(Complete::from_messages_json(body.to_string())).await.unwrap().unwrap();
    assert_eq!(reply.provider(), "primary");
    assert_eq!(reply.attempts()[1].left_out, ["effort", "portable form"]);
}

#[actix_rt::test]
async fn after_two_refusals_the_caller_gets_the_first_and_no_breaker_moves() {
    let pair = Pair::new();
    let third = FakeProvider::start("third").unwrap();
    pair.primary.set(Behaviour::error(422, "first opinion"));
    pair.backup.set(Behaviour::error(400, "second opinion"));
    let router = start(pair.config().provider(third.config()));
    for _ in 0..8 {
        let error = router.send(hello()).await.unwrap().unwrap_err();
        assert_eq!(error.http_status(), 422);
        assert_eq!(verdicts(error.attempts()), "primary:callers_fault backup:callers_fault");
    }
    let status = router.send(GetStatus).await.unwrap();
    assert!(status.providers.iter().all(|provider| provider.health == Health::Healthy));
}

#[actix_rt::test]
async fn a_content_filter_or_the_setting_makes_a_refusal_final() {
    let filtered = r#"{"error":{"code":"content_filter","message":"filtered"}}"#;
    for (refusal, second_opinion) in [(Behaviour::body(400, filtered), true), (Behaviour::error(400, "no"), false)] {
        let pair = Pair::new();
        pair.primary.set(refusal);
        let mut config = pair.config();
        config.retry.second_opinion = second_opinion;
        assert_eq!(start(config).send(hello()).await.unwrap().unwrap_err().kind(), ErrorKind::Rejected);
        assert!(pair.backup.requests().is_empty());
    }
}

#[actix_rt::test]
async fn a_model_that_refuses_all_that_another_accepts_is_taken_out() {
    let pair = Pair::new();
    pair.primary.set(Behaviour::error(400, "this deployment is being rebuilt"));
    let router = pair.router();
    eventually("the primary is passed over", async || verdicts(ask(&router).await.attempts()) == "backup:success")
        .await;
    pair.primary.set(Behaviour::healthy());
    eventually("the primary is back", async || ask(&router).await.provider() == "primary").await;
}

#[actix_rt::test]
async fn a_missing_responses_endpoint_is_learned_and_is_no_fault() {
    let pair = Pair::new();
    pair.primary.script([Behaviour::error(404, "no such route")]);
    let router = pair.router();
    for expected in ["primary:cannot_serve primary:success", "primary:success"] {
        let request = Complete::from_responses_json(r#"{"model":"chat","input":"Hi"}"#);
        let reply = router.send(request).await.unwrap().unwrap();
        assert_eq!(verdicts(reply.attempts()), expected);
        assert_eq!(reply.text(), "Hello from primary");
    }
    assert_eq!(pair.primary.requests()[2].path, "/v1/chat/completions");
    assert_eq!(router.send(GetStatus).await.unwrap().providers[0].health, Health::Healthy);
}
