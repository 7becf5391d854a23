//! One suite for the limits: in one process, through Redis, through a cluster, and while Redis is stopped.

use futures_util::future::join_all;
use understudy::testing::Behaviour;

use super::*;

/// Sends `count` requests at once, spread over the routers, and says how many the primary answered.
pub(super) async fn burst(routers: &[Addr<Router>], count: usize, request: impl Fn() -> Complete) -> usize {
    let replies = join_all(routers.iter().cycle().take(count).map(|router| router.send(request()))).await;
    replies.into_iter().filter(|reply| reply.as_ref().unwrap().as_ref().unwrap().provider() == "primary").count()
}

async fn suite(redis: Option<&Redis>, is_stopped: bool) {
    let folder = tempfile::tempdir().unwrap();
    let set_up = async |name: &str, lines: &str, has_backup: bool| {
        let pair = Pair::new();
        let backup = if has_backup { provider(&pair.backup, "") } else { String::new() };
        let store =
            redis.map_or(format!("[budget]\nledger = {:?}\n", folder.path().join(name)), |redis| redis.table(name));
        let settings = provider(&pair.primary, lines) + &backup + &store + "[prices.m]\ninput = 0\noutput = 10";
        (routers(if redis.is_some() { 2 } else { 1 }, &settings).await, pair)
    };
    let calls = set_up("calls", "rpm = 8", true).await;
    let of_model = set_up("model", "limits.m.rpm = 8", true).await;
    let tokens = set_up("tokens", "tpm = 4000", true).await;
    let output = set_up("output", "output_tpm = 4000", true).await;
    let money = set_up("money", "daily_budget_usd = 0.1", true).await;
    let paced = set_up("paced", "rpm = 600", false).await;
    redis.filter(|_| is_stopped).inspect(|redis| redis.signal("STOP"));
    // A share leaves a little unused, for what the others may have done since they were last heard of.
    let about = |expected: usize| expected - if is_stopped { 2 } else { 0 }..=expected;

    for (routers, _) in [&calls, &of_model] {
        assert!(about(8).contains(&burst(routers, 30, hello).await));
    }

    tokens.1.primary.set(Behaviour::healthy().usage(10, 10).delay(Duration::from_secs(1)));
    let large = || hello().max_tokens(900);
    assert!(about(4).contains(&burst(&tokens.0, 12, large).await));
    eventually("unused tokens come back", async || burst(&tokens.0, 1, large).await == 1).await;

    output.1.primary.set(Behaviour::healthy().delay(Duration::from_secs(1)));
    assert!(about(4).contains(&burst(&output.0, 12, large).await));

    money.1.primary.set(Behaviour::healthy().usage(0, 1000).delay(Duration::from_secs(1)));
    // Without Redis a new router has a twentieth of the budget, which is less than one of these costs.
    assert_eq!(burst(&money.0, 30, || hello().max_tokens(1000)).await, if is_stopped { 0 } else { 10 });
    assert_eq!(burst(&money.0, 2, || hello().max_tokens(1000)).await, 0);

    let began = std::time::Instant::now();
    assert_eq!(burst(&paced.0, 30, hello).await, 30);
    let arrivals = paced.1.primary.requests();
    assert!((10..30).all(|call| arrivals[call].at >= began + Duration::from_millis(100) * (call as u32 - 10)));
}

#[actix_rt::test]
#[ignore = "waits for seconds"]
async fn limits_hold_in_one_process() {
    suite(None, false).await;
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn limits_hold_through_redis_and_every_key_expires() {
    let redis = Redis::start("--appendonly no").await;
    suite(Some(&redis), false).await;
    for key in redis.ask("keys *").lines() {
        assert!(key.contains("}:v1:") && redis.ask(&format!("pttl {key}")).trim() != "-1", "{key}");
    }
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn limits_hold_through_a_cluster() {
    suite(Some(&Redis::cluster().await[0]), false).await;
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn limits_hold_while_redis_is_stopped() {
    suite(Some(&Redis::start("--appendonly no").await), true).await;
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn a_cooldown_reaches_the_other_routers_even_after_the_scripts_are_lost() {
    let redis = Redis::start("").await;
    let pair = Pair::new();
    let routers =
        routers(2, &(provider(&pair.primary, "") + &provider(&pair.backup, "") + &redis.table("rests"))).await;
    redis.ask("script flush");
    pair.primary.script([Behaviour::throttle(Duration::from_secs(60))]);
    assert_eq!(ask(&routers[0]).await.provider(), "backup");
    eventually("the other cools down too", async || {
        routers[1].send(GetStatus).await.unwrap().providers[0].vitals.cooldown.is_some()
    })
    .await;
    assert_eq!(verdicts(ask(&routers[1]).await.attempts()), "backup:success");
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn tls_and_a_password_work_and_the_password_is_never_shown() {
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let port = free_port();
    let certificate = folder.path().join("certificate");
    let key = folder.path().join("key");
    std::fs::write(&certificate, made.cert.pem())
        .and_then(|()| std::fs::write(&key, made.signing_key.serialize_pem()))
        .unwrap();
    let tls = format!(
        "--tls-port {port} --tls-cert-file {} --tls-key-file {} --tls-auth-clients no",
        certificate.display(),
        key.display()
    );
    let _redis = Redis::start(&format!("{tls} --requirepass open-sesame")).await;
    let fake = FakeProvider::start("a").unwrap();
    for (password, works) in [("open-sesame", true), ("shut-sesame", false)] {
        let config = Config::from_toml(&format!(
            "{}[redis]\nurl_env = 'THE_REDIS'\nca_file = {certificate:?}",
            provider(&fake, "")
        ))
        .unwrap();
        let config = config.variables([("THE_REDIS".into(), format!("rediss://:{password}@localhost:{port}"))]);
        let router = start(config.clone());
        eventually("it has tried", async || {
            standing(&router).await.is_sharing || standing(&router).await.trouble.is_some()
        })
        .await;
        let standing = standing(&router).await;
        assert!(standing.is_sharing == works && !format!("{standing:?} {config:?}").contains("sesame"), "{standing:?}");
    }
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn reserved_calls_keep_a_cooldown_that_came_while_they_waited() {
    let redis = Redis::start("").await;
    let fake = FakeProvider::start("a").unwrap();
    let routers = routers(2, &(provider(&fake, "rpm = 60") + &redis.table("late"))).await;
    let first = std::sync::Arc::new(std::sync::OnceLock::new());
    let since = first.clone();
    let throttled = || fake.requests().iter().filter(|call| is_late(&first, call.at)).count();
    fake.respond_with(move |call| match is_late(&since, call.at) {
        true => Behaviour::throttle(Duration::from_secs(100)),
        false => Behaviour::healthy(),
    });
    join_all(routers.iter().cycle().take(16).map(|router| router.send(hello()))).await;
    assert_eq!(throttled(), 1);

    fn is_late(first: &std::sync::OnceLock<std::time::Instant>, at: std::time::Instant) -> bool {
        at > *first.get_or_init(|| at) + Duration::from_millis(500)
    }
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn status_shows_what_all_routers_have_left_of_a_budget() {
    let redis = Redis::start("").await;
    let fake = FakeProvider::start("a").unwrap();
    let prices = "[prices.m]\ninput = 0\noutput = 250";
    let routers = routers(2, &(provider(&fake, "daily_budget_usd = 1") + &redis.table("left") + prices)).await;
    fake.set(Behaviour::healthy().usage(0, 1000));
    routers[0].send(hello().max_tokens(1000)).await.unwrap().unwrap();
    let left = async || routers[1].send(GetStatus).await.unwrap().providers[0].budget_left_usd;
    eventually("the other router shows it", async || left().await == Some(understudy::Usd::from_dollars(0.75))).await;
}
