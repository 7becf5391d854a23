//! The gateway's time and memory for one job, and for the same job at ten times the size.

use serde_json::{Value, json};
use understudy::testing::{Behaviour, FakeProvider};

use crate::{
    cases::{completion, conversation, message},
    measure::cpu_each,
    overhead::bare,
    support::{Served, folder_with, provider},
};

/// The provider's settings, the request and the reply, for a job of so many bytes.
type Job = fn(usize) -> (&'static str, Value, Behaviour);

const TRANSLATED: &str = "protocol = 'anthropic'";

fn short_turns(bytes: usize) -> Value {
    let turn = |n: usize| json!({"role": (["user", "assistant"][n % 2]), "content": "And then? ".repeat(27)});
    json!({"model": "chat", "messages": Vec::from_iter((0..(bytes / 300) | 1).map(turn))})
}

fn tool_calls(bytes: usize) -> Value {
    let call_and_result = |n| {
        let call = json!({"id": format!("call_{n}"), "function": {"name": "look", "arguments": "{}"}});
        let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "Nothing. ".repeat(95)});
        [json!({"role": "assistant", "tool_calls": [call]}), result]
    };
    json!({"model": "chat", "messages": Vec::from_iter((0..bytes / 1000).flat_map(call_and_result))})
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
