//! The stall detector against heavy-tailed traffic, on a virtual clock. With `--nocapture` it prints the table in
//! `docs/hangs.md`.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    f64::consts::TAU,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::stall::{Finding, Stall};
use crate::policy::epoch;

const CALLS: usize = 100_000;
const HANGS: u64 = 200;
/// Spend is counted in tokens: a prompt and 50 for each second of the answer, against a probe's 8 and 16.
const PROMPT_TOKENS: f64 = 1000.0;
const PROBE_TOKENS: f64 = 24.0;

#[derive(Clone, Copy)]
struct Traffic {
    name: &'static str,
    per_second: f64,
    /// The share of calls that reason, for 5 s to 5 min. The others take about a second.
    reasoning: f64,
    /// Everything, probes too, is five times slower in every other thousand calls.
    browns_out: bool,
    /// The detector starts afresh for every ten calls, and meets the hang without history.
    is_cold: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrival,
    Reply(Duration),
    ProbeReply(Duration),
}

#[derive(Default)]
struct Counts {
    probes: usize,
    stalls: usize,
    raced: usize,
    tokens: f64,
    /// From the first hung call to the verdict.
    detected_after: Duration,
}

fn log_normal(median: f64, sigma: f64, rng: &mut SmallRng) -> f64 {
    let normal = (-2.0 * (1.0 - rng.random::<f64>()).ln()).sqrt() * (TAU * rng.random::<f64>()).cos();
    median * (sigma * normal).exp()
}

/// Runs `calls` calls; then, if it `hangs`, more that are never answered until the detector says so.
fn run(traffic: Traffic, calls: usize, hangs: bool, seed: u64, counts: &mut Counts) {
    let mut rng = SmallRng::seed_from_u64(seed);
    let mut now = epoch();
    let mut stall = Stall::new(now);
    let mut events = BinaryHeap::from([Reverse((now, Event::Arrival))]);
    let mut arrived = 0;
    let mut waiting = 0;
    let mut hung_since = None::<Instant>;
    loop {
        let slowness = if traffic.browns_out && arrived / 1000 % 2 == 1 { 5.0 } else { 1.0 };
        let look_at = stall.wants_probe_at().or(stall.verdict_at());
        let next_at = events.peek().map(|next| next.0.0);
        if let Some(at) = look_at.filter(|at| next_at.is_none_or(|next| *at <= next)) {
            now = at;
            match (stall.poll(true, now), hung_since) {
                (Some(Finding::Stalled(_)), Some(since)) => return counts.detected_after = now - since,
                (Some(Finding::Stalled(_)), None) => {
                    (counts.stalls, counts.raced) = (counts.stalls + 1, counts.raced + waiting)
                }
                (Some(Finding::Probe), _) => {
                    let takes = Duration::from_secs_f64(log_normal(0.4, 0.5, &mut rng) * slowness);
                    events.push(Reverse((now + takes, Event::ProbeReply(takes))));
                    counts.probes += 1;
                }
                (None, _) => {}
            }
            continue;
        }
        let Some(Reverse((at, event))) = events.pop() else { return };
        now = at;
        match event {
            Event::Arrival if arrived == calls && !hangs => {}
            Event::Arrival => {
                hung_since = hung_since.or((arrived == calls).then_some(now));
                let seconds = match rng.random_bool(traffic.reasoning) {
                    true => log_normal(30.0, 1.0, &mut rng).clamp(5.0, 300.0),
                    false => log_normal(1.0, 0.7, &mut rng),
                };
                let takes = Duration::from_secs_f64(seconds * slowness);
                let gap = Duration::from_secs_f64(-(1.0 - rng.random::<f64>()).ln() / traffic.per_second);
                events.extend([Reverse((now + takes, Event::Reply(takes))), Reverse((now + gap, Event::Arrival))]);
                arrived = arrived + 1;
                waiting = waiting + 1;
                counts.tokens = counts.tokens + PROMPT_TOKENS + 50.0 * seconds;
                stall.call_began(now);
            }
            _ if hung_since.is_some() => {}
            Event::ProbeReply(took) => stall.probe_answered(took, now),
            Event::Reply(took) => {
                stall.answered(took, now);
                waiting -= 1;
                if waiting == 0 {
                    stall.no_calls_left();
                }
            }
        }
    }
}

#[test]
fn hangs_are_found_and_thinking_is_left_alone() {
    let chat =
        Traffic { name: "Chat, 20 a second", per_second: 20.0, reasoning: 0.0, browns_out: false, is_cold: false };
    let thin = 1.0 / 60.0;
    println!("| Traffic | Seconds to detect (median, worst) | False stalls | Extra calls | Probes | Extra spend |");
    for traffic in [
        chat,
        Traffic { name: "Chat, 1,000 a second", per_second: 1000.0, ..chat },
        Traffic { name: "Chat, 1 a minute", per_second: thin, ..chat },
        Traffic { name: "Reasoning, 5 a second", per_second: 5.0, reasoning: 1.0, ..chat },
        Traffic { name: "Reasoning, 1 a minute", per_second: thin, reasoning: 1.0, ..chat },
        Traffic { name: "Mixed, 5 a second", per_second: 5.0, reasoning: 0.3, ..chat },
        Traffic { name: "Mixed, 1 a minute", per_second: thin, reasoning: 0.3, ..chat },
        Traffic { name: "Brown-out, 20 a second", browns_out: true, ..chat },
        Traffic { name: "Brown-out, 1 a minute", per_second: thin, browns_out: true, ..chat },
        Traffic { name: "Cold start, mixed, 1 a second", per_second: 1.0, reasoning: 0.3, is_cold: true, ..chat },
    ] {
        let mut counts = Counts::default();
        let life = if traffic.is_cold { 10 } else { CALLS };
        (0..CALLS / life).for_each(|seed| run(traffic, life, false, seed as u64, &mut counts));
        let detect = |seed| {
            let mut counts = Counts::default();
            let warm = (traffic.per_second * 5.0) as usize + 1100;
            run(traffic, if traffic.is_cold { 0 } else { warm }, true, seed, &mut counts);
            counts.detected_after.as_secs_f64()
        };
        let mut seconds: Vec<f64> = (0..HANGS).map(detect).collect();
        seconds.sort_by(f64::total_cmp);

        let median = seconds[seconds.len() / 2];
        let worst = seconds[seconds.len() - 1];
        let [stalls, raced, probes] =
            [counts.stalls, counts.raced, counts.probes].map(|count| count as f64 * 1e4 / CALLS as f64);
        let spend = 100.0 * (counts.probes as f64 * PROBE_TOKENS / counts.tokens + counts.raced as f64 / CALLS as f64);
        println!("| {} | {median:.1}, {worst:.1} | {stalls} | {raced} | {probes:.0} | {spend:.2}% |", traffic.name);
        assert!(if traffic.browns_out { stalls < 1.0 } else { counts.stalls == 0 }, "{}", traffic.name);
        assert!(spend < 0.5 && worst <= 150.0, "{}", traffic.name);
    }
}
