//! The `async-openai` client on Understudy, without a socket between them. Its first provider is down.

use async_openai::{
    Client,
    config::OpenAIConfig,
    error::OpenAIError,
    middleware::HttpRequestFactory,
    types::chat::{ChatCompletionRequestUserMessage, CreateChatCompletionRequestArgs},
};
use futures_util::TryStreamExt;
use understudy::{BoxError, Config, Understudy, gateway::Service, testing::FakeProvider};

fn client(service: Service) -> Client<OpenAIConfig> {
    Client::new().with_http_service(tower::service_fn(move |factory: HttpRequestFactory| {
        let service = service.clone();
        async move {
            let request = http::Request::<reqwest::Body>::try_from(factory.build().await?)?;
            Ok::<_, OpenAIError>(service.send(request).await.map(reqwest::Body::wrap).into())
        }
    }))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let primary = FakeProvider::start("primary")?;
    let backup = FakeProvider::start("backup")?;
    primary.crash();
    let system = Understudy::start(Config::new().provider(primary.config()).provider(backup.config()))?;
    let client = client(system.service());

    let hello = ChatCompletionRequestUserMessage::from("Hello").into();
    let request = CreateChatCompletionRequestArgs::default().model("chat").messages([hello]).build()?;
    let reply = client.chat().create(request.clone()).await?;
    println!("{:?}", reply.choices[0].message.content);

    let mut stream = client.chat().create_stream(request).await?;
    while let Some(chunk) = stream.try_next().await? {
        print!("{}", chunk.choices.iter().filter_map(|choice| choice.delta.content.as_deref()).collect::<String>());
    }
    println!();
    Ok(())
}
