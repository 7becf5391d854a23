//! Embeddings, Responses and token counts.

use serde_json::json;
use understudy::{Embed, ErrorKind, StoredResponse, config::Protocol, testing::Behaviour};

use super::{
    gateway::{http, serve},
    *,
};

#[actix_rt::test]
async fn embeddings_fail_over_only_to_the_same_model_and_are_probed_as_embeddings() {
    let pair = Pair::new();
    pair.primary.set(Behaviour::error(401, "bad key"));
    pair.backup.set(Behaviour::body(
        200,
        r#"{"data":[{"index":1,"embedding":[2]},{"index":0,"embedding":[1]}],"usage":{"prompt_tokens":2}}"#,
    ));
    let mut config = pair.config();
    config.retry.max_attempts = 1;
    let router = start(config.clone());
    for _ in 0..2 {
        assert_eq!(
            router.send(Embed::new("chat", ["a", "b"])).await.unwrap().unwrap_err().kind(),
            ErrorKind::Unavailable
        );
    }
    assert!(pair.backup.received().is_empty());
    eventually("a probe comes", async || {
        pair.primary.received().iter().any(|call| call.is_probe() && call.path == "/v1/embeddings")
    })
    .await;

    config.providers[1].same_as.insert("small".into(), "big".into());
    let embeddings = start(config).send(Embed::new("chat", ["a", "b"])).await.unwrap().unwrap();
    assert_eq!(
        (embeddings.vectors().unwrap(), embeddings.reply().usage().total_tokens()),
        (vec![vec![1.0], vec![2.0]], 2)
    );
}

/// A provider that holds the one response `resp_NAME`.
fn keep_responses(fake: &FakeProvider, name: &'static str) {
    fake.respond_with(move |request| {
        let item = json!({"type": "message", "content": [{"type": "output_text", "text": name}]});
        let response = json!({"id": format!("resp_{name}"), "status": "completed", "output": [item], "usage": {"input_tokens": 3, "output_tokens": 1}});
        let events = [
            json!({"type": "response.created", "response": {"id": response["id"], "output": []}}),
            json!({"type": "response.output_text.delta", "delta": &name[..2], "sequence_number": 9}),
            json!({"type": "response.output_text.delta", "delta": &name[2..], "sequence_number": 10}),
            json!({"type": "response.completed", "response": response}),
        ];
        match request.path.strip_prefix("/v1/responses").unwrap_or("/") {
            "" if request.json()["stream"] == true => Behaviour::events(events.map(|event| format!("event: {}\ndata: {event}\n\n", event["type"]))),
            rest if rest.is_empty() || rest.contains(name) => Behaviour::body(200, response.to_string()),
            _ => Behaviour::error(404, "not found"),
        }
    });
}

fn respond() -> Complete {
    Complete::from_responses_json(r#"{"model":"chat","input":"Hi"}"#)
}

#[actix_rt::test]
async fn a_follow_up_goes_to_the_holder_of_its_state_even_after_a_restart() {
    let pair = Pair::new();
    keep_responses(&pair.primary, "primary");
    keep_responses(&pair.backup, "backup");
    let router = pair.router();
    pair.primary
        .script([Behaviour::events(["event: error\ndata: {\"type\":\"error\",\"code\":\"server_error\"}\n\n"])]);
    let (text, reply) = stream(&router, respond()).await;
    assert_eq!((&*text, reply.unwrap().usage().total_tokens()), ("backup", 4));

    for (router, look_ups) in [(router, 0), (pair.router(), 1)] {
        let reply = router.send(respond().field("previous_response_id", "resp_backup")).await.unwrap().unwrap();
        assert_eq!((reply.text(), reply.attempts().len()), ("backup", 1));
        assert_eq!(pair.backup.requests().iter().filter(|call| call.method == "GET").count(), look_ups);
    }
    let router = pair.router();
    let error = async |id| router.send(respond().field("previous_response_id", id)).await.unwrap().unwrap_err();
    assert_eq!([error("resp_nobody").await.http_status(), error("../models").await.http_status()], [404, 400]);
    pair.backup.crash();
    assert!(error("resp_backup").await.to_string().contains("backup could not be asked"));
    assert_eq!(pair.primary.requests().iter().filter(|call| call.method == "POST").count(), 1);
}

#[actix_rt::test]
async fn stored_responses_are_read_cancelled_and_deleted_at_their_holder() {
    let pair = Pair::new();
    keep_responses(&pair.primary, "primary");
    keep_responses(&pair.backup, "backup");
    let gateway = serve(pair.config()).await;
    assert_eq!(
        http(gateway.address(), "/v1/responses/resp_backup?include=x", &[], "").await.json()["id"],
        "resp_backup"
    );
    assert_eq!(http(gateway.address(), "/v1/responses/resp_backup/cancel", &[], "{}").await.status, 200);
    gateway.system().router().send(StoredResponse::delete("resp_backup")).await.unwrap().unwrap();
    let calls: Vec<_> =
        pair.backup.requests().iter().map(|call| format!("{} {}", call.method, &call.path[25..])).collect();
    assert_eq!(calls, ["GET ", "GET ?include=x", "POST /cancel", "DELETE "]);
}

#[actix_rt::test]
async fn a_file_is_looked_for_but_a_tools_argument_is_not() {
    let pair = Pair::new();
    pair.backup.respond_with(|call| {
        if call.method == "GET" { Behaviour::body(200, r#"{"id":"file-1"}"#) } else { Behaviour::healthy() }
    });
    let router = pair.router();
    for (part, holder) in
        [(json!({"input": {"file_id": "file-1"}}), "primary"), (json!({"file": {"file_id": "file-1"}}), "backup")]
    {
        let reply = router.send(hello().message(json!({"role": "user", "content": [part]}))).await.unwrap().unwrap();
        assert_eq!((reply.provider(), reply.attempts().len()), (holder, 1));
    }
}

#[actix_rt::test]
async fn tokens_are_counted_by_anthropic_or_else_estimated_and_labelled() {
    let pair = Pair::new();
    let mut config = pair.config();
    config.providers[1].protocol = Some(Protocol::Anthropic);
    pair.backup.script([Behaviour::body(200, r#"{"input_tokens":1234}"#), Behaviour::error(500, "down")]);
    let at = serve(config).await.address();
    for expected in [(1234, "false"), (15, "true")] {
        let response = http(at, "/v1/messages/count_tokens", &[], gateway::PLAIN).await;
        assert_eq!(
            (response.json()["input_tokens"].as_u64().unwrap(), response.header("x-understudy-estimated")),
            expected
        );
    }
    assert_eq!(
        (&*pair.backup.requests()[0].path, &pair.backup.requests()[0].json()["model"]),
        ("/v1/messages/count_tokens", &json!("small"))
    );
}
