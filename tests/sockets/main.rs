//! The library, the gateway and the command, over real sockets on loopback.

#[cfg(target_os = "linux")]
mod abuse;
mod agents;
mod authorization;
mod batch;
mod command;
mod conversations;
mod endpoints;
mod gateway;
mod library;
mod operating;
mod outages;
#[cfg(unix)]
mod redis;
mod refusals;
mod released;
mod settings;
#[path = "../support/mod.rs"]
mod support;
mod tls;
mod traps;
mod vendors;

use std::time::Duration;

use understudy::{
    Addr, Attempt, Complete, Config, Error, Reply, Router, StreamEvent, Understudy, testing::FakeProvider,
};

use self::support::*;

const KEY: &str = "sk-primary-0123456789abcdef";

/// Two fakes, and settings for them.
struct Pair {
    primary: FakeProvider,
    backup: FakeProvider,
}

impl Pair {
    fn new() -> Self {
        Self { primary: FakeProvider::start("primary").unwrap(), backup: FakeProvider::start("backup").unwrap() }
    }

    fn config(&self) -> Config {
        Config::new()
            .provider(self.primary.config().model("chat", "big").api_key(KEY))
            .provider(self.backup.config().model("chat", "small"))
    }

    fn router(&self) -> Addr<Router> {
        start(self.config())
    }
}

fn start(config: Config) -> Addr<Router> {
    Understudy::start(config).unwrap().router()
}

fn hello() -> Complete {
    Complete::new("chat").user("Hello")
}

async fn ask(router: &Addr<Router>) -> Reply {
    router.send(hello()).await.unwrap().unwrap()
}

/// A stream's text, and its end.
async fn stream(router: &Addr<Router>, request: Complete) -> (String, Result<Reply, Error>) {
    let mut stream = router.send(request.stream()).await.unwrap().unwrap();
    let mut text = String::new();
    loop {
        match stream.next().await.expect("a stream ends in a finish or an error") {
            Ok(StreamEvent::Text(more)) => text += &more,
            Ok(StreamEvent::Finish(reply)) => return (text, Ok(*reply)),
            Ok(_) => {}
            Err(error) => return (text, Err(error)),
        }
    }
}

/// Attempts in short, such as `primary:fault backup:success`.
fn verdicts(attempts: &[Attempt]) -> String {
    attempts.iter().map(|attempt| format!("{}:{}", attempt.provider, attempt.verdict)).collect::<Vec<_>>().join(" ")
}
