//! What each reply cost, and a daily budget that moves traffic to the cheaper provider.

use understudy::{
    Complete, Config, GetCostReport, Understudy,
    config::Price,
    testing::{Behaviour, FakeProvider},
};

#[actix_rt::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dear = FakeProvider::start("dear")?;
    let cheap = FakeProvider::start("cheap")?;
    let folder = tempfile::tempdir()?;
    for fake in [&dear, &cheap] {
        fake.set(Behaviour::healthy().usage(1000, 500));
    }
    let mut config = Config::new()
        .provider(dear.config().model("chat", "large").with(|provider| provider.daily_budget_usd = Some(0.02)))
        .provider(cheap.config().model("chat", "small"));
    config.prices.extend([("large".into(), Price::new(2.0, 8.0)), ("small".into(), Price::new(0.1, 0.4))]);
    config.budget.ledger = Some(folder.path().join("understudy.ledger"));
    let system = Understudy::start(config)?;

    for _ in 0..5 {
        let reply = system.router().send(Complete::new("chat").user("Hello")).await??;
        println!("{:5} {}", reply.provider(), reply.cost().usd().unwrap_or_default());
    }
    for row in system.router().send(GetCostReport).await?.rows {
        println!("{} at {}: {} requests, {}", row.day, row.provider, row.totals.requests, row.totals.cost_usd);
    }
    system.shutdown().await;
    Ok(())
}
