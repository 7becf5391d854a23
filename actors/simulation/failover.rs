//! Choosing, going on, breakers and pings.

use serde_json::json;

use super::*;
use crate::{BreakerState, ErrorKind, Health};

#[test]
fn a_failing_primary_costs_five_calls_and_no_time_and_comes_back() {
    World::run(&["", ""], "", async |world, [a, ..]| {
        a.set(down());
        let answers = world.traffic(100, 0.05, |_| hello()).await;
        assert_eq!((sources(&answers), a.requests()), ("b".repeat(100), 5));
        assert!(slowest(&answers) < 0.11);
        assert_eq!(
            (world.status(0).await.health, world.status(0).await.reason.unwrap()),
            (Health::Unavailable, "HTTP 503".into())
        );
        a.set(well());
        sleep(secs(5.2)).await;
        assert_eq!(world.status(0).await.breaker, BreakerState::HalfOpen);
        assert_eq!(sources(&world.traffic(5, 0.0, |_| hello()).await), "aaabb");
        assert_eq!(
            (world.status(0).await.health, world.status(0).await.breaker),
            (Health::Healthy, BreakerState::Closed)
        );
    });
}

#[test]
fn tries_asks_the_same_provider_again_before_going_on() {
    World::run(&["tries = 3", ""], "", async |world, [a, ..]| {
        a.script.queue([down(), Behaviour::throttle(secs(2.0))]);
        let (reply, took) = world.send(hello()).await;
        assert_eq!(verdicts(reply.unwrap().attempts()), "a:fault a:throttled a:success");
        assert!((2.1..2.7).contains(&took), "{took}");
        a.script.queue([down(), down(), down()]);
        assert_eq!(verdicts(world.reply().await.attempts()), "a:fault a:fault a:fault b:success");
        assert_eq!(world.status(0).await.consecutive_failures, 1);
        a.script.queue([Behaviour::throttle(secs(61.0))]);
        assert_eq!(verdicts(world.reply().await.attempts()), "a:throttled b:success");
    });
}

#[test]
fn repeats_stop_at_max_attempts_but_every_provider_gets_a_first_try() {
    for (most, expected) in [(1, "a:fault b:fault c:fault"), (5, "a:fault b:fault c:fault a:fault b:fault")] {
        World::run(
            &["", "", ""],
            &format!("[retry]\nmax_attempts = {most}\n[queue]\noutage_wait = '0s'"),
            async |world, fakes| {
                fakes.iter().for_each(|fake| fake.set(down()));
                let (error, _) = world.error(hello()).await;
                assert_eq!((error.kind(), verdicts(error.attempts())), (ErrorKind::Unavailable, expected.into()));
                let told = "no provider of `chat` could answer\n  1. a (m) failed after 0 ms: HTTP 503: down\n";
                assert!(
                    error.to_string().starts_with(told) && error.to_string().ends_with("Try again in 1.0 s."),
                    "{error}"
                );
            },
        );
    }
}

#[test]
fn requests_wait_out_a_blip_but_not_an_outage() {
    World::run(&["", ""], "", async |world, [a, b, _]| {
        let outage = async |seconds| {
            [a, b].iter().for_each(|fake| fake.set(down()));
            sleep(secs(seconds)).await;
            [a, b].iter().for_each(|fake| fake.set(well()));
        };
        let ((), answers) = tokio::join!(outage(2.0), world.traffic(100, 0.05, |_| hello()));
        assert!(!sources(&answers).contains('!') && slowest(&answers) < 5.0);
        sleep(secs(60.0)).await;
        world.warm_up().await;
        let ((), answers) = tokio::join!(outage(30.0), world.traffic(20, 1.0, |_| hello()));
        assert!(answers[6].1 > 5.0 && answers[16].1 == 0.0 && sources(&answers) == "!".repeat(20));
        assert!(answers[16].0.as_ref().unwrap_err().to_string().contains("a has been down for"));
    });
}

#[test]
fn a_throttled_provider_rests_and_a_hopeless_wait_is_refused_at_once() {
    World::run(&[""], "", async |world, [a, ..]| {
        a.script.queue([Behaviour::throttle(secs(7.0))]);
        let answers = world.traffic(3, 1.0, |_| hello()).await;
        assert_eq!((sources(&answers), a.requests(), answers[0].1.round()), ("aaa".into(), 4, 7.0));
        a.script.queue([Behaviour::throttle(secs(600.0))]);
        for _ in 0..2 {
            let (error, took) = world.error(hello()).await;
            assert_eq!((error.http_status(), error.retry_after(), took), (429, Some(secs(600.0)), 0.0));
        }
        assert_eq!(world.status(0).await.consecutive_failures, 0);
    });
}

#[test]
fn one_failing_model_leaves_its_sibling_but_a_bad_key_takes_both() {
    World::run(&["models = { chat = 'm', other = 'n' }", "models = {}"], "", async |world, [a, ..]| {
        let alternating = |n| Complete::new(["chat", "other"][n as usize % 2]).user("Hi");
        a.script.respond_with(|received| if received.json()["model"] == "m" { down() } else { well() });
        assert_eq!(sources(&world.traffic(20, 0.2, alternating).await), "ba".repeat(10));
        let status = world.status(0).await;
        assert_eq!((status.health, status.models[0].health), (Health::Degraded, Health::Unavailable));

        a.set(Behaviour::error(401, "bad key"));
        let before = a.requests();
        assert_eq!(sources(&world.traffic(20, 0.2, alternating).await), "b".repeat(20));
        assert_eq!((a.requests() - before, world.status(0).await.health), (1, Health::Unavailable));
        a.set(well());
        sleep(secs(40.0)).await;
        assert_eq!(sources(&world.traffic(4, 0.2, alternating).await), "aaaa");
    });
}

#[test]
fn an_unlisted_unknown_model_ends_in_the_providers_404_and_leaves_no_trace() {
    World::run(&["models = {}"], "", async |world, [a, ..]| {
        a.set(Behaviour::error(404, "no such model"));
        let (error, _) = world.error(Complete::new("typo").user("Hi")).await;
        assert_eq!((error.kind(), error.http_status(), a.requests()), (ErrorKind::Rejected, 404, 1));
        sleep(secs(30.0)).await;
        assert!(a.seen(Received::is_probe).is_empty() && world.status(0).await.models.is_empty());
    });
}

#[test]
fn some_things_are_never_repeated() {
    World::run(&["timeouts = { request = '1s' }", ""], "", async |world, [a, b, _]| {
        let too_long = || Behaviour::error(400, "maximum context length is 8");
        a.script.queue([
            too_long(),
            Behaviour::hang(),
            down(),
            Behaviour::throttle(secs(0.0)),
            down().header("x-should-retry", "false"),
        ]);
        b.script.queue([too_long(), down(), well(), well(), down()]);
        let (error, _) = world.error(hello()).await;
        assert_eq!((error.http_status(), verdicts(error.attempts())), (400, "a:cannot_serve b:cannot_serve".into()));
        assert_eq!(verdicts(world.reply().await.attempts()), "a:fault b:fault b:success");

        let acting = || hello().field("tools", json!([{"type": "mcp"}]));
        let (error, _) = world.error(acting()).await;
        assert_eq!((error.kind(), verdicts(error.attempts())), (ErrorKind::OutcomeUnknown, "a:fault".into()));
        assert_eq!(verdicts(world.send(acting()).await.0.unwrap().attempts()), "a:throttled b:success");
        assert_eq!(verdicts(world.reply().await.attempts()), "a:fault b:fault b:success");
    });
}

#[test]
fn a_missing_file_or_the_wrong_endpoint_takes_no_model_out() {
    World::run(&[""], "[retry]\nmax_attempts = 1", async |world, [a, ..]| {
        a.script.queue([Behaviour::error(404, "File not found"), Behaviour::error(403, "not for embeddings")]);
        let with_file =
            hello().message(json!({"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}));
        assert_eq!(world.error(with_file).await.0.http_status(), 404);
        world.router.send(crate::Embed::new("chat", ["a"])).await.unwrap().unwrap_err();
        assert_eq!((world.status(0).await.health, a.seen(Received::is_probe).len()), (Health::Healthy, 0));
    });
}

#[test]
fn the_first_who_waited_out_an_outage_start_as_soon_as_it_ends() {
    World::run(&[""], "", async |world, [a, ..]| {
        a.set(down());
        let mend = async {
            sleep(secs(0.9)).await;
            a.set_for_requests(well().delay(secs(5.0)));
        };
        assert!(slowest(&tokio::join!(world.traffic(10, 0.01, |_| hello()), mend).0) < 6.5);
    });
}

#[test]
fn a_deadline_ends_the_request_and_blames_nobody() {
    World::run(&[""], "", async |world, [a, ..]| {
        a.set_for_requests(Behaviour::hang());
        let (error, took) = world.error(hello().deadline(secs(2.0))).await;
        assert_eq!((error.http_status(), verdicts(error.attempts()), took), (504, "a:abandoned".into(), 2.0));
        assert_eq!(world.status(0).await.health, Health::Healthy);
    });
}

#[test]
fn pings_are_free_and_skipped_under_traffic_and_a_failed_one_brings_probes() {
    World::run(&["", ""], "", async |world, [a, b, _]| {
        b.script.respond_with(|received| if received.is_ping() { Behaviour::error(404, "no list") } else { well() });
        world.traffic(30, 10.0, |_| hello()).await;
        assert_eq!(
            [a, b].map(|fake| (fake.seen(Received::is_ping).len(), fake.seen(Received::is_probe).len())),
            [(0, 3), (4, 1)]
        );
        a.refuses.set(true);
        a.set(Behaviour::disconnect());
        sleep(secs(130.0)).await;
        assert_eq!((world.status(0).await.health, world.reply().await.attempts().len()), (Health::Unavailable, 1));
    });
}

#[test]
fn without_probes_real_requests_are_the_trials() {
    World::run(&["", ""], "[health]\nprobe = false", async |world, [a, ..]| {
        a.script.queue(vec![down(); 6]);
        assert_eq!(sources(&world.traffic(12, 0.6, |_| hello()).await), "bbbbbbbbbbaa");
        assert_eq!((a.requests(), a.seen(Received::is_probe).len()), (8, 0));
    });
}

#[test]
fn degraded_equals_are_avoided_until_that_lapses_and_a_request_may_choose() {
    World::run(&["priority = 1", "priority = 1", "priority = 2"], "", async |world, [a, ..]| {
        a.script.queue([down()]);
        assert_eq!(
            verdicts(world.send(hello().providers(["a", "C"])).await.0.unwrap().attempts()),
            "a:fault c:success"
        );
        assert_eq!(sources(&world.traffic(20, 1.0, |_| hello()).await), "b".repeat(20));
        sleep(secs(45.0)).await;
        assert!(sources(&world.traffic(20, 0.0, |_| hello()).await).contains('a'));
        let kept = sources(&world.traffic(20, 0.0, |_| hello().affinity("conversation 7")).await);
        assert_eq!(kept, kept[..1].repeat(20));
        assert_eq!(world.error(hello().providers(["d"])).await.0.to_string(), "there is no provider named `d`");
    });
}

#[test]
fn a_stream_is_bounded_by_silence_and_by_its_reader_but_not_by_its_length() {
    World::run(&["", ""], "", async |world, [a, ..]| {
        let long = Behaviour::answer("word ".repeat(40));
        a.script.queue([long.clone().pace(secs(100.0)), long.hang_after(2), Behaviour::answer("word ".repeat(5000))]);
        assert_eq!(world.stream(hello().stream()).await.0, "word ".repeat(40));
        let (text, end) = world.stream(hello().stream()).await;
        assert_eq!((&*text, end.unwrap_err().kind()), ("word word ", ErrorKind::Cut));

        let mut unread = world.router.send(hello().stream()).await.unwrap().unwrap();
        sleep(secs(121.0)).await;
        assert!(a.seen(Received::is_request)[2].is_cancelled());
        let mut last = None;
        while let Some(event) = unread.next().await {
            last = event.err();
        }
        assert!(last.unwrap().to_string().contains("the reader took nothing"));
    });
}

#[test]
fn shutdown_waits_for_running_requests_up_to_drain() {
    World::run(&[""], "[server]\ndrain = '5s'", async |world, [a, ..]| {
        a.script.queue([well().delay(secs(4.0)), well().delay(secs(60.0))]);
        let stop = async {
            sleep(secs(1.5)).await;
            world.router.send(crate::Shutdown).await.unwrap();
        };
        let (answers, ()) = tokio::join!(world.traffic(3, 1.0, |_| hello()), stop);
        let ends: Vec<_> = answers
            .iter()
            .map(|(end, took)| (end.as_ref().err().map(Error::kind), (took * 2.0).round() / 2.0))
            .collect();
        assert_eq!(ends, [(None, 4.0), (Some(ErrorKind::ShuttingDown), 5.5), (Some(ErrorKind::ShuttingDown), 0.0)]);
    });
}
