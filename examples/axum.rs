//! An axum application on a plain tokio runtime, passing a stream on. It calls its own route once and exits.

use std::convert::Infallible;

use axum::{body::Body, extract::State, http::StatusCode, response::IntoResponse, routing::post};
use futures_util::StreamExt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use understudy::{Addr, Complete, Config, Error, Router, Understudy, testing::FakeProvider};

async fn ask(State(router): State<Addr<Router>>, question: String) -> Result<impl IntoResponse, (StatusCode, String)> {
    let failed = |error: Error| (StatusCode::from_u16(error.http_status()).unwrap_or_default(), error.to_string());
    let stream = router.send(Complete::new("chat").user(question).stream()).await.map_err(Error::from).flatten();
    let events = stream.map_err(failed)?.into_sse().map(Ok::<_, Infallible>);
    Ok(([("content-type", "text/event-stream")], Body::from_stream(events)))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let provider = FakeProvider::start("primary")?;
    // There is no actix System here, so the actors get a thread of their own.
    let system = Understudy::start(Config::new().provider(provider.config()))?;

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/ask", post(ask)).with_state(system.router())).into_future(),
    );

    let mut client = TcpStream::connect(address).await?;
    let mut response = String::new();
    client.write_all(b"POST /ask HTTP/1.0\r\ncontent-length: 5\r\n\r\nHello").await?;
    client.read_to_string(&mut response).await?;
    println!("{response}");
    system.shutdown().await;
    Ok(())
}
