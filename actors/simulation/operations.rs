//! Random reloads and drains among random faults, with a cache and daily budgets, across midnight.

use rand::{RngExt, seq::IndexedRandom};

use super::*;
use crate::{Drain, Enable, Event, GetCostReport, Subscribe, Usd, store::CALENDAR};

const QUICK_SEEDS: u64 = 6;
const ALL_SEEDS: u64 = 150;
const ROUNDS: usize = 12;
const DAILY_BUDGET: f64 = 0.02;
/// An answer's price, which is also what it reserves.
const PRICE: f64 = 0.004;

/// One version of the settings. Provider `c` is always in it, has no budget, and never fails.
#[derive(Clone, Copy, Debug)]
struct Version {
    /// The model of `a` and of `b`; `None` if that provider is removed.
    models: [Option<&'static str>; 2],
    has_probes: bool,
}

impl Version {
    fn random(rng: &mut SmallRng) -> Self {
        Self {
            models: [(); 2].map(|()| *[Some("m"), Some("n"), None].choose(rng).unwrap()),
            has_probes: rng.random_bool(0.7),
        }
    }

    fn config(self, tables: &str) -> Config {
        let lines = |model: Option<&str>| {
            format!("models = {{ chat = '{}' }}\ndaily_budget_usd = {DAILY_BUDGET}", model.unwrap_or("m"))
        };
        let [a, b] = self.models.map(lines);
        let mut config = settings(&[&a, &b, ""], tables);
        config.providers.retain(|provider| self.model_of(&provider.name).is_some());
        config.health.probe = self.has_probes;
        config
    }

    fn model_of(self, provider: &str) -> Option<&'static str> {
        NAMES.iter().zip(self.models).find(|(name, _)| **name == provider).map_or(Some("m"), |(_, model)| model)
    }
}

fn answer() -> Behaviour {
    well().usage(0, 500)
}

fn behave(fake: &Fake, behaviour: Behaviour) {
    fake.script.respond_with(move |received| match received.is_probe() {
        true => behaviour.clone().usage(0, 0),
        false => behaviour.clone(),
    });
}

async fn ask(world: &World, version: Version, prompt: u32, seed: u64) {
    let (reply, _) = world.send(hello().user(prompt.to_string()).max_tokens(500)).await;
    let reply = reply.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    assert_eq!(version.model_of(reply.provider()), Some(reply.model()), "seed {seed}: {reply:?}");
}

/// Sends some requests, and changes something while they run.
async fn round(world: &World, version: &mut Version, tables: &str, rng: &mut SmallRng, seed: u64) {
    let faults = [answer(), answer(), down(), down().delay(secs(1.5)), Behaviour::hang(), answer().delay(secs(8.0))];
    for fake in &world.fakes[..2] {
        behave(fake, faults.choose(rng).unwrap().clone());
    }
    let before = *version;
    let requests: Vec<_> = (0..6).map(|_| ask(world, before, rng.random_range(0..30), seed)).collect();
    let change = async {
        sleep(secs(rng.random_range(0.1..2.0))).await;
        let name = NAMES[rng.random_range(0..2)].to_owned();
        match rng.random_range(0..4) {
            0 => drop(world.router.send(Drain(name)).await),
            1 => drop(world.router.send(Enable(name)).await),
            _ => {
                *version = Version::random(rng);
                world.reload(version.config(tables)).await;
            }
        }
    };
    tokio::join!(join_all(requests), change);
}

fn one_world(seed: u64) {
    let mut rng = SmallRng::seed_from_u64(seed);
    let folder = tempfile::tempdir().unwrap();
    let tables = format!(
        "[timeouts]\nrequest = '30s'\n[cache]\nfresh_for = '1m'\nstale_for = '1h'\n[budget]\nledger = {:?}\n\
         [prices.n]\ninput = 0.0\noutput = 8.0",
        folder.path().join("ledger")
    );
    World::run_seeded(seed, &["", "", ""], &tables, async |world, fakes| {
        CALENDAR.set(Some((Instant::now(), Duration::from_hours(24 * 90_000) - secs(rng.random_range(0.0..120.0)))));
        let mut version = Version::random(&mut rng);
        world.reload(version.config(&tables)).await;
        for _ in 0..ROUNDS {
            let mut events = world.router.send(Subscribe).await.unwrap();
            let probes = || fakes.iter().map(|fake| fake.seen(Received::is_probe).len()).sum::<usize>();
            let probes_before = probes();
            round(world, &mut version, &tables, &mut rng, seed).await;
            let has_stalled = admin::pending(&mut events).iter().any(|event| matches!(event, Event::Stalled { .. }));
            assert!(!has_stalled || probes() > probes_before, "seed {seed}: {version:?}");
        }
        assert_budgets_held(world, seed).await;
        assert_settles(world, version, &tables, seed).await;
    });
    CALENDAR.set(None);
}

async fn assert_budgets_held(world: &World, seed: u64) {
    let report = world.router.send(GetCostReport).await.unwrap();
    for row in report.rows.iter().filter(|row| &*row.provider != "c") {
        let same = report.rows.iter().filter(|other| other.day == row.day && other.provider == row.provider);
        let spent: Usd = same.map(|other| other.totals.cost_usd).sum();
        // Probes are outside the budget.
        assert!(spent.as_dollars() < DAILY_BUDGET + PRICE, "seed {seed}: {report:?}");
    }
}

/// A removed provider is left alone, and serves again when it is added back on another day.
async fn assert_settles(world: &World, version: Version, tables: &str, seed: u64) {
    let calls = || {
        Vec::from_iter((0..2).filter(|n| version.models[*n].is_none()).map(|n| world.fakes[n].script.received().len()))
    };
    let before = calls();
    sleep(secs(120.0)).await;
    assert_eq!(calls(), before, "seed {seed}");

    world.fakes.iter().for_each(|fake| behave(fake, answer()));
    world.reload(Version { models: [Some("m"); 2], has_probes: true }.config(tables)).await;
    world.router.send(Enable("a".into())).await.unwrap().unwrap();
    CALENDAR.set(Some((Instant::now(), Duration::from_hours(24 * 90_002))));
    sleep(secs(60.0)).await;
    assert_eq!(world.send(hello().skip_cache()).await.0.unwrap().provider(), "a", "seed {seed}");
}

#[test]
fn no_reload_or_drain_loses_a_request_or_passes_a_budget() {
    (0..QUICK_SEEDS).for_each(one_world);
}

#[test]
#[ignore = "slow"]
fn nor_in_more_random_worlds() {
    (QUICK_SEEDS..ALL_SEEDS).for_each(one_world);
}
