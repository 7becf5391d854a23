//! Thousands of requests at once, against limits.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use understudy::{
    Complete, Config, ErrorKind, Understudy,
    testing::{Behaviour, FakeProvider},
};

use crate::measure::{cpu_since, thread_times};

const TOKENS_EACH: u64 = 120;

fn request() -> Complete {
    Complete::new("chat").user("Hello").max_tokens(100)
}

/// CPU for each request that goes through a queue, as the queue grows.
pub async fn queue_cost() {
    println!("| Waiting | µs each |\n|---|---|");
    for waiting in [1000, 1000, 5000, 20_000].into_iter().enumerate() {
        let fake = FakeProvider::start("fake").unwrap();
        let system =
            Understudy::start(Config::new().provider(fake.config().with(|p| p.max_concurrent = Some(16)))).unwrap();
        let router = system.router();
        let before = thread_times(std::process::id());
        let (round, waiting) = waiting;
        let replies: FuturesUnordered<_> = (0..waiting).map(|_| router.send(request())).collect();
        assert!(replies.all(async |reply| reply.unwrap().is_ok()).await);
        // The first round only warms up.
        if round > 0 {
            println!(
                "| {waiting} | {:.1} |",
                cpu_since(std::process::id(), &before).as_secs_f64() * 1e6 / f64::from(waiting)
            );
        }
        system.shutdown().await;
    }
}

/// 10,000 requests at once, at a provider that enforces its own limits. Each case takes a little over a minute.
pub async fn against_a_quota() {
    println!(
        "| rpm | tpm | Answered | Refused | Of those, after 1 s | 429s from the provider | Quota used in the first minute |"
    );
    println!("|---|---|---|---|---|---|---|");
    let rows: FuturesUnordered<_> =
        [(6000, 1_000_000), (12_000, 480_000)].into_iter().map(|(rpm, tpm)| burst(rpm, tpm)).collect();
    rows.for_each(async |row| println!("{row}")).await;
}

async fn burst(rpm: u64, tpm: u64) -> String {
    let fake = FakeProvider::start("fake").unwrap();
    let refusals = Arc::new(AtomicUsize::new(0));
    let counted = refusals.clone();
    let mut minute = VecDeque::<Instant>::new();
    let most = rpm.min(tpm / TOKENS_EACH);
    fake.respond_with(move |received| {
        while minute.pop_front_if(|at| received.at - *at >= Duration::from_secs(60)).is_some() {}
        if minute.len() as u64 >= most {
            counted.fetch_add(1, SeqCst);
            return Behaviour::throttle(Duration::from_secs(1));
        }
        minute.push_back(received.at);
        Behaviour::healthy().usage(20, 100).delay(Duration::from_millis(100))
    });
    let limited = fake.config().with(|provider| (provider.rpm, provider.tpm) = (Some(rpm), Some(tpm)));
    let router = Understudy::start(Config::new().provider(limited)).unwrap().router();
    let began = Instant::now();
    let mut replies: FuturesUnordered<_> = (0..10_000).map(|_| router.send(request())).collect();
    let mut answered = 0;
    let mut refused = 0;
    let mut late = 0;
    while let Some(reply) = replies.next().await {
        match reply.unwrap() {
            Ok(_) => answered += 1,
            Err(error) if error.kind() == ErrorKind::Throttled => {
                (refused, late) = (refused + 1, late + usize::from(began.elapsed() > Duration::from_secs(1)))
            }
            Err(error) => panic!("{error}"),
        }
    }
    let in_first_minute = fake.requests().iter().filter(|call| call.at < began + Duration::from_secs(60)).count();
    let used = 100.0 * in_first_minute as f64 / most as f64;
    let refusals = refusals.load(SeqCst);
    format!("| {rpm} | {tpm} | {answered} | {refused} | {late} | {refusals} | {used:.1}% |")
}
