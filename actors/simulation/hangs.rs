//! Stalls, hedges and cut streams.

use serde_json::json;

use super::*;
use crate::{ErrorKind, Health, Race};

const CONTINUE: &str = "[stream]\non_cut = 'continue'";

#[test]
fn a_hang_costs_three_seconds_however_it_hangs() {
    let keep_alives = Behaviour::events(vec![": waiting\n\n"; 9999]).pace(secs(0.2));
    for (hang, is_stream) in
        [(Behaviour::hang(), false), (Behaviour::healthy().hang_after(0), true), (keep_alives, true)]
    {
        World::run(&["", ""], "", async |world, [a, ..]| {
            world.warm_up().await;
            a.script.respond_with(move |received| if received.is_ping() { well() } else { hang.clone() });
            let began = Instant::now();
            let reply = if is_stream { world.stream(hello().stream()).await.1.unwrap() } else { world.reply().await };
            assert!((3.0..3.2).contains(&began.elapsed().as_secs_f64()));
            let races: Vec<_> = reply.attempts().iter().map(|attempt| (&*attempt.provider, attempt.race)).collect();
            assert_eq!(races, [("a", Some(Race::Cancelled)), ("b", Some(Race::Won))]);
            assert!(world.status(0).await.reason.unwrap().starts_with("stalled: no sign of life for 3.0 s"));
            a.set(well());
            sleep(secs(2.0)).await;
            assert_eq!(world.reply().await.provider(), "a");
        });
    }
}

#[test]
fn keep_alives_hold_no_stream_open_for_ever() {
    for (finish, seconds) in [(json!("stop"), 2 + 5), (json!(null), 2 + 600)] {
        let first =
            format!("data: {}\n\n", json!({"choices": [{"delta": {"content": "Hi"}, "finish_reason": finish}]}));
        World::run(&[""], "", async |world, [a, ..]| {
            a.set_for_requests(
                Behaviour::events([vec![first], vec![": waiting\n\n".into(); 999]].concat()).pace(secs(2.0)),
            );
            let began = Instant::now();
            let (text, end) = world.stream(hello().stream()).await;
            assert_eq!((&*text, end.is_ok(), began.elapsed().as_secs()), ("Hi", finish == "stop", seconds));
        });
    }
}

#[test]
fn a_last_event_that_fails_is_a_cut_even_without_its_blank_line() {
    World::run(&["protocol = 'anthropic'"], "", async |world, [a, ..]| {
        let text = json!({"type": "content_block_delta", "delta": {"text": "{"}});
        let end = json!({"type": "message_delta", "delta": {"stop_reason": "schema_enforcement_failed"}});
        a.set(Behaviour::events([format!("data: {text}\n\ndata: {end}")]));
        assert_eq!(world.stream(hello().stream()).await.1.unwrap_err().kind(), ErrorKind::Cut);
    });
}

#[test]
fn a_model_that_thinks_keeps_its_requests_and_is_seldom_paid_twice() {
    World::run(&["", ""], "", async |world, [a, b, _]| {
        world.warm_up().await;
        a.set_for_requests(well().delay(secs(100.0)));
        for expected_repeats in [5, 0] {
            let before = a.requests();
            assert_eq!(sources(&world.traffic(100, 0.0, |_| hello()).await), "a".repeat(100));
            assert_eq!((a.requests() - before - 100, b.requests()), (expected_repeats, 0));
        }
    });
}

#[test]
fn a_stream_that_flows_on_hides_no_hang_and_is_left_alone() {
    World::run(&["", ""], "", async |world, [a, ..]| {
        world.warm_up().await;
        a.set(Behaviour::hang());
        a.script.queue([Behaviour::answer("word ".repeat(100)).pace(secs(0.3))]);
        let later = async {
            sleep(secs(1.0)).await;
            world.send(hello()).await
        };
        let ((text, _), (reply, took)) = tokio::join!(world.stream(hello().stream()), later);
        assert_eq!((text, reply.unwrap().provider(), took.round()), ("word ".repeat(100), "b", 3.0));
    });
}

#[test]
fn a_stuck_attempt_is_repeated_at_its_own_provider_and_counts_against_it() {
    World::run(&["", ""], "", async |world, [a, b, _]| {
        world.warm_up().await;
        let mut count = 0;
        a.script.respond_with(move |_| {
            count += 1;
            if count % 20 == 0 { Behaviour::hang() } else { well() }
        });
        let answers = world.traffic(200, 0.05, |_| hello()).await;
        assert!(sources(&answers) == "a".repeat(200) && slowest(&answers) < 3.5 && b.requests() == 0);
        assert_eq!(world.status(0).await.health, Health::Degraded);
    });
}

#[test]
#[ignore = "slow"]
fn attempts_that_a_short_hang_swallowed_are_all_rescued() {
    for providers in [&["", ""][..], &[""]] {
        World::run(providers, "", async |world, [a, b, _]| {
            world.warm_up().await;
            a.set(Behaviour::hang());
            b.set(well().delay(secs(2.0)));
            let recover = async {
                sleep(secs(5.0)).await;
                a.set(well());
            };
            let (answers, ()) = tokio::join!(world.traffic(500, 0.02, |_| hello()), recover);
            // Without a backup all repeats are retries, and some have to wait for the retry budget.
            assert!(!sources(&answers).contains('!') && slowest(&answers) < 17.0, "{}", slowest(&answers));
        });
    }
}

#[test]
fn without_history_a_hang_costs_twelve_seconds_or_half_the_deadline() {
    for (request, seconds) in [(hello(), 12.0), (hello().deadline(secs(6.0)), 3.0)] {
        World::run(&["", ""], "", async |world, [a, ..]| {
            a.set(Behaviour::hang());
            let (reply, took) = world.send(request).await;
            assert_eq!((reply.unwrap().provider(), took.round()), ("b", seconds));
        });
    }
}

#[test]
fn the_silences_of_callers_who_give_up_add_up() {
    World::run(&["", ""], "", async |world, [a, ..]| {
        a.set(Behaviour::hang());
        let mut answered = Vec::new();
        for _ in 0..5 {
            answered.push(tokio::time::timeout(secs(3.0), world.reply()).await.is_ok());
        }
        assert_eq!(answered, [false, false, false, true, true]);
    });
}

#[test]
fn a_rejected_probe_is_sent_bare_and_otherwise_proves_nothing() {
    for (rejects_bare, seconds) in [(false, 3.0), (true, 20.0)] {
        World::run(&["", ""], "", async |world, [a, ..]| {
            world.warm_up().await;
            a.script.respond_with(move |received| match received.json().as_object() {
                Some(fields) if received.is_probe() && (rejects_bare || fields.len() > 2) => {
                    Behaviour::error(400, "no")
                }
                _ => Behaviour::hang(),
            });
            let (reply, took) = world.send(hello()).await;
            assert_eq!((reply.unwrap().provider(), took.round()), ("b", seconds));
        });
    }
}

#[test]
#[ignore = "slow"]
fn a_brown_out_is_avoided_while_the_backup_is_faster_and_until_it_ends() {
    for (backup_seconds, expected) in [(0.1, 'b'), (20.0, 'a')] {
        World::run(&["", ""], "", async |world, [a, b, _]| {
            b.set(well().delay(secs(backup_seconds)));
            world.send(hello().providers(["b"])).await.0.unwrap();
            world.warm_up().await;
            a.set(well().delay(secs(1.8)));
            let late = sources(&world.traffic(600, 0.5, |_| hello()).await[100..]);
            assert!(late.matches(expected).count() > 480, "{late}");
            a.set(well());
            sleep(secs(11.0)).await;
            assert_eq!(sources(&world.traffic(5, 0.0, |_| hello()).await), "aaaaa");
        });
    }
}

#[test]
fn streams_that_trickle_send_new_requests_elsewhere() {
    World::run(&["", ""], "", async |world, [a, ..]| {
        let words = |pace| Behaviour::answer("word ".repeat(30)).pace(secs(pace));
        let provider = async || world.stream(hello().stream()).await.1.unwrap().provider().to_owned();
        a.set_for_requests(words(0.01));
        join_all((0..5).map(|_| provider())).await;
        a.set_for_requests(words(0.35));
        assert_eq!([provider().await, provider().await], ["a", "b"]);
        assert!(world.status(0).await.reason.unwrap().starts_with("slow: streams"));
        a.set_for_requests(words(0.01));
        sleep(secs(30.0)).await;
        assert_eq!([provider().await, provider().await], ["a", "a"]);
        assert_eq!(world.status(0).await.health, Health::Healthy);
    });
}

#[test]
fn one_hung_model_is_found_among_busy_siblings() {
    World::run(&["models = { chat = 'm', other = 'n' }", "models = {}"], "", async |world, [a, ..]| {
        world.warm_up().await;
        a.script.respond_with(|received| if received.json()["model"] == "m" { Behaviour::hang() } else { well() });
        let answers = world.traffic(100, 0.1, |n| Complete::new(["chat", "other"][n as usize % 2]).user("Hi")).await;
        assert!(sources(&answers) == "ba".repeat(50) && slowest(&answers) < 3.2);
    });
}

#[test]
fn a_failed_race_leaves_the_original_and_the_last_provider_stays_in() {
    World::run(&["", ""], "", async |world, [a, b, _]| {
        world.warm_up().await;
        a.set(Behaviour::hang());
        a.script.queue(vec![well().delay(secs(20.0)); 2]);
        b.script.respond_with(|call| if call.is_ping() { well() } else { Behaviour::error(401, "bad key") });
        let answers = world.traffic(2, 8.0, |_| hello()).await;
        assert_eq!(sources(&answers), "aa");
        let races: Vec<_> = answers[0].0.as_ref().unwrap().attempts().iter().map(|attempt| attempt.race).collect();
        assert_eq!(races, [Some(Race::Lost), Some(Race::Won)]);
    });
}

#[test]
fn a_stalled_call_is_raced_as_soon_as_a_backup_returns() {
    World::run(&["", ""], "", async |world, [a, b, _]| {
        world.warm_up().await;
        a.set(Behaviour::hang());
        b.set(Behaviour::error(401, "bad key"));
        let mend = async {
            sleep(secs(60.0)).await;
            b.set(well());
        };
        let ((reply, took), ()) = tokio::join!(world.send(hello()), mend);
        assert!(reply.unwrap().provider() == "b" && took < 100.0, "{took}");
    });
}

#[test]
fn races_come_in_growing_waves_and_leave_out_requests_with_side_effects() {
    World::run(&["", ""], "", async |world, [a, b, _]| {
        world.warm_up().await;
        a.set(Behaviour::hang());
        b.set(well().delay(secs(1.0)));
        let acting = world.error(hello().field("background", true));
        let (answers, (error, _)) = tokio::join!(world.traffic(448, 0.0, |_| hello()), acting);
        let waves = [4.0, 5.0, 6.0].map(|end| answers.iter().filter(|(_, took)| took.round() == end).count());
        assert_eq!((waves, error.kind(), b.requests()), ([56, 224, 168], ErrorKind::OutcomeUnknown, 448));
    });
}

#[test]
fn detection_can_be_turned_off() {
    World::run(&["detect_stalls = false", ""], "", async |world, [a, ..]| {
        world.warm_up().await;
        a.set(well().delay(secs(50.0)));
        assert_eq!(
            (verdicts(world.reply().await.attempts()), world.status(0).await.health),
            ("a:success".into(), Health::Healthy)
        );
    });
}

#[test]
fn hedges_cut_the_tail_within_their_budget() {
    for after in ["auto", "150ms"] {
        World::run(&["", ""], &format!("[hedge]\nafter = '{after}'"), async |world, [a, b, _]| {
            world.warm_up().await;
            a.set_for_requests(well().delay(secs(5.0)));
            let answers = world.traffic(10, 0.01, |_| hello()).await;
            assert_eq!((sources(&answers), b.requests()), ("bbbbbbaaaa".into(), 6));
            assert!(answers[0].1 < 0.26 && a.seen(Received::is_request)[40].is_cancelled());
        });
    }
}

#[test]
fn a_cut_text_is_continued_as_one_stream() {
    World::run(&["", "", ""], CONTINUE, async |world, [a, b, c]| {
        a.set(Behaviour::answer("The quick brown fox jumps").pace(secs(0.1)).cut_after(3));
        b.set(Behaviour::answer("quick brown fox jumps over it").pace(secs(0.1)).cut_after(4));
        c.set(Behaviour::answer("over the dog.").usage(100, 3));
        let (text, reply) = world.stream(hello().max_tokens(50).stream()).await;
        assert_eq!(text, "The quick brown <continued by b>fox jumps <continued by c>over the dog.");
        let reply = reply.unwrap();
        assert_eq!(
            (verdicts(reply.attempts()), reply.usage().output_tokens),
            ("a:fault b:fault c:success".into(), 4 + 5 + 3)
        );
        let sent = c.seen(Received::is_request)[0].json();
        assert_eq!(sent["messages"][1], json!({"role": "assistant", "content": "The quick brown fox jumps "}));
        assert_eq!((&sent["messages"][2]["role"], &sent["max_tokens"]), (&json!("user"), &json!(41)));
    });
}

#[test]
fn a_tool_call_or_structured_output_is_held_until_it_is_whole() {
    World::run(&["tries = 3", ""], CONTINUE, async |world, [a, b, _]| {
        let call = Behaviour::tool_call("now", r#"{"zone":"UTC"}"#).pace(secs(0.1));
        a.script.queue([well().pace(secs(0.1)).cut_after(1), call.clone().cut_after(1), call.clone().cut_after(1)]);
        let json = hello().field("response_format", json!({"type": "json_object"}));
        assert_eq!(world.stream(json.stream()).await.0, "<continued by b>Hello from b");
        b.set(call);
        for (request, change) in
            [(hello().stream(), "<continued by b>"), (hello().stream().restart_on_cut(), "<restarted by b>")]
        {
            let (text, reply) = world.stream(request).await;
            assert_eq!((&*text, &*reply.unwrap().tool_calls()[0].arguments), (change, r#"{"zone":"UTC"}"#));
        }
    });
}

#[test]
fn by_default_a_stream_cut_while_reasoning_is_answered_whole_in_every_protocol() {
    let thought = format!("data: {}\n\n", json!({"choices": [{"delta": {"reasoning_content": "Hm"}}]}));
    let body = r#"{"model": "chat", "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]}"#;
    let responses = Complete::from_responses_json(r#"{"model": "chat", "input": "Hi"}"#);
    for request in [hello(), Complete::from_messages_json(body), responses] {
        World::run(&["", ""], "", async |world, [a, b, _]| {
            for (fake, chat) in [(a, Behaviour::events([thought.clone()])), (b, well())] {
                let no_endpoint = Behaviour::error(404, "not found");
                fake.script.respond_with(move |received| {
                    if received.path.ends_with("/responses") { no_endpoint.clone() } else { chat.clone() }
                });
            }
            let (text, reply) = world.stream(request.stream()).await;
            assert_eq!((&*text, reply.unwrap().reasoning()), ("<continued by b>Hello from b", "Hm"));
        });
    }
}

#[test]
fn a_stream_that_stalls_midway_is_taken_over_at_once_or_else_ended_soon() {
    for (rest, expected, seconds) in [(CONTINUE, "Hello <continued by b>from b", 3.0), ("", "Hello ", 10.0)] {
        World::run(&["", ""], rest, async |world, [a, ..]| {
            world.warm_up().await;
            a.set(Behaviour::hang());
            a.script.queue([well().hang_after(1)]);
            let began = Instant::now();
            assert_eq!(
                (&*world.stream(hello().stream()).await.0, began.elapsed().as_secs_f64().round()),
                (expected, seconds)
            );
        });
    }
}

#[test]
fn a_stalled_stream_that_resumes_first_carries_on_unbroken() {
    World::run(&["", ""], CONTINUE, async |world, [a, b, _]| {
        world.warm_up().await;
        [a, b].iter().for_each(|fake| fake.set(Behaviour::hang()));
        let chunk = |text: &str| format!("data: {}\n\n", json!({"choices": [{"delta": {"content": text}}]}));
        let silence = vec![":\n\n".to_owned(); 9];
        a.script.queue([Behaviour::events(
            [vec![chunk("one ")], silence, vec![chunk("two"), "data: [DONE]\n\n".into()]].concat(),
        )
        .pace(secs(0.5))]);
        let (text, reply) = world.stream(hello().stream()).await;
        assert_eq!((&*text, verdicts(reply.unwrap().attempts())), ("one two", "b:abandoned a:success".into()));
    });
}
