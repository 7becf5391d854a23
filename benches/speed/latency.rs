//! The time that Understudy adds to a call, at 1,000 requests a second.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::StreamExt;
use understudy::{Complete, Config, Understudy, testing::FakeProvider};

use crate::{
    cases::{completion, conversation},
    measure::percentile,
    overhead::bare,
    support::{Served, folder_with, provider},
};

/// Milliseconds for each of a second's calls, which start on time whether or not the earlier ones have ended.
async fn one_second(call: impl AsyncFn()) -> Vec<f64> {
    let clock = tokio::time::interval(Duration::from_millis(1));
    let ticks = futures_util::stream::unfold(clock, async |mut clock| Some((clock.tick().await, clock)));
    let timed = async |_| {
        let began = Instant::now();
        call().await;
        began.elapsed().as_secs_f64() * 1e3
    };
    ticks.take(1000).map(timed).buffer_unordered(1000).collect().await
}

pub async fn added() {
    let fake = FakeProvider::start("fake").unwrap();
    let body = Bytes::from(conversation(1 << 10).to_string());
    fake.set(completion(80));
    let settings = provider(&fake, "");
    let folder = folder_with(&provider(&fake, ""));
    let system = Understudy::start(Config::from_toml(&settings).unwrap()).unwrap();
    let gateway = Served::start(folder.path());
    let direct = bare(fake.url() + "/chat/completions", body.clone());
    let through_gateway = bare(format!("http://{}/v1/chat/completions", gateway.1), body.clone());
    let through_messages =
        async || drop(system.router().send(Complete::from_json(body.clone())).await.unwrap().unwrap());
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..10 {
        times[0].extend(one_second(&direct).await);
        times[1].extend(one_second(&through_messages).await);
        times[2].extend(one_second(&through_gateway).await);
    }
    let [direct, messages, gateway] = times.map(|times| [50, 99].map(|percent| percentile(times.clone(), percent)));
    println!("| Way | Median (ms) | Added | 99th percentile (ms) | Added |\n|---|---|---|---|---|");
    for (way, [median, tail]) in [("Bare awc", direct), ("Messages", messages), ("Gateway", gateway)] {
        println!("| {way} | {median:.3} | {:.3} | {tail:.3} | {:.3} |", median - direct[0], tail - direct[1]);
    }
    system.shutdown().await;
}
