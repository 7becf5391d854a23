//! Limits and the queue.

use tokio::time::timeout;

use super::*;
use crate::{ErrorKind, Priority};

fn finishing_order(answers: &[Timed], gap: f64) -> Vec<usize> {
    let mut order: Vec<usize> = (0..answers.len()).collect();
    order.sort_by(|a, b| (answers[*a].1 + gap * *a as f64).total_cmp(&(answers[*b].1 + gap * *b as f64)));
    order
}

#[test]
fn overflow_spills_unless_the_provider_is_worth_waiting_for() {
    let rest = "[queue]\nmax_wait = '1050ms'";
    for (on_limit, expected) in [("spill", "a".repeat(10) + &"b".repeat(15)), ("wait", "a".repeat(20) + "!!!!!")] {
        World::run(&[&format!("rpm = 600\non_limit = '{on_limit}'"), ""], rest, async |world, _| {
            let answers = world.traffic(25, 0.0, |_| hello()).await;
            assert_eq!(sources(&answers), expected);
            for (error, took) in answers.iter().filter_map(|(end, took)| Some((end.as_ref().err()?, *took))) {
                assert_eq!((error.kind(), error.retry_after(), took), (ErrorKind::Throttled, Some(secs(1.1)), 0.0));
            }
        });
    }
}

#[test]
fn a_waiter_is_served_at_the_very_end_of_its_wait_or_told_as_soon_as_it_is_displaced() {
    World::run(&["rpm = 60"], "[queue]\nmax_wait = '3s'", async |world, _| {
        let request = |n| hello().priority(if n < 13 { Priority::Background } else { Priority::Interactive });
        let answers = world.traffic(14, 0.0, request).await;
        assert_eq!((sources(&answers), answers[12].1), ("a".repeat(12) + "!a", 0.0));
    });
}

#[test]
fn waiting_for_one_provider_covers_its_short_rests_and_keeps_earlier_ones_in_play() {
    World::run(
        &["max_concurrent = 1", "rpm = 2\non_limit = 'wait'", ""],
        "[queue]\nmax_wait = '10s'",
        async |world, [a, b, _]| {
            a.set(well().delay(secs(2.0)));
            b.script.queue([Behaviour::throttle(secs(1.0))]);
            assert_eq!(sources(&world.traffic(3, 0.6, |_| hello()).await).matches(['a', 'b']).count(), 3);
        },
    );
}

#[test]
fn a_burst_beyond_a_whole_minute_is_refused_at_once_too() {
    for limits in ["rpm = 600", "rpm = 1200\ntpm = 48000"] {
        World::run(&[limits], "", async |world, [a, ..]| {
            // What each reserves.
            a.set(well().usage(20, 100));
            let answers = world.traffic(1000, 0.0, |_| hello().max_tokens(100)).await;
            let refusals: Vec<_> = answers.iter().filter(|(end, _)| end.is_err()).map(|(_, took)| *took).collect();
            assert!(
                refusals.len() > 300 && refusals.iter().all(|took| *took == 0.0) && slowest(&answers) > 64.8,
                "{limits}: {refusals:?}"
            );
        });
    }
}

#[test]
fn a_burst_fills_the_queues_of_all_providers() {
    World::run(&["rpm = 600", "rpm = 1200"], "[queue]\nmax_wait = '10s'", async |world, _| {
        let sources = sources(&world.traffic(400, 0.0, |_| hello()).await);
        assert_eq!(['a', 'b'].map(|name| sources.matches(name).count()), [110, 220]);
    });
}

#[test]
fn waiters_go_by_priority_then_arrival_and_one_who_leaves_gives_up_its_place() {
    World::run(&["max_concurrent = 1"], "", async |world, [a, ..]| {
        let request = |n| hello().priority(if n % 2 == 1 { Priority::Background } else { Priority::Interactive });
        let leaver = async {
            sleep(secs(0.005)).await;
            timeout(secs(0.05), world.send(hello())).await
        };
        let (answers, _) = tokio::join!(world.traffic(6, 0.01, request), leaver);
        assert_eq!((finishing_order(&answers, 0.01), a.requests()), (vec![0, 2, 4, 1, 3, 5], 6));
    });
}

#[test]
fn a_large_request_is_not_starved_and_unused_tokens_come_back() {
    World::run(&["tpm = 10000"], "", async |world, [a, ..]| {
        a.set(well().usage(10, 90).delay(secs(1.0)));
        let answers = world.traffic(12, 0.3, |n| hello().max_tokens(if n == 2 { 9500 } else { 1000 })).await;
        assert_eq!(finishing_order(&answers, 0.3)[..3], [0, 1, 2]);
        assert!(sources(&answers) == "a".repeat(12) && slowest(&answers) < 5.0, "{answers:?}");
    });
}

#[test]
fn a_models_own_limit_leaves_its_sibling_free() {
    World::run(
        &["models = { chat = 'm', other = 'n' }\nmax_concurrent = 3\nlimits.m.rpm = 1"],
        "",
        async |world, _| {
            let answers =
                world.traffic(4, 0.2, |n| Complete::new(if n < 3 { "chat" } else { "other" }).user("Hi")).await;
            assert_eq!((sources(&answers), answers[1].1.round(), answers[3].1.round()), ("aa!a".into(), 60.0, 0.0));
        },
    );
}

#[test]
fn a_spent_quota_in_the_headers_rests_the_provider_before_a_429() {
    World::run(&["", ""], "", async |world, [a, ..]| {
        let last = well().header("x-ratelimit-remaining-requests", "0").header("x-ratelimit-reset-requests", "3s");
        a.script.queue([last.clone(), well(), last]);
        assert_eq!(sources(&world.traffic(5, 1.0, |_| hello()).await), "abbba");
        world.stream(hello().stream()).await.1.unwrap();
        assert_eq!(world.reply().await.provider(), "b");
    });
}

#[test]
fn waiters_move_on_when_their_provider_goes_down() {
    World::run(&["rpm = 60\non_limit = 'wait'", ""], "", async |world, [a, ..]| {
        a.set(Behaviour::error(401, "bad key").delay(secs(0.1)));
        let answers = world.traffic(40, 0.0, |_| hello()).await;
        assert!(sources(&answers) == "b".repeat(40) && slowest(&answers) < 0.3);
    });
}

#[test]
fn the_queue_and_the_bytes_held_are_bounded() {
    World::run(&["max_concurrent = 1"], "[queue]\ncapacity = 2\nmax_buffered = '10KB'", async |world, _| {
        assert_eq!(sources(&world.traffic(4, 0.0, |_| hello()).await), "aaa!");
        let answers = world.traffic(2, 0.0, |_| hello().user("x".repeat(6000))).await;
        assert_eq!(answers[1].0.as_ref().unwrap_err().kind(), ErrorKind::Overloaded);
        assert!(world.send(hello().user("x".repeat(6000))).await.0.is_ok());
    });
}

#[test]
fn input_and_output_are_limited_apart_and_anthropic_counts_neither_cache_reads_nor_the_cap() {
    let limits = "input_tpm = 10000\noutput_tpm = 4000\n";
    let agent = |_| hello().max_tokens(128_000);
    let anthropic = format!("{limits}preset = 'anthropic'\napi_key_env = 'CARGO_PKG_NAME'");
    for (settings, expected) in [(limits, "abbbbb"), (&anthropic, "aaaaaa")] {
        World::run(&[settings, ""], "", async |world, _| {
            assert_eq!(sources(&world.traffic(6, 0.0, agent).await), expected);
        });
    }
    for (cached, expected) in [(0, "aabb"), (4900, "aaaa")] {
        World::run(&[&anthropic, ""], "", async |world, [a, ..]| {
            let usage = serde_json::json!({"input_tokens": 5000 - cached, "cache_read_input_tokens": cached, "output_tokens": 1});
            let reply =
                serde_json::json!({"type": "message", "content": [], "stop_reason": "end_turn", "usage": usage});
            a.set(Behaviour::body(200, reply.to_string()));
            assert_eq!(sources(&world.traffic(4, 1.0, agent).await), expected);
        });
    }
}
