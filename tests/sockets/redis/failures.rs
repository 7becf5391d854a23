//! Redis, or the way to it, fails.

use understudy::{Shutdown, testing::Behaviour};

use super::{limits::burst, *};

/// A request that costs a cent.
fn capped() -> Complete {
    hello().max_tokens(1000)
}

fn with_budget(pair: &Pair, dollars: f64, redis: &str) -> String {
    pair.primary.set(Behaviour::healthy().usage(0, 1000));
    let providers = provider(&pair.primary, &format!("daily_budget_usd = {dollars}")) + &provider(&pair.backup, "");
    format!("{providers}{redis}\n[prices.m]\ninput = 0\noutput = 10")
}

async fn shares_again(router: &Addr<Router>) {
    eventually("it misses Redis", async || !standing(router).await.is_sharing).await;
    eventually("it shares again", async || standing(router).await.is_sharing).await;
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn a_router_that_starts_without_redis_has_a_twentieth_and_catches_up() {
    let mut redis = Redis::start("").await;
    let pair = Pair::new();
    redis.kill();
    let config = Config::from_toml(&with_budget(&pair, 0.4, &redis.table("late"))).unwrap();
    let early = [start(config.clone())];
    assert_eq!((burst(&early, 5, capped).await, standing(&early[0]).await.is_sharing), (2, false));
    redis.restart().await;
    let late = [start(config)];
    for router in [&early[0], &late[0]] {
        eventually("they share", async || standing(router).await.is_sharing).await;
    }
    assert_eq!(burst(&late, 50, capped).await, 38);
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn a_silent_routers_share_is_held_back_and_a_stopped_ones_is_not() {
    let redis = Redis::start("").await;
    let pair = Pair::new();
    let routers = routers(2, &with_budget(&pair, 0.1, &redis.table("held"))).await;
    let key = redis.ask("keys *shares*");
    routers[1].send(Shutdown).await.unwrap();
    assert_eq!(redis.ask(&format!("hlen {}", key.trim())).trim(), "1");
    redis.ask(&format!(r#"hset {} silent {{"at":0,"rate_held_for":0,"money":{{"primary":40000000}}}}"#, key.trim()));
    let left = async || routers[0].send(GetStatus).await.unwrap().providers[0].budget_left_usd.unwrap().as_dollars();
    eventually("the share is held back", async || left().await < 0.07).await;
    assert_eq!(burst(&routers[..1], 10, capped).await, 6);
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn a_redis_that_has_lost_its_data_is_told_what_all_routers_had_spent() {
    let redis = Redis::start("").await;
    let pair = Pair::new();
    let routers = routers(3, &with_budget(&pair, 0.1, &redis.table("lost"))).await;
    assert_eq!(burst(&routers, 6, capped).await, 6);
    routers[2].send(Shutdown).await.unwrap();
    let left = async |router: &Addr<Router>| {
        router.send(GetStatus).await.unwrap().providers[0].budget_left_usd.unwrap().as_dollars()
    };
    for router in &routers[..2] {
        eventually("it has seen the total", async || left(router).await < 0.041).await;
    }
    redis.ask("flushall");
    let stated =
        async || redis.ask(&format!("hkeys {}", redis.ask("keys *spend*").trim())).matches("known").count() == 2;
    eventually("both have stated it again", stated).await;
    assert_eq!(burst(&routers[..2], 10, capped).await, 4);
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn a_cluster_is_found_past_a_dead_seed_and_without_the_right_to_info() {
    let nodes = Redis::cluster().await;
    nodes.iter().for_each(|node| drop(node.ask("acl setuser default -info")));
    let pair = Pair::new();
    for node in &nodes {
        let table = format!("[redis]\nurl = 'redis://127.0.0.1:1, redis://127.0.0.1:{0}'\nprefix = 'p'", node.port);
        let router = start(Config::from_toml(&with_budget(&pair, 0.1, &table)).unwrap());
        eventually("it shares", async || standing(&router).await.is_sharing).await;
    }
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn sharing_resumes_after_the_only_named_node_has_died() {
    let mut nodes = Redis::cluster().await;
    let pair = Pair::new();
    // The other nodes go on serving their own slots, which hold this prefix.
    nodes.iter().for_each(|node| drop(node.ask("config set cluster-require-full-coverage no")));
    let named = nodes.iter().position(|node| node.ask("get {p}").contains("MOVED")).unwrap();
    let routers = routers(1, &with_budget(&pair, 0.1, &nodes[named].table("p"))).await;
    nodes[named].kill();
    nodes.remove(named);
    nodes.iter().for_each(|node| drop(node.ask("client pause 2500")));
    shares_again(&routers[0]).await;
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn sentinel_leads_to_the_master_and_to_its_successor() {
    let [mut first, second] = [Redis::start("").await, Redis::start("").await];
    let sentinel = Redis::sentinel().await;
    let watch = |master: &Redis| sentinel.ask(&format!("sentinel monitor main 127.0.0.1 {} 1", master.port));
    watch(&first);
    let pair = Pair::new();
    let routers = routers(1, &with_budget(&pair, 0.1, &(sentinel.table("p") + "sentinel_master = 'main'"))).await;
    assert_eq!(burst(&routers, 4, capped).await, 4);
    first.kill();
    sentinel.ask("sentinel remove main");
    watch(&second);
    shares_again(&routers[0]).await;
    assert_eq!(burst(&routers, 10, capped).await, 6);
}
