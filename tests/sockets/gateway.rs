//! The gateway, as an HTTP client sees it.

use std::net::SocketAddr;

use actix_http::header::HeaderMap;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use understudy::{gateway::Gateway, testing::Behaviour};

use super::*;

pub const CHAT: &str = "/v1/chat/completions";
pub const PLAIN: &str = r#"{"model":"chat","messages":[{"role":"user","content":"Hi"}]}"#;
pub const STREAMED: &str = r#"{"model":"chat","messages":[],"stream":true}"#;

pub struct Response {
    pub status: u16,
    headers: HeaderMap,
    pub body: String,
}

impl Response {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

/// A POST, or a GET if there is no body.
pub async fn http(address: SocketAddr, path: &str, headers: &[(&str, &str)], body: &str) -> Response {
    let client = awc::Client::builder().disable_timeout().finish();
    let url = format!("http://{address}{path}");
    let request = if body.is_empty() { client.get(url) } else { client.post(url) };
    let request = headers.iter().fold(request.force_close(), |request, header| request.insert_header(*header));
    let mut response = request.send_body(body.to_owned()).await.unwrap();
    let body = String::from_utf8(response.body().await.unwrap().into()).unwrap();
    Response { status: response.status().as_u16(), headers: response.headers().clone(), body }
}

pub async fn serve(mut config: Config) -> Gateway {
    config.server.listen.set_port(0);
    config.server.workers.get_or_insert(1);
    Gateway::start(config).await.unwrap()
}

#[actix_rt::test]
async fn answers_say_who_gave_them_and_only_listed_headers_go_upstream() {
    let pair = Pair::new();
    let mut config = pair.config();
    config.server.workers = Some(2);
    config.prices.insert("small".into(), understudy::config::Price::new(1.0, 2.0));
    pair.primary.set(Behaviour::error(500, "down"));
    pair.backup.set(Behaviour::healthy().usage(1000, 500));
    let at = serve(config).await.address();
    let response =
        http(at, CHAT, &[("cookie", "a"), ("authorization", "Bearer mine"), ("traceparent", "t")], PLAIN).await;
    let labels =
        ["provider", "attempts", "cost-usd"].map(|name| response.header(&format!("x-understudy-{name}")).to_owned());
    assert_eq!(labels, ["backup", "2", "0.002"]);
    let sent = &pair.backup.requests()[0];
    assert_eq!(["cookie", "authorization", "traceparent"].map(|name| sent.header(name)), [None, None, Some("t")]);
    let direct = http(at, CHAT, &[("x-understudy-providers", "backup")], PLAIN).await;
    assert_eq!(direct.header("x-understudy-attempts"), "1");
    assert_eq!(http(at, "/v1/models/", &[], "").await.json()["data"][0]["id"], "chat");
    assert_eq!(http(at, "/status", &[], "").await.json()["providers"][0]["health"], "degraded");
}

#[actix_rt::test]
async fn a_stream_hides_usage_that_was_not_asked_for_and_ends_in_an_error_when_cut() {
    let pair = Pair::new();
    let at = serve(pair.config()).await.address();
    let whole = http(at, CHAT, &[], STREAMED).await;
    assert!(whole.body.ends_with("data: [DONE]\n\n") && !whole.body.contains("usage"), "{}", whole.body);
    assert_eq!(pair.primary.requests()[0].json()["stream_options"]["include_usage"], true);
    pair.primary.set(Behaviour::healthy().cut_after(1));
    let cut = http(at, CHAT, &[], STREAMED).await.body;
    assert!(
        cut.trim_end().lines().last().unwrap().contains(r#""code":"stream_cut""#) && !cut.contains("[DONE]"),
        "{cut}"
    );
}

#[actix_rt::test]
async fn each_failure_has_its_status() {
    let pair = Pair::new();
    let mut config = pair.config();
    config.retry.max_attempts = 1;
    config.server.max_body = 1000;
    let at = serve(config).await.address();
    for (behaviour, status, retry_after, should_retry) in [
        (Behaviour::error(422, "roles must alternate"), 422, "", "false"),
        (Behaviour::error(500, "down"), 503, "1", ""),
        (Behaviour::hang(), 504, "1", ""),
        (Behaviour::throttle(Duration::from_secs(900)), 429, "900", "false"),
    ] {
        [&pair.primary, &pair.backup].iter().for_each(|fake| fake.set(behaviour.clone()));
        let deadline = if status == 504 { "100ms" } else { "1h" };
        let response = http(at, CHAT, &[("x-understudy-deadline", deadline)], PLAIN).await;
        assert_eq!(
            (response.status, response.header("retry-after"), response.header("x-should-retry")),
            (status, retry_after, should_retry)
        );
        assert!(response.json()["error"]["message"].is_string());
    }
    for (path, header, body, status) in [
        (CHAT, ("accept", "*/*"), "{", 400),
        (CHAT, ("x-understudy-priority", "urgent"), PLAIN, 400),
        (CHAT, ("accept", "*/*"), "", 405),
        (CHAT, ("content-encoding", "gzip"), PLAIN, 415),
        (CHAT, ("accept", "*/*"), &" ".repeat(1001), 413),
        ("/chat/completions", ("accept", "*/*"), PLAIN, 404),
    ] {
        assert_eq!(http(at, path, &[header], body).await.status, status, "{path} {header:?}");
    }
}

#[actix_rt::test]
async fn with_a_key_everything_but_liveness_wants_it() {
    let pair = Pair::new();
    let mut config = pair.config().variables([("DOOR_KEY".into(), "open-sesame".into())]);
    config.server.api_key_env = Some("DOOR_KEY".into());
    let at = serve(config).await.address();
    for (path, header, status) in [
        ("/status", ("accept", "*/*"), 401),
        ("/v1/models", ("authorization", "Bearer open"), 401),
        ("/nowhere", ("accept", "*/*"), 401),
        ("/status", ("authorization", "bearer open-sesame"), 200),
        ("/status", ("x-api-key", "open-sesame"), 200),
        ("/healthz", ("accept", "*/*"), 200),
        ("/readyz", ("accept", "*/*"), 200),
    ] {
        assert_eq!(http(at, path, &[header], "").await.status, status, "{path} {header:?}");
    }
}

#[actix_rt::test]
async fn without_a_key_no_other_machine_or_web_page_is_served() {
    let pair = Pair::new();
    let mut config = pair.config();
    config.server.allowed_hosts = vec!["https://App.test/".into()];
    let at = serve(config.clone()).await.address();
    for (header, status) in [
        (("origin", "https://elsewhere.test"), 403),
        (("origin", "http://localhost:1"), 403),
        (("origin", "null"), 403),
        (("x-forwarded-for", "192.0.2.1"), 403),
        (("forwarded", "for=192.0.2.1"), 403),
        (("x-forwarded-host", "app.test"), 200),
        (("host", "127.0.0.1.elsewhere.test"), 403),
        (("origin", &format!("http://{at}")), 200),
        (("origin", "https://app.test"), 200),
        (("host", "[::1]:80"), 200),
        (("host", "app.test:4000"), 200),
    ] {
        assert_eq!(http(at, CHAT, &[header], PLAIN).await.status, status, "{header:?}");
    }
    config.server.listen = "0.0.0.0:0".parse().unwrap();
    assert!(Gateway::start(config).await.unwrap_err().to_string().contains("without a key"));
}

#[actix_rt::test]
#[ignore = "waits 15 s for the first keep-alive"]
async fn a_long_silence_brings_headers_and_keep_alives_and_leaving_closes_the_call() {
    let pair = Pair::new();
    pair.primary.set(Behaviour::hang());
    pair.backup.set(Behaviour::hang());
    let mut client = tokio::net::TcpStream::connect(serve(pair.config()).await.address()).await.unwrap();
    let request =
        format!("POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{STREAMED}", STREAMED.len());
    client.write_all(request.as_bytes()).await.unwrap();
    let mut seen = Vec::new();
    while !String::from_utf8_lossy(&seen).contains(": keep-alive\n\n") {
        assert_ne!(client.read_buf(&mut seen).await.unwrap(), 0);
    }
    assert!(seen.starts_with(b"HTTP/1.1 200"));
    drop(client);
    eventually("the upstream call closes", async || pair.primary.requests()[0].is_cancelled()).await;
}

#[actix_rt::test]
async fn paths_are_percent_decoded_and_a_websocket_is_told_to_use_http() {
    let fake = FakeProvider::start("a").unwrap();
    let at = serve(Config::new().provider(fake.config().model("org/é 1", "m"))).await.address();
    for path in ["/v1/models/org/%C3%A9%201", "/v1/models/org%2f%c3%a9%201/"] {
        assert_eq!(http(at, path, &[], "").await.json()["id"], "org/é 1");
    }
    assert_eq!(http(at, "/v1/models/other", &[], "").await.status, 404);
    assert_eq!(http(at, "/v1/responses", &[("upgrade", "websocket")], "").await.status, 426);
}

#[actix_rt::test]
async fn a_rejection_names_its_own_provider_and_an_unsafe_retry_is_not_invited() {
    let pair = Pair::new();
    let at = serve(pair.config()).await.address();
    pair.primary.set(Behaviour::error(400, "first").header("x-request-id", "1"));
    pair.backup.set(Behaviour::error(400, "second").header("x-request-id", "2"));
    let rejected = http(at, CHAT, &[], PLAIN).await;
    assert!(rejected.body.contains("first"), "{}", rejected.body);
    assert_eq!([rejected.header("x-understudy-provider"), rejected.header("request-id")], ["primary", "1"]);

    pair.primary.set(Behaviour::error(500, "down"));
    let unknown = http(at, "/v1/responses", &[], r#"{"model":"chat","input":"Hi","background":true}"#).await;
    assert_eq!([unknown.header("x-should-retry"), unknown.header("retry-after")], ["false", ""]);
}
