//! A `rig` model on Understudy, without a socket between them. Its first provider is down.

use reqwest_middleware::{ClientBuilder, Middleware, Next, Result};
use rig_core::{completion::CompletionRequest, providers::openai::OpenAIConfig};
use rig_reqwest::ReqwestMiddlewareClient;
use understudy::{BoxError, Config, Understudy, gateway::Service, testing::FakeProvider};

struct Local(Service);

#[async_trait::async_trait]
impl Middleware for Local {
    async fn handle(
        &self,
        request: reqwest::Request,
        _: &mut http::Extensions,
        _: Next<'_>,
    ) -> Result<reqwest::Response> {
        Ok(self.0.send(http::Request::<reqwest::Body>::try_from(request)?).await.map(reqwest::Body::wrap).into())
    }
}

#[tokio::main]
async fn main() -> std::result::Result<(), BoxError> {
    let primary = FakeProvider::start("primary")?;
    let backup = FakeProvider::start("backup")?;
    primary.crash();
    let system = Understudy::start(Config::new().provider(primary.config()).provider(backup.config()))?;

    let http = ClientBuilder::new(reqwest::Client::new()).with(Local(system.service())).build();
    let openai = OpenAIConfig::new("any key").connect(ReqwestMiddlewareClient::from(http));

    let reply = openai.responses("chat").call(CompletionRequest::new("Hello")).await?;
    println!("{}", reply.text());
    Ok(())
}
