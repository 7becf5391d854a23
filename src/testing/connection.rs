//! As much HTTP/1.1 as a fake provider needs, with control of every byte.

use std::{
    io,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Behaviour, Received, Script, behaviour::AfterBody};

pub(crate) async fn serve(connection: impl AsyncRead + AsyncWrite, script: Arc<Script>) {
    let (mut reader, mut writer) = tokio::io::split(connection);
    let mut buffer = BytesMut::new();
    while let Ok(request) = read_request(&mut reader, &mut buffer).await {
        let behaviour = script.receive(&request);
        let (writes, ending) = behaviour.render(&request, &script.greeting);
        let is_whole = tokio::select! {
            biased;
            written = write(&mut writer, &behaviour, writes, ending) => written.is_ok(),
            _ = reader.read_buf(&mut buffer) => false,
        };
        request.is_cancelled.store(!is_whole, SeqCst);
        if !is_whole || ending == AfterBody::Close {
            return;
        }
    }
}

async fn read_request(reader: &mut (impl AsyncRead + Unpin), buffer: &mut BytesMut) -> io::Result<Received> {
    let mut fill = async |buffer: &mut BytesMut| {
        buffer.reserve(8 << 10);
        if reader.read_buf(buffer).await? == 0 { Err(io::Error::from(io::ErrorKind::UnexpectedEof)) } else { Ok(()) }
    };
    let (head_length, mut request) = loop {
        match parse_head(buffer)? {
            Some(head) => break head,
            None => fill(buffer).await?,
        }
    };
    buffer.advance(head_length);
    let length = request.header("content-length").and_then(|length| length.parse().ok()).unwrap_or(0);
    while buffer.len() < length {
        fill(buffer).await?;
    }
    // Copied, or each remembered request would pin a whole read buffer.
    request.body = Bytes::copy_from_slice(&buffer.split_to(length));
    request.at = tokio::time::Instant::now().into_std();
    Ok(request)
}

fn parse_head(buffer: &[u8]) -> io::Result<Option<(usize, Received)>> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut head = httparse::Request::new(&mut headers);
    let httparse::Status::Complete(length) = head.parse(buffer).map_err(io::Error::other)? else { return Ok(None) };
    let request = Received {
        method: head.method.unwrap_or_default().into(),
        path: head.path.unwrap_or_default().into(),
        headers: head
            .headers
            .iter()
            .map(|h| (h.name.to_lowercase(), String::from_utf8_lossy(h.value).into()))
            .collect(),
        body: Bytes::new(),
        at: std::time::Instant::now(),
        is_cancelled: Arc::default(),
    };
    Ok(Some((length, request)))
}

async fn write(
    writer: &mut (impl AsyncWrite + Unpin),
    behaviour: &Behaviour,
    writes: Vec<Bytes>,
    ending: AfterBody,
) -> io::Result<()> {
    pause(behaviour.delay).await;
    let last = writes.len().saturating_sub(1);
    for (index, bytes) in writes.iter().enumerate() {
        for piece in bytes.chunks(if behaviour.is_byte_by_byte { 1 } else { usize::MAX }) {
            writer.write_all(piece).await?;
            if behaviour.is_byte_by_byte {
                pause(Duration::from_micros(100)).await;
            }
        }
        if index < last || ending == AfterBody::Close {
            pause(behaviour.pace).await;
        }
    }
    if ending == AfterBody::Hang { std::future::pending().await } else { Ok(()) }
}

async fn pause(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}
