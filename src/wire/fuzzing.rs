//! What must hold for any bytes. The first few of them choose an API, a vendor or a size.

use std::{sync::LazyLock, time::SystemTime};

use actix_http::header::HeaderMap;
use bytes::Bytes;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::{
    AnswerOptions, Continuation, Decoder, Head, Object, Outgoing, Recipient, Redactor, Request, StreamReader,
    as_stream,
    classify::retry_after,
    classify_reply, protocol, sse,
    stream::{
        rewriter::Rewriter,
        translator::{Translation, Translator},
    },
    to_json,
};
use crate::{
    config::{Config, Settings},
    types::{Api, Repair, Usage},
};

const KEY: &str = "sk-0123456789abcdef";

static VENDORS: LazyLock<Settings> = LazyLock::new(|| {
    let table = |preset| format!("[[provider]]\npreset = '{preset}'\napi_key_env = 'KEY'\n");
    let tables = ["openai", "anthropic", "gemini", "deepseek", "groq", "mistral", "xai", "ollama"].map(table).concat();
    Settings::new(Config::from_toml(&tables).unwrap().variables([("KEY".into(), KEY.into())])).unwrap()
});

fn api_of(byte: u8) -> Api {
    [Api::Chat, Api::Messages, Api::Responses, Api::Embeddings][usize::from(byte % 4)]
}

fn is_json(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
}

/// A request is taken if serde_json takes it, and splicing it gives what editing its tree does.
pub fn splice(data: &[u8]) {
    let text = data.strip_prefix("\u{feff}".as_bytes()).unwrap_or(data);
    let tree = serde_json::from_slice::<Map<String, Value>>(text);
    let object = match Object::parse(Bytes::copy_from_slice(data)) {
        Ok(object) => object,
        Err(error) => {
            return assert!(tree.is_err() || ["twice", "more than"].iter().any(|why| error.to_string().contains(why)));
        }
    };
    let edits = [("model", Some(to_json("m"))), ("stream", None), ("n", None), ("new", Some(to_json(&1)))];
    let spliced = object.edited(&edits).concat();
    assert!(is_json(text) && Object::parse(spliced.clone().into()).is_ok());
    if let Ok(mut tree) = tree {
        let items = object.items("messages").map(|item| serde_json::from_slice::<Value>(&item).unwrap());
        assert!(items.eq(tree.get("messages").and_then(Value::as_array).into_iter().flatten().cloned()));
        tree.retain(|name, _| name != "stream" && name != "n");
        tree.extend([("model".into(), "m".into()), ("new".into(), 1.into())]);
        assert_eq!(serde_json::from_slice::<Map<_, _>>(&spliced).unwrap(), tree);
    }
    if let Ok(request) = Request::parse(api_of(data.len() as u8), object.bytes().clone()) {
        assert!(request.clone().into_streamed().ok().is_none_or(|streamed| streamed.is_stream));
        assert!(request.into_plain().ok().is_none_or(|plain| !plain.is_stream));
    }
}

/// The reader, what it passed on, and whether it found a fault.
fn read(api: Api, stream: &[u8], chunk_size: usize) -> (StreamReader, Vec<u8>, bool) {
    let mut reader = StreamReader::new(api, 1);
    let mut runs = Vec::new();
    let has_failed = stream.chunks(chunk_size).any(|chunk| {
        let chunk = Bytes::copy_from_slice(chunk);
        reader.read(chunk, &mut runs, &Redactor::default(), || SystemTime::UNIX_EPOCH).is_err()
    });
    (reader, runs.concat(), has_failed)
}

fn data_of(run: &[u8]) -> Vec<Vec<u8>> {
    sse::events(run).filter(|event| !event.is_keep_alive()).map(|event| event.data.into()).collect()
}

/// Neither how a stream is split nor the templates change what it means.
pub fn events(data: &[u8]) {
    let [api, size, stream @ ..] = data else { return };
    let api = api_of(*api);
    let [(whole, passed, has_failed), split] = [usize::MAX, usize::from(*size) + 1].map(|size| read(api, stream, size));
    let facts = |reader: &StreamReader| (reader.estimated_output_tokens(), reader.is_complete(), reader.billing);
    assert_eq!((facts(&whole), data_of(&passed), has_failed), (facts(&split.0), data_of(&split.1), split.2));

    let events = data_of(&passed);
    let summaries: Vec<_> = events.iter().map(|data| protocol::summarize(api, data).unwrap()).collect();
    assert!(summaries.iter().all(|summary| !summary.is_error));
    assert_eq!(summaries.iter().filter(|summary| summary.content > 0).count() as u64, whole.progress());

    let mut by_template = Vec::new();
    let mut by_parsing = Vec::new();
    let mut decoder = Decoder::new(api);
    let is_readable = events.iter().all(|data| decoder.decode(data, &mut by_parsing).is_ok());
    assert_eq!(Decoder::new(api).decode_run(&passed, &mut by_template).is_ok(), is_readable);
    assert!(!is_readable || by_template == by_parsing);
}

/// Any status, headers and body give a verdict whose text is one line without the key, and a cooldown of an hour at most.
pub fn verdict(data: &[u8]) {
    let [api, a, b, c, rest @ ..] = data else { return };
    let status = [a, b, c].iter().fold(0, |status, digit| status * 10 + u16::from(*digit % 16 % 10));
    let (lines, body) = rest.split_at(memchr::memmem::find(rest, b"\n\n").unwrap_or(0));
    let header = |line: &[u8]| {
        let (name, value) = line.split_at(memchr::memchr(b':', line)?);
        name.try_into().ok().zip(value[1..].try_into().ok())
    };
    let headers: HeaderMap = lines.split(|byte| *byte == b'\n').filter_map(header).collect();
    let head = Head { status, headers: &headers, now: SystemTime::UNIX_EPOCH };
    assert!(retry_after::quota_cooldown(&head) <= Some(retry_after::MAX_RETRY_AFTER));
    match classify_reply(api_of(*api), &head, Bytes::copy_from_slice(body), &Redactor::new([KEY])) {
        Ok(reply) => assert!(head.is_ok() && !String::from_utf8_lossy(&reply.body).contains(KEY)),
        Err(failure) => {
            let message = failure.message();
            assert!(
                failure.retry_after <= Some(retry_after::MAX_RETRY_AFTER)
                    && !message.contains(char::is_control)
                    && !message.contains(KEY)
            );
        }
    }
}

/// The bytes as a request, a reply and a stream: whatever is translated can be read by the other side.
pub fn translation(data: &[u8]) {
    let [api, vendor, text @ ..] = data else { return };
    let from = api_of(api % 3);
    let to = api_of((api % 3 + 1 + api / 3 % 2) % 3);
    let provider = &VENDORS.providers[usize::from(*vendor) % VENDORS.providers.len()];
    if let Ok(request) = Request::parse(from, Bytes::copy_from_slice(text)) {
        let primary = Recipient::primary(provider, "gpt-6");
        let stand_in = Recipient { is_stand_in: true, owns_unsealed: false, ..primary.clone() };
        let portable = Recipient { repairs: vec![Repair::Portable { is_for_all: false }], ..stand_in.clone() };
        for recipient in [primary, stand_in, portable] {
            match Outgoing::new(&request, &recipient) {
                Ok(outgoing) => assert!(is_json(&outgoing.pieces.concat())),
                Err(failure) => assert!(!failure.message().contains(char::is_control)),
            }
        }
    }
    let translator = || Translator::new(from, to, Translation::default(), AnswerOptions::default());
    if let Ok(reply) = translator().reply(text) {
        assert!(is_json(&reply) && protocol::summarize(to, &reply).unwrap().is_reply);
    }
    let rewritten = Rewriter::new(from, Some(provider.issuer), Some(0)).reply(Bytes::copy_from_slice(text));
    assert!(!is_json(text) || is_json(&rewritten));
    if let Ok(stream) = as_stream(text, from) {
        assert!(data_of(&stream).iter().all(|data| data == b"[DONE]" || is_json(data)));
    }
    let passed = read(from, text, usize::MAX).1;
    let mut translator = translator();
    if let (Ok(events), Ok(end)) = (translator.events(&passed), translator.end()) {
        let stream = [events, end].concat();
        assert!(data_of(&stream).iter().all(|data| data == b"[DONE]" || is_json(data)));
        assert!(Decoder::new(to).decode_run(&stream, &mut Vec::new()).is_ok());
    }
    let original = Request::parse(from, r#"{"model":"m","messages":[]}"#.into()).unwrap();
    let (seen, rest) =
        passed.split_at(sse::events(&passed).take(usize::from(vendor % 4)).map(|one| one.raw.len()).sum());
    if let Some((_, mut continuation)) =
        Continuation::begin(&original, seen, Usage::default(), AnswerOptions::default())
    {
        let stream = [continuation.rewrite(rest).unwrap_or_default(), continuation.end(Usage::default())].concat();
        assert!(Decoder::new(from).decode_run(&stream, &mut Vec::new()).is_ok());
    }
}
