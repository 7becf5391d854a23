//! The real actors, client and fake provider on a paused clock, joined by pipes in place of sockets. Minutes pass in
//! microseconds, and every time is exact.

mod admin;
mod chaos;
mod failover;
mod hangs;
mod limits;
mod money;
mod operations;
mod overload;
mod reloads;
mod routes;

use std::{cell::Cell, io, rc::Rc, sync::Arc, time::Duration};

use actix::Addr;
use futures_util::future::join_all;
use rand::{SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, sleep};

use super::Supervisor;
use crate::{
    Complete, CompleteStream, Config, Error, GetStatus, ProviderStatus, Reply, Router, StreamEvent,
    testing::{Behaviour, Received, Script, serve},
    upstream::in_memory,
};

const NAMES: [&str; 3] = ["a", "b", "c"];

fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

fn hello() -> Complete {
    Complete::new("chat").user("Hello")
}

/// A healthy provider takes a tenth of a second.
fn well() -> Behaviour {
    Behaviour::healthy().delay(secs(0.1))
}

fn down() -> Behaviour {
    Behaviour::error(503, "down")
}

/// A provider for each of `providers`, which are lines of settings, and the tables in `rest`.
fn settings(providers: &[&str], rest: &str) -> Config {
    let table = |(name, lines): (&str, &&str)| {
        let models = if lines.contains("models") { "" } else { "models = { chat = 'm' }" };
        format!("[[provider]]\nname = '{name}'\nbase_url = 'http://{name}/v1'\nproxy = false\n{models}\n{lines}\n")
    };
    let tables: String = NAMES.into_iter().zip(providers).map(table).collect();
    Config::from_toml(&format!("{tables}{rest}\n[prices.m]\ninput = 2.0\noutput = 8.0")).unwrap()
}

struct Fake {
    script: Arc<Script>,
    refuses: Cell<bool>,
    max_connections: Cell<usize>,
    disconnects: Arc<std::sync::atomic::AtomicUsize>,
}

impl Fake {
    fn set(&self, behaviour: Behaviour) {
        self.script.respond_with(move |_| behaviour.clone());
    }

    /// Probes and pings are still answered.
    fn set_for_requests(&self, behaviour: Behaviour) {
        self.script.respond_with(move |received| if received.is_request() { behaviour.clone() } else { well() });
    }

    fn seen(&self, kind: fn(&Received) -> bool) -> Vec<Received> {
        self.script.received().into_iter().filter(kind).collect()
    }

    fn requests(&self) -> usize {
        self.seen(Received::is_request).len()
    }
}

struct World {
    router: Addr<Router>,
    fakes: Rc<[Fake; 3]>,
}

/// A request's end, and the seconds that it took.
type Timed = (Result<Reply, Error>, f64);

impl World {
    fn run(providers: &[&str], rest: &str, test: impl AsyncFnOnce(&Self, &[Fake; 3])) {
        Self::run_seeded(0, providers, rest, test);
    }

    fn run_seeded(seed: u64, providers: &[&str], rest: &str, test: impl AsyncFnOnce(&Self, &[Fake; 3])) {
        let config = settings(providers, rest);
        let fakes = Rc::new(NAMES.map(|name| Fake {
            script: Arc::new(Script::new(name)),
            refuses: Cell::new(false),
            max_connections: Cell::new(usize::MAX),
            disconnects: Arc::default(),
        }));
        fakes.iter().for_each(|fake| fake.set(well()));
        let network = fakes.clone();
        in_memory::install(move |host| {
            let fake = &network[NAMES.iter().position(|name| *name == host).unwrap()];
            // Each open connection holds the script, and so does the fake itself.
            if fake.refuses.get() || Arc::strong_count(&fake.script) > fake.max_connections.get() {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            let (ours, theirs) = tokio::io::duplex(16 << 10);
            tokio::task::spawn_local(serve(theirs, fake.script.clone()));
            Ok(ours)
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        tokio::task::LocalSet::new().block_on(&runtime, async {
            let system = Supervisor::prepare(config, SmallRng::seed_from_u64(seed)).unwrap()();
            let router = Router::launch(system.clone(), None, Vec::new());
            test(&Self { router, fakes: fakes.clone() }, &fakes).await;
            system.shut_down().await;
        });
    }

    async fn send(&self, request: Complete) -> Timed {
        let began = Instant::now();
        (self.router.send(request).await.unwrap(), began.elapsed().as_secs_f64())
    }

    async fn reply(&self) -> Reply {
        self.send(hello()).await.0.unwrap()
    }

    async fn error(&self, request: Complete) -> (Error, f64) {
        let (result, took) = self.send(request).await;
        (result.unwrap_err(), took)
    }

    /// `count` requests, `gap` seconds apart whatever becomes of them.
    async fn traffic(&self, count: u32, gap: f64, request: impl Fn(u32) -> Complete) -> Vec<Timed> {
        let one = async |n| {
            sleep(secs(gap) * n).await;
            self.send(request(n)).await
        };
        futures_util::StreamExt::collect((0..count).map(one).collect::<futures_util::stream::FuturesOrdered<_>>()).await
    }

    async fn warm_up(&self) {
        join_all((0..40).map(|_| self.reply())).await;
    }

    /// A stream's text with its seams marked, and its end.
    async fn stream(&self, request: CompleteStream) -> (String, Result<Reply, Error>) {
        let mut text = String::new();
        let mut stream = match self.router.send(request).await.unwrap() {
            Ok(stream) => stream,
            Err(error) => return (text, Err(error)),
        };
        loop {
            match stream.next().await.expect("a stream ends in a finish or an error") {
                Ok(StreamEvent::Text(more)) => text += &more,
                Ok(StreamEvent::Continued { provider }) => text += &format!("<continued by {provider}>"),
                Ok(StreamEvent::Restart { provider }) => text += &format!("<restarted by {provider}>"),
                Ok(StreamEvent::Finish(reply)) => return (text, Ok(*reply)),
                Ok(_) => {}
                Err(error) => return (text, Err(error)),
            }
        }
    }

    async fn status(&self, provider: usize) -> ProviderStatus {
        self.router.send(GetStatus).await.unwrap().providers.swap_remove(provider)
    }
}

/// Who answered each request; `!` for an error.
fn sources(answers: &[Timed]) -> String {
    answers.iter().map(|(result, _)| result.as_ref().map_or("!", Reply::provider)).collect()
}

fn slowest(answers: &[Timed]) -> f64 {
    answers.iter().map(|(_, took)| *took).fold(0.0, f64::max)
}

/// Attempts in short, such as `a:fault b:success`.
fn verdicts(attempts: &[crate::Attempt]) -> String {
    attempts.iter().map(|attempt| format!("{}:{}", attempt.provider, attempt.verdict)).collect::<Vec<_>>().join(" ")
}
