//! Providers that can run only so many requests at once.

use std::collections::VecDeque;

use super::*;

const SERVICE_TIME: f64 = 0.3;

/// Runs `slots` requests at once, and gives `refusal` to the rest.
fn limit(fake: &Fake, slots: usize, refusal: Behaviour) {
    let mut ends = VecDeque::new();
    fake.script.respond_with(move |_| {
        let now = Instant::now();
        ends.retain(|end| *end > now);
        if ends.len() >= slots {
            return refusal.clone().delay(secs(0.02));
        }
        ends.push_back(now + secs(SERVICE_TIME));
        well().delay(secs(SERVICE_TIME))
    });
}

fn refusals() -> [Behaviour; 4] {
    let error = |status| Behaviour::error(status, "too many at once");
    [error(429), Behaviour::throttle(secs(1.0)), error(503), error(529)]
}

fn lost(answers: &[Timed]) -> usize {
    sources(answers).matches('!').count()
}

#[test]
#[ignore = "slow"]
fn a_stray_429_or_a_burst_loses_nothing_at_a_provider_with_room() {
    for refusal in refusals() {
        World::run(&[""], "", async |world, [a, ..]| {
            limit(a, 30, refusal.clone());
            let upsets = async {
                sleep(secs(2.0)).await;
                a.script.queue([refusal.clone()]);
                sleep(secs(4.0)).await;
                world.traffic(100, 0.0, |_| hello()).await
            };
            let (steady, burst) = tokio::join!(world.traffic(600, 0.02, |_| hello()), upsets);
            assert_eq!((lost(&steady), lost(&burst)), (0, 0), "{refusal:?}");
        });
    }
}

#[test]
#[ignore = "slow"]
fn a_backup_that_is_too_small_serves_most_of_what_it_can() {
    for refusal in refusals() {
        World::run(&["", ""], "", async |world, [a, b, _]| {
            a.set(down());
            limit(b, 6, refusal.clone());
            let began = Instant::now();
            let answers = world.traffic(1200, 0.025, |_| hello()).await;
            let capacity = began.elapsed().as_secs_f64() * 6.0 / SERVICE_TIME;
            let served = (answers.len() - lost(&answers)) as f64;
            assert!(served >= 0.75 * capacity, "{served} of {capacity}: {refusal:?}");
        });
    }
}

#[test]
fn a_provider_that_recovers_is_not_knocked_over_by_its_waiters() {
    World::run(&[""], "", async |world, [a, ..]| {
        a.set(down());
        let mend = async {
            sleep(secs(6.0)).await;
            limit(a, 60, down());
        };
        let (answers, ()) = tokio::join!(world.traffic(2000, 0.01, |_| hello()), mend);
        assert_eq!(lost(&answers), 0);
    });
}

#[test]
fn a_throttled_backup_is_waited_for_and_the_stalled_primary_left_alone() {
    World::run(&["", ""], "", async |world, [a, b, _]| {
        world.warm_up().await;
        a.set(Behaviour::hang());
        limit(b, 30, Behaviour::error(429, "too many at once"));
        let count = async {
            sleep(secs(5.0)).await;
            a.requests()
        };
        let (answers, sent_until_found) = tokio::join!(world.traffic(750, 0.02, |_| hello()), count);
        assert_eq!((lost(&answers), a.requests()), (0, sent_until_found));
    });
}

#[test]
#[ignore = "slow"]
fn errors_that_come_whatever_the_load_do_not_wear_the_limit_down() {
    for status in [429, 503] {
        World::run(&[""], "", async |world, [a, ..]| {
            let mut rng = SmallRng::seed_from_u64(1);
            a.script.respond_with(move |_| match rand::RngExt::random_bool(&mut rng, 0.1) {
                true => Behaviour::error(status, "try again"),
                false => well().delay(secs(1.0)),
            });
            let answers = world.traffic(1000, 0.02, |_| hello()).await;
            assert!(
                lost(&answers) == 0 && slowest(&answers) < 15.0,
                "{status}: {} lost, {} s",
                lost(&answers),
                slowest(&answers)
            );
        });
    }
}

#[test]
fn a_provider_that_limits_its_connections_serves_a_crowd() {
    World::run(&["", ""], "", async |world, [a, b, _]| {
        a.refuses.set(true);
        b.max_connections.set(50);
        b.set(well().delay(secs(2.0)));
        assert_eq!(lost(&world.traffic(400, 0.001, |_| hello()).await), 0);
    });
}
