//! The records of outages, and the alerts about them, on the simulation's clock.

use futures_util::future::join_all;
use serde_json::Value;
use tokio::time::sleep;
use understudy::{
    Health, Outage, Usd,
    config::Price,
    testing::{Behaviour, simulate},
};

use super::*;

struct Watched {
    pair: Pair,
    hook: FakeProvider,
    system: Understudy,
}

fn well() -> Behaviour {
    Behaviour::healthy().delay(Duration::from_millis(100)).usage(1000, 0)
}

impl Watched {
    /// An answer costs a tenth of a cent at the primary, and three at the backup.
    fn start(change: impl FnOnce(&mut Config)) -> Self {
        let pair = Pair::new();
        [&pair.primary, &pair.backup].iter().for_each(|fake| fake.set(well()));
        let hook = FakeProvider::start("hook").unwrap();
        let mut config = pair.config();
        config.prices.extend([("big".into(), Price::new(1.0, 0.0)), ("small".into(), Price::new(3.0, 0.0))]);
        config.alerts.webhook_url = Some(format!("{}/hook?token=t", hook.url()));
        change(&mut config);
        Self { system: Understudy::start(config).unwrap(), pair, hook }
    }

    /// Ten requests a second. Returns how many the backup answered.
    async fn traffic(&self, seconds: u32) -> u64 {
        let one = async |number| {
            sleep(Duration::from_millis(100) * number).await;
            u64::from(self.system.complete(hello()).await.is_ok_and(|reply| reply.provider() == "backup"))
        };
        join_all((0..seconds * 10).map(one)).await.into_iter().sum()
    }

    async fn outages(&self) -> Vec<Outage> {
        self.system.status().await.unwrap().outages
    }

    fn alerts(&self) -> Vec<Value> {
        self.hook.requests().iter().map(|request| request.json()).collect()
    }

    fn alert_kinds(&self) -> String {
        self.alerts().iter().map(|alert| alert["event"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    }
}

#[test]
#[ignore = "slow"]
fn each_kind_of_outage_leaves_one_record_and_two_alerts() {
    let throttling = Behaviour::throttle(Duration::from_secs(2));
    let failing = Behaviour::error(503, "a prompt, quoted");
    for (trouble, cause) in [(failing, "HTTP 503"), (Behaviour::hang(), "stalled"), (throttling, "it is throttling")] {
        simulate(async {
            let watched = Watched::start(|_| {});
            watched.traffic(3).await;
            watched.pair.primary.set(trouble);
            let mut carried = watched.traffic(30).await;
            assert!(matches!(&watched.outages().await[..], [outage] if outage.ended.is_none()), "{cause}");
            watched.pair.primary.set(well());
            carried += watched.traffic(25).await;

            let [outage] = &watched.outages().await[..] else { panic!("{:?}", watched.outages().await) };
            assert_eq!((&*outage.provider, outage.model.as_deref()), ("primary", Some("big")));
            assert!(
                outage.cause.starts_with(cause) && (28..38).contains(&(outage.ended.unwrap() - outage.began)),
                "{outage:?}"
            );
            assert_eq!((outage.answered_elsewhere, outage.lost), (carried, 0));
            assert!(outage.extra_cost_usd.unwrap() >= Usd::from_dollars(0.00199 * carried as f64), "{outage:?}");
            assert_eq!(outage.longest_wait > Duration::from_secs(1), cause == "stalled");
            assert_eq!(watched.alert_kinds(), "outage_began outage_ended");
            assert_eq!(watched.hook.requests()[0].path, "/v1/hook?token=t");
            assert!(!Value::from(watched.alerts()).to_string().contains("quoted"));
        });
    }
}

#[test]
fn flapping_is_one_outage_and_a_stray_failure_is_none() {
    simulate(async {
        let watched = Watched::start(|_| {});
        watched.pair.primary.script([
            Behaviour::throttle(Duration::from_secs(1)),
            well(),
            Behaviour::error(500, "once"),
        ]);
        watched.traffic(30).await;
        assert_eq!(watched.outages().await, []);
        for behaviour in [Behaviour::error(503, "down"), well()].into_iter().cycle().take(10) {
            watched.pair.primary.set(behaviour);
            watched.traffic(8).await;
        }
        sleep(Duration::from_mins(1)).await;
        assert_eq!((watched.outages().await.len(), &*watched.alert_kinds()), (1, "outage_began outage_ended"));
    });
}

#[test]
fn when_all_fail_the_route_is_reported_and_an_idle_backup_becomes_healthy_again() {
    simulate(async {
        let watched = Watched::start(|_| {});
        let fakes = [&watched.pair.primary, &watched.pair.backup];
        fakes.iter().for_each(|fake| fake.set(Behaviour::error(500, "down")));
        watched.traffic(5).await;
        let status = watched.system.status().await.unwrap();
        assert!(
            status.route_statuses[0].is_down() && status.outages.iter().all(|outage| outage.lost == 50),
            "{status:?}"
        );
        assert_eq!(watched.alert_kinds().matches("route_down").count(), 1);
        fakes.iter().for_each(|fake| fake.set(well()));
        watched.traffic(40).await;
        let status = watched.system.status().await.unwrap();
        assert!(status.providers.iter().all(|provider| provider.health == Health::Healthy), "{status:?}");
        assert_eq!(
            status.route_statuses[0].targets.iter().map(|target| target.is_answering).collect::<Vec<_>>(),
            [true, false]
        );
    });
}

#[test]
fn the_cause_follows_the_present_failure_and_a_throttles_duration_does_not_restart() {
    simulate(async {
        let watched = Watched::start(|_| {});
        let primary = async || watched.system.status().await.unwrap().providers.swap_remove(0);
        watched.traffic(3).await;
        watched.pair.primary.set(Behaviour::hang());
        watched.traffic(20).await;
        assert_eq!(primary().await.vitals.success_rate, Some(0.0));
        watched.pair.primary.set(Behaviour::error(503, "down"));
        watched.traffic(6).await;
        for _ in 0..60 {
            let status = primary().await;
            assert_eq!(
                (status.reason.as_deref(), status.vitals.last_error.as_deref()),
                (Some("HTTP 503"), Some("HTTP 503: down"))
            );
            sleep(Duration::from_secs(1)).await;
        }
        watched.pair.primary.set(well());
        watched.traffic(20).await;
        watched.pair.primary.set(Behaviour::throttle(Duration::from_secs(2)));
        watched.traffic(20).await;
        assert!(primary().await.vitals.health_for > Duration::from_secs(19));
    });
}

#[test]
fn a_dead_provider_shows_without_traffic_with_or_without_models() {
    simulate(async {
        let watched = Watched::start(|config| config.providers[1].models.clear());
        let states = async || {
            let providers = watched.system.status().await.unwrap().providers;
            providers.iter().map(|provider| (provider.is_untried, provider.health)).collect::<Vec<_>>()
        };
        watched.pair.primary.crash();
        watched.pair.backup.crash();
        assert_eq!(states().await, [(true, Health::Healthy); 2]);
        sleep(Duration::from_secs(8)).await;
        assert_eq!(states().await, [(false, Health::Unavailable); 2]);
        watched.pair.primary.restart().unwrap();
        watched.pair.backup.restart().unwrap();
        sleep(Duration::from_secs(25)).await;
        assert_eq!(states().await, [(false, Health::Healthy); 2]);
    });
}

#[test]
fn a_failed_standby_check_and_a_budget_are_posted() {
    simulate(async {
        let folder = tempfile::tempdir().unwrap();
        let watched = Watched::start(|config| {
            config.providers[1].standby_interval = Some(Duration::from_secs(5));
            config.budget.daily_usd = Some(0.2);
            config.budget.ledger = Some(folder.path().join("ledger"));
        });
        watched
            .pair
            .backup
            .respond_with(|call| if call.is_ping() { well() } else { Behaviour::error(402, "no credit") });
        watched.traffic(30).await;
        assert_eq!(watched.alert_kinds(), "standby_failed outage_began budget_nearly_spent budget_spent");
        assert!(watched.system.status().await.unwrap().is_over_budget);
    });
}

#[test]
fn a_dead_webhook_is_tried_three_times_and_a_callers_model_name_stays_text() {
    simulate(async {
        let watched = Watched::start(|config| config.providers.iter_mut().for_each(|provider| provider.models.clear()));
        watched.hook.set(Behaviour::hang());
        watched.pair.primary.set(Behaviour::error(500, "down"));
        let began = tokio::time::Instant::now();
        for _ in 0..10 {
            watched.system.complete(Complete::new("<!channel>").user("Hello")).await.unwrap();
        }
        assert!(began.elapsed() < Duration::from_secs(2));
        sleep(Duration::from_mins(5)).await;
        assert_eq!(watched.alert_kinds(), "outage_began outage_began outage_began");
        assert_eq!(watched.alerts()[0]["text"], "Understudy: primary (&lt;!channel&gt;) is out: HTTP 500");
    });
}

#[test]
#[ignore = "slow"]
fn a_models_outage_and_its_accounts_are_two_records() {
    simulate(async {
        let watched = Watched::start(|config| drop(config.providers[0].models.insert("other".into(), "broken".into())));
        let primary = &watched.pair.primary;
        let break_one_model = || {
            primary.respond_with(
                |call| if call.json()["model"] == "broken" { Behaviour::error(500, "down") } else { well() },
            );
        };
        break_one_model();
        for _ in 0..6 {
            watched.system.complete(Complete::new("other").user("Hello")).await.unwrap_err();
        }
        primary.crash();
        watched.traffic(40).await;
        primary.restart().unwrap();
        watched.traffic(90).await;

        let outages = watched.outages().await;
        let seen: Vec<_> = outages.iter().map(|outage| (outage.model.as_deref(), outage.ended.is_some())).collect();
        assert_eq!(seen, [(Some("broken"), false), (None, true)]);
    });
}

#[test]
fn an_unlisted_models_outage_is_one_record_however_long_and_ends_when_its_provider_is_removed() {
    simulate(async {
        let watched = Watched::start(|config| config.providers.iter_mut().for_each(|provider| provider.models.clear()));
        watched.pair.primary.respond_with(|call| if call.is_ping() { well() } else { Behaviour::error(500, "down") });
        watched.traffic(2).await;
        watched.system.complete(hello().providers(["backup"])).await.unwrap();
        sleep(Duration::from_mins(30)).await;
        assert_eq!(watched.alert_kinds(), "outage_began");
        assert_eq!(watched.outages().await[0].answered_elsewhere, 20);

        let mut config = Config::new().provider(watched.pair.backup.config());
        config.alerts.webhook_url = Some(watched.hook.url());
        watched.system.router().send(understudy::Reconfigure(config)).await.unwrap().unwrap();
        sleep(Duration::from_secs(5)).await;
        let text = watched.alerts()[1]["text"].to_string();
        assert!(text.contains("primary (chat) was removed after"), "{text}");
    });
}

#[test]
fn a_route_without_a_provider_is_reported_and_a_quick_relapse_only_later() {
    simulate(async {
        let watched = Watched::start(|_| {});
        for name in ["primary", "backup"] {
            watched.system.router().send(understudy::Drain(name.into())).await.unwrap().unwrap();
        }
        sleep(Duration::from_secs(1)).await;
        assert_eq!(watched.alert_kinds(), "route_down");

        watched.system.router().send(understudy::Enable("backup".into())).await.unwrap().unwrap();
        sleep(Duration::from_secs(30)).await;
        watched.system.router().send(understudy::Drain("backup".into())).await.unwrap().unwrap();
        sleep(Duration::from_mins(1)).await;
        assert_eq!(watched.alert_kinds(), "route_down");
        sleep(Duration::from_mins(30)).await;
        assert_eq!(watched.alert_kinds(), "route_down route_down");
    });
}

#[test]
fn an_unreachable_provider_is_pinged_at_a_steady_rate_until_it_is_back() {
    simulate(async {
        let fake = FakeProvider::start("a").unwrap();
        fake.set(Behaviour::error(503, "down"));
        // This preset has no list of models to ask for.
        let mut provider = fake.config();
        provider.preset = Some("bedrock-anthropic".into());
        provider.region = Some("us-east-1".into());
        let system = Understudy::start(Config::new().provider(provider.api_key("k"))).unwrap();
        sleep(Duration::from_mins(10)).await;
        assert!((100..140).contains(&fake.received().len()), "{}", fake.received().len());

        fake.set(Behaviour::error(404, "no such path"));
        sleep(Duration::from_secs(6)).await;
        assert_eq!(system.status().await.unwrap().providers[0].health, Health::Healthy);
    });
}

#[test]
fn one_broken_name_does_not_make_an_idle_provider_look_down() {
    simulate(async {
        let fake = FakeProvider::start("a").unwrap();
        fake.respond_with(|call| if call.json()["model"] == "broken" { Behaviour::error(500, "down") } else { well() });
        let system = Understudy::start(Config::new().provider(fake.config())).unwrap();
        system.complete(hello()).await.unwrap();
        join_all((0..6).map(|_| system.complete(Complete::new("broken").user("Hello")))).await;
        sleep(Duration::from_mins(15)).await;
        assert_eq!(system.status().await.unwrap().providers[0].health, Health::Degraded);
    });
}
