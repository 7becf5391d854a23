//! Messages, replies and streams, under every runtime.

use std::io::Write;

use serde_json::json;
use understudy::{ErrorKind, FinishReason, GetStatus, Shutdown, testing::Behaviour};

use super::*;

#[actix_rt::test]
async fn a_built_request_reaches_the_provider_and_a_tool_call_comes_back() {
    let pair = Pair::new();
    let router = pair.router();
    pair.primary.script([Behaviour::tool_call("now", r#"{"zone":"UTC"}"#).usage(7, 3)]);
    let request = Complete::new("chat")
        .system("Be brief.")
        .user("What is this?")
        .image("image/png", b"png")
        .assistant("A clock.")
        .user("And the time?")
        .tool("now", "The time", json!({"type": "object"}))
        .temperature(0.5)
        .max_tokens(9)
        .field("seed", 1);
    let reply = router.send(request).await.unwrap().unwrap();
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}});
    let expected = json!({
        "model": "big", "temperature": 0.5, "max_tokens": 9, "seed": 1,
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "What is this?"}, image]},
            {"role": "assistant", "content": "A clock."},
            {"role": "user", "content": "And the time?"},
        ],
        "tools": [{"type": "function", "function": {"name": "now", "description": "The time", "parameters": {"type": "object"}}}],
    });
    assert_eq!(pair.primary.requests()[0].json(), expected);
    let call = &reply.tool_calls()[0];
    assert_eq!((&*call.name, &*call.arguments, reply.usage().total_tokens()), ("now", r#"{"zone":"UTC"}"#, 10));
    assert_eq!((reply.finish_reason(), reply.model()), (Some(&FinishReason::ToolCalls), "big"));

    router.send(hello().reply(&reply).tool_result(&call.id, "noon")).await.unwrap().unwrap();
    let turns = &pair.primary.requests()[1].json()["messages"];
    assert_eq!((&turns[1]["tool_calls"][0]["id"], &turns[2]["content"]), (&turns[2]["tool_call_id"], &json!("noon")));
}

#[actix_rt::test]
async fn only_the_model_and_the_key_change_on_the_way_in_and_nothing_on_the_way_out() {
    let pair = Pair::new();
    let body = r#"{ "n":1.50, "model" : "chat", "x":{"model":"chat"} }"#;
    let answer = "{\"z\":1e99,\n\"choices\":[{\"message\":{}}]}";
    pair.primary.set(Behaviour::error(500, "down"));
    pair.backup.set(Behaviour::body(200, answer));
    let reply = pair.router().send(Complete::from_json(body)).await.unwrap().unwrap();
    let first = &pair.primary.requests()[0];
    let second = &pair.backup.requests()[0];
    assert_eq!((&second.body, reply.bytes()), (&body.replacen("chat", "small", 1).into(), &answer.into()));
    assert_eq!(
        (first.header("authorization"), second.header("authorization")),
        (Some(&*format!("Bearer {KEY}")), None)
    );
}

#[actix_rt::test]
async fn a_stream_that_fails_before_content_is_replaced_unseen() {
    let pair = Pair::new();
    let role = "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";
    for failing in [
        Behaviour::healthy().cut_after(0),
        Behaviour::events([role]),
        Behaviour::events([role, "data: {\"error\":{\"message\":\"overloaded\"}}\n\n", "data: [DONE]\n\n"]),
        Behaviour::events([role, "data: {not json\n\n"]),
        Behaviour::events(["event: error\ndata: boom\n\n"]),
        Behaviour::body(200, "<html>").header("content-type", "text/html"),
    ] {
        pair.primary.set(failing);
        let (text, reply) = stream(&pair.router(), hello()).await;
        assert_eq!(
            (&*text, verdicts(reply.unwrap().attempts())),
            ("Hello from backup", "primary:fault backup:success".into())
        );
    }
}

#[actix_rt::test]
async fn a_stream_may_come_in_any_shape() {
    let pair = Pair::new();
    let event = "data:{\"choices\":[{\"delta\":{\"content\":\"né 🦀\"},\"finish_reason\":\"stop\"}]}";
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    write!(gzip, "{event}\n\n").unwrap();
    for shape in [
        Behaviour::events([format!("{event}\r\n\r\n")]).byte_by_byte(),
        Behaviour::events([event]),
        Behaviour::events([gzip.finish().unwrap()]).header("content-encoding", "gzip"),
        Behaviour::body(200, r#"{"choices":[{"message":{"content":"né 🦀"},"finish_reason":"stop"}]}"#),
    ] {
        pair.primary.set(shape);
        let (text, reply) = stream(&pair.router(), hello()).await;
        assert_eq!((&*text, reply.unwrap().finish_reason()), ("né 🦀", Some(&FinishReason::Stop)));
    }
}

#[actix_rt::test]
async fn a_provider_that_refuses_stream_options_is_not_sent_them_again() {
    let pair = Pair::new();
    let router = pair.router();
    pair.primary.respond_with(|request| match request.json()["stream_options"].is_null() {
        true => Behaviour::healthy(),
        false => Behaviour::error(422, "stream_options: extra inputs are not permitted"),
    });
    for _ in 0..2 {
        assert_eq!(stream(&router, hello()).await.0, "Hello from primary");
    }
    assert_eq!(pair.primary.requests().len(), 3);
}

#[actix_rt::test]
async fn dropping_the_future_or_the_stream_closes_the_upstream_call() {
    let pair = Pair::new();
    let router = pair.router();
    pair.primary.script([Behaviour::hang(), Behaviour::healthy().hang_after(1)]);
    let asking = router.send(hello());
    eventually("the call arrives", async || pair.primary.requests().len() == 1).await;
    drop(asking);
    drop(router.send(hello().stream()).await.unwrap().unwrap());
    eventually("both calls close", async || pair.primary.requests().iter().all(|call| call.is_cancelled())).await;
    let status = router.send(GetStatus).await.unwrap();
    assert_eq!((status.providers[0].in_flight, status.providers[0].consecutive_failures), (0, 0));
    assert!(pair.backup.requests().is_empty());
}

#[actix_rt::test]
async fn an_echoed_key_is_in_no_reply_error_or_status() {
    let pair = Pair::new();
    let router = pair.router();
    let echo = format!("you sent {KEY}");
    pair.primary.script([Behaviour::answer(&echo), Behaviour::answer(&echo), Behaviour::error(400, &echo)]);
    assert_eq!(ask(&router).await.text(), "you sent [redacted]");
    assert_eq!(stream(&router, hello()).await.0, "you sent [redacted]");
    let error = router.send(hello().providers(["primary"])).await.unwrap().unwrap_err();
    let shown = format!("{error} {:?} {:?} {:?}", error.provider_body(), router.send(GetStatus).await, pair.config());
    assert!(error.kind() == ErrorKind::Rejected && shown.contains("you sent") && !shown.contains(KEY), "{shown}");
}

#[actix_rt::test]
async fn bad_requests_are_named_and_go_nowhere() {
    let pair = Pair::new();
    let router = pair.router();
    let deep = format!(r#"{{"model":"chat","messages":{}"#, "[".repeat(1_000_000));
    for (request, kind, cause) in [
        (Complete::from_json("[]"), ErrorKind::InvalidRequest, "begin with `{`"),
        (Complete::from_json(deep), ErrorKind::InvalidRequest, "250000 objects and arrays"),
        (Complete::from_json(&b"{\"model\":\"\xff\"}"[..]), ErrorKind::InvalidRequest, "UTF-8"),
        (Complete::from_json(r#"{"model":7}"#), ErrorKind::InvalidRequest, "`model`"),
        (hello().field("stream", "yes"), ErrorKind::InvalidRequest, "`stream`"),
        (hello().header("cookie", "a"), ErrorKind::InvalidRequest, "cookie"),
        (Complete::new("chta"), ErrorKind::UnknownModel, "the routes are `chat`"),
    ] {
        let error = router.send(request).await.unwrap().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
    }
    assert!(pair.primary.received().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plain_tokio_program_can_start_use_and_stop_it() {
    let pair = Pair::new();
    let router = pair.router();
    pair.primary.crash();
    let elsewhere = router.clone();
    assert_eq!(tokio::spawn(async move { stream(&elsewhere, hello()).await.0 }).await.unwrap(), "Hello from backup");
    router.send(Shutdown).await.unwrap();
    assert!(!router.connected());
}

#[actix_rt::test]
async fn routers_on_several_threads_share_one_limit() {
    let pair = Pair::new();
    let mut config = pair.config();
    config.providers[0].rpm = Some(7);
    let system = Understudy::start(config).unwrap();
    let workers = (0..3).map(|_| {
        let system = system.clone();
        tokio::task::spawn_blocking(move || {
            actix_rt::System::new().block_on(async {
                let router = system.worker_router();
                futures_util::future::join_all((0..10).map(|_| ask(&router))).await.len()
            })
        })
    });
    futures_util::future::try_join_all(workers).await.unwrap();
    assert_eq!([pair.primary.requests().len(), pair.backup.requests().len()], [7, 23]);
}

#[actix_rt::test]
async fn a_very_large_request_is_not_parsed_in_the_routers_handler() {
    let pair = Pair::new();
    let router = pair.router();
    let large = router.send(Complete::new("chat").user("word ".repeat(1 << 20)));
    // Messages are handled in order, so a request that its handler had accepted would be running by now.
    assert_eq!(router.send(understudy::GetStatus).await.unwrap().running, 0);
    assert_eq!(large.await.unwrap().unwrap().provider(), "primary");
}
