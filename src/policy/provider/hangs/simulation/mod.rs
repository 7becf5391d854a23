//! The detector against heavy-tailed traffic. With `--nocapture`, the tests print the table in `docs/hangs.md`.

mod world;

use std::time::Duration;

use self::world::World;

/// Requests for each row while nothing is wrong.
const REQUESTS: usize = 20_000;
/// Runs for each fault in each row.
const RUNS: u64 = 40;
const MAX_EXTRA_SPEND: f64 = 0.02;

#[derive(Clone, Copy, PartialEq)]
enum Arrivals {
    /// A Poisson process.
    PerSecond(f64),
    /// One caller, who sends the next request a second after each answer.
    OneAtATime,
}

#[derive(Clone, Copy)]
struct Traffic {
    arrivals: Arrivals,
    /// The share of requests that reason, for 5 s to 5 min. The others take about a second.
    reasoning: f64,
    /// Requests before a fault.
    history: usize,
    deadline: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    /// Nothing is answered any more.
    Hang,
    /// One attempt is never answered, and all else is well.
    OneStuck,
    /// Everything, probes too, takes ten times as long.
    BrownOut,
}

const CHAT: Traffic =
    Traffic { arrivals: Arrivals::PerSecond(20.0), reasoning: 0.0, history: 300, deadline: Duration::from_mins(30) };
const THIN: Arrivals = Arrivals::PerSecond(1.0 / 60.0);

/// Checks one row. `bounds` has, for each fault, the most seconds that the median run and the worst run may take.
fn check(name: &str, traffic: Traffic, bounds: [[u16; 2]; 3]) {
    let rescues = [Fault::Hang, Fault::OneStuck, Fault::BrownOut].map(|fault| {
        let rescue = |seed| {
            let mut world = World::new(traffic, seed);
            world.run(traffic.history);
            world.seconds_to_rescue(fault)
        };
        let mut seconds: Vec<_> = (0..RUNS).map(rescue).collect();
        seconds.sort_by(f64::total_cmp);
        [seconds[seconds.len() / 2], seconds[seconds.len() - 1]]
    });

    // A process with little history is a short-lived one, so it starts afresh after every 30 requests.
    let lifetime = if traffic.history < CHAT.history { 30 } else { REQUESTS };
    let run = |seed| {
        let mut world = World::new(traffic, seed as u64);
        world.run(lifetime);
        world
    };
    let worlds: Vec<_> = (0..REQUESTS / lifetime).map(run).collect();
    let sum = |of: fn(&World) -> f64| worlds.iter().map(of).sum::<f64>();
    let extra = sum(|world| world.extra_tokens) / sum(|world| world.useful_tokens);
    let steered = sum(|world| world.steered as f64) / REQUESTS as f64;
    let stalls = sum(|world| world.stalls as f64);

    let cells = rescues.map(|[median, worst]| format!("{median:.1}, {worst:.1}")).join(" | ");
    println!("| {name} | {cells} | {:.2}% | {:.2}% | {stalls} |", extra * 100.0, steered * 100.0);
    assert!(extra <= MAX_EXTRA_SPEND && steered < 0.01, "{name}");
    assert!(
        rescues.iter().flatten().zip(bounds.iter().flatten()).all(|(seconds, bound)| *seconds <= f64::from(*bound)),
        "{name}"
    );
}

#[test]
#[ignore = "slow"]
#[rustfmt::skip]
fn steady_traffic() {
    let steady = Arrivals::PerSecond(5.0);
    check("Chat, 20 a second", CHAT, [[5, 12], [14, 25], [6, 12]]);
    check("Chat, 1 a minute", Traffic { arrivals: THIN, ..CHAT }, [[10, 13], [21, 21], [7, 280]]);
    check("Mixed, 5 a second", Traffic { arrivals: steady, reasoning: 0.3, history: 1500, ..CHAT }, [[6, 9], [380, 470], [6, 12]]);
    check("Mixed, 1 a minute", Traffic { arrivals: THIN, reasoning: 0.3, ..CHAT }, [[24, 26], [330, 510], [30, 490]]);
    check("Reasoning, 5 a second", Traffic { arrivals: steady, reasoning: 1.0, history: 1500, ..CHAT }, [[5, 9], [440, 550], [21, 75]]);
    check("Reasoning, 1 a minute", Traffic { arrivals: THIN, reasoning: 1.0, ..CHAT }, [[17, 26], [390, 560], [5, 56]]);
}

#[test]
#[rustfmt::skip]
#[ignore = "slow"]
fn lone_callers_and_deadlines() {
    let lone = Traffic { arrivals: Arrivals::OneAtATime, history: 12, ..CHAT };
    let hurried = Traffic { deadline: Duration::from_secs(6), ..lone };
    check("One caller, chat", lone, [[9, 15], [41, 46], [7, 40]]);
    check("One caller, mixed", Traffic { reasoning: 0.3, ..lone }, [[19, 29], [600, 600], [22, 135]]);
    check("One caller, reasoning", Traffic { reasoning: 1.0, ..lone }, [[16, 26], [600, 600], [7, 23]]);
    check("The first request, chat", Traffic { history: 0, ..lone }, [[13, 13], [241, 241], [8, 600]]);
    check("The first request, a deadline of 6 s", Traffic { history: 0, ..hurried }, [[4, 4], [4, 4], [5, 19]]);
    check("One caller, chat, a deadline of 30 s", Traffic { deadline: Duration::from_secs(30), ..lone }, [[9, 13], [16, 25], [7, 18]]);
}
