//! The whole policy under random faults, hangs and cancellations, for thousands of seeds.

use std::{
    collections::BTreeMap,
    sync::{Mutex, atomic::Ordering::SeqCst},
};

use rand::{RngExt, seq::IndexedRandom};
use tokio::time::timeout;

use super::*;
use crate::{BreakerState, Ending, ErrorKind, Event, GetCostReport, GetMetrics, Subscribe, Usd, Verdict, store::lock};

const QUICK_SEEDS: u64 = 25;
const ALL_SEEDS: u64 = 2000;
const REQUESTS: usize = 12;
const MAX_ATTEMPTS: usize = 6;

struct PlannedRequest {
    mark: String,
    after: Duration,
    patience: Duration,
    is_stream: bool,
    has_side_effects: bool,
}

/// How often each request may have been run, by its mark.
type Runs = Arc<Mutex<BTreeMap<String, usize>>>;

/// Answers with the request's mark, except for a share of calls. From the call `dies_at` on, it has one fault for good.
fn misbehave(fake: &Fake, flakiness: f64, dies_at: usize, mut rng: SmallRng, runs: Runs) {
    let mut calls = 0;
    let fatal = rng.random_range(0..8);
    let disconnects = fake.disconnects.clone();
    fake.script.respond_with(move |received| {
        calls += 1;
        let mark = received.json()["messages"][0]["content"].as_str().unwrap_or_default().to_owned();
        let answer = Behaviour::answer(format!("for {mark}")).delay(secs(rng.random_range(0.05..0.5))).pace(secs(0.01));
        let fault =
            if calls >= dies_at { Some(fatal) } else { rng.random_bool(flakiness).then(|| rng.random_range(0..8)) };
        let (behaviour, is_run) = match fault {
            None => (answer, true),
            Some(0) => (down(), true),
            Some(1) => (Behaviour::hang(), true),
            Some(2) => (Behaviour::disconnect(), true),
            Some(3) => (answer.cut_after(1), true),
            Some(4) => (answer.hang_after(1), true),
            Some(5) => (Behaviour::throttle(secs(rng.random_range(0.0..90.0))), false),
            Some(6) => (Behaviour::error(401, "bad key"), false),
            Some(_) => (Behaviour::error(400, "prompt is too long"), false),
        };
        disconnects.fetch_add(usize::from(fault == Some(2)), SeqCst);
        *lock(&runs).entry(mark).or_default() += usize::from(is_run);
        behaviour
    });
}

async fn send_planned(world: &World, planned: &PlannedRequest) -> Option<Result<Reply, Error>> {
    sleep(planned.after).await;
    let request = Complete::new("chat").user(&planned.mark).field("background", planned.has_side_effects);
    let asking = async {
        if planned.is_stream {
            world.stream(request.stream().restart_on_cut()).await.1
        } else {
            world.send(request).await.0
        }
    };
    timeout(planned.patience, asking).await.ok()
}

fn one_world(seed: u64) {
    let mut rng = SmallRng::seed_from_u64(seed);
    let count = rng.random_range(1..=3);
    // In half the worlds one provider never fails, so nothing excuses losing a request.
    let sound = rng.random_bool(0.5).then(|| rng.random_range(0..count));
    let lines = ["", "", "tries = 2", "max_concurrent = 2", "rpm = 10", "priority = 1", "tpm = 3000"];
    let providers: Vec<&str> =
        (0..count).map(|index| if sound == Some(index) { "" } else { lines.choose(&mut rng).unwrap() }).collect();
    let rest = *["", "[hedge]\nafter = '300ms'\nbudget = 0.5", "[health]\nprobe = false"].choose(&mut rng).unwrap();
    let planned = |n: usize| PlannedRequest {
        mark: format!("mark-{n}"),
        after: secs(rng.random_range(0.0..8.0)),
        patience: secs(if rng.random_bool(0.2) { rng.random_range(0.0..4.0) } else { 1e5 }),
        is_stream: rng.random_bool(0.4),
        has_side_effects: rng.random_bool(0.15),
    };
    let requests: Vec<_> = (0..REQUESTS).map(planned).collect();
    let runs = Runs::default();

    World::run_seeded(
        seed,
        &providers,
        &format!("[timeouts]\nrequest = '90s'\nfirst_token = '90s'\n{rest}"),
        async |world, fakes| {
            for (index, fake) in fakes.iter().enumerate() {
                let (flakiness, dies_at) = if sound == Some(index) {
                    (0.0, usize::MAX)
                } else {
                    (rng.random_range(0.0..0.6), rng.random_range(0..20))
                };
                misbehave(fake, flakiness, dies_at, SmallRng::from_rng(&mut rng), runs.clone());
                fake.refuses.set(sound != Some(index) && rng.random_bool(0.1));
            }
            let mut events = world.router.send(Subscribe).await.unwrap();
            let ends = join_all(requests.iter().map(|planned| send_planned(world, planned))).await;
            let mut told = Some(Usd::ZERO);
            for (planned, end) in requests.iter().zip(&ends) {
                let context = format!("seed {seed}, {}: {end:?}", planned.mark);
                let run = lock(&runs).get(&planned.mark).copied().unwrap_or(0);
                assert!(!planned.has_side_effects || run <= 1, "{context}");
                let attempts = match end {
                    Some(Ok(reply)) => {
                        assert_eq!(reply.text(), format!("for {}", planned.mark), "{context}");
                        reply.attempts()
                    }
                    Some(Err(error)) => {
                        let may_have_acted = planned.has_side_effects
                            && matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Cut);
                        let asked_all = NAMES[..count].iter().all(|name| {
                            [" (m)", " has", " is", " asked"]
                                .iter()
                                .any(|verb| error.to_string().contains(&format!(" {name}{verb}")))
                        });
                        assert!(may_have_acted || (sound.is_none() && asked_all), "{context}");
                        error.attempts()
                    }
                    None => {
                        assert!(planned.patience < secs(5.0), "{context}");
                        told = None;
                        continue;
                    }
                };
                // A first try at each further provider is outside `max_attempts`, and so may be a failure to connect.
                let is_unsent = |attempt: &&crate::Attempt| {
                    attempt.message.as_ref().is_some_and(|why| why.starts_with("could not connect"))
                };
                let counted =
                    attempts.iter().filter(|attempt| attempt.verdict != Verdict::Abandoned && !is_unsent(attempt));
                assert!(counted.count() < MAX_ATTEMPTS + count, "{context}");
                told = told.map(|told| told + attempts.iter().filter_map(|attempt| attempt.cost.usd()).sum());
            }

            let report = world.router.send(GetCostReport).await.unwrap();
            assert!(
                told.is_none_or(|told| told == report.total.cost_usd - report.probes.cost_usd),
                "seed {seed}: {report:?}"
            );
            assert_counts_agree(world, &ends, &admin::pending(&mut events), seed).await;
            assert_recovers(world, count, seed).await;
        },
    );
}

/// Events, status and metrics tell the same story as the callers and the fakes.
async fn assert_counts_agree(world: &World, ends: &[Option<Result<Reply, Error>>], events: &[Event], seed: u64) {
    let status = world.router.send(GetStatus).await.unwrap();
    let metrics = world.router.send(GetMetrics).await.unwrap();
    let metric = |start: &str| {
        let lines = metrics.lines().filter(|line| line.starts_with(&format!("understudy_{start}")));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum::<usize>()
    };
    let ending_of = |end: &Option<Result<Reply, Error>>| match end {
        Some(Ok(reply)) if reply.attempts().len() == 1 => Ending::Answered,
        Some(Ok(_)) => Ending::Rescued,
        Some(Err(error)) if error.kind() == ErrorKind::Rejected => Ending::Rejected,
        Some(Err(_)) => Ending::Lost,
        None => Ending::Abandoned,
    };
    let crate::Requests { answered, rescued, rejected, lost, abandoned, .. } = status.requests;
    let endings = [Ending::Answered, Ending::Rescued, Ending::Rejected, Ending::Lost, Ending::Abandoned];
    let mut surplus = 0;
    for (wanted, in_status) in endings.into_iter().zip([answered, rescued, rejected, lost, abandoned]) {
        let in_events = events
            .iter()
            .filter(|event| matches!(event, Event::RequestFinished { ending, .. } if *ending == wanted))
            .count();
        let in_metrics = metric(&format!("requests_total{{ending=\"{wanted:?}").to_lowercase());
        assert_eq!([in_events, in_metrics], [in_status as usize; 2], "seed {seed}: {wanted:?}");
        // A caller who leaves between a stream's finish and its last byte has been answered all the same.
        surplus += in_events as i64 - ends.iter().filter(|end| ending_of(end) == wanted).count() as i64;
        assert!(surplus == 0 || (surplus > 0 && wanted != Ending::Abandoned), "seed {seed}: {wanted:?}");
    }
    let count = |is_wanted: fn(&Event) -> bool| events.iter().filter(|event| is_wanted(event)).count();
    assert_eq!(count(|event| matches!(event, Event::Failover { .. })), metric("failovers_total"), "seed {seed}");
    assert_eq!(count(|event| matches!(event, Event::Throttled { .. })), metric("throttles_total"), "seed {seed}");
    for (provider, fake) in status.providers.iter().zip(world.fakes.iter()).filter(|(_, fake)| !fake.refuses.get()) {
        let calls = provider.vitals.attempts.values().sum::<u64>() as usize;
        let name = &provider.name;
        assert_eq!(calls, metric(&format!("attempts_total{{provider=\"{name}\"")), "seed {seed}");
        // A call on a connection that has just been closed is sent again within its attempt.
        let resent = fake.requests() - calls;
        assert!(resent <= fake.disconnects.load(SeqCst), "seed {seed}: {name}");
    }
}

/// A leaked slot, trial or place in a queue would keep a mended provider from closing its breaker.
async fn assert_recovers(world: &World, count: usize, seed: u64) {
    for fake in world.fakes.iter() {
        fake.set(well());
        fake.refuses.set(false);
    }
    sleep(secs(200.0)).await;
    for (index, name) in NAMES[..count].iter().enumerate() {
        let answers = world.traffic(3, 0.0, |_| hello().providers([*name])).await;
        let status = world.status(index).await;
        let found = (sources(&answers), status.breaker, status.in_flight, status.queued);
        assert_eq!(found, (name.repeat(3), BreakerState::Closed, 0, 0), "seed {seed}: {answers:?}");
    }
}

#[test]
fn random_worlds_keep_every_promise() {
    (0..QUICK_SEEDS).for_each(one_world);
}

#[test]
#[ignore = "slow"]
fn more_random_worlds_keep_every_promise() {
    (QUICK_SEEDS..ALL_SEEDS).for_each(one_world);
}
