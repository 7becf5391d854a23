//! Watching and changing a running system.

use actix::{Actor, Context, Handler};
use futures_util::FutureExt;

use super::*;
use crate::{Drain, Enable, Event, Events, Health, Reconfigure, ResetBreaker, Subscribe};

/// The events that have come so far.
pub(super) fn pending(events: &mut Events) -> Vec<Event> {
    std::iter::from_fn(|| tokio::task::unconstrained(events.next()).now_or_never().flatten()).collect()
}

#[test]
fn a_drained_provider_finishes_its_calls_and_its_waiters_go_elsewhere() {
    World::run(&["max_concurrent = 1\non_limit = 'wait'", ""], "", async |world, [a, ..]| {
        a.set(well().delay(secs(5.0)));
        let drain = async {
            sleep(secs(1.0)).await;
            world.router.send(Drain("A".into())).await.unwrap().unwrap();
        };
        assert_eq!(sources(&tokio::join!(world.traffic(3, 0.8, |_| hello()), drain).0), "abb");
        assert_eq!((world.status(0).await.health, world.status(0).await.is_drained), (Health::Unavailable, true));
        world.router.send(Enable("a".into())).await.unwrap().unwrap();
        sleep(secs(0.01)).await;
        assert_eq!(world.reply().await.provider(), "a");
        assert!(world.router.send(Drain("d".into())).await.unwrap().is_err());
    });
}

#[test]
fn status_says_what_is_wrong_since_when_and_what_comes_next_until_a_reset() {
    World::run(&["rpm = 100", ""], "", async |world, [a, ..]| {
        world.traffic(5, 0.0, |_| hello()).await;
        a.set(down());
        world.traffic(5, 0.0, |_| hello()).await;
        sleep(secs(0.5)).await;
        let vitals = world.status(0).await.vitals;
        assert_eq!(
            (vitals.health_for, vitals.next_probe, vitals.success_rate),
            (secs(0.6), Some(secs(0.4)), Some(0.0))
        );
        assert_eq!(
            (vitals.last_error.unwrap(), vitals.latency.unwrap().p95, vitals.calls_left),
            ("HTTP 503: down".into(), secs(0.1), Some(90))
        );
        world.router.send(ResetBreaker("a".into())).await.unwrap().unwrap();
        assert_eq!(world.status(0).await.health, Health::Healthy);
    });
}

#[test]
fn a_reload_keeps_used_limits_spend_and_running_requests() {
    World::run(&["rpm = 4", ""], "", async |world, [a, ..]| {
        a.set(well().usage(1000, 500).delay(secs(3.0)));
        let reload = async {
            sleep(secs(1.5)).await;
            let refused =
                world.router.send(Reconfigure(settings(&["rpm = 9"], "[cache]\nfresh_for = '1m'"))).await.unwrap();
            assert!(refused.unwrap_err().to_string().contains("changing `[cache]` takes a restart"));
            world.router.send(Reconfigure(settings(&["rpm = 5", "priority = 9", ""], ""))).await.unwrap().unwrap();
        };
        assert_eq!(sources(&tokio::join!(world.traffic(8, 0.4, |_| hello()), reload).0), "aaaaaccc");
        assert_eq!(world.status(0).await.cost_usd, crate::Usd::from_dollars(0.03));

        world.router.send(Reconfigure(settings(&[""], ""))).await.unwrap().unwrap();
        assert_eq!(world.router.send(GetStatus).await.unwrap().providers.len(), 1);
    });
}

#[test]
fn stalls_throttling_budgets_and_the_cache_have_their_events() {
    let folder = tempfile::tempdir().unwrap();
    let rest = format!("[cache]\nfresh_for = '1m'\n[budget]\nledger = {:?}", folder.path().join("ledger"));
    World::run(&["", "daily_budget_usd = 0.007"], &rest, async |world, [a, b, _]| {
        world.traffic(9, 0.0, |_| hello().skip_cache()).await;
        let mut events = world.router.send(Subscribe).await.unwrap();
        a.set(Behaviour::hang());
        b.set(well().usage(1000, 500));
        b.script.queue([Behaviour::throttle(secs(1.0))]);
        world.reply().await;
        world.reply().await;
        world.error(hello().providers(["b"])).await;
        let seen = format!("{:?}", pending(&mut events));
        for event in [
            "Stalled",
            "Throttled {",
            "Failover",
            "is_spent: false",
            "is_spent: true",
            "CacheStoodIn(Fresh)",
            "ending: Rescued",
        ] {
            assert_eq!(seen.matches(event).count().min(1), 1, "{event} in {seen}");
        }
    });
}

#[test]
fn a_slow_subscriber_is_told_what_it_missed_and_an_actor_can_subscribe() {
    struct Counter(Rc<Cell<usize>>);
    impl Actor for Counter {
        type Context = Context<Self>;
    }
    impl Handler<Event> for Counter {
        type Result = ();
        fn handle(&mut self, _: Event, _: &mut Context<Self>) {
            self.0.set(self.0.get() + 1);
        }
    }
    World::run(&[""], "", async |world, _| {
        let mut slow = world.router.send(Subscribe).await.unwrap();
        let count = Rc::new(Cell::new(0));
        world.router.send(Subscribe::recipient(Counter(count.clone()).start().recipient())).await.unwrap();
        world.traffic(4100, 0.001, |_| Complete::new("unknown")).await;
        sleep(secs(1.0)).await;
        std::assert_matches!(slow.next().await, Some(Event::Missed(4)));
        assert_eq!(count.get(), 4100);
    });
}
