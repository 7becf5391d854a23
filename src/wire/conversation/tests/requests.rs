//! Requests, translated.

use super::*;

fn closed_schema() -> Value {
    json!({"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": false})
}

#[test]
fn a_whole_conversation_goes_from_chat_to_messages() {
    let closed = closed_schema();
    let call = |id| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": ""}});
    let request = json!({
        "model": "chat", "max_completion_tokens": 50, "stop": "x", "seed": 1, "temperature": 1.5, "n": 1,
        "reasoning_effort": "minimal", "parallel_tool_calls": false, "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": closed}},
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
    let text = |text| json!({"type": "text", "text": text});
    let uses = |id| json!({"type": "tool_use", "id": id, "name": "f", "input": {}});
    let expected = json!({
        "model": "claude-haiku-5-5", "max_tokens": 50, "stop_sequences": ["x"], "system": [text("one")],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": true},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": closed}},
        "tools": [{"name": "f", "description": "d", "input_schema": {"type": "object", "properties": {}}}],
        "messages": [
            {"role": "user", "content": [
                {"type": "text", "text": "look", "cache_control": {"type": "ephemeral"}},
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}},
                {"type": "image", "source": {"type": "url", "url": "https://x.test/a.png"}},
                {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "BB"}},
                text("<system>\ntwo\n</system>"),
            ]},
            {"role": "assistant", "content": [uses("a"), uses("b")]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": [text("1")]},
                {"type": "tool_result", "tool_use_id": "b"},
                text("go on"),
            ]},
        ],
    });
    let (body, left_out) = translated(Api::Chat, Api::Messages, "claude-haiku-5-5", &request.to_string()).unwrap();
    assert_eq!(tree(&body), expected);
    assert_eq!(left_out, ["seed", "earlier reasoning", "temperature"]);
    assert_eq!(
        tree(&translated(Api::Chat, Api::Messages, "claude-opus-4-20250514", &request.to_string()).unwrap().0)["temperature"],
        1
    );
}

#[test]
fn a_whole_conversation_goes_from_messages_to_chat() {
    let closed = closed_schema();
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}});
    let request = json!({
        "model": "chat", "max_tokens": 50, "stream": true, "top_k": 3, "stop_sequences": ["x"], "metadata": {"user_id": "u"},
        "system": [{"type": "text", "text": "one", "cache_control": {"type": "ephemeral"}}, {"type": "text", "text": "two"}],
        "thinking": {"type": "enabled", "budget_tokens": 8000}, "tool_choice": {"type": "any", "disable_parallel_tool_use": true},
        "output_config": {"format": {"type": "json_schema", "schema": closed}},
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
        "response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": closed, "strict": true}},
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}],
        "messages": [
            {"role": "system", "content": "one\n\ntwo"},
            {"role": "user", "content": [{"type": "file", "file": {"filename": "document.pdf", "file_data": "data:application/pdf;base64,BB"}}]},
            {"role": "assistant", "content": null, "tool_calls": [{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{\"x\":1}"}}]},
            {"role": "tool", "tool_call_id": "a", "content": "The tool failed.\n\nno"},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}, {"type": "text", "text": "why?"}]},
        ],
    });
    let (body, left_out) = translated(Api::Messages, Api::Chat, "m", &request.to_string()).unwrap();
    assert_eq!(tree(&body), expected);
    assert_eq!(left_out, ["metadata", "top_k", "cache_control", "earlier reasoning"]);
}

#[test]
fn schemas_and_arguments_keep_their_order_and_their_digits() {
    let exact = r#"{"type":"object","properties":{},"z":1.50,"a":123456789012345678901234567890}"#;
    let call = json!({"id": "a", "function": {"name": "f", "arguments": exact}});
    let request = format!(
        r#"{{"model":"m","tools":[{{"function":{{"name":"f","parameters":{exact}}}}}],
            "messages":[{{"role":"user","content":"x"}},{{"role":"assistant","tool_calls":[{call}]}}]}}"#
    );
    let there = translated(Api::Chat, Api::Messages, "m", &request).unwrap().0;
    let back = translated(Api::Messages, Api::Chat, "m", &there).unwrap().0;
    assert_eq!((there.matches(exact).count(), back.matches(exact).count()), (2, 1));
    assert_eq!(tree(&back)["messages"][1]["tool_calls"][0]["function"]["arguments"], exact);
}

#[test]
fn what_would_lose_its_meaning_is_refused_by_name() {
    let part = |part: Value| json!({"messages": [{"role": "user", "content": [part]}]});
    for (from, mut request, named) in [
        (Api::Chat, json!({"n": 2}), "`n` above 1"),
        (Api::Chat, json!({"response_format": {"type": "json_object"}}), "JSON mode"),
        (Api::Chat, json!({"stop": ["\n"]}), "white space"),
        (Api::Chat, json!({"logprobs": true}), "logprobs"),
        (Api::Chat, json!({"modalities": ["text", "audio"]}), "modalities"),
        (Api::Chat, json!({"tools": [{"type": "web_search"}]}), "not a function"),
        (Api::Chat, part(json!({"type": "input_audio", "input_audio": {}})), "audio"),
        (Api::Chat, part(json!({"type": "file", "file": {"file_id": "f"}})), "a file id"),
        (Api::Chat, json!({"messages": "a secret"}), "where a list belongs"),
        (Api::Messages, json!({"tools": [{"type": "web_search_20250305", "name": "w"}]}), "web_search"),
        (Api::Messages, json!({"mcp_servers": [{}]}), "mcp_servers"),
        (Api::Messages, json!({"messages": [{"role": "assistant", "content": "{"}]}), "prefilled"),
        (Api::Messages, part(json!({"type": "image", "source": {"type": "file", "file_id": "f"}})), "a file id"),
        (Api::Messages, part(json!({"type": "document", "citations": {"enabled": true}})), "citations"),
    ] {
        request["model"] = json!("m");
        let refusal =
            translated(from, if from == Api::Chat { Api::Messages } else { Api::Chat }, "m", &request.to_string())
                .unwrap_err();
        assert!(refusal.contains(named) && !refusal.contains("secret"), "{refusal}");
    }
}

#[test]
fn a_choice_of_tools_goes_only_with_tools() {
    let request = r#"{"model":"m","tools":[],"tool_choice":{"type":"auto"}}"#;
    assert_eq!(translated(Api::Messages, Api::Chat, "m", request).unwrap().0, r#"{"model":"m","messages":[]}"#);
}

#[test]
fn half_of_a_surrogate_pair_costs_one_character() {
    let event = |text| format!("data: {{\"choices\":[{{\"delta\":{{\"content\":\"{text}\"}}}}]}}\n\n");
    let run = [r"a\ud83d", "b", r"\ude00c\ud83d\n\ud83d\ude00"].map(event).concat();
    let mut answer = Answer::default();
    Decoder::new(Api::Chat).decode_run(run.as_bytes(), &mut answer).unwrap();
    assert_eq!(answer.text, "a\u{fffd}b\u{fffd}c\u{fffd}\n😀");
}

#[test]
fn an_agents_tools_become_functions_with_legal_and_unique_names() {
    let function = |name| json!({"type": "function", "name": name, "parameters": {"type": "object"}});
    let request = json!({"model": "m", "input": "hi", "tools": [
        function("files__read"),
        {"type": "namespace", "name": "files", "description": "d", "tools": [function("read")]},
        {"type": "custom", "name": "apply.patch"},
        function(&"long".repeat(40)),
        {"type": "web_search"},
    ]});
    let (body, left_out) = translated(Api::Responses, Api::Messages, "m", &request.to_string()).unwrap();
    let body = tree(&body);
    let names: HashSet<_> =
        body["tools"].as_array().unwrap().iter().map(|tool| tool["name"].as_str().unwrap()).collect();
    let is_legal =
        |name: &&str| name.len() <= 64 && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    assert_eq!(names.len(), 4);
    assert!(names.iter().all(is_legal), "{names:?}");
    assert!(left_out.iter().any(|name| name.contains("web_search")), "{left_out:?}");
}

#[test]
fn a_hosted_tool_that_is_the_point_of_the_request_is_not_left_out() {
    let function = json!({"type": "function", "name": "f"});
    let search = json!({"type": "web_search"});
    for (tools, choice) in [(json!([search]), json!("auto")), (json!([search, function]), search.clone())] {
        let request = json!({"model": "m", "input": "hi", "tools": tools, "tool_choice": choice});
        let refusal = translated(Api::Responses, Api::Chat, "m", &request.to_string()).unwrap_err();
        assert!(refusal.contains("web_search"), "{refusal}");
    }
}

#[test]
fn an_output_schema_is_strict_only_if_it_can_be() {
    let open = json!({"type": "object", "properties": {"a": {"type": "string"}}});
    for (schema, is_strict) in [(closed_schema(), true), (open, false)] {
        let request = json!({"model": "m", "messages": [{"role": "user", "content": "hi"}],
            "output_config": {"format": {"type": "json_schema", "schema": schema}}});
        let body = tree(&translated(Api::Messages, Api::Responses, "m", &request.to_string()).unwrap().0);
        assert_eq!(body["text"]["format"]["strict"] == true, is_strict, "{body}");
    }
}

/// One exchange of an agent's conversation.
#[derive(Clone, Debug)]
struct Step {
    question: String,
    /// The argument and the result of each parallel call.
    calls: Vec<(String, String)>,
    answer: String,
}

fn any_steps() -> impl Strategy<Value = Vec<Step>> {
    let words = || "[a-c🦀][a-c \"\\\\\n🦀]{0,4}[a-c]";
    let step = (words(), prop::collection::vec((words(), words()), 0..3), words());
    prop::collection::vec(step.prop_map(|(question, calls, answer)| Step { question, calls, answer }), 1..4)
}

/// A Chat Completions request. Its call ids repeat from step to step and have characters that Messages refuses.
fn chat_request(steps: &[Step]) -> String {
    let mut messages = vec![json!({"role": "system", "content": "rules"})];
    for Step { question, calls, answer } in steps {
        messages.push(json!({"role": "user", "content": question}));
        let call = |(index, (argument, _)): (usize, &(String, String))| {
            let function = json!({"name": "f", "arguments": json!({"x": argument}).to_string()});
            json!({"id": format!("f:{index}"), "type": "function", "function": function})
        };
        if !calls.is_empty() {
            messages
                .push(json!({"role": "assistant", "tool_calls": Value::from_iter(calls.iter().enumerate().map(call))}));
        }
        for (index, (_, result)) in calls.iter().enumerate() {
            messages.push(json!({"role": "tool", "tool_call_id": format!("f:{index}"), "content": result}));
        }
        messages.push(json!({"role": "assistant", "content": answer}));
    }
    messages.push(json!({"role": "user", "content": "next"}));
    let tool = json!({"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}});
    json!({"model": "m", "tools": [tool], "messages": messages}).to_string()
}

/// What a request says, line by line, with each call named by its place among the calls.
fn meaning(api: Api, body: &str) -> Vec<String> {
    let parsed = Tree::parse(body.as_bytes()).unwrap();
    let conversation = protocol::read_request(api, parsed.root(), &mut LeftOut::default()).unwrap();
    let mut call_ids = Vec::new();
    let mut lines = Vec::new();
    for Turn { role, parts } in &conversation.turns {
        for part in parts {
            match part {
                Part::Text(text) => lines.push(format!("{role:?}: {}", unescape(text))),
                Part::Call(call) => {
                    call_ids.push(call.id.clone());
                    let arguments = match &call.arguments {
                        Arguments::Object(object) => tree(object),
                        Arguments::String(text) => tree(&unescape(text)),
                    };
                    lines.push(format!("{}({arguments})", call.tool.name));
                }
                Part::Result(result) => {
                    let place = call_ids.iter().rposition(|id| *id == result.call_id).unwrap();
                    lines.push(format!("result {place}: {}", unescape(result.parts[0].as_text().unwrap())));
                }
                _ => {}
            }
        }
    }
    lines
}

/// The turns of a request, without the cache breakpoints, which move with the end of the conversation.
fn turns(api: Api, body: &str) -> Vec<Value> {
    let body = body.replace(r#","cache_control":{"type":"ephemeral"}"#, "");
    tree(&body)[if api == Api::Responses { "input" } else { "messages" }].as_array().unwrap().clone()
}

proptest! {
    #![proptest_config(crate::policy::seeded())]

    #[test]
    fn a_conversation_means_the_same_around_all_three_protocols_and_back(steps in any_steps(), is_reversed: bool) {
        let mut others = [Api::Messages, Api::Responses];
        if is_reversed {
            others.reverse();
        }
        let mut body = chat_request(&steps);
        let original = meaning(Api::Chat, &body);
        for [from, to] in [Api::Chat, others[0], others[1], Api::Chat].array_windows() {
            body = translated(*from, *to, "m", &body).unwrap().0;
            prop_assert_eq!(&meaning(*to, &body), &original);
        }
    }

    #[test]
    fn a_longer_conversation_begins_as_the_shorter_one_did(steps in any_steps(), to in prop::sample::select(&APIS[1..])) {
        let sent = |steps| turns(to, &translated(Api::Chat, to, "m", &chat_request(steps)).unwrap().0);
        let mut earlier = sent(&steps[..steps.len() - 1]);
        earlier.pop();
        prop_assert!(sent(&steps).starts_with(&earlier));
    }
}
