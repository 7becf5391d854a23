//! Against real Redis servers. These need `redis-server` and `redis-cli`, so they run with `--ignored`.

mod conversations;
mod failures;
mod jobs;
mod limits;

use understudy::{GetStatus, RedisStatus};

use super::*;

async fn standing(router: &Addr<Router>) -> RedisStatus {
    router.send(GetStatus).await.unwrap().redis.unwrap()
}

/// Routers with the same settings, once they have all seen each other.
async fn routers(count: u64, settings: &str) -> Vec<Addr<Router>> {
    let routers: Vec<_> = (0..count).map(|_| start(Config::from_toml(settings).unwrap())).collect();
    for router in routers.iter().filter(|_| settings.contains("[redis]")) {
        let is_ready = async || matches!(standing(router).await, RedisStatus { is_sharing: true, routers, .. } if routers == count);
        eventually("the routers see each other", is_ready).await;
    }
    routers
}
