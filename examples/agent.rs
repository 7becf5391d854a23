//! A streamed agent with two typed tools. Its first provider fails between two steps, and another vendor finishes.

use schemars::JsonSchema;
use serde::Deserialize;
use understudy::{
    BoxError, Complete, Config, Conversation, ToolCall, Understudy,
    config::Protocol,
    testing::{Behaviour, FakeProvider},
};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (claude, gpt) = fakes()?;
    let config = Config::new().provider(claude.config_for(Protocol::Anthropic)).provider(gpt.config());
    let system = Understudy::start(config)?;

    let mut chat = Conversation::new().tool::<FindOrder>().tool::<TrackParcel>().user("Where is my order 17?");
    loop {
        let mut stream = system.stream(Complete::new("chat").conversation(&chat)).await?;
        while let Some(text) = stream.next_text().await? {
            print!("{text}");
        }
        let reply = stream.finish().await?;
        println!(" [{}]", reply.provider());
        chat.push(&reply);
        if reply.tool_calls().is_empty() {
            return Ok(());
        }
        for call in reply.tool_calls() {
            chat.push_result(&call.id, run(call).unwrap_or_else(|error| error.to_string()));
        }
    }
}

/// Finds an order by its number.
#[derive(Deserialize, JsonSchema)]
struct FindOrder {
    number: u32,
}

/// Says where a parcel is.
#[derive(Deserialize, JsonSchema)]
struct TrackParcel {
    /// The code that the order gives.
    code: String,
}

fn run(call: &ToolCall) -> Result<String, BoxError> {
    match &*call.name {
        "find_order" => Ok(format!("order {} went out as parcel P-9", call.parse::<FindOrder>()?.number)),
        "track_parcel" => Ok(format!("{} is in Oslo", call.parse::<TrackParcel>()?.code)),
        other => Err(format!("there is no tool `{other}`").into()),
    }
}

fn fakes() -> std::io::Result<(FakeProvider, FakeProvider)> {
    let claude = FakeProvider::start("claude")?;
    let looking = Behaviour::answer("Let me look.").reasoning("I need the order first.");
    claude.script([looking.and_tool_call("find_order", r#"{"number": 17}"#)]);
    claude.set(Behaviour::error(529, "overloaded"));
    let gpt = FakeProvider::start("gpt")?;
    let tracking = Behaviour::answer("It has been sent.").and_tool_call("track_parcel", r#"{"code": "P-9"}"#);
    gpt.script([tracking, Behaviour::answer("Your parcel is in Oslo.")]);
    Ok((claude, gpt))
}
