use std::time::SystemTime;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::{
    config::{Config, ProviderConfig, Settings},
    types::{FinishReason, ToolCall, Usage},
    wire::{Outgoing, Redactor, Request, StreamReader},
};

/// The body that the other protocol's provider gets, and what was left out; or what it cannot take.
fn translated(from: Api, model: &str, body: &str) -> Result<(String, Vec<String>), String> {
    let protocol = if from == Api::Chat { crate::types::Protocol::Anthropic } else { crate::types::Protocol::OpenAi };
    let provider = ProviderConfig::new("p", "http://127.0.0.1:1").with(|provider| provider.protocol = Some(protocol));
    let settings = Settings::new(Config::new().provider(provider)).unwrap();
    let request = Request::parse(from, body.to_owned().into()).unwrap();
    let outgoing = Outgoing::new(&request, &settings.endpoints[0], model, true).map_err(|failure| failure.message())?;
    Ok((String::from_utf8(outgoing.pieces.concat()).unwrap(), outgoing.left_out))
}

fn tree(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[test]
fn a_whole_conversation_goes_from_chat_to_messages() {
    let call = |id| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": ""}});
    let request = json!({
        "model": "chat", "max_completion_tokens": 50, "stop": "x", "seed": 1, "temperature": 1.5, "n": 1,
        "reasoning_effort": "minimal", "parallel_tool_calls": false, "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}},
        "tools": [{"type": "function", "function": {"name": "f", "description": "d"}}],
        "messages": [
            {"role": "system", "content": "one"},
            {"role": "user", "content": [
                {"type": "text", "text": "look", "cache_control": {"type": "ephemeral"}},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA", "detail": "low"}},
                {"type": "image_url", "image_url": {"url": "https://x.test/a.png"}},
                {"type": "file", "file": {"file_data": "data:application/pdf;base64,BB"}},
            ]},
            {"role": "developer", "content": [{"type": "text", "text": "two"}]},
            {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call("a"), call("b")]},
            {"role": "tool", "tool_call_id": "a", "content": "1"},
            {"role": "tool", "tool_call_id": "b", "content": ""},
            {"role": "user", "content": "go on"},
        ],
    });
    let (text, uses) = (
        |text| json!({"type": "text", "text": text}),
        |id| json!({"type": "tool_use", "id": id, "name": "f", "input": {}}),
    );
    let expected = json!({
        "model": "claude-haiku-5-5", "max_tokens": 50, "stop_sequences": ["x"], "system": [text("one"), text("two")],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": true},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "object"}}},
        "tools": [{"name": "f", "description": "d", "input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": [
                {"type": "text", "text": "look", "cache_control": {"type": "ephemeral"}},
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}},
                {"type": "image", "source": {"type": "url", "url": "https://x.test/a.png"}},
                {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "BB"}},
            ]},
            {"role": "assistant", "content": [uses("a"), uses("b")]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": [text("1")]},
                {"type": "tool_result", "tool_use_id": "b"},
                text("go on"),
            ]},
        ],
    });
    let (body, left_out) = translated(Api::Chat, "claude-haiku-5-5", &request.to_string()).unwrap();
    assert_eq!(tree(&body), expected);
    assert_eq!(left_out, ["messages[].reasoning_content", "seed", "temperature"]);
    assert_eq!(
        tree(&translated(Api::Chat, "claude-opus-4-20250514", &request.to_string()).unwrap().0)["temperature"],
        1
    );
}

#[test]
fn a_whole_conversation_goes_from_messages_to_chat() {
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}});
    let request = json!({
        "model": "chat", "max_tokens": 50, "stream": true, "top_k": 3, "stop_sequences": ["x"], "metadata": {"user_id": "u"},
        "system": [{"type": "text", "text": "one", "cache_control": {"type": "ephemeral"}}, {"type": "text", "text": "two"}],
        "thinking": {"type": "enabled", "budget_tokens": 8000}, "tool_choice": {"type": "any", "disable_parallel_tool_use": true},
        "output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "BB"}}]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "hm", "signature": "s"},
                {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "is_error": true, "content": [{"type": "text", "text": "no"}, image]},
                {"type": "text", "text": "why?"},
            ]},
        ],
    });
    let expected = json!({
        "model": "m", "max_tokens": 50, "stream": true, "stream_options": {"include_usage": true}, "stop": ["x"],
        "reasoning_effort": "medium", "tool_choice": "required", "parallel_tool_calls": false,
        "response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": {"type": "object"}, "strict": true}},
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
        "messages": [
            {"role": "system", "content": "one\n\ntwo"},
            {"role": "user", "content": [{"type": "file", "file": {"filename": "document.pdf", "file_data": "data:application/pdf;base64,BB"}}]},
            {"role": "assistant", "content": null, "tool_calls": [{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{\"x\":1}"}}]},
            {"role": "tool", "tool_call_id": "a", "content": "The tool failed.\n\nno"},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}, {"type": "text", "text": "why?"}]},
        ],
    });
    let (body, left_out) = translated(Api::Messages, "m", &request.to_string()).unwrap();
    assert_eq!(tree(&body), expected);
    assert_eq!(left_out, ["cache_control", "messages[].thinking", "metadata", "top_k"]);
}

#[test]
fn schemas_and_arguments_keep_their_order_and_their_digits() {
    let exact = r#"{"z":1.50,"a":123456789012345678901234567890}"#;
    let call = json!({"id": "a", "function": {"name": "f", "arguments": exact}});
    let request = format!(
        r#"{{"model":"m","tools":[{{"function":{{"name":"f","parameters":{exact}}}}}],
            "messages":[{{"role":"assistant","tool_calls":[{call}]}},{{"role":"user","content":"x"}}]}}"#
    );
    let there = translated(Api::Chat, "m", &request).unwrap().0;
    let back = translated(Api::Messages, "m", &there).unwrap().0;
    assert_eq!((there.matches(exact).count(), back.matches(exact).count()), (2, 1));
    assert_eq!(tree(&back)["messages"][0]["tool_calls"][0]["function"]["arguments"], exact);
}

#[test]
fn what_would_lose_its_meaning_is_refused_by_name() {
    let part = |part: Value| json!({"messages": [{"role": "user", "content": [part]}]});
    for (from, mut request, named) in [
        (Api::Chat, json!({"n": 2}), "`n` above 1"),
        (Api::Chat, json!({"response_format": {"type": "json_object"}}), "JSON mode"),
        (Api::Chat, json!({"stop": ["\n"]}), "white space"),
        (
            Api::Chat,
            json!({"messages": [{"role": "assistant", "content": "a"}, {"role": "system", "content": "b"}]}),
            "ends in",
        ),
        (Api::Chat, json!({"logprobs": true}), "logprobs"),
        (Api::Chat, json!({"temperature": "a secret"}), "this shape"),
        (Api::Chat, json!({"modalities": ["text", "audio"]}), "modalities"),
        (Api::Chat, json!({"tools": [{"type": "web_search"}]}), "not a function"),
        (Api::Chat, part(json!({"type": "input_audio", "input_audio": {}})), "audio"),
        (Api::Chat, part(json!({"type": "file", "file": {"file_id": "f"}})), "a file id"),
        (Api::Chat, json!({"messages": [Value::from_iter((0..257).map(|n| (n.to_string(), 0)))]}), "so large"),
        (Api::Chat, json!({"messages": "a secret"}), "where a list belongs"),
        (Api::Messages, json!({"tools": [{"type": "web_search_20250305", "name": "w"}]}), "Anthropic hosts"),
        (Api::Messages, json!({"mcp_servers": [{}]}), "mcp_servers"),
        (Api::Messages, json!({"messages": [{"role": "assistant", "content": "{"}]}), "prefilled"),
        (Api::Messages, part(json!({"type": "image", "source": {"type": "file", "file_id": "f"}})), "a file id"),
        (Api::Messages, part(json!({"type": "document", "citations": {"enabled": true}})), "citations"),
    ] {
        request["model"] = json!("m");
        let refusal = translated(from, "m", &request.to_string()).unwrap_err();
        assert!(refusal.contains(named) && !refusal.contains("secret"), "{refusal}");
    }
}

#[test]
fn parallel_calls_without_ids_stay_apart() {
    let call = |name| json!({"index": 0, "id": "", "function": {"name": name, "arguments": "{}"}});
    let body = json!({"id": "r", "choices": [{"message": {"tool_calls": [call("f"), call("g")]}}]}).to_string();
    let message: Value = serde_json::from_slice(&reply(body.as_bytes(), Api::Chat, Api::Messages, 0).unwrap()).unwrap();
    assert_eq!([&message["content"][0]["id"], &message["content"][1]["id"]], ["r_0", "r_1"]);
}

#[test]
fn a_choice_of_tools_goes_only_with_tools() {
    let request = r#"{"model":"m","tools":[],"tool_choice":{"type":"auto"}}"#;
    assert_eq!(translated(Api::Messages, "m", request).unwrap().0, r#"{"model":"m"}"#);
}

#[test]
fn half_of_a_surrogate_pair_costs_one_character() {
    let event = |text| format!("data: {{\"choices\":[{{\"delta\":{{\"content\":\"{text}\"}}}}]}}\n\n");
    let (run, mut answer) = ([r"a\ud83d", "b", r"\ude00c\ud83d\n\ud83d\ude00"].map(event).concat(), Answer::default());
    Decoder::new(Api::Chat).decode_run(run.as_bytes(), &mut answer).unwrap();
    assert_eq!(answer.text, "a\u{fffd}b\u{fffd}c\u{fffd}\n😀");
}

#[test]
fn lists_and_labels_of_a_reply_are_bounded() {
    let message = |block: Value, count| json!({"id": "é".repeat(999), "content": vec![block; count]}).to_string();
    let translated = |block, count| reply(message(block, count).as_bytes(), Api::Messages, Api::Chat, 0);
    for (block, most) in [(json!({}), 16_384), (json!({"type": "tool_use"}), 4096)] {
        let completion: Value = serde_json::from_slice(&translated(block.clone(), most).unwrap()).unwrap();
        assert!(completion["id"] == "é".repeat(128) && translated(block, most + 1).is_err());
    }
}

fn any_answer() -> impl Strategy<Value = Vec<Delta>> {
    let words = || prop::collection::vec("[a-c \"\\\\\n🦀]{1,4}", 0..4);
    (words(), words(), prop::collection::vec("[a-c🦀]{0,3}", 0..3), 0..50u64, any::<bool>()).prop_map(
        |(thoughts, said, arguments, cached, is_cut)| {
            let mut deltas = vec![Delta::Start { id: "id".into(), model: "m".into() }];
            deltas.extend(thoughts.into_iter().map(Delta::Reasoning).chain(said.into_iter().map(Delta::Text)));
            for (index, value) in arguments.iter().enumerate() {
                let call = |arguments: String| Delta::Tool {
                    index,
                    call: ToolCall { id: format!("c{index}"), name: "f".into(), arguments },
                };
                deltas.extend([call("{\"x\":".into()), call(format!("{}}}", json!(value)))]);
            }
            let finish = if arguments.is_empty() { FinishReason::Stop } else { FinishReason::ToolCalls };
            let usage = Usage { cached_tokens: cached, cache_write_tokens: 7, ..Usage::new(100, 9) };
            deltas
                .into_iter()
                .chain([Delta::Finish(if is_cut { FinishReason::Length } else { finish }), Delta::Usage(usage)])
                .collect()
        },
    )
}

proptest! {
    #![proptest_config(crate::policy::seeded())]

    #[test]
    fn a_translated_stream_split_anywhere_adds_up_to_the_translated_reply(deltas in any_answer(), size in 1..200usize, is_chat: bool) {
        let (from, to) = if is_chat { (Api::Chat, Api::Messages) } else { (Api::Messages, Api::Chat) };
        let said: Answer = deltas.iter().cloned().collect();
        let mut provider = Translator::new(from, from, 0, true).unwrap();
        let sent = [provider.encode(deltas), provider.end()].concat();

        let (mut reader, mut translator) = (StreamReader::new(from, 1, false), Translator::new(from, to, 0, true).unwrap());
        let (mut runs, mut caller, mut streamed, mut plain) = (Vec::new(), Decoder::new(to), Answer::default(), Answer::default());
        for chunk in sent.chunks(size) {
            reader.read(Bytes::copy_from_slice(chunk), &mut runs, &Redactor::default(), || SystemTime::UNIX_EPOCH).unwrap();
        }
        runs.iter().for_each(|run| caller.decode_run(&translator.translate(run).unwrap(), &mut streamed).unwrap());
        caller.decode_run(&translator.end(), &mut streamed).unwrap();
        Decoder::new(to).decode(&reply(&protocol::reply(from, &said, 0).unwrap(), from, to, 0).unwrap(), &mut plain).unwrap();

        prop_assert!(reader.is_over() && reader.billing.map(|billing| billing.usage) == said.usage);
        prop_assert_eq!(&streamed, &plain);
        prop_assert_eq!(plain, said);
    }
}
