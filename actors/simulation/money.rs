//! Cost, budgets and the cache.

use serde_json::{Value, json};
use tokio::time::timeout;

use super::*;
use crate::{Cached, Cost, ErrorKind, GetCostReport, Usd, types::Api};

/// Costs $0.006 at the simulation's prices, and reserves a little less.
fn priced() -> (Behaviour, impl Fn(u32) -> Complete) {
    (well().usage(1000, 500), |_| hello().user("word ".repeat(770)).max_tokens(500))
}

fn with_ledger(folder: &tempfile::TempDir, lines: &str) -> String {
    format!("[budget]\nledger = {:?}\n{lines}", folder.path().join("ledger"))
}

#[test]
fn cost_is_exact_estimated_or_unpriced_but_never_silently_free() {
    World::run(&["models = { chat = 'm', odd = 'nobody-knows-it', listed = 'gpt-4o' }"], "", async |world, [a, ..]| {
        a.set(priced().0);
        let exact = |dollars| Cost::Exact(Usd::from_dollars(dollars));
        assert_eq!(world.reply().await.cost(), exact(0.006));
        assert_eq!(world.stream(hello().stream()).await.1.unwrap().cost(), exact(0.006));
        assert_eq!(world.send(Complete::new("listed").user("Hi")).await.0.unwrap().cost(), exact(0.0075));
        assert_eq!(world.send(Complete::new("odd").user("Hi")).await.0.unwrap().cost(), Cost::Unpriced);
        a.script
            .queue([Behaviour::body(200, r#"{"choices":[{"message":{}}],"usage":{"prompt_tokens":9,"cost":0.5}}"#)]);
        assert_eq!(world.reply().await.cost(), exact(0.5));
        a.script.queue([well().pace(secs(0.1)).cut_after(2)]);
        let cut = world.stream(hello().stream()).await.1.unwrap_err();
        std::assert_matches!(cut.attempts()[0].cost, Cost::Estimated(usd) if usd > Usd::ZERO);
        let status = world.status(0).await;
        assert_eq!((status.unpriced_requests, status.models[2].cost_usd), (1, None));
    });
}

#[test]
fn concurrent_calls_keep_to_a_budget_that_a_restart_does_not_reset() {
    let folder = tempfile::tempdir().unwrap();
    let (behaviour, request) = priced();
    for expected in ["a".repeat(10) + "bbbbb!!!!!", "!".repeat(20)] {
        World::run(
            &["daily_budget_usd = 0.06", ""],
            &with_ledger(&folder, "daily_usd = 0.09"),
            async |world, fakes| {
                fakes.iter().for_each(|fake| fake.set(behaviour.clone()));
                assert_eq!(sources(&world.traffic(20, 0.0, &request).await), expected);
                let (error, _) = world.error(request(0)).await;
                assert_eq!(error.kind(), ErrorKind::OverBudget);
                assert!(error.to_string().contains("`daily_usd` of $0.09, which resets at 00:00 UTC"), "{error}");
                assert_eq!(world.router.send(GetCostReport).await.unwrap().total.cost_usd, Usd::from_dollars(0.09));
            },
        );
    }
}

#[test]
fn a_requests_budget_covers_its_races() {
    let folder = tempfile::tempdir().unwrap();
    let (_, request) = priced();
    World::run(
        &["", ""],
        &with_ledger(&folder, "per_request_usd = 0.01\n[hedge]\nafter = '1s'"),
        async |world, [a, b, _]| {
            a.set_for_requests(well().delay(secs(9.0)));
            assert_eq!((world.send(request(0)).await.0.unwrap().provider(), b.requests()), ("a", 0));
            assert!(
                world.error(request(0).max_tokens(5000)).await.0.to_string().contains("`per_request_usd` of $0.01")
            );
        },
    );
}

#[test]
fn callers_who_leave_before_the_answer_do_not_pass_the_budget() {
    let folder = tempfile::tempdir().unwrap();
    World::run(&[""], &with_ledger(&folder, "daily_usd = 0.1"), async |world, [a, ..]| {
        a.set_for_requests(well().usage(10, 1000).delay(secs(1.1)));
        for _ in 0..50 {
            let _ = timeout(secs(1.0), world.send(hello().max_tokens(1000))).await;
        }
        assert_eq!(a.requests(), 12);
    });
}

#[test]
fn a_cap_that_a_budget_cannot_pay_is_lowered_and_so_is_the_thinking_under_it() {
    let folder = tempfile::tempdir().unwrap();
    World::run(&["protocol = 'anthropic'"], &with_ledger(&folder, "per_request_usd = 0.5"), async |world, [a, ..]| {
        let body = json!({
            "model": "chat", "max_tokens": 128_000, "messages": [{"role": "user", "content": "Hello"}],
            "thinking": {"type": "enabled", "budget_tokens": 100_000},
        });
        world.send(Complete::from_json(body.to_string()).with_api(Api::Messages)).await.0.unwrap();
        let sent = a.seen(Received::is_request)[0].json();
        let cap = sent["max_tokens"].as_u64().unwrap();
        assert!((31_000..31_250).contains(&cap) && sent["thinking"]["budget_tokens"] == cap / 2, "{sent}");
    });
}

#[test]
fn surcharges_are_booked_at_list_prices() {
    let chat = |more: Value, usage: Value| {
        let mut reply = json!({"choices": [{"message": {"content": "ok"}}], "usage": usage});
        reply["service_tier"] = more;
        (Api::Chat, reply)
    };
    let messages = |usage: Value| {
        (Api::Messages, json!({"type": "message", "content": [], "stop_reason": "end_turn", "usage": usage}))
    };
    let search = |action| json!({"type": "web_search_call", "action": {"type": action}});
    let searches = [search("search"), search("open_page"), json!({"type": "file_search_call"})];
    let used = || json!({"prompt_tokens": 10_000, "completion_tokens": 1000});
    let cases = [
        ("gpt-6-sol", chat(json!("default"), used()), 0.03),
        ("gpt-6-sol", chat(json!("priority"), used()), 0.06),
        ("gpt-6-sol", chat(json!("flex"), used()), 0.015),
        (
            "gpt-audio",
            chat(Value::Null, json!({"prompt_tokens": 1000, "prompt_tokens_details": {"audio_tokens": 1000}})),
            0.032,
        ),
        (
            "m",
            chat(
                Value::Null,
                json!({"prompt_tokens": 1, "cost": 0.01, "is_byok": true, "cost_details": {"upstream_inference_cost": 0.2}}),
            ),
            0.21,
        ),
        ("gpt-6-sol", (Api::Responses, json!({"output": searches, "usage": {"input_tokens": 0}})), 0.0125),
        (
            "claude-opus-5-5",
            messages(
                json!({"input_tokens": 0, "cache_creation_input_tokens": 1000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}}),
            ),
            0.008,
        ),
        (
            "claude-opus-5-5",
            messages(json!({"input_tokens": 1000, "speed": "fast", "server_tool_use": {"web_search_requests": 2}})),
            0.028,
        ),
        ("claude-opus-5-5", messages(json!({"input_tokens": 1000, "inference_geo": "us"})), 0.0044),
        (
            "claude-opus-5-5",
            messages(
                json!({"input_tokens": 1000, "iterations": [{"type": "compaction", "input_tokens": 9000}, {"type": "message", "input_tokens": 1000}]}),
            ),
            0.04,
        ),
    ];
    for (model, (api, reply), dollars) in cases {
        let protocol = match api {
            Api::Chat => "openai",
            Api::Messages => "anthropic",
            _ => "responses",
        };
        World::run(
            &[&format!("protocol = '{protocol}'\nmodels = {{ chat = '{model}' }}")],
            "",
            async |world, [a, ..]| {
                a.set(Behaviour::body(200, reply.to_string()));
                let cost = world.reply().await.cost().usd().unwrap().as_dollars();
                assert!((cost - dollars).abs() < 1e-9, "{cost} for {reply}");
            },
        );
    }
}

#[test]
fn a_price_table_takes_the_place_of_the_built_in_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("prices.json");
    let model = json!({"id": "new", "match": {"equals": "new"}, "prices": {"input_mtok": 1, "output_mtok": 4}});
    std::fs::write(
        &path,
        json!([{"id": "a", "name": "A", "api_pattern": "https://a/", "models": [model]}]).to_string(),
    )
    .unwrap();
    World::run(&["models = { chat = 'new' }"], &format!("[budget]\nprice_table = {path:?}"), async |world, [a, ..]| {
        a.set(priced().0);
        assert_eq!(world.reply().await.cost(), Cost::Exact(Usd::from_dollars(0.003)));
    });
}

#[test]
fn a_background_response_is_booked_once_when_it_ends() {
    World::run(&["protocol = 'responses'"], "", async |world, [a, ..]| {
        let response = |status: &str, usage: Value| {
            Behaviour::body(
                200,
                json!({"id": "resp_1", "object": "response", "status": status, "output": [], "usage": usage})
                    .to_string(),
            )
        };
        a.set(response("queued", Value::Null));
        let body = json!({"model": "chat", "input": "Hello", "background": true});
        world.send(Complete::from_json(body.to_string()).with_api(Api::Responses)).await.0.unwrap();
        sleep(secs(100.0)).await;
        a.set(response("completed", json!({"input_tokens": 1000, "output_tokens": 100_000})));
        sleep(secs(100.0)).await;
        let report = world.router.send(GetCostReport).await.unwrap();
        assert_eq!(report.total.cost_usd - report.probes.cost_usd, Usd::from_dollars(0.802));
    });
}

#[test]
fn a_stale_copy_stands_in_for_a_wait_or_an_error_only() {
    World::run(&[""], "[cache]\nstale_for = '1h'", async |world, [a, ..]| {
        assert_eq!([world.reply().await.cached(), world.reply().await.cached()], [None, None]);
        a.set(down());
        let (reply, took) = world.send(hello()).await;
        assert_eq!(
            (reply.as_ref().unwrap().cached(), reply.unwrap().text(), took),
            (Some(Cached::Stale), "Hello from a", 0.0)
        );
        for other in
            [hello().field("x", 1), hello().credential("stranger"), hello().skip_cache(), hello().refresh_cache()]
        {
            assert_eq!(world.error(other).await.0.kind(), ErrorKind::Unavailable);
        }
        sleep(secs(3600.0)).await;
        assert_eq!(world.error(hello()).await.0.kind(), ErrorKind::Unavailable);
    });
}

#[test]
fn identical_requests_share_one_call_even_if_its_first_caller_leaves() {
    World::run(&[""], "[cache]\nfresh_for = '5m'", async |world, [a, ..]| {
        a.set(priced().0.pace(secs(0.1)));
        let (_, answers) = tokio::join!(timeout(secs(0.05), world.reply()), world.traffic(4, 0.01, |_| hello()));
        assert_eq!((sources(&answers), a.requests()), ("aaaa".into(), 1));
        let (_, followed) =
            tokio::join!(timeout(secs(0.35), world.stream(hello().stream())), world.stream(hello().stream()));
        let replayed = world.stream(hello().stream()).await;
        assert_eq!((&*followed.0, &*replayed.0, a.requests()), ("Hello from a", "Hello from a", 2));
        let report = world.router.send(GetCostReport).await.unwrap();
        assert_eq!(
            [report.total, report.cache_saved].map(|totals| totals.cost_usd),
            [0.012, 0.036].map(Usd::from_dollars)
        );
        sleep(secs(300.0)).await;
        assert_eq!(world.reply().await.cached(), None);
    });
}

#[test]
fn cut_streams_and_requests_that_have_side_effects_or_name_state_are_never_cached() {
    World::run(&[""], "[cache]\nfresh_for = '5m'", async |world, [a, ..]| {
        a.script.queue([well().pace(secs(0.1)).cut_after(1)]);
        world.stream(hello().stream()).await.1.unwrap_err();
        assert_eq!(world.stream(hello().stream()).await.1.unwrap().cached(), None);
        for _ in 0..2 {
            for request in
                [hello().field("background", true), hello().message(json!({"content": [{"file": {"file_id": "f"}}]}))]
            {
                assert_eq!(world.send(request).await.0.unwrap().cached(), None);
            }
        }
    });
}
