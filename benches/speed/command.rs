//! The commands by the clock, from the start of their process.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use understudy::testing::FakeProvider;

use crate::{
    cases::conversation,
    measure::median,
    overhead::bare,
    support::{Served, folder_with, provider, understudy},
};

fn run(folder: &Path, arguments: &[&str]) -> Duration {
    let _ = fs::remove_file(folder.join("out"));
    let began = Instant::now();
    let output = understudy(folder, arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    began.elapsed()
}

async fn row(what: &str, rounds: usize, time: impl AsyncFn() -> Duration) {
    let mut times = Vec::new();
    for _ in 0..rounds {
        times.push(time().await.as_secs_f64() * 1e3);
    }
    println!("| {what} | {:.1} |", median(times));
}

pub async fn times() {
    let fake = FakeProvider::start("fake").unwrap();
    // As with a hosted vendor, the system's root certificates and the table of prices must be read.
    let unused = "[[provider]]\nname = 'secure'\nbase_url = 'https://localhost:1/v1'\nmodels.other = 'm'";
    let folder = folder_with(&(provider(&fake, "").replace("'m'", "'gpt-4o'") + unused));
    let folder = folder.path();
    println!("| What | Milliseconds |\n|---|---|");
    row("`serve`, to its first answer", 15, async || {
        let began = Instant::now();
        let gateway = Served::start(folder);
        bare(format!("http://{}/v1/chat/completions", gateway.1), conversation(0).to_string().into())().await;
        began.elapsed()
    })
    .await;
    row("`ask`", 15, async || run(folder, &["ask", "Hello"])).await;
    let gateway = Served::start(folder);
    row("`status`", 15, async || run(folder, &["status", "--url", &format!("http://{}", gateway.1)])).await;
    for (lines, kilobytes) in [(10_000, 1), (100_000, 1), (1000, 100), (10, 20_000)] {
        fs::write(folder.join("in"), format!("{}\n", conversation(kilobytes << 10)).repeat(lines)).unwrap();
        let what = format!("`batch`, {lines} lines of {kilobytes} KB");
        row(&what, 3, async || run(folder, &["batch", "in", "--output", "out"])).await;
    }
}
