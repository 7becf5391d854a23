//! Protocols, presets, keys that rotate, and proxies.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use understudy::{
    ErrorKind, ProviderConfig, Verdict,
    config::Protocol,
    testing::{Behaviour, Received},
};

use super::{
    gateway::{http, serve},
    *,
};

/// What a vendor is documented to reject, or to get silently wrong.
fn objection(vendor: &str, request: &Received) -> Option<&'static str> {
    let body = request.json();
    let text = String::from_utf8_lossy(&request.body);
    let has = |names: &[&str]| names.iter().any(|name| body.get(name).is_some());
    let call = &body["messages"][2]["tool_calls"][0];
    let result = body["messages"][3]["tool_call_id"].as_str().unwrap_or_default();
    let is = |vendors: &[&str]| vendors.contains(&vendor);
    let key = match vendor {
        "azure" => request.header("api-key"),
        "anthropic" => request.header("x-api-key"),
        _ => request.header("authorization").and_then(|value| value.strip_prefix("Bearer ")),
    };
    let cap = if is(&["openai", "azure", "bedrock"]) { "max_completion_tokens" } else { "max_tokens" };
    let rules = [
        (key != Some(KEY), "the key"),
        (body[cap] != 77 || text.matches("tokens\":77").count() != 1, "the output cap"),
        (!is(&["openai", "azure"]) && text.contains("\"developer\""), "the developer role"),
        (is(&["openai", "azure", "anthropic"]) && has(&["temperature"]), "temperature"),
        (is(&["openai", "azure"]) && (has(&["n"]) || result.len() > 40), "n, or a long id"),
        (is(&["openai", "azure", "groq", "mistral", "anthropic"]) && text.contains("reasoning_content"), "reasoning"),
        (is(&["anthropic"]) && (!request.path.ends_with("/messages") || text.contains("fn.now")), "the protocol"),
        (!is(&["anthropic"]) && call["id"] != result, "an unpaired result"),
        (is(&["gemini"]) && (has(&["store", "seed"]) || call["extra_content"].is_null()), "a field, or no signature"),
        (is(&["deepseek"]) && body["messages"][4]["reasoning_content"].is_null(), "no reasoning"),
        (
            is(&["mistral"]) && (has(&["user", "store", "seed", "stream_options"]) || result.len() != 9),
            "a field or an id",
        ),
    ];
    rules.into_iter().find_map(|(is_broken, what)| is_broken.then_some(what))
}

#[actix_rt::test]
async fn every_preset_gets_a_foreign_conversation_past_its_vendor() {
    let turn = |id: &str| json!({"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}}]});
    let long = format!("fn.now:{}", "0".repeat(39));
    let mut first = turn(&format!("fn.now:{}", "0".repeat(39)));
    first["reasoning_content"] = json!("hm");
    let vendors = "openai azure anthropic gemini deepseek openrouter groq mistral xai bedrock vllm llama.cpp ollama";
    for (vendor, cap) in
        vendors.split(' ').flat_map(|vendor| [(vendor, "max_tokens"), (vendor, "max_completion_tokens")])
    {
        let fake = FakeProvider::start(vendor).unwrap();
        fake.respond_with(move |request| {
            objection(vendor, request).map_or(Behaviour::healthy(), |what| Behaviour::error(400, what))
        });
        let model = if vendor == "anthropic" { "claude-sonnet-5-6" } else { "gpt-6-luna" };
        let provider = fake
            .config()
            .model("chat", model)
            .api_key(KEY)
            .with(|provider| provider.preset = Some(vendor.to_uppercase()));
        let request = Complete::new("chat").message(json!({"role": "developer", "content": "Be brief."})).user("Hi");
        let request = request.message(&first).tool_result(&long, "1").message(turn("b")).tool_result("b", "2");
        let request = request
            .field(cap, 77)
            .temperature(0.2)
            .field("n", 1)
            .field("seed", 1)
            .field("store", false)
            .field("user", "u");
        assert_eq!(stream(&start(Config::new().provider(provider)), request).await.0, format!("Hello from {vendor}"));
    }
}

#[actix_rt::test]
async fn a_provider_that_would_lose_meaning_is_passed_over_unasked_and_hints_are_listed() {
    let pair = Pair::new();
    let mut config = pair.config();
    config.providers[0].preset = Some("deepseek".into());
    config.providers[1].drop = vec!["seed".into()];
    config.providers[1].set.insert("think".into(), json!({"on": false}));
    let request = hello().field("response_format", json!({"type": "json_schema"})).field("seed", 1);
    let reply = start(config).send(request).await.unwrap().unwrap();
    let skipped = &reply.attempts()[0];
    let used = &reply.attempts()[1];
    let sent = pair.backup.requests()[0].json();
    assert_eq!(
        (skipped.verdict, skipped.message.as_deref()),
        (Verdict::CannotServe, Some("it cannot take a JSON schema"))
    );
    assert_eq!(
        (&*used.left_out, sent.get("seed"), &sent["think"]),
        (&["seed".to_owned()][..], None, &json!({"on": false}))
    );
    assert!(pair.primary.received().is_empty());
}

#[actix_rt::test]
async fn messages_pass_byte_for_byte_and_come_back_from_another_vendor() {
    let pair = Pair::new();
    let mut config = pair.config();
    config.providers[0].protocol = Some(Protocol::Anthropic);
    let at = serve(config).await.address();
    let body = r#"{"model":"chat", "max_tokens":9,"messages":[{"role":"user","content":"Hi"}],"x":1.50}"#;
    let headers = [("anthropic-version", "2026-10-21"), ("anthropic-beta", "b")];
    pair.primary.script([Behaviour::error(529, "overloaded")]);
    pair.backup.script([
        Behaviour::body(200, r#"{"choices":[{"message":{"content":"Hello","reasoning_content":"hm"}}]}"#),
        Behaviour::error(400, "roles must alternate"),
    ]);
    let answer = http(at, "/v1/messages", &headers, body).await.json();
    let first = &pair.primary.requests()[0];
    let second = &pair.backup.requests()[0];
    assert_eq!(first.body, body.replace("chat", "big"));
    assert_eq!(
        headers.map(|(name, _)| (first.header(name), second.header(name))),
        [(Some("2026-10-21"), None), (Some("b"), None)]
    );
    assert_eq!(first.headers.iter().filter(|(name, _)| name == "anthropic-version").count(), 1);

    let turns = json!([{"role": "assistant", "content": answer["content"]}, {"role": "user", "content": "More"}]);
    http(at, "/v1/messages", &[], &json!({"model": "chat", "messages": turns}).to_string()).await;
    assert_eq!(answer["content"][0]["thinking"], "hm");
    assert_eq!(pair.primary.requests()[1].json()["messages"][0]["content"], json!([{"type": "text", "text": "Hello"}]));

    let rejected = http(at, "/v1/messages", &[("x-understudy-providers", "backup")], body).await;
    assert_eq!(
        (rejected.status, &rejected.json()["type"], &rejected.json()["error"]["message"]),
        (400, &json!("error"), &json!("roles must alternate"))
    );
}

#[actix_rt::test]
async fn anthropics_stream_gives_its_usage_and_a_cut_or_an_unreadable_event_is_an_error() {
    let fake = FakeProvider::start("a").unwrap();
    let router =
        start(Config::new().provider(fake.config().with(|provider| provider.protocol = Some(Protocol::Anthropic))));
    let event = |data: Value| format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap());
    let begin = [
        event(
            json!({"type": "message_start", "message": {"usage": {"input_tokens": 10, "cache_read_input_tokens": 90}}}),
        ),
        event(json!({"type": "something_new"})),
        event(json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}})),
    ];
    let finish =
        event(json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}}));
    let ends = [
        finish.clone(),
        format!("data: {{\"type\n\n{finish}"),
        event(json!({"type": "error", "error": {"type": "overloaded_error"}})),
    ];
    for (end, expected) in ends.into_iter().zip([Ok((100, 5)), Err(ErrorKind::Cut), Err(ErrorKind::Cut)]) {
        fake.set(Behaviour::events([begin.concat(), end]).pace(Duration::from_millis(100)));
        let (text, end) = stream(&router, hello()).await;
        let end =
            end.map(|reply| (reply.usage().input_tokens, reply.usage().output_tokens)).map_err(|error| error.kind());
        assert_eq!((&*text, end), ("Hi", expected));
    }
}

#[actix_rt::test]
async fn a_key_from_a_file_or_a_callback_rotates() {
    let fake = FakeProvider::start("a").unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("key");
    let shared = Arc::new(Mutex::new("first".to_owned()));
    std::fs::write(&path, "first\r\n").unwrap();
    let current = shared.clone();
    let providers = [
        fake.config().with(|provider| provider.api_key_file = Some(path.clone())),
        fake.config().api_key_with(move || current.lock().unwrap().clone()),
    ];
    let routers = providers.map(|provider| start(Config::new().provider(provider)));
    for key in ["first", "second"] {
        std::fs::write(&path, key).unwrap();
        *shared.lock().unwrap() = key.into();
        for router in &routers {
            let is_sent = async || {
                ask(router).await;
                fake.requests().last().unwrap().header("authorization") == Some(&format!("Bearer {key}"))
            };
            eventually("the current key is sent", is_sent).await;
        }
    }
}

/// A proxy that wants `user:p@ss`, and the first lines of the requests that it has passed.
async fn proxy() -> (u16, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let passed = Arc::new(Mutex::new(Vec::new()));
    let port = listener.local_addr().unwrap().port();
    let log = passed.clone();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                head.push(client.read_u8().await.unwrap().into());
            }
            if !head.contains("proxy-authorization: Basic dXNlcjpwQHNz") {
                client.write_all(b"HTTP/1.1 407 No\r\n\r\n").await.unwrap();
                continue;
            }
            let mut server = TcpStream::connect(head.split(' ').nth(1).unwrap()).await.unwrap();
            log.lock().unwrap().push(head.lines().next().unwrap().to_owned());
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
        }
    });
    (port, passed)
}

#[actix_rt::test]
async fn proxies_are_used_as_the_variables_say() {
    let pair = Pair::new();
    let (port, passed) = proxy().await;
    let (tls_port, certificate) = tls_front(&pair.primary, "localhost").await;
    let right = format!("http://user:p%40ss@127.0.0.1:{port}");
    let wrong = format!("user:wrong@127.0.0.1:{port}");
    let secure = format!("https://localhost:{tls_port}/v1");
    let plain = pair.primary.url();
    for (url, variables, status, tunnels) in [
        (&secure, vec![("HTTPS_PROXY", &*right)], 200, 1),
        (&plain, vec![("http_proxy", &*right)], 200, 2),
        (&plain, vec![("HTTPS_PROXY", &*right)], 200, 2),
        (&secure, vec![("HTTPS_PROXY", &*right), ("NO_PROXY", "x.test, localhost")], 200, 2),
        (&secure, vec![("HTTPS_PROXY", &*wrong)], 503, 2),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let settings = format!(
            "server.listen = '127.0.0.1:0'\nretry.max_attempts = 1\n[[provider]]\nname = 'a'\nbase_url = '{url}'\nca_file = 'ca'\nproxy = true"
        );
        let dotenv: String = variables.iter().map(|(name, value)| format!("{name}='{value}'\n")).collect();
        for (name, text) in [("understudy.toml", &settings), ("ca", &certificate), (".env", &dotenv)] {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let response = http(Served::start(folder.path()).1, gateway::CHAT, &[], gateway::PLAIN).await;
        assert_eq!((response.status, passed.lock().unwrap().len()), (status, tunnels), "{variables:?}");
        assert!(
            status == 200 || (response.body.contains("the proxy answered 407") && !response.body.contains("wrong"))
        );
    }
    assert_eq!(passed.lock().unwrap()[0], format!("CONNECT localhost:{tls_port} HTTP/1.1"));
}

#[test]
fn a_preset_alone_is_a_provider() {
    let config = |preset: &str| {
        Config::new().provider(ProviderConfig::preset(preset)).variables([("MISTRAL_API_KEY".into(), KEY.into())])
    };
    assert_eq!([config("mistral").validate(), config("ollama").validate()], [Ok(()), Ok(())]);
    assert!(config("antropic").validate().unwrap_err().to_string().contains("did you mean `anthropic`?"));
    assert!(config("azure").validate().unwrap_err().to_string().contains("`base_url` is missing"));
}
