//! CPU for one request through messages, beside a bare awc call, with each feature in turn.

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all};
use serde_json::json;
use understudy::{
    Complete, Config, Understudy,
    testing::{Behaviour, FakeProvider},
};

use super::cpu_time;

const CALLERS: usize = 32;
const ROUNDS: usize = 7;

fn conversation(bytes: usize) -> Bytes {
    let line = "Größe matters: \"quote\" it,\tthen\nexplain why 2 < 3 in plain words. ";
    let turn = |n: usize| json!({"role": (["user", "assistant"][n % 2]), "content": line.repeat(12)});
    json!({"messages": (0..bytes.div_ceil(1000) | 1).map(turn).collect::<Vec<_>>(), "model": "chat"}).to_string().into()
}

/// Microseconds of CPU for each call, with `callers` making `each` calls at a time.
async fn measure(callers: usize, each: usize, call: impl AsyncFn()) -> f64 {
    let before = cpu_time();
    join_all((0..callers).map(async |_| {
        for _ in 0..each {
            call().await;
        }
    }))
    .await;
    (cpu_time() - before).as_secs_f64() * 1e6 / (callers * each) as f64
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

pub async fn run() {
    let (fake, broken) = (FakeProvider::start("fake").unwrap(), FakeProvider::start("broken").unwrap());
    broken.set(Behaviour::error(500, "down"));
    let provider = |name: &str, fake: &FakeProvider, lines: &str| {
        format!("[[provider]]\nname = '{name}'\nbase_url = '{}'\nmodels = {{ chat = 'm' }}\n{lines}\n", fake.url())
    };
    let (plain, folder) = (provider("a", &fake, ""), tempfile::tempdir().unwrap());
    let limits = "rpm = 100000000\ntpm = 100000000000\nmax_concurrent = 1000\ndaily_budget_usd = 1e9";
    let metered = format!("[prices.m]\ninput = 2\noutput = 8\n[budget]\nledger = {:?}", folder.path().join("ledger"));
    let many: String = (0..500).map(|n| provider(&format!("p{n}"), &fake, "")).collect();
    let cases = [
        ("defaults", 1 << 10, plain.clone()),
        ("defaults", 100 << 10, plain.clone()),
        ("defaults", 20 << 20, plain.clone()),
        ("stream of 300 events", 1 << 10, plain.clone()),
        ("limits, prices, budget and ledger", 1 << 10, provider("a", &fake, limits) + &metered),
        ("translated to Messages", 1 << 10, provider("a", &fake, "protocol = 'anthropic'")),
        ("translated to Messages", 100 << 10, provider("a", &fake, "protocol = 'anthropic'")),
        ("translated to Messages", 2 << 20, provider("a", &fake, "protocol = 'anthropic'")),
        ("translated to Messages", 20 << 20, provider("a", &fake, "protocol = 'anthropic'")),
        ("breaker open", 1 << 10, provider("z", &broken, "") + &plain),
        ("500 providers", 1 << 10, many),
        ("cache hit", 1 << 10, plain + "[cache]\nfresh_for = '1h'"),
    ];

    println!("| Case | Request | Messages (µs) | Bare awc (µs) | Ratio |\n|---|---|---|---|---|");
    for (name, size, settings) in cases {
        let (system, is_stream) =
            (Understudy::start(Config::from_toml(&settings).unwrap()).unwrap(), name.starts_with("stream"));
        fake.set(match is_stream {
            true => Behaviour::events([(0..300).map(|n| format!("data: {}\n\n", json!({"id": "c", "choices": [{"delta": {"content": format!("é{n} ")}}]}))).collect::<String>() + "data: [DONE]\n\n"]),
            false if name.starts_with("translated") => Behaviour::body(200, json!({"content": [{"type": "text", "text": "word ".repeat(80)}], "usage": {"input_tokens": 250, "output_tokens": 80}}).to_string()),
            false => Behaviour::body(200, json!({"choices": [{"message": {"content": "word ".repeat(80)}}], "usage": {"prompt_tokens": 250, "completion_tokens": 80}}).to_string()),
        });
        let (router, body, client) = (
            system.router(),
            conversation(size),
            awc::Client::builder().disable_timeout().disable_redirects().finish(),
        );
        let bare = client.post(fake.url() + "/chat/completions").content_type("application/json").freeze().unwrap();
        let through_messages = async || match Complete::from_json(body.clone()) {
            request if is_stream => {
                assert!(router.send(request.stream()).await.unwrap().unwrap().into_sse().count().await > 0)
            }
            request => assert!(!router.send(request).await.unwrap().unwrap().bytes().is_empty()),
        };
        let through_awc =
            async || assert!(!bare.send_body(body.clone()).await.unwrap().body().await.unwrap().is_empty());
        let (callers, each) = if size > 1 << 20 { (1, 2) } else { (CALLERS, (400_000 / size).clamp(10, 200)) };
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push((measure(callers, each, &through_messages).await, measure(callers, each, &through_awc).await));
        }
        let ratio = median(rounds.iter().map(|(ours, bare)| ours / bare).collect());
        let (ours, bare) = rounds.into_iter().unzip();
        println!("| {name} | {} KB | {:.1} | {:.1} | {ratio:.2} |", size >> 10, median(ours), median(bare));
        system.shutdown().await;
    }
}
