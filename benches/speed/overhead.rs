//! CPU for one request through messages, the tower service and the gateway, beside a bare awc call.

use std::{cell::Cell, process::id as this_process};

use actix_rt::Arbiter;
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::sync::oneshot;
use understudy::{
    Addr, Complete, Config, Embed, GetMetrics, GetStatus, Router, Understudy,
    testing::{Behaviour, FakeProvider},
};

use crate::{
    cases::{self, Case, Setup},
    measure::{cpu_each, median},
    support::{Redis, Served, folder_with, provider, tls_front},
};

const ROUNDS: usize = 5;

/// A plain awc call that reads the whole answer.
pub fn bare(url: String, body: Bytes) -> impl AsyncFn() {
    let client = awc::Client::builder().disable_timeout().disable_redirects().finish();
    let request = if body.is_empty() { client.get(url) } else { client.post(url) };
    let request = request.content_type("application/json").freeze().unwrap();
    async move || {
        let mut response = request.send_body(body.clone()).await.unwrap();
        assert!(response.status().is_success() && !response.body().limit(1 << 30).await.unwrap().is_empty());
    }
}

async fn send(router: &Addr<Router>, case: &Case, body: Bytes, is_stream: bool) {
    let request = match case.path {
        "/embeddings" => return drop(router.send(Embed::from_json(body)).await.unwrap().unwrap()),
        "/messages" => Complete::from_messages_json(body),
        "/responses" => Complete::from_responses_json(body),
        _ => Complete::from_json(body),
    };
    if !is_stream {
        return drop(router.send(request).await.unwrap().unwrap());
    }
    let stream = router.send(request.stream()).await.unwrap().unwrap();
    match case.setup {
        Setup::Decoded => assert!(stream.map(Result::unwrap).count().await > 300),
        _ => assert!(stream.into_sse().count().await > 0),
    }
}

fn many(fake: &FakeProvider, count: usize) -> String {
    (0..count).map(|n| provider(fake, "").replace("'fake'", &format!("'p{n}'"))).collect()
}

pub async fn of_requests(word: &str) {
    let tls_thread = tokio::runtime::Builder::new_multi_thread().thread_name("fake-tls").enable_all().build().unwrap();
    let redis = Redis::start("--appendonly no").await;
    let certificate = tempfile::NamedTempFile::new().unwrap();
    println!("| Case | Request | Bare awc | Messages | Ratio | Service | Gateway |\n|---|---|---|---|---|---|---|");
    for case in cases::all().iter().filter(|case| case.name.contains(word)) {
        let fake = FakeProvider::start("fake").unwrap();
        let first = FakeProvider::start("first").unwrap();
        fake.set(case.reply.clone());
        let table = provider(&fake, case.settings);
        let tables = match case.setup {
            Setup::Providers(count) => many(&fake, count),
            Setup::Redis => table + &redis.table("bench"),
            Setup::Behind(status, message) => {
                first.set(Behaviour::error(status, message));
                provider(&first, "") + &table
            }
            Setup::Repaired => {
                let reply = case.reply.clone();
                fake.respond_with(move |call| {
                    let is_ours = call.header("user-agent").is_some_and(|agent| agent.starts_with("understudy"));
                    if is_ours && call.body.ends_with(br#""reasoning_effort":"high"}"#) {
                        Behaviour::error(400, "Unsupported parameter: 'reasoning_effort'")
                    } else {
                        reply.clone()
                    }
                });
                table
            }
            Setup::Tls => {
                let front = || tls_thread.block_on(tls_front(&fake, "localhost"));
                let (port, pem) = std::thread::scope(|scope| scope.spawn(front).join().unwrap());
                std::fs::write(&certificate, pem).unwrap();
                table.replace(&fake.url(), &format!("https://localhost:{port}/v1"))
                    + &format!("ca_file = {:?}", certificate.path())
            }
            _ => table,
        };
        let workers = if case.setup == Setup::TwoWorkers { 2 } else { 1 };
        measure(case, &fake, &format!("workers = {workers}\n{tables}")).await;
    }
    tls_thread.shutdown_background();
}

async fn measure(case: &Case, fake: &FakeProvider, settings: &str) {
    let folders = [folder_with(settings), folder_with(settings)];
    for folder in &folders {
        std::fs::write(folder.path().join("key"), "a-key-for-benchmarks").unwrap();
    }
    let body = case.body();
    let system = Understudy::start(Config::from_file(folders[0].path().join("understudy.toml")).unwrap()).unwrap();
    let mut routers = vec![system.router()];
    let turn = Cell::new(0);
    let worker = Arbiter::new();
    if case.setup == Setup::TwoWorkers {
        let (sender, router) = oneshot::channel();
        let system = system.clone();
        worker.spawn_fn(move || drop(sender.send(system.worker_router())));
        routers.push(router.await.unwrap());
    }
    let gateway = Served::start(folders[1].path());
    let is_stream = case.request["stream"] == true;
    let through_messages = async || {
        send(&routers[turn.replace(turn.get() + 1) % routers.len()], case, body.clone(), is_stream).await;
    };
    let service = system.service();
    let through_service = async || {
        let request = http::Request::post(format!("/v1{}", case.path)).body(http_body_util::Full::new(body.clone()));
        let response = service.send(request.unwrap()).await;
        assert!(response.status().is_success() && response.into_body().count().await > 0);
    };
    let through_awc = bare(fake.url() + case.path, body.clone());
    let through_gateway = bare(format!("http://{}/v1{}", gateway.1, case.path), body.clone());
    let calls = (6400 / case.weight).max(4);
    let load = if body.len() > 1 << 20 { (1, calls / 2) } else { (32, calls.div_ceil(32)) };
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let bare = cpu_each(this_process(), load, &through_awc).await;
        let messages = cpu_each(this_process(), load, &through_messages).await;
        let service = cpu_each(this_process(), load, &through_service).await;
        rounds.push([bare, messages, messages / bare, service, cpu_each(gateway.0.id(), load, &through_gateway).await]);
    }
    let [bare, messages, ratio, service, gateway] =
        [0, 1, 2, 3, 4].map(|column| median(rounds.iter().map(|round| round[column])));
    let size = bytesize::ByteSize(body.len() as u64).display().si();
    println!("| {} | {size:.0} | {bare:.1} | {messages:.1} | {ratio:.2} | {service:.1} | {gateway:.1} |", case.name);
    system.shutdown().await;
    worker.stop();
}

pub async fn of_watching() {
    println!("| Providers | `GetStatus` | `GetMetrics` | `/status` | `/metrics` |\n|---|---|---|---|---|");
    for count in [2, 50, 500] {
        let fake = FakeProvider::start("fake").unwrap();
        let settings = many(&fake, count);
        let load = (1, 10_000 / count);
        let system = Understudy::start(Config::from_toml(&settings).unwrap()).unwrap();
        let folder = folder_with(&settings);
        let router = system.router();
        let gateway = Served::start(folder.path());
        let status = async || assert_eq!(router.send(GetStatus).await.unwrap().providers.len(), count);
        status().await;
        let mut costs = vec![
            cpu_each(this_process(), load, status).await,
            cpu_each(this_process(), load, async || drop(router.send(GetMetrics).await.unwrap())).await,
        ];
        for path in ["status", "metrics"] {
            let get = bare(format!("http://{}/{path}", gateway.1), Bytes::new());
            get().await;
            costs.push(cpu_each(gateway.0.id(), load, get).await);
        }
        println!("| {count} | {} |", Vec::from_iter(costs.iter().map(|cost| format!("{cost:.0}"))).join(" | "));
        system.shutdown().await;
    }
}
