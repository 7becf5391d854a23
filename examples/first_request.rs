//! Starts the actors and sends one request. The first provider is down, so the second answers.

use understudy::{Complete, Config, ProviderConfig, Understudy, testing::FakeProvider};

#[actix_rt::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let primary = FakeProvider::start("primary")?;
    let backup = FakeProvider::start("backup")?;
    primary.crash();

    // For a real provider, give its URL and add `.api_key_env("ITS_KEY")`.
    let config = Config::new()
        .provider(ProviderConfig::new("primary", primary.url()).model("chat", "big-model"))
        .provider(ProviderConfig::new("backup", backup.url()).model("chat", "small-model"));
    let system = Understudy::start(config)?;

    let reply = system.router().send(Complete::new("chat").system("Be brief.").user("Hello")).await??;
    println!("{}", reply.text());
    for attempt in reply.attempts() {
        println!("  {attempt}");
    }
    system.shutdown().await;
    Ok(())
}
