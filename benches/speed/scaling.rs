//! The gateway's time and memory for one job, and for the same job at ten times the size.

use serde_json::{Value, json};
use understudy::testing::{Behaviour, FakeProvider};

use crate::{
    cases::{completion, conversation, message, tool_calls},
    measure::cpu_each,
    overhead::bare,
    support::{Served, folder_with, provider, understudy},
};

/// The provider's settings, the request and the reply, for a job of so many bytes.
type Job = fn(usize) -> (&'static str, Value, Behaviour);

const TRANSLATED: &str = "protocol = 'anthropic'";

fn short_turns(bytes: usize) -> Value {
    let turn = |n: usize| json!({"role": (["user", "assistant"][n % 2]), "content": "And then? ".repeat(27)});
    json!({"model": "chat", "messages": Vec::from_iter((0..(bytes / 300) | 1).map(turn))})
}

fn stream(bytes: usize) -> (&'static str, Value, Behaviour) {
    let events =
        "data: {\"choices\":[{\"delta\":{\"content\":\"word \"}}]}\n\n".repeat(bytes / 50) + "data: [DONE]\n\n";
    ("", json!({"model": "chat", "messages": conversation(0)["messages"], "stream": true}), Behaviour::events([events]))
}

/// Milliseconds of CPU for the job, and the megabytes by which it raised the peak of a fresh gateway.
async fn cost((settings, request, reply): (&str, Value, Behaviour)) -> String {
    let fake = FakeProvider::start("fake").unwrap();
    fake.set(reply);
    // With a price given, reading the built-in table is not counted as part of the job.
    let settings = format!("workers = 1\n{}\n[prices.m]\ninput = 1\noutput = 1", provider(&fake, settings));
    let gateway = Served::start(folder_with(&settings).path());
    let call = bare(format!("http://{}/v1/chat/completions", gateway.1), request.to_string().into());
    let idle = gateway.kilobytes("VmRSS");
    let microseconds = cpu_each(gateway.0.id(), (1, 10), call).await;
    format!("{:.1} | {}", microseconds / 1e3, (gateway.kilobytes("VmHWM") - idle) >> 10)
}

pub async fn at_ten_times() {
    let jobs: [(&str, Job); 7] = [
        ("A conversation", |bytes| ("", conversation(bytes), completion(80))),
        ("A conversation, translated", |bytes| (TRANSLATED, conversation(bytes), message())),
        ("Short turns", |bytes| ("", short_turns(bytes), completion(80))),
        ("Short turns, translated", |bytes| (TRANSLATED, short_turns(bytes), message())),
        ("Tool calls, translated", |bytes| (TRANSLATED, tool_calls(bytes), message())),
        ("A reply", |bytes| ("", conversation(0), completion(bytes / 5))),
        ("A stream", stream),
    ];
    println!("| Job | 2 MB: CPU (ms) | Peak (MB) | 20 MB: CPU (ms) | Peak (MB) |\n|---|---|---|---|---|");
    for (name, job) in jobs {
        println!("| {name} | {} | {} |", cost(job(2 << 20)).await, cost(job(20 << 20)).await);
    }
}

/// The gateway's microseconds for a small request, where something other than the request is large.
pub async fn with_much_state() {
    println!("| State | Size | CPU (µs) |\n|---|---|---|");
    for turns in [20, 200, 2000] {
        println!("| A stored conversation, translated | {turns} turns | {:.0} |", stored_conversation(turns).await);
    }
    for count in [100, 1000, 10_000] {
        let route = |n: usize| {
            format!("[[route]]\nname = 'route-{n}{}'\ntargets = [{{ provider = 'fake' }}]\n", ["", "-*"][n % 2])
        };
        let fake = FakeProvider::start("fake").unwrap();
        let gateway = start(&(provider(&fake, "") + &String::from_iter((0..count).map(route))));
        let mut request = conversation(0);
        request["model"] = json!("route-1-mini");
        println!(
            "| Routes, half of them patterns | {count} | {:.0} |",
            each(&gateway, "chat/completions", &request).await
        );
    }
    for kilobytes in [1, 100, 1000] {
        let fake = FakeProvider::start("fake").unwrap();
        fake.set(completion(80));
        let gateway = start(&provider(&fake, "preset = 'bedrock'\nregion = 'us-east-1'\ninstance_metadata = false"));
        let cost = each(&gateway, "chat/completions", &conversation(kilobytes << 10)).await;
        println!("| A request signed for AWS | {kilobytes} KB | {cost:.0} |");
    }
}

fn start(tables: &str) -> Served {
    let folder = folder_with(&format!("workers = 1\n{tables}"));
    let keys = [("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE"), ("AWS_SECRET_ACCESS_KEY", "a-secret-for-benchmarks")];
    Served::by(understudy(folder.path(), &["serve"]).env_clear().envs(keys))
}

async fn each(gateway: &Served, path: &str, request: &Value) -> f64 {
    let call = bare(format!("http://{}/v1/{path}", gateway.1), request.to_string().into());
    call().await;
    cpu_each(gateway.0.id(), (8, 40), call).await
}

async fn stored_conversation(turns: usize) -> f64 {
    let fake = FakeProvider::start("fake").unwrap();
    fake.set(message());
    let gateway = start(&provider(&fake, TRANSLATED));
    let client = awc::Client::default();
    let mut request = json!({"model": "chat", "input": "And then? ".repeat(10)});
    for _ in 0..turns {
        let mut response = client.post(format!("http://{}/v1/responses", gateway.1)).send_json(&request).await.unwrap();
        request["previous_response_id"] = response.json::<Value>().await.unwrap()["id"].take();
    }
    each(&gateway, "responses", &request).await
}
