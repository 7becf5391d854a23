//! Asks for an answer as a Rust type. The first provider answers with prose, which counts as its failure.

use schemars::JsonSchema;
use serde::Deserialize;
use understudy::{
    BoxError, Complete, Config, Understudy,
    testing::{Behaviour, FakeProvider},
};

#[derive(Debug, Deserialize, JsonSchema)]
struct Ticket {
    /// One line, without a greeting.
    summary: String,
    urgency: Urgency,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Urgency {
    Low,
    High,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let chatty = FakeProvider::start("chatty")?;
    chatty.set(Behaviour::answer("Sure! That sounds urgent."));
    let exact = FakeProvider::start("exact")?;
    exact.set(Behaviour::answer(r#"{"summary": "The shop is down", "urgency": "high"}"#));
    let system = Understudy::start(Config::new().provider(chatty.config()).provider(exact.config()))?;

    let request = Complete::new("chat").user("Nobody can pay in our shop!").output::<Ticket>();
    let reply = system.complete(request).await?;
    let Ticket { summary, urgency } = reply.output()?;
    println!("{summary} ({urgency:?})");
    for attempt in reply.attempts() {
        println!("  {attempt}");
    }
    Ok(())
}
