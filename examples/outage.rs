//! Rehearses an outage, as a test of your own settings would.

use std::time::Duration;

use understudy::{
    BreakerState, Complete, Config, GetStatus, Understudy,
    testing::{Behaviour, FakeProvider},
};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let primary = FakeProvider::start("primary")?;
    let backup = FakeProvider::start("backup")?;
    let router = Understudy::start(Config::new().provider(primary.config()).provider(backup.config()))?.router();
    let hello = || Complete::new("chat").user("Hello");

    primary.set(Behaviour::error(503, "overloaded"));
    for _ in 0..20 {
        assert_eq!(router.send(hello()).await??.provider(), "backup");
    }
    assert_eq!(router.send(GetStatus).await?.providers[0].breaker, BreakerState::Open);
    println!("20 requests were answered, and only {} went to the failing primary.\n", primary.requests().len());

    backup.crash();
    if let Err(error) = router.send(hello().deadline(Duration::from_millis(300))).await? {
        println!("With both down: {error}\n");
    }

    // Early in an outage a request waits for the first provider to return.
    primary.set(Behaviour::healthy());
    println!("Mended: {}", router.send(hello()).await??.text());
    Ok(())
}
