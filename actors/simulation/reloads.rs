//! Reloading and stopping while providers fail.

use super::*;
use crate::{Cached, ErrorKind, Health, Reconfigure, Shutdown};

/// The settings of `World::run(&["", ""], ..)` without provider `a`.
fn only_b() -> Config {
    let mut config = settings(&["", ""], "");
    config.providers.remove(0);
    config
}

impl World {
    pub(super) async fn reload(&self, config: Config) {
        self.router.send(Reconfigure(config)).await.unwrap().unwrap();
    }
}

#[test]
fn a_provider_that_fails_after_its_removal_is_used_when_it_is_added_again() {
    World::run(&["", ""], "", async |world, [a, ..]| {
        a.set(down().delay(secs(1.5)));
        let remove = async {
            sleep(secs(0.5)).await;
            world.reload(only_b()).await;
        };
        tokio::join!(world.traffic(6, 0.0, |_| hello()), remove);
        a.set(well());
        world.reload(settings(&["", ""], "")).await;
        assert_eq!(world.reply().await.provider(), "a");
    });
}

#[test]
fn a_removed_provider_is_probed_only_for_attempts_that_still_run_there() {
    World::run(&["", ""], "", async |world, [a, ..]| {
        world.warm_up().await;
        a.set(Behaviour::hang());
        let remove = async {
            sleep(secs(0.5)).await;
            world.reload(only_b()).await;
        };
        let ((reply, took), ()) = tokio::join!(world.send(hello()), remove);
        assert!(reply.unwrap().provider() == "b" && took < 4.0);
        let calls = a.script.received().len();
        sleep(secs(600.0)).await;
        assert_eq!(a.script.received().len(), calls);
    });
}

#[test]
fn turning_probes_off_declares_no_stall() {
    World::run(&["", ""], "", async |world, [a, ..]| {
        world.warm_up().await;
        a.set_for_requests(well().delay(secs(15.0)));
        let reload = async {
            sleep(secs(0.5)).await;
            world.reload(settings(&["", ""], "[health]\nprobe = false")).await;
        };
        let ((reply, _), ()) = tokio::join!(world.send(hello()), reload);
        assert_eq!(verdicts(reply.unwrap().attempts()), "a:success");
        assert_eq!(world.status(0).await.health, Health::Healthy);
    });
}

#[test]
fn the_cache_serves_only_models_that_the_route_still_has() {
    let cache = "[cache]\nfresh_for = '1h'\nstale_for = '1h'";
    World::run(&[""], cache, async |world, [a, ..]| {
        world.reply().await;
        world.reload(settings(&["", ""], cache)).await;
        assert_eq!(world.reply().await.cached(), Some(Cached::Fresh));
        world.reload(settings(&["models = { chat = 'n' }"], cache)).await;
        a.set(Behaviour::error(401, "bad key"));
        assert_eq!(world.error(hello()).await.0.kind(), ErrorKind::Unavailable);
    });
}

#[test]
fn a_shutdown_waits_for_a_token_count() {
    World::run(&["protocol = 'anthropic'"], "", async |world, [a, ..]| {
        a.set(Behaviour::body(200, r#"{"input_tokens": 7}"#).delay(secs(3.0)));
        let count = || world.router.send(Complete::from_messages_json(r#"{"model": "chat"}"#).count_tokens());
        let stop = async {
            sleep(secs(1.0)).await;
            let (stopped, late) = tokio::join!(world.router.send(Shutdown), async {
                sleep(secs(1.0)).await;
                count().await.unwrap()
            });
            stopped.unwrap();
            late.unwrap_err().kind()
        };
        let (counted, late) = tokio::join!(count(), stop);
        assert_eq!(counted.unwrap().unwrap().input_tokens, 7);
        assert_eq!(late, ErrorKind::ShuttingDown);
    });
}
