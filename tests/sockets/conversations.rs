//! Stored conversations, when the provider that holds them is down.

use serde_json::{Value, json};
use understudy::{StoredResponse, config::Protocol, testing::Behaviour};

use super::*;

/// A primary that speaks Responses, and a backup that speaks Messages.
pub fn two_vendors(pair: &Pair) -> Config {
    let mut config = pair.config();
    config.providers[1].protocol = Some(Protocol::Anthropic);
    config.retry.max_attempts = 1;
    config
}

fn request(mut fields: Value) -> Complete {
    fields["model"] = json!("chat");
    Complete::from_responses_json(fields.to_string())
}

/// Has the primary answer a first turn, takes it down, and returns the response's id.
pub async fn begin(pair: &Pair, router: &Addr<Router>, store: bool) -> String {
    let response = json!({"id": "resp_1", "object": "response", "status": "completed", "output": [
        {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "Oban"}]},
    ]});
    pair.primary.script([Behaviour::body(200, response.to_string())]);
    router.send(request(json!({"input": "Name a port", "store": store})).credential("ada")).await.unwrap().unwrap();
    pair.primary.set(Behaviour::error(503, "down"));
    "resp_1".into()
}

pub fn follow_up(id: &str) -> Complete {
    request(json!({"previous_response_id": id, "input": "Another"})).credential("ada")
}

/// The texts that the backup was last sent.
pub fn sent_to_backup(pair: &Pair) -> Vec<Value> {
    let sent = pair.backup.requests().pop().unwrap().json();
    sent["messages"].as_array().unwrap().iter().map(|turn| turn["content"][0]["text"].clone()).collect()
}

#[actix_rt::test]
async fn any_provider_can_carry_on_by_previous_response_or_by_item_reference() {
    let pair = Pair::new();
    let router = start(two_vendors(&pair));
    let id = begin(&pair, &router, true).await;

    let reply = router.send(follow_up(&id)).await.unwrap().unwrap();
    assert_eq!(sent_to_backup(&pair), ["Name a port", "Oban", "Another"]);

    let translated: Value = serde_json::from_slice(reply.bytes()).unwrap();
    stream(&router, follow_up(translated["id"].as_str().unwrap())).await.1.unwrap();
    assert_eq!(sent_to_backup(&pair), ["Name a port", "Oban", "Another", "Hello from backup", "Another"]);

    let user = |text| json!({"role": "user", "content": text});
    let input = json!([user("a"), {"type": "item_reference", "id": "msg_1"}, user("b")]);
    router.send(request(json!({"input": input})).credential("ada")).await.unwrap().unwrap();
    assert_eq!(sent_to_backup(&pair), ["a", "Oban", "b"]);
}

#[actix_rt::test]
async fn there_is_no_copy_for_another_credential_or_when_none_is_wanted() {
    for case in ["another credential", "store off", "setting off", "deleted"] {
        let pair = Pair::new();
        let mut config = two_vendors(&pair);
        config.conversations.keep = case != "setting off";
        let router = start(config);
        let id = begin(&pair, &router, case != "store off").await;
        if case == "deleted" {
            let _ = router.send(StoredResponse::delete(&id).credential("ada")).await.unwrap();
        }
        let credential = if case == "another credential" { "eve" } else { "ada" };
        let error = router.send(follow_up(&id).credential(credential)).await.unwrap().unwrap_err();
        assert!(error.to_string().contains("no copy"), "{case}: {error}");
        assert!(pair.backup.requests().is_empty(), "{case}");
    }
}

#[actix_rt::test]
async fn any_provider_can_compact_a_conversation_and_read_the_summary() {
    let pair = Pair::new();
    pair.primary.set(Behaviour::error(503, "down"));
    pair.backup.script([Behaviour::answer("They want ports.")]);
    let router = start(two_vendors(&pair));
    let reply = router.send(request(json!({"input": "Name a port"})).compact()).await.unwrap().unwrap();
    let compacted: Value = serde_json::from_slice(reply.bytes()).unwrap();
    assert_eq!(compacted["object"], "response.compaction");

    router.send(request(json!({"input": compacted["output"]}))).await.unwrap().unwrap();
    assert!(sent_to_backup(&pair)[0].as_str().unwrap().contains("They want ports."));
}
