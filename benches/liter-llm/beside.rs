//! CPU for one request through messages, and through liter-llm with its fallback on.
//!
//! Both are given the same turns as strings, have a second provider in reserve, and hand back the answer's text.

#[path = "../speed/cases.rs"]
#[expect(dead_code, reason = "the other benchmarks use the rest")]
mod cases;
#[path = "../speed/measure.rs"]
mod measure;

use std::process::id as this_process;

use futures_util::StreamExt;
use liter_llm::{
    ChatCompletionRequest, ClientConfigBuilder, DefaultClient,
    tower::{FallbackLayer, FallbackService, LlmRequest, LlmResponse, LlmService},
};
use measure::{cpu_each, median};
use serde_json::json;
use tower::{Layer, ServiceExt};
use understudy::{
    Addr, Complete, Config, Router, StreamEvent, Understudy,
    testing::{Behaviour, FakeProvider},
};

const ROUNDS: usize = 7;
const WORDS: usize = 300;

type Peer = FallbackService<LlmService<DefaultClient>, LlmService<DefaultClient>>;

fn events() -> Vec<String> {
    let choice = json!({"index": 0, "delta": {"content": "word "}, "finish_reason": null});
    let chunk = json!({"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]});
    [vec![format!("data: {chunk}\n\n"); WORDS], vec!["data: [DONE]\n\n".into()]].concat()
}

async fn through_messages(router: &Addr<Router>, turns: &[String], is_stream: bool) -> usize {
    let add = |request: Complete, (n, turn)| if n % 2 == 0 { request.user(turn) } else { request.assistant(turn) };
    let request = turns.iter().enumerate().fold(Complete::new("chat"), add);
    if !is_stream {
        return router.send(request).await.unwrap().unwrap().text().len();
    }
    let length = |event| if let StreamEvent::Text(text) = event { text.len() } else { 0 };
    let events = router.send(request.stream()).await.unwrap().unwrap();
    events.fold(0, async |sum, event| sum + length(event.unwrap())).await
}

async fn through_peer(peer: &Peer, request: &ChatCompletionRequest, is_stream: bool) -> usize {
    let wrap = if is_stream { LlmRequest::ChatStream } else { LlmRequest::Chat };
    match peer.clone().oneshot(wrap(request.clone())).await.unwrap() {
        LlmResponse::Chat(reply) => reply.choices[0].message.text().unwrap().len(),
        LlmResponse::ChatStream(chunks) => {
            let length = |chunk: liter_llm::ChatCompletionChunk| {
                chunk.choices.iter().filter_map(|choice| choice.delta.content.as_ref()).map(String::len).sum::<usize>()
            };
            chunks.fold(0, async |sum, chunk| sum + length(chunk.unwrap())).await
        }
        _ => unreachable!("a chat was asked for"),
    }
}

#[actix_rt::main]
async fn main() {
    let fakes = ["primary", "backup"].map(|name| FakeProvider::start(name).unwrap());
    let config = fakes.iter().fold(Config::new(), |config, fake| config.provider(fake.config().api_key("key")));
    let router = Understudy::start(config).unwrap().router();
    let [primary, backup] = fakes.each_ref().map(|fake| {
        let config = ClientConfigBuilder::new("key").load_env(false).base_url(fake.url()).build();
        LlmService::new(DefaultClient::new(config, None).unwrap())
    });
    let peer = FallbackLayer::new(backup).layer(primary);

    println!("| Case | liter-llm | Messages | Ratio |\n|---|---|---|---|");
    for (name, kilobytes, stream) in [
        ("1 KB", 1, None),
        ("100 KB", 100, None),
        ("2 MB", 2000, None),
        ("Stream of 300 events", 1, Some(vec![events().concat()])),
        ("Stream, one event a write", 1, Some(events())),
    ] {
        let is_stream = stream.is_some();
        let conversation = cases::conversation(kilobytes << 10);
        let turns = conversation["messages"].as_array().unwrap().iter();
        let turns: Vec<String> = turns.map(|turn| turn["content"].as_str().unwrap().into()).collect();
        let request = serde_json::from_value(conversation).unwrap();
        fakes[0].set(stream.map_or(cases::completion(WORDS), Behaviour::events));
        let ours = async || assert_eq!(through_messages(&router, &turns, is_stream).await, 5 * WORDS);
        let theirs = async || assert_eq!(through_peer(&peer, &request, is_stream).await, 5 * WORDS);
        let load = if kilobytes > 1000 { (1, 20) } else { (32, if kilobytes > 1 || is_stream { 20 } else { 200 }) };
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let theirs = cpu_each(this_process(), load, &theirs).await;
            let ours = cpu_each(this_process(), load, &ours).await;
            rounds.push([theirs, ours, ours / theirs]);
        }
        let [theirs, ours, ratio] = [0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column])));
        println!("| {name} | {theirs:.1} | {ours:.1} | {ratio:.2} |");
    }
}
