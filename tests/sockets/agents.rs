//! What an agent is built from, through the public API and on the simulation's clock.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures_util::{StreamExt, future::join_all};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;
use understudy::{
    Conversation, CustomError, CustomReply, CustomRequest, Effort, Embed, ErrorKind, Event, GetMetricFamilies, Health,
    ProviderConfig, Subscribe, ToolChoice, Turn,
    config::{Cache, Protocol, RouteConfig, TargetConfig},
    testing::{Behaviour, simulate},
};

use super::*;

/// Says what the weather is.
#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Weather {
    city: String,
}

fn system(config: Config) -> Understudy {
    Understudy::start(config).unwrap()
}

fn last_body(fake: &FakeProvider) -> String {
    String::from_utf8(fake.requests().last().unwrap().body.to_vec()).unwrap()
}

fn apology() -> ProviderConfig {
    ProviderConfig::custom("apology", async |_: CustomRequest| Ok(CustomReply::text("Sorry"))).last_resort()
}

fn with_cache(mut config: Config) -> Config {
    config.cache.insert(Cache::default()).fresh_for = Duration::from_hours(1);
    config
}

#[test]
fn a_stored_conversation_gives_each_provider_its_own_state_and_no_other() {
    for protocol in [Protocol::Anthropic, Protocol::Responses, Protocol::OpenAi] {
        for is_streamed in [false, true] {
            simulate(async {
                let pair = Pair::new();
                let calls = Behaviour::tool_call("weather", r#"{"city":"Oslo"}"#).and_tool_call("weather", "{}");
                pair.primary.script([calls.reasoning("hm")]);
                let first = system(Config::new().provider(pair.primary.config_for(protocol)));
                let mut chat = Conversation::new().tool::<Weather>().user("Hello");
                let request = Complete::new("chat").conversation(&chat);
                let reply = match is_streamed {
                    true => first.stream(request).await.unwrap().finish().await.unwrap(),
                    false => first.complete(request).await.unwrap(),
                };
                assert_eq!(reply.tool_calls()[0].parse::<Weather>().unwrap().city, "Oslo");
                chat.push(&reply);
                reply.tool_calls().iter().for_each(|call| chat.push_result(&call.id, "sunny"));
                let stored: Conversation = serde_json::from_str(&serde_json::to_string(&chat).unwrap()).unwrap();
                assert_eq!(stored, chat);

                let next = Complete::new("chat").conversation(&stored);
                first.complete(next.clone()).await.unwrap();
                let sent = last_body(&pair.primary);
                assert!(sent.contains(&format!("\"{}\"", Behaviour::SIGNATURE)), "{protocol:?}: {sent}");
                system(Config::new().provider(pair.backup.config_for(protocol))).complete(next).await.unwrap();
                let sent = last_body(&pair.backup);
                assert!(!sent.contains(Behaviour::SIGNATURE) && sent.matches("sunny").count() == 2, "{sent}");
            });
        }
    }
}

#[test]
fn a_reply_keeps_geminis_signature_and_one_from_messages_keeps_its_thinking() {
    simulate(async {
        let fake = FakeProvider::start("a").unwrap();
        let call = json!({"id": "1", "function": {"name": "f", "arguments": "{}"}, "extra_content": {"google": {"thought_signature": "sig"}}});
        fake.script([Behaviour::body(200, json!({"choices": [{"message": {"tool_calls": [call]}}]}).to_string())]);
        let gemini = system(Config::new().provider(fake.config()));
        let reply = gemini.complete(hello()).await.unwrap();
        gemini.complete(hello().reply(&reply).tool_result("1", "done")).await.unwrap();
        assert!(last_body(&fake).contains(r#""thought_signature":"sig""#), "{}", last_body(&fake));

        fake.script([Behaviour::healthy().reasoning("hm")]);
        let claude = system(Config::new().provider(fake.config_for(Protocol::Anthropic)));
        let reply = claude.complete(Complete::from_messages_json(r#"{"model":"m","messages":[]}"#)).await.unwrap();
        claude.complete(hello().reply(&reply).user("And?")).await.unwrap();
        let thinking = &fake.requests()[3].json()["messages"][1]["content"][0];
        assert_eq!(*thinking, json!({"type": "thinking", "thinking": "hm", "signature": Behaviour::SIGNATURE}));
    });
}

#[test]
fn a_conversation_of_format_1_opens_and_a_later_one_is_refused() {
    let stored = r#"{"version": 1, "turns": [{"role": "user", "text": "Hi"}, {"role": "assistant", "text": "",
        "tool_calls": [{"id": "1", "name": "f", "arguments": "{}"}], "state": {"call_signatures": ["s"]}},
        {"role": "tool", "call_id": "1", "text": "done"}]}"#;
    let chat: Conversation = serde_json::from_str(stored).unwrap();
    assert_eq!(chat.turns()[2], Turn::tool_result("1", "done"));
    assert_eq!(serde_json::to_value(&chat).unwrap(), serde_json::from_str::<serde_json::Value>(stored).unwrap());
    let error = serde_json::from_str::<Conversation>(&stored.replacen('1', "2", 1)).unwrap_err();
    assert!(error.to_string().contains("has format 2"), "{error}");
}

#[test]
fn a_stream_that_is_passed_on_as_sse_still_gives_its_reply() {
    simulate(async {
        let pair = Pair::new();
        let system = system(pair.config());
        let (events, reply) = system.stream(hello()).await.unwrap().into_sse_and_reply();
        assert!(events.collect::<Vec<_>>().await.concat().ends_with(b"data: [DONE]\n\n"));
        assert_eq!(reply.await.unwrap().text(), "Hello from primary");
        let (events, reply) = system.stream(hello()).await.unwrap().into_sse_and_reply();
        drop(events);
        assert_eq!(reply.await.unwrap_err().kind(), ErrorKind::Cut);
    });
}

#[test]
fn typed_settings_reach_another_protocol() {
    simulate(async {
        let fake = FakeProvider::start("a").unwrap();
        let system = system(Config::new().provider(fake.config_for(Protocol::Anthropic)));
        let request = hello().typed_tool::<Weather>().tool_choice(ToolChoice::None).stop(["END"]).effort(Effort::High);
        system.complete(request).await.unwrap();
        let sent = fake.requests()[0].json();
        assert_eq!((&sent["tools"][0]["name"], &sent["tools"][0]["strict"]), (&json!("weather"), &json!(true)));
        assert_eq!((&sent["tool_choice"]["type"], &sent["stop_sequences"]), (&json!("none"), &json!(["END"])));
        let error = system.complete(Complete::from_messages_json(r#"{"model":"m"}"#).stop(["END"])).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidRequest);
    });
}

#[test]
fn a_provider_that_answers_junk_is_passed_over_and_none_of_it_is_cached() {
    simulate(async {
        let pair = Pair::new();
        pair.backup.set(Behaviour::answer(r#"{"city": "Oslo"}"#));
        let system = system(with_cache(pair.config()));
        for number in 0..30 {
            let request = Complete::new("chat").user(number.to_string()).output::<Weather>();
            let reply = system.complete(request.clone()).await.unwrap();
            assert_eq!(reply.output::<Weather>().unwrap().city, "Oslo");
            let again = system.stream(request).await.unwrap().finish().await.unwrap();
            assert!(again.cached().is_some() && again.text() == reply.text());
        }
        assert_eq!(pair.primary.requests().len(), 5);
        assert_eq!(system.status().await.unwrap().providers[0].health, Health::Unavailable);
    });
}

#[test]
fn a_check_applies_to_cached_answers_and_an_answer_cut_by_its_cap_is_nobodys_fault() {
    simulate(async {
        let pair = Pair::new();
        let system = system(with_cache(pair.config()));
        system.complete(hello()).await.unwrap();
        let reply = system.complete(hello().accept(|reply| reply.text().ends_with("backup"))).await.unwrap();
        assert_eq!(verdicts(reply.attempts()), "primary:fault backup:success");

        let cut = json!({"choices": [{"message": {"content": "{"}, "finish_reason": "length"}]}).to_string();
        [&pair.primary, &pair.backup].iter().for_each(|fake| fake.set(Behaviour::body(200, cut.clone())));
        let error = system.complete(hello().output::<Weather>()).await.unwrap_err();
        assert_eq!(verdicts(error.attempts()), "primary:cannot_serve backup:cannot_serve");
        assert!(error.to_string().contains("it reached the output cap"), "{error}");
    });
}

#[test]
fn a_route_can_hold_answers_to_their_requests_schema() {
    simulate(async {
        let pair = Pair::new();
        pair.primary.set(Behaviour::answer(r#"{"n": "seven"}"#));
        pair.backup.set(Behaviour::answer(r#"{"n": 7}"#));
        let mut route =
            RouteConfig::new("exact").target(TargetConfig::new("primary")).target(TargetConfig::new("backup"));
        route.validate_output = true;
        let system = system(pair.config().route(route));
        let ask = async |schema| {
            let format = json!({"type": "json_schema", "json_schema": {"name": "n", "schema": schema}});
            system.complete(Complete::new("exact").user("Hello").field("response_format", format)).await
        };
        assert_eq!(ask(json!({"properties": {"n": {"type": "integer"}}})).await.unwrap().provider(), "backup");
        assert_eq!(ask(json!({"$ref": "#"})).await.unwrap().provider(), "primary");
        assert_eq!(ask(json!({"$ref": "file:///none.json"})).await.unwrap_err().kind(), ErrorKind::InvalidRequest);
        assert_eq!(system.complete(Complete::new("exact").user("Hello")).await.unwrap().provider(), "primary");
    });
}

#[test]
fn a_reply_that_cannot_be_decoded_is_a_fault() {
    simulate(async {
        let pair = Pair::new();
        pair.primary.set(Behaviour::body(200, r#"{"choices": [{"message": {"content": {"odd": 1}}}]}"#));
        let reply = system(pair.config()).complete(hello()).await.unwrap();
        assert_eq!(verdicts(reply.attempts()), "primary:fault backup:success");
    });
}

#[test]
fn a_provider_in_code_serves_every_protocol_and_has_a_breaker() {
    simulate(async {
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = calls.clone();
        let own = move |request: CustomRequest| {
            counted.fetch_add(1, SeqCst);
            async move {
                match request.turns()[0].text() {
                    "words" => {
                        Ok(CustomReply::stream(futures_util::stream::iter(["a ", "b"].map(|word| Ok(word.into())))))
                    }
                    "tool" => Ok(CustomReply::text("").tool_call("f", "{}").usage(3, 4)),
                    "busy" => Err(CustomError::Throttled(Some(Duration::from_millis(1))).into()),
                    "hang" => std::future::pending().await,
                    "panic" => panic!("on purpose"),
                    _ => Err("broken".into()),
                }
            }
        };
        let backup = FakeProvider::start("backup").unwrap();
        let system = system(Config::new().provider(ProviderConfig::custom("own", own)).provider(backup.config()));
        let ask = async |text: &str| system.complete(Complete::new("chat").user(text)).await.unwrap();
        let words = Complete::from_messages_json(r#"{"model":"chat","messages":[{"role":"user","content":"words"}]}"#);
        assert_eq!(system.stream(words).await.unwrap().finish().await.unwrap().text(), "a b");
        let reply = ask("tool").await;
        assert_eq!((&*reply.tool_calls()[0].name, reply.usage().total_tokens()), ("f", 7));
        assert_eq!(verdicts(ask("panic").await.attempts()), "own:fault backup:success");
        assert_eq!(verdicts(ask("busy").await.attempts()), "own:throttled backup:success");
        tokio::time::sleep(Duration::from_secs(1)).await;
        for _ in 0..20 {
            ask("fail").await;
        }
        assert!(calls.load(SeqCst) < 15);
        assert_eq!(system.status().await.unwrap().providers[0].health, Health::Unavailable);
    });
}

#[test]
fn a_last_resort_answers_only_when_all_others_are_down_and_then_at_once() {
    simulate(async {
        let fake = FakeProvider::start("a").unwrap();
        let system = system(with_cache(Config::new().provider(apology()).provider(fake.config())));
        let ask = async || system.complete(hello().refresh_cache()).await;
        fake.script([Behaviour::error(500, "once"), Behaviour::throttle(Duration::from_secs(3))]);
        assert_eq!(verdicts(ask().await.unwrap().attempts()), "a:fault a:throttled a:success");
        fake.script([Behaviour::error(400, "wrong")]);
        assert_eq!(ask().await.unwrap_err().kind(), ErrorKind::Rejected);

        for trouble in [Behaviour::error(503, "down"), Behaviour::hang()] {
            fake.set(trouble);
            let began = Instant::now();
            assert!(
                join_all((0..6).map(|_| ask())).await.iter().all(|reply| reply.as_ref().unwrap().text() == "Sorry")
            );
            assert!(began.elapsed() < Duration::from_secs(15), "{:?}", began.elapsed());
            let began = Instant::now();
            assert_eq!((ask().await.unwrap().text(), began.elapsed()), ("Sorry", Duration::ZERO));
            assert_eq!(system.complete(hello()).await.unwrap().text(), "Hello from a");
            fake.set(Behaviour::healthy());
            tokio::time::sleep(Duration::from_secs(40)).await;
            for _ in 0..5 {
                assert_eq!(ask().await.unwrap().provider(), "a");
            }
        }
    });
}

#[test]
fn events_say_whose_they_are_and_metrics_are_data() {
    simulate(async {
        let pair = Pair::new();
        pair.primary.set(Behaviour::throttle(Duration::from_secs(1)));
        let system = system(pair.config());
        let events = system.router().send(Subscribe).await.unwrap();
        let reply = system.complete(hello().request_id("order-17").tag("tenant", "acme")).await.unwrap();
        assert!(system.complete(hello()).await.unwrap().request().id.starts_with("req_"));
        let metrics = system.router().send(GetMetricFamilies).await.unwrap();
        assert_eq!(metrics.families[0].samples.iter().map(|sample| sample.value).sum::<f64>(), 2.0);
        system.shutdown().await;
        let own: Vec<Event> =
            events.filter(|event| std::future::ready(event.request() == Some(reply.request()))).collect().await;
        assert_eq!(own.len(), 4, "{own:?}");
        let expected = json!({"id": "order-17", "route": "chat", "tags": {"tenant": "acme"}});
        assert_eq!(serde_json::to_value(&own[3]).unwrap()["request_finished"]["request"], expected);
    });
}

#[test]
fn the_fake_embeds_crashes_and_restarts_in_a_simulation() {
    simulate(async {
        let pair = Pair::new();
        let system = system(pair.config());
        let vectors = system.embed(Embed::new("chat", ["a", "b", "a"])).await.unwrap().vectors().unwrap();
        assert!(vectors[0] == vectors[2] && vectors[0] != vectors[1]);
        pair.primary.crash();
        assert_eq!(system.complete(hello()).await.unwrap().provider(), "backup");
        pair.primary.restart().unwrap();
        assert_eq!(system.complete(hello()).await.unwrap().provider(), "primary");
    });
}

#[test]
fn the_service_has_the_gateways_routes_and_a_dropped_body_cancels_its_call() {
    simulate(async {
        let pair = Pair::new();
        let mut config = pair.config();
        config.server.max_body = 100;
        let system = system(config);
        let service = system.service();
        let mut events = system.router().send(Subscribe).await.unwrap();
        let post = |path: &str, body: &str| {
            let request =
                http::Request::post(format!("https://any.example{path}")).header("x-understudy-tags", "a=b, c = d");
            service.send(request.body(body.to_owned()).unwrap())
        };
        let response = post("/v1/messages", r#"{"model":"chat","messages":[]}"#).await;
        assert_eq!(
            (response.status().as_u16(), &response.headers()["x-understudy-provider"]),
            (200, &"primary".parse().unwrap())
        );
        assert_eq!(events.next().await.unwrap().request().unwrap().tags["c"], "d");
        assert_eq!(post("/v1/messages", &" ".repeat(101)).await.status(), 413);
        assert_eq!(post("/admin/reload", "").await.status(), 404);

        pair.primary.set(Behaviour::healthy().hang_after(1));
        let mut body = post("/v1/chat/completions", r#"{"model":"chat","stream":true}"#).await.into_body();
        assert!(body.next().await.unwrap().unwrap().starts_with(b"data: "));
        drop(body);
        eventually("the call is cancelled", async || pair.primary.requests()[1].is_cancelled()).await;
        system.shutdown().await;
        assert_eq!(post("/v1/messages", r#"{"model":"chat"}"#).await.status(), 503);
    });
}

#[test]
fn a_last_resort_answers_before_the_deadline_and_keeps_no_conversation() {
    simulate(async {
        let fake = FakeProvider::start("a").unwrap();
        let broken = ProviderConfig::custom("broken", async |_: CustomRequest| Err("down".into())).last_resort();
        let system = system(Config::new().provider(fake.config()).provider(broken).provider(apology()));
        fake.script([Behaviour::hang()]);
        let request = Complete::from_responses_json(r#"{"model":"chat","input":"Hello"}"#);
        let reply = system.complete(request.deadline(Duration::from_secs(5))).await.unwrap();
        assert_eq!(reply.text(), "Sorry");

        let id = &serde_json::from_slice::<serde_json::Value>(reply.bytes()).unwrap()["id"];
        let next = json!({"model": "chat", "input": "And?", "previous_response_id": id});
        assert_eq!(system.complete(Complete::from_responses_json(next.to_string())).await.unwrap().provider(), "a");
    });
}

#[test]
fn a_stream_that_is_continued_keeps_the_thinking_of_the_model_that_finished_it() {
    simulate(async {
        let pair = Pair::new();
        pair.primary.set(Behaviour::healthy().reasoning("first").cut_after(2));
        pair.backup.set(Behaviour::healthy().reasoning("second"));
        let claude = || pair.backup.config_for(Protocol::Anthropic);
        let both = system(Config::new().provider(pair.primary.config()).provider(claude()));
        let reply = both.stream(hello()).await.unwrap().finish().await.unwrap();
        assert_eq!(reply.reasoning(), "firstsecond");

        system(Config::new().provider(claude())).complete(hello().reply(&reply).user("And?")).await.unwrap();
        let content = &pair.backup.requests()[1].json()["messages"][1]["content"];
        assert_eq!(content[0], json!({"type": "thinking", "thinking": "second", "signature": Behaviour::SIGNATURE}));
        assert_eq!(content[1]["type"], "text");
    });
}

#[test]
fn a_checked_stream_has_a_usage_chunk_only_if_it_was_asked_for() {
    simulate(async {
        let pair = Pair::new();
        let system = system(pair.config());
        for include_usage in [false, true] {
            let request = hello().field("stream_options", json!({"include_usage": include_usage})).accept(|_| true);
            let events = system.stream(request).await.unwrap().into_sse().collect::<Vec<_>>().await.concat();
            assert_eq!(String::from_utf8(events).unwrap().contains(r#""choices":[]"#), include_usage);
        }
    });
}
