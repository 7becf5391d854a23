//! Answers, translated.

use std::time::SystemTime;

use bytes::Bytes;

use super::*;
use crate::{
    types::{FinishReason, Usage},
    wire::{
        Delta, Redactor, StreamReader,
        protocol::{CallStart, Encoder},
        stream::translator::{Translation, Translator},
    },
};

pub(super) const OPTIONS: AnswerOptions =
    AnswerOptions { unix_time: 0, nonce: 1, shows_usage: true, is_compaction: false };

fn translator(from: Api, to: Api) -> Translator {
    Translator::new(from, to, Translation::default(), OPTIONS)
}

fn reply(from: Api, to: Api, body: &Value) -> serde_json::Result<Value> {
    serde_json::from_slice(&translator(from, to).reply(body.to_string().as_bytes())?)
}

#[test]
fn parallel_calls_without_ids_stay_apart() {
    let call = |name| json!({"index": 0, "id": "", "function": {"name": name, "arguments": "{}"}});
    let body = json!({"id": "r", "choices": [{"message": {"tool_calls": [call("f"), call("g")]}}]});
    let message = reply(Api::Chat, Api::Messages, &body).unwrap();
    assert_eq!([&message["content"][0]["id"], &message["content"][1]["id"]], ["r_0", "r_1"]);
}

#[test]
fn lists_and_labels_of_a_reply_are_bounded() {
    let message = |block: &Value, count| json!({"id": "é".repeat(999), "content": vec![block; count]});
    for (block, limit) in [(json!({}), 16_384), (json!({"type": "tool_use"}), 4096)] {
        assert_eq!(reply(Api::Messages, Api::Chat, &message(&block, limit)).unwrap()["id"], "é".repeat(128));
        assert!(reply(Api::Messages, Api::Chat, &message(&block, limit + 1)).is_err());
    }
}

#[test]
fn calls_come_back_under_the_callers_names() {
    let read = json!({"type": "function", "name": "read"});
    let tools = json!([{"type": "namespace", "name": "files", "tools": [read]}, {"type": "custom", "name": "a.patch"}]);
    let body = json!({"model": "m", "input": "hi", "tools": tools}).to_string();
    let request = Request::parse(Api::Responses, body.into()).unwrap();
    let provider = provider("p", Api::Messages);
    let to = recipient(&provider, Api::Messages, "m");
    let mut outgoing = Outgoing::new(&request, &to).unwrap();

    let sent: Value = serde_json::from_slice(&outgoing.pieces.concat()).unwrap();
    let call = |index: usize, input| json!({"type": "tool_use", "id": index.to_string(), "name": sent["tools"][index]["name"], "input": input});
    let answer = json!({"id": "r", "content": [call(0, json!({})), call(1, json!({"input": "*** Begin"}))]});
    let filter = outgoing.take_answer_filter(&request, &to, || OPTIONS).unwrap();
    let response: Value = serde_json::from_slice(&filter.reply(answer.to_string().into()).unwrap()).unwrap();

    let [read, patch] = [0, 1].map(|index| &response["output"][index]);
    assert_eq!([&read["type"], &read["namespace"], &read["name"]], ["function_call", "files", "read"]);
    assert_eq!([&patch["type"], &patch["name"], &patch["input"]], ["custom_tool_call", "a.patch", "*** Begin"]);
}

#[test]
fn interleaved_calls_come_out_whole() {
    let fragment = |call: Value| format!("data: {}\n\n", json!({"choices": [{"delta": {"tool_calls": [call]}}]}));
    let start = |index, name| fragment(json!({"index": index, "id": name, "function": {"name": name}}));
    let more = |index, text| fragment(json!({"index": index, "function": {"arguments": text}}));
    let run = [start(0, "f"), start(1, "g"), more(1, "{\"b\""), more(0, "{\"a\""), more(1, ":2}"), more(0, ":1}")];
    for to in [Api::Messages, Api::Responses] {
        let mut translator = translator(Api::Chat, to);
        let stream = [translator.events(run.concat().as_bytes()).unwrap(), translator.end().unwrap()].concat();
        let mut answer = Answer::default();
        Decoder::new(to).decode_run(&stream, &mut answer).unwrap();
        let calls: Vec<_> = answer.tool_calls.iter().map(|call| format!("{}{}", call.name, call.arguments)).collect();
        assert_eq!(calls, [r#"f{"a":1}"#, r#"g{"b":2}"#]);
    }
}

pub(super) fn any_answer() -> impl Strategy<Value = Vec<Delta>> {
    let words = || prop::collection::vec("[a-c \"\\\\\n🦀]{1,4}", 0..4);
    let arguments = prop::collection::vec("[a-c🦀]{0,3}", 0..3);
    (words(), words(), arguments, 0..50u64, any::<bool>()).prop_map(|(thoughts, said, arguments, cached, is_cut)| {
        let mut deltas = vec![Delta::Start { id: "id".into(), model: "m".into() }];
        deltas.extend(thoughts.into_iter().map(Delta::Reasoning));
        deltas.push(Delta::Text("a".into()));
        deltas.extend(said.into_iter().map(Delta::Text));
        for (index, value) in arguments.iter().enumerate() {
            deltas.push(Delta::Call { index, call: CallStart::function(format!("c{index}"), "f".into()) });
            deltas.push(Delta::Arguments { index, text: "{\"x\":".into() });
            deltas.push(Delta::Arguments { index, text: format!("{}}}", json!(value)) });
        }
        let finish = if arguments.is_empty() { FinishReason::Stop } else { FinishReason::ToolCalls };
        deltas.push(Delta::Finish(if is_cut { FinishReason::Length } else { finish }));
        deltas.push(Delta::Usage(Usage { cached_tokens: cached, ..Usage::new(100, 9) }));
        deltas
    })
}

/// Without what a protocol makes up for itself.
fn essentials(answer: Answer) -> Answer {
    Answer { id: String::new(), states: Vec::new(), ..answer }
}

proptest! {
    #![proptest_config(crate::policy::seeded())]

    #[test]
    fn a_translated_stream_split_anywhere_adds_up_to_the_translated_reply(
        deltas in any_answer(),
        chunk_size in 1..200usize,
        from in prop::sample::select(&APIS),
        to in prop::sample::select(&APIS),
    ) {
        let said = essentials(deltas.iter().cloned().collect());
        let mut encoder = Encoder::new(from, OPTIONS);
        let mut sent = Vec::new();
        for delta in deltas.clone() {
            encoder.encode(delta, &mut sent);
        }
        encoder.end(&mut sent);

        let mut reader = StreamReader::new(from, 1);
        let mut runs = Vec::new();
        for chunk in sent.chunks(chunk_size) {
            reader.read(Bytes::copy_from_slice(chunk), &mut runs, &Redactor::default(), || SystemTime::UNIX_EPOCH).unwrap();
        }
        prop_assert!(reader.is_over());
        prop_assert_eq!(reader.billing.map(|billing| billing.usage), said.usage);

        let mut streaming = translator(from, to);
        let mut caller = Decoder::new(to);
        let mut streamed = Answer::default();
        for run in &runs {
            caller.decode_run(&streaming.events(run).unwrap(), &mut streamed).unwrap();
        }
        caller.decode_run(&streaming.end().unwrap(), &mut streamed).unwrap();
        prop_assert_eq!(&essentials(streamed), &said);

        let body = translator(from, to).reply(&protocol::reply(from, deltas, OPTIONS).unwrap()).unwrap();
        let mut plain = Answer::default();
        Decoder::new(to).decode(&body, &mut plain).unwrap();
        prop_assert_eq!(essentials(plain), said);
    }
}

#[test]
fn pieces_of_text_that_arrive_together_are_joined() {
    let event = |text| format!("data: {{\"choices\":[{{\"delta\":{{\"content\":\"{text}\"}}}}]}}\n\n");
    let run = ["", "a", "b", r#"\""#, r"\ud83d", r"\ude00"].map(event).concat();
    let mut deltas = Vec::new();
    crate::wire::Decoder::new(Api::Chat).joining_pieces().decode_run(run.as_bytes(), &mut deltas).unwrap();
    assert_eq!(deltas[1..], [Delta::Text("a".into()), Delta::Text("b\"😀".into())]);
}
