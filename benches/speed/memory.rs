//! The gateway's memory: idle, with many streams open, and after they have closed.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, future::join_all, stream};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::sleep,
};
use understudy::testing::{Behaviour, FakeProvider};

use crate::{
    cases::conversation,
    overhead::bare,
    support::{Served, folder_with, provider},
};

/// Streams that have shown their first word and go no further.
async fn open(gateway: &Served, count: usize, bytes: usize) -> Vec<TcpStream> {
    let mut body = conversation(bytes);
    body["stream"] = json!(true);
    let request = format!(
        "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}",
        body.to_string().len()
    );
    let one = async |_| {
        let mut socket = TcpStream::connect(gateway.1).await.unwrap();
        let mut seen = Vec::new();
        socket.write_all(request.as_bytes()).await.unwrap();
        while !String::from_utf8_lossy(&seen).contains("Hello") {
            assert!(socket.read_buf(&mut seen).await.unwrap() > 0);
        }
        socket
    };
    stream::iter(0..count).map(one).buffer_unordered(if bytes > 1 << 20 { 2 } else { 64 }).collect().await
}

pub async fn of_open_streams() {
    let start = |behaviour| {
        let fake = FakeProvider::start("fake").unwrap();
        fake.set(behaviour);
        (Served::start(folder_with(&provider(&fake, "")).path()), fake)
    };
    println!("| Open streams | Request (KB) | Resident (MB) | For each stream (KB) |\n|---|---|---|---|");
    for (count, kilobytes) in [(9000, 1), (3000, 100), (500, 2000)] {
        let (gateway, _fake) = start(Behaviour::healthy().hang_after(1));
        let idle = gateway.kilobytes("VmRSS");
        let _streams = open(&gateway, count, kilobytes << 10).await;
        let resident = gateway.kilobytes("VmRSS");
        println!("| {count} | {kilobytes} | {} | {} |", resident >> 10, (resident - idle) / count);
    }

    let (gateway, _fake) = start(Behaviour::healthy().delay(Duration::from_secs(2)));
    let show = |when: &str| {
        println!("| {when} | {:.1} | {} |", gateway.kilobytes("VmRSS") as f64 / 1024.0, gateway.descriptors())
    };
    let call = || bare(format!("http://{}/v1/chat/completions", gateway.1), conversation(0).to_string().into());
    println!("\n| When | Resident (MB) | Descriptors |\n|---|---|---|");
    show("Idle");
    call()().await;
    show("After one request");
    let usual = gateway.descriptors();
    for burst in 1..=4 {
        join_all((0..50).map(async |_| {
            let call = call();
            join_all((0..100).map(|_| call())).await
        }))
        .await;
        sleep(Duration::from_secs(1)).await;
        show(&format!("After burst {burst} of 5,000"));
    }
    let began = Instant::now();
    while gateway.descriptors() > usual && began.elapsed() < Duration::from_secs(180) {
        sleep(Duration::from_secs(1)).await;
    }
    sleep(Duration::from_secs(15)).await;
    show(&format!("{} s later", began.elapsed().as_secs()));
}
