//! State goes back to its issuer and to nobody else, whatever protocol the caller speaks.

use super::*;

const SECRET: &str = "c2lnbmF0dXJl";

/// A reply with reasoning state and a tool call.
fn reply_with_state(api: Api) -> Value {
    match api {
        Api::Messages => json!({"id": "msg_1", "type": "message", "stop_reason": "tool_use", "content": [
            {"type": "thinking", "thinking": "hm", "signature": SECRET},
            {"type": "tool_use", "id": "c", "name": "f", "input": {}},
        ]}),
        Api::Responses => json!({"id": "resp_1", "object": "response", "status": "completed", "output": [
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SECRET},
            {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "f", "arguments": "{}"},
        ]}),
        _ => {
            json!({"id": "chat_1", "choices": [{"finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": [
                {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"},
                    "extra_content": {"google": {"thought_signature": SECRET}}},
            ]}}]})
        }
    }
}

/// The first request of a conversation or, given the reply to that, the second.
fn request(api: Api, reply: Option<&Value>) -> Request {
    let mut turns = vec![json!({"role": "user", "content": "hi"})];
    match (api, reply) {
        (_, None) => {}
        (Api::Messages, Some(reply)) => {
            let id = &reply["content"].as_array().unwrap().last().unwrap()["id"];
            turns.push(json!({"role": "assistant", "content": reply["content"]}));
            turns
                .push(json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": "1"}]}));
        }
        (Api::Responses, Some(reply)) => {
            let items = reply["output"].as_array().unwrap();
            turns.extend_from_slice(items);
            turns.push(
                json!({"type": "function_call_output", "call_id": items.last().unwrap()["call_id"], "output": "1"}),
            );
        }
        (_, Some(reply)) => {
            let message = &reply["choices"][0]["message"];
            turns.push(message.clone());
            turns.push(json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "1"}));
        }
    }
    let field = if api == Api::Responses { "input" } else { "messages" };
    Request::parse(api, json!({"model": "m", "store": false, field: turns}).to_string().into()).unwrap()
}

#[test]
fn a_backups_state_reaches_that_backup_alone() {
    for (caller, api) in APIS.into_iter().flat_map(|caller| APIS.map(|api| (caller, api))) {
        let issuer = provider("issuer", api);
        let backup = Recipient { is_stand_in: true, owns_unsealed: false, ..recipient(&issuer, api, "m") };
        let first = request(caller, None);
        let filter =
            Outgoing::new(&first, &backup).unwrap().take_answer_filter(&first, &backup, AnswerOptions::default);
        let reply = filter.unwrap().reply(reply_with_state(api).to_string().into()).unwrap();
        let second = request(caller, Some(&serde_json::from_slice(&reply).unwrap()));
        let sent_to = |to: &Recipient| String::from_utf8(Outgoing::new(&second, to).unwrap().pieces.concat()).unwrap();

        let sent = sent_to(&backup);
        assert!(sent.contains(&format!("\"{SECRET}\"")) && !sent.contains("understudy"), "{caller:?} {api:?}: {sent}");
        for other_api in APIS {
            let other = provider("other", other_api);
            let sent = sent_to(&recipient(&other, other_api, "m"));
            assert!(!sent.contains(SECRET) && !sent.contains("understudy"), "{caller:?} {api:?} {other_api:?}: {sent}");
        }
    }
}

#[test]
fn the_first_providers_state_passes_untouched_and_reaches_no_other() {
    for api in APIS {
        let second = request(api, Some(&reply_with_state(api)));
        let first = provider("first", api);
        let sent = Outgoing::new(&second, &recipient(&first, api, "m")).unwrap().pieces.concat();
        assert_eq!(sent, *second.object.bytes());
        for other_api in APIS {
            let other = provider("second account", other_api);
            let backup = Recipient { is_stand_in: true, owns_unsealed: false, ..recipient(&other, other_api, "m") };
            let sent = String::from_utf8(Outgoing::new(&second, &backup).unwrap().pieces.concat()).unwrap();
            assert!(!sent.contains(SECRET) && !sent.contains("fc_1"), "{api:?} {other_api:?}: {sent}");
        }
    }
}
