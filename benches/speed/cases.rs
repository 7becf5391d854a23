//! Requests, replies and settings that put each feature to work.

use bytes::Bytes;
use serde_json::{Value, json};
use understudy::testing::Behaviour;

const KB: usize = 1 << 10;
const MB: usize = 1 << 20;

#[derive(Clone)]
pub struct Case {
    pub name: &'static str,
    pub path: &'static str,
    pub request: Value,
    pub reply: Behaviour,
    /// More keys for the provider's table, and more tables.
    pub settings: &'static str,
    pub setup: Setup,
    /// About how many small requests it costs.
    pub weight: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    Plain,
    /// The caller takes typed events, and not bytes.
    Decoded,
    Tls,
    TwoWorkers,
    Redis,
    Providers(usize),
    /// The provider rejects `reasoning_effort`, so every request is sent with a remembered repair.
    Repaired,
    /// A provider that answers with this status and message comes first.
    Behind(u16, &'static str),
}

/// Turns of about a kilobyte, in prose and code with their escapes.
pub fn conversation(bytes: usize) -> Value {
    let prose = "Größe matters: \"quote\" it,\tthen\nexplain why 2 < 3 in plain words. ";
    let code = "fn main() {\n    let data = read(\"C:\\\\in.txt\")?;\n    show(&data)\n}\n";
    let turn = |n: usize| {
        let content: String = (0..12).map(|line| if (n * 7 + line * line) % 5 < 2 { code } else { prose }).collect();
        json!({"role": (["user", "assistant"][n % 2]), "content": content})
    };
    json!({"messages": (0..(bytes / KB) | 1).map(turn).collect::<Vec<_>>(), "model": "chat"})
}

pub fn tool_calls(bytes: usize) -> Value {
    let call_and_result = |n| {
        let call = json!({"id": format!("call_{n}"), "function": {"name": "look", "arguments": "{}"}});
        let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "Nothing. ".repeat(95)});
        [json!({"role": "assistant", "tool_calls": [call]}), result]
    };
    json!({"model": "chat", "messages": Vec::from_iter((0..bytes / 1000).flat_map(call_and_result))})
}

pub fn completion(words: usize) -> Behaviour {
    let choice = json!({"index": 0, "message": {"role": "assistant", "content": "word ".repeat(words)}, "finish_reason": "stop"});
    let usage = json!({"prompt_tokens": 250, "completion_tokens": words, "total_tokens": 250 + words});
    let reply = json!({"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice], "usage": usage});
    Behaviour::body(200, reply.to_string())
}

pub fn message() -> Behaviour {
    let usage = json!({"input_tokens": 250, "output_tokens": 80});
    Behaviour::body(200, json!({"content": [{"type": "text", "text": "word ".repeat(80)}], "usage": usage}).to_string())
}

fn chunks() -> Vec<String> {
    let chunk = |n| json!({"id": "c", "choices": [{"delta": {"content": format!("é{n} ")}}]});
    (0..300).map(|n| format!("data: {}\n\n", chunk(n))).chain(["data: [DONE]\n\n".into()]).collect()
}

fn message_events() -> Vec<String> {
    let delta = |n| json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": format!("é{n} ")}});
    let events = (0..300).map(delta).chain([json!({"type": "message_stop"})]);
    events.map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap())).collect()
}

impl Case {
    fn new(name: &'static str, bytes: usize) -> Self {
        let request = conversation(bytes);
        let reply = completion(80);
        let weight = 1 + bytes / (20 * KB);
        Self { name, path: "/chat/completions", request, reply, settings: "", setup: Setup::Plain, weight }
    }

    fn stream(name: &'static str, writes: Vec<String>) -> Self {
        let weight = 3 + writes.len() / 8;
        Self { reply: Behaviour::events(writes), weight, ..Self::new(name, KB).with("stream", json!(true)) }
    }

    fn with(mut self, field: &str, value: Value) -> Self {
        self.request[field] = value;
        self
    }

    /// The same conversation from a caller of Responses.
    fn in_responses(mut self) -> Self {
        let input = self.request["messages"].take();
        Self { path: "/responses", request: json!({"model": "chat", "input": input, "store": false}), ..self }
    }

    fn sent_to(self, settings: &'static str) -> Self {
        Self { settings, reply: Behaviour::answer("word ".repeat(80)), ..self }
    }

    pub fn body(&self) -> Bytes {
        self.request.to_string().into()
    }
}

pub fn all() -> Vec<Case> {
    let anthropic = "protocol = 'anthropic'";
    let responses = "protocol = 'responses'";
    let chat = "preset = 'deepseek'\napi_key_file = 'key'";
    let cached = "[cache]\nfresh_for = '1h'";
    let metered = "rpm = 100000000\ntpm = 100000000000\nmax_concurrent = 1000\ndaily_budget_usd = 1e6\n[prices.m]\ninput = 2\noutput = 8";
    let short_turns = json!(vec![json!({"role": "user", "content": "And what then?"}); 2400]);
    let image = json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", "iVBORw0K".repeat(MB / 4))}});
    let properties = json!({"path": {"type": "string", "description": "Where it is"}, "depth": {"type": "integer"}});
    let vector = json!({"embedding": Vec::from_iter((0..1536).map(|n| (f64::from(n).sin() * 1e8).round() / 1e9))});
    let vectors = Behaviour::body(200, json!({"data": vec![vector; 8], "usage": {"prompt_tokens": 99}}).to_string());
    let tool = |n| json!({"type": "function", "function": {"name": format!("look_{n}"), "description": "Looks. ".repeat(40), "parameters": {"properties": properties}}});
    let tools = Value::from_iter((0..50).map(tool));
    let agent = Case::stream("an agent: TLS, translated, one event a write", message_events());
    let agent =
        Case { request: tool_calls(300 * KB), ..agent }.with("stream", json!(true)).with("tools", tools.clone());
    let mut cases = Vec::from([KB, 100 * KB, 2 * MB, 20 * MB].map(|bytes| Case::new("defaults", bytes)));
    cases.extend([
        Case::new("2,400 short turns", 100 * KB).with("messages", short_turns),
        Case::new("an image", 2 * MB).with("messages", json!([{"role": "user", "content": [image]}])),
        Case::new("50 tools", KB).with("tools", tools),
        Case { reply: completion(20_000), weight: 5, ..Case::new("a reply of 100 KB", KB) },
        Case { path: "/embeddings", reply: vectors, weight: 15, ..Case::new("8 embeddings", KB) },
        Case::stream("stream of 300 events", vec![chunks().concat()]),
        Case::stream("stream, one event a write", chunks()),
        Case { setup: Setup::Decoded, weight: 10, ..Case::stream("stream, as typed events", vec![chunks().concat()]) },
        Case { settings: anthropic, weight: 20, ..Case::stream("stream, translated", vec![message_events().concat()]) },
    ]);
    for bytes in [KB, 100 * KB] {
        cases.extend([
            Case { setup: Setup::Tls, ..Case::new("TLS", bytes) },
            Case { settings: "preset = 'vllm'", ..Case::new("a vendor's dialect", bytes) },
            Case::new("translated, Chat to Messages", bytes).sent_to(anthropic),
            Case::new("translated, Chat to Responses", bytes).sent_to(responses),
            Case { path: "/messages", ..Case::new("translated, Messages to Chat", bytes).sent_to(chat) },
            Case { path: "/messages", ..Case::new("translated, Messages to Responses", bytes).sent_to(responses) },
            Case::new("translated, Responses to Chat", bytes).in_responses().sent_to(chat),
            Case::new("translated, Responses to Messages", bytes).in_responses().sent_to(anthropic),
            Case { setup: Setup::Repaired, ..Case::new("a repair", bytes).with("reasoning_effort", json!("high")) },
            Case { setup: Setup::Behind(400, "maximum context length"), ..Case::new("failover", bytes) },
            Case { settings: cached, ..Case::new("cache hit", bytes) },
        ]);
    }
    cases.extend([
        Case { settings: anthropic, reply: message(), ..Case::new("translated, Chat to Messages", 20 * MB) },
        Case { settings: anthropic, setup: Setup::Tls, weight: 60, ..agent },
        Case { setup: Setup::Behind(500, "down"), ..Case::new("breaker open", KB) },
        Case { setup: Setup::TwoWorkers, ..Case::new("two workers", KB) },
        Case { setup: Setup::Providers(500), ..Case::new("500 providers", KB) },
        Case { settings: metered, ..Case::new("limits, budget and ledger", KB) },
        Case { settings: metered, setup: Setup::Redis, weight: 3, ..Case::new("limits and budget in Redis", KB) },
    ]);
    cases
}
