//! Each limit from just under and just over, against a gateway process whose memory is watched.

use std::{
    io::Write,
    net::{SocketAddr, TcpListener},
    process::Command,
    thread::JoinHandle,
};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};
use understudy::testing::Behaviour;

use super::{
    gateway::{CHAT, PLAIN, STREAMED, http},
    *,
};

const MIB: usize = 1 << 20;
/// It tells "never" from "slowly".
const PATIENCE: Duration = Duration::from_secs(180);
const EVENTS: &str = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n";
const JSON: &str = "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n";

fn gateway(settings: &str) -> Served {
    Served::start(folder_with(&format!("workers = 1\n{settings}")).path())
}

fn peak_mib(gateway: &Served) -> usize {
    gateway.kilobytes("VmHWM") >> 10
}

fn head(framing: &str) -> String {
    format!("POST {CHAT} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n{framing}\r\n\r\n")
}

fn post(body: &str) -> String {
    head(&format!("content-length: {}", body.len())) + body
}

async fn sent(to: SocketAddr, bytes: &str) -> TcpStream {
    let mut socket = TcpStream::connect(to).await.unwrap();
    socket.write_all(bytes.as_bytes()).await.unwrap();
    socket
}

/// All that comes until the gateway closes the connection.
async fn rest(socket: &mut (impl AsyncReadExt + Unpin)) -> String {
    let mut response = Vec::new();
    let _ = timeout(PATIENCE, socket.read_to_end(&mut response)).await.expect("the connection is closed");
    String::from_utf8(response).unwrap()
}

async fn exchange(to: SocketAddr, request: &str) -> String {
    rest(&mut sent(to, request).await).await
}

/// The table of a provider that sends `opening` and then `filler` until it is hung up on, which ends its thread.
fn endless(opening: Vec<u8>, filler: Vec<u8>) -> (String, JoinHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let serving = std::thread::spawn(move || {
        let is_call = |socket: &std::net::TcpStream| {
            let mut first = [0];
            socket.peek(&mut first).is_ok() && first == *b"P"
        };
        let mut socket = listener.incoming().flatten().find(is_call).unwrap();
        let _ = socket.write_all(&opening);
        while socket.write_all(&filler).is_ok() {}
    });
    (format!("[[provider]]\nname = 'endless'\nbase_url = '{url}'\nmodels.chat = 'm'\ndetect_stalls = false\n"), serving)
}

/// A gzip stream's start, and a block that can follow it any number of times.
fn endless_gzip() -> (Vec<u8>, Vec<u8>) {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    let mut block = || {
        gzip.write_all(&vec![b' '; MIB]).and_then(|()| gzip.flush()).unwrap();
        std::mem::take(gzip.get_mut())
    };
    (block(), block())
}

/// `text` with its `…` filled up to make `length` bytes.
fn padded(text: &str, length: usize) -> String {
    text.replace('…', &"x".repeat(length + '…'.len_utf8() - text.len()))
}

#[actix_rt::test]
async fn a_request_is_taken_up_to_each_limit_and_no_further() {
    let fake = FakeProvider::start("a").unwrap();
    let gateway = gateway(&format!("max_body = '1MiB'\n{}", provider(&fake, "").replace("models.chat = 'm'", "")));
    let sized = |length| padded(r#"{"model":"m","messages":[{"role":"user","content":"…"}]}"#, length);
    let chunked =
        |body: String| head("transfer-encoding: chunked") + &format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len());
    let named = |length| post(&format!(r#"{{"model":"{}"}}"#, "m".repeat(length)));
    for (request, expected) in [
        (post(&sized(MIB)), "200 OK"),
        (head(&format!("content-length: {}", MIB + 1)), "`max_body`"),
        (chunked(sized(MIB)), "200 OK"),
        (chunked(sized(MIB + 1)), "`max_body`"),
        (named(256), "200 OK"),
        (named(257), "256 bytes"),
    ] {
        let response = exchange(gateway.1, &request).await;
        assert!(response.contains(expected), "{response}");
    }
    assert_eq!(fake.requests().len(), 3);
}

#[actix_rt::test]
#[ignore = "moves a gigabyte"]
async fn a_reply_and_an_event_are_taken_up_to_their_limits_and_no_further() {
    let reply = |length| Behaviour::body(200, padded(r#"{"choices":[{"message":{"content":"…"}}]}"#, length));
    let event = |length| {
        let event = padded("data: {\"choices\":[{\"delta\":{\"content\":\"…\"}}]}\n\n", length);
        Behaviour::events([event, "data: [DONE]\n\n".into()])
    };
    for (request, behaviour, answerer, most_mib) in [
        (PLAIN, reply(256 * MIB), "primary", 1024),
        (PLAIN, reply(256 * MIB + 1), "backup", 1024),
        (STREAMED, event(32 * MIB), "primary", 256),
        (STREAMED, event(32 * MIB + 1), "backup", 256),
    ] {
        let pair = Pair::new();
        pair.primary.set(behaviour);
        let gateway = gateway(&(provider(&pair.primary, "detect_stalls = false") + &provider(&pair.backup, "")));
        let response = exchange(gateway.1, &post(request)).await;
        assert_eq!(if response.len() > MIB { "primary" } else { "backup" }, answerer);
        assert!(response.starts_with("HTTP/1.1 200") && peak_mib(&gateway) < most_mib, "{} MiB", peak_mib(&gateway));
    }
}

#[actix_rt::test]
#[ignore = "moves a gigabyte"]
async fn a_provider_that_never_ends_is_hung_up_on_and_another_answers() {
    let (gzip_start, gzip_block) = endless_gzip();
    let gzipped = |head: &str| [head.as_bytes(), b"content-encoding: gzip\r\n\r\n", &gzip_start].concat();
    let empty_events = "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\"}}]}\n\n".repeat(1000);
    for (request, opening, filler, most_mib) in [
        (PLAIN, format!("{JSON}\r\n").into(), vec![b' '; MIB], 1024),
        (PLAIN, gzipped(JSON), gzip_block.clone(), 1024),
        (PLAIN, format!("{JSON}x: ").into(), vec![b'x'; MIB], 64),
        (PLAIN, b"HTTP/1.1 500 Down\r\n\r\n".into(), vec![b'x'; MIB], 64),
        (STREAMED, format!("{EVENTS}\r\ndata: ").into(), vec![b'x'; MIB], 256),
        (STREAMED, gzipped(EVENTS), gzip_block.clone(), 256),
        (STREAMED, format!("{EVENTS}\r\n").into(), empty_events.into(), 256),
    ] {
        let (table, serving) = endless(opening, filler);
        let backup = FakeProvider::start("backup").unwrap();
        let gateway = gateway(&(table + &provider(&backup, "")));
        let response = exchange(gateway.1, &post(request)).await;
        assert!(response.contains("backup\"") && peak_mib(&gateway) < most_mib, "{} MiB", peak_mib(&gateway));
        eventually("the provider is hung up on", async || serving.is_finished()).await;
    }
}

#[actix_rt::test]
#[ignore = "waits out the seconds that such a caller has"]
async fn a_caller_who_never_reads_holds_little_and_is_let_go() {
    let event = format!("data: {{\"choices\":[{{\"delta\":{{\"content\":\"{}\"}}}}]}}\n\n", "x".repeat(2000));
    let (table, serving) = endless(format!("{EVENTS}\r\n").into(), event.into());
    let gateway = gateway(&format!("[timeouts]\nidle = '1s'\n{table}"));
    http(gateway.1, "/healthz", &[], "").await;
    let usual = gateway.descriptors();
    let at_rest = peak_mib(&gateway);
    let _socket = sent(gateway.1, &post(STREAMED)).await;
    eventually("the provider is hung up on", async || serving.is_finished()).await;
    eventually("the caller is too", async || gateway.descriptors() <= usual).await;
    assert!(peak_mib(&gateway) < at_rest + 40, "{} MiB", peak_mib(&gateway));
}

#[actix_rt::test]
#[ignore = "takes half a minute"]
async fn a_body_that_comes_a_byte_a_second_has_thirty_seconds_and_a_head_five() {
    let fake = FakeProvider::start("a").unwrap();
    let gateway = gateway(&provider(&fake, ""));
    let dribble = async |seconds: usize| {
        let request = post(PLAIN);
        let (at_once, slowly) = request.split_at(request.len() - seconds);
        let (mut reader, mut writer) = sent(gateway.1, at_once).await.into_split();
        let writing = async {
            for byte in slowly.bytes() {
                sleep(Duration::from_secs(1)).await;
                let _ = writer.write_u8(byte).await;
            }
        };
        tokio::join!(rest(&mut reader), writing).0[9..12].to_owned()
    };
    assert_eq!(join_all([dribble(26), dribble(33)]).await, ["200", "408"]);
    for earlier in ["", "GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n"] {
        assert!(exchange(gateway.1, &format!("{earlier}POST {CHAT} HTTP/1.1\r\nhos")).await.contains("HTTP/1.1 408"));
    }
}

#[actix_rt::test]
#[ignore = "waits for seconds"]
async fn a_shortage_of_descriptors_loses_no_request_and_blames_no_provider() {
    let fake = FakeProvider::start("a").unwrap();
    fake.set(Behaviour::healthy().delay(Duration::from_millis(300)));
    let folder = folder_with(&format!("workers = 1\n{}", provider(&fake, "")));
    let serve = ["-c", "ulimit -n 200 && exec \"$0\" serve", env!("CARGO_BIN_EXE_understudy")];
    let gateway = Served::by(Command::new("sh").args(serve).current_dir(&folder));
    let responses = join_all((0..250).map(|_| http(gateway.1, CHAT, &[], PLAIN))).await;
    assert!(responses.iter().all(|response| response.status == 200));
    assert!(responses.iter().any(|response| response.header("x-understudy-attempts") != "1"), "there was no shortage");
    let provider = &http(gateway.1, "/status", &[], "").await.json()["providers"][0];
    assert_eq!((&provider["health"], &provider["breaker"]), (&"healthy".into(), &"closed".into()), "{provider}");
}
