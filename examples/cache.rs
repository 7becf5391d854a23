//! A fresh copy saves a call, and a stale one stands in during an outage.

use std::time::Duration;

use understudy::{Complete, Config, Understudy, config::Cache, testing::FakeProvider};

#[actix_rt::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let provider = FakeProvider::start("primary")?;
    let mut config = Config::new().provider(provider.config());
    let cache = config.cache.insert(Cache::default());
    cache.fresh_for = Duration::from_millis(300);
    cache.stale_for = Duration::from_secs(3600);
    let router = Understudy::start(config)?.router();
    let hello = || Complete::new("chat").user("Hello");

    println!("first:  {:?}", router.send(hello()).await??.cached());
    println!("again:  {:?}", router.send(hello()).await??.cached());
    provider.crash();
    tokio::time::sleep(Duration::from_millis(300)).await;
    println!("outage: {:?}", router.send(hello()).await??.cached());
    Ok(())
}
