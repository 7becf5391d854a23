//! What awc would do to us if left at its defaults.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use understudy::{ErrorKind, ProviderConfig, testing::Behaviour};

use super::*;

fn completion(text: &str) -> String {
    format!(r#"{{"choices":[{{"message":{{"content":"{text}"}},"finish_reason":"stop"}}]}}"#)
}

fn whole(text: &str) -> String {
    format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{}", completion(text).len(), completion(text))
}

#[actix_rt::test]
async fn an_interim_response_never_hands_one_caller_anothers_answer() {
    let pair = Pair::new();
    let router = pair.router();
    let interim = ["HTTP/1.1 103 Early Hints\r\nlink: </x>\r\n\r\n", "\r\nHTTP/1.1 100 Continue\n\n"].map(String::from);
    let late =
        Behaviour::wire([interim[0].clone(), interim[1].clone(), whole("first")]).pace(Duration::from_millis(30));
    let at_once = Behaviour::wire([interim.concat() + &whole("first")]);
    for first in [late, at_once.clone(), at_once.byte_by_byte()] {
        pair.primary.script([first, Behaviour::answer("second")]);
        assert_eq!([ask(&router).await.text(), ask(&router).await.text()], ["first", "second"]);
    }
}

#[actix_rt::test]
async fn bodies_of_any_size_arrive_whole_and_each_with_its_own_head() {
    let pair = Pair::new();
    let router = pair.router();
    let prompts = [100, 7000, 7200, 70_000, 6 << 20].map(|size| format!("{size:09} ").repeat(size / 10));
    for _ in 0..2 {
        let asking =
            prompts.iter().map(|prompt| router.send(Complete::new("chat").user(prompt).request_id(&prompt[..9])));
        for reply in futures_util::future::join_all(asking).await {
            assert_eq!(verdicts(reply.unwrap().unwrap().attempts()), "primary:success");
        }
    }
    let received = pair.primary.requests();
    assert_eq!(received.len(), 2 * prompts.len());
    for request in received {
        let sent = prompts.iter().find(|prompt| request.header("x-request-id") == Some(&prompt[..9])).unwrap();
        assert!(request.json()["messages"][0]["content"] == **sent);
        assert_eq!(request.header("transfer-encoding"), None);
    }
}

#[actix_rt::test]
async fn a_refusal_during_an_upload_is_read_though_the_provider_takes_no_more() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let provider = ProviderConfig::new("only", format!("http://{}", listener.local_addr().unwrap())).model("chat", "m");
    let router = Understudy::start(Config::new().provider(provider)).unwrap().router();
    actix_rt::spawn(async move {
        let mut unread = Vec::new();
        while let Ok((mut socket, _)) = listener.accept().await {
            socket.read_u8().await.unwrap();
            socket
                .write_all(b"HTTP/1.1 413 Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")
                .await
                .unwrap();
            unread.push(socket);
        }
    });
    let error = router.send(Complete::new("chat").user("x".repeat(16 << 20))).await.unwrap().unwrap_err();
    assert_eq!(error.attempts()[0].status, Some(413));
}

#[actix_rt::test]
async fn a_redirect_is_a_fault_and_takes_the_key_nowhere() {
    let pair = Pair::new();
    let elsewhere = FakeProvider::start("elsewhere").unwrap();
    for status in [302, 307] {
        pair.primary.set(Behaviour::body(status, "").header("location", elsewhere.url() + "/chat/completions"));
        assert_eq!(verdicts(ask(&pair.router()).await.attempts()), "primary:fault backup:success");
    }
    assert!(elsewhere.received().is_empty());
}

#[actix_rt::test]
async fn a_truncated_body_is_a_fault_however_it_is_framed() {
    let pair = Pair::new();
    let half = &completion("whole")[..30];
    let chunked = format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1e\r\n{half}\r\n");
    let until_close = format!("HTTP/1.1 200 OK\r\n\r\n{half}");
    for cut in [Behaviour::healthy(), Behaviour::wire([chunked]), Behaviour::wire([until_close])] {
        pair.primary.set(cut.cut_after(1));
        assert_eq!(verdicts(ask(&pair.router()).await.attempts()), "primary:fault backup:success");
    }
}

#[actix_rt::test]
async fn a_stream_that_ends_with_its_connection_is_whole_only_with_its_end_marker() {
    let pair = Pair::new();
    let start = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
    for (count, error) in [(1, Some(ErrorKind::Cut)), (2, None)] {
        pair.primary.set(Behaviour::wire([start, "data: [DONE]\n\n"]).cut_after(count));
        let (text, end) = stream(&pair.router(), hello()).await;
        assert_eq!((&*text, end.err().map(|error| error.kind())), ("a", error));
    }
}

#[actix_rt::test]
async fn no_pool_limit_holds_calls_back() {
    let pair = Pair::new();
    let router = pair.router();
    pair.primary.set(Behaviour::hang());
    let _asking: Vec<_> = (0..130).map(|_| router.send(hello())).collect();
    eventually("every call arrives", async || pair.primary.requests().len() == 130).await;
}

#[actix_rt::test]
async fn a_reused_connection_that_closes_is_tried_again_unless_the_request_can_act() {
    let pair = Pair::new();
    let router = pair.router();
    pair.primary.script([Behaviour::healthy(), Behaviour::disconnect(), Behaviour::healthy(), Behaviour::disconnect()]);
    ask(&router).await;
    assert_eq!(verdicts(ask(&router).await.attempts()), "primary:success");
    let error = router.send(hello().field("background", true)).await.unwrap().unwrap_err();
    assert_eq!((error.kind(), pair.primary.requests().len()), (ErrorKind::OutcomeUnknown, 4));
}

#[actix_rt::test]
async fn a_long_event_or_a_gzip_bomb_counts_toward_max_buffered() {
    let pair = Pair::new();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut gzip, &vec![b' '; 3 << 20]).unwrap();
    let mut config = pair.config();
    config.queue.max_buffered = 1 << 20;
    pair.primary.script([
        Behaviour::events([vec![b'x'; 3 << 20]]).hang_after(1),
        Behaviour::body(200, gzip.finish().unwrap()).header("content-encoding", "gzip"),
    ]);
    let router = start(config);
    for reply in [stream(&router, hello()).await.1.unwrap(), ask(&router).await] {
        assert!(
            reply.provider() == "backup" && reply.attempts()[0].to_string().contains("`max_buffered`"),
            "{reply:?}"
        );
    }
}
