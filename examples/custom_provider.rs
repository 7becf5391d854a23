//! Two providers in code: a model in this process, and an apology for when everything else is down.

use understudy::{
    BoxError, Complete, Config, CustomError, CustomReply, CustomRequest, Drain, ProviderConfig, Understudy,
    testing::FakeProvider,
};

/// Stands for a small model, or for a vendor's SDK.
async fn echo(request: CustomRequest) -> Result<CustomReply, BoxError> {
    let turns = request.turns();
    let question = turns.last().ok_or(CustomError::CannotServe("there is no question".into()))?;
    Ok(CustomReply::text(format!("You said: {}", question.text())))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let hosted = FakeProvider::start("hosted")?;
    hosted.crash();
    let apology = async |_: CustomRequest| Ok(CustomReply::text("Sorry, please try again in a minute."));
    let config = Config::new()
        .provider(hosted.config())
        .provider(ProviderConfig::custom("echo", echo).with(|provider| provider.max_concurrent = Some(1)))
        .provider(ProviderConfig::custom("apology", apology).last_resort());
    let system = Understudy::start(config)?;

    let hello = Complete::new("chat").user("Hello");
    let reply = system.complete(hello.clone()).await?;
    println!("{}: {}", reply.provider(), reply.text());

    system.router().send(Drain("echo".into())).await??;
    let reply = system.complete(hello).await?;
    println!("{}: {}", reply.provider(), reply.text());
    Ok(())
}
