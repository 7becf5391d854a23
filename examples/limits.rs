//! A burst meets `rpm`: first it spills to the backup, then it waits in order for the primary.

use std::time::Instant;

use futures_util::future::try_join_all;
use understudy::{Complete, Config, Understudy, config::OnLimit, testing::FakeProvider};

#[actix_rt::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    for on_limit in [OnLimit::Spill, OnLimit::Wait] {
        let primary = FakeProvider::start("primary")?;
        let backup = FakeProvider::start("backup")?;
        let limited = primary.config().with(|provider| (provider.rpm, provider.on_limit) = (Some(600), on_limit));
        let router = Understudy::start(Config::new().provider(limited).provider(backup.config()))?.router();

        let began = Instant::now();
        try_join_all((0..25).map(async |_| router.send(Complete::new("chat").user("Hello")).await?)).await?;
        let first = primary.requests().len();
        let second = backup.requests().len();
        println!("{on_limit:?}: {first} to the primary and {second} to the backup, in {:.1?}", began.elapsed());
    }
    Ok(())
}
