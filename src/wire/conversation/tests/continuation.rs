//! Streams that break off, finished by a second model.

use bytes::Bytes;

use super::{answers::*, *};
use crate::{
    types::Usage,
    wire::{Continuation, Delta, Transcript, protocol::Encoder, sse},
};

fn encoded(api: Api, deltas: &[Delta], nonce: u128) -> Vec<u8> {
    let mut encoder = Encoder::new(api, AnswerOptions { nonce, ..OPTIONS });
    let mut out = Vec::new();
    deltas.iter().for_each(|delta| encoder.encode(delta.clone(), &mut out));
    encoder.end(&mut out);
    out
}

fn decoded(api: Api, stream: &[u8]) -> Answer {
    let mut answer = Answer::default();
    Decoder::new(api).decode_run(stream, &mut answer).unwrap();
    answer
}

/// Checks what clients check: one start, blocks or items that open and close in turn, and one end.
fn assert_well_formed(api: Api, stream: &[u8]) {
    let events: Vec<Value> = sse::events(stream).filter_map(|event| serde_json::from_slice(&event.data).ok()).collect();
    let (start, open, close, index) = match api {
        Api::Messages => ("message_start", "content_block_start", "content_block_stop", "index"),
        Api::Responses => {
            ("response.created", "response.output_item.added", "response.output_item.done", "output_index")
        }
        _ => return assert!(events.iter().all(|event| event["id"] == events[0]["id"])),
    };
    let of_kind = |kind: &'static str| events.iter().filter(move |event| event["type"] == kind);
    assert!(events[0]["type"] == start && of_kind(start).count() == 1);
    let mut closed = 0;
    let mut is_open = false;
    for event in events.iter().filter(|event| event[index].is_number()) {
        assert!(event[index] == closed && is_open != (event["type"] == open), "{event}");
        is_open = event["type"] != close;
        closed += u64::from(!is_open);
    }
    assert!(!is_open);
    if api == Api::Responses {
        let response = &events[events.len() - 1]["response"];
        assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));
        assert!(response["output"].as_array().unwrap().iter().eq(of_kind(close).map(|event| &event["item"])));
        assert_eq!(response["id"], events[0]["response"]["id"]);
    }
}

proptest! {
    #![proptest_config(crate::policy::seeded())]

    #[test]
    fn a_stream_cut_anywhere_is_finished_as_one_well_formed_answer(
        first in any_answer(),
        mut second in any_answer(),
        cut in any::<prop::sample::Index>(),
        api in prop::sample::select(&APIS),
    ) {
        second.insert(second.iter().position(|delta| matches!(delta, Delta::Text(_))).unwrap(), Delta::Text("#".into()));
        let request = Request::parse(api, r#"{"model":"m","input":"Hi","messages":[]}"#.into()).unwrap();
        let whole = encoded(api, &first, 1);
        let unfinished = |event: &sse::Event| decoded(api, event.raw).finish.is_none();
        let lengths: Vec<_> = sse::events(&whole).take_while(unfinished).map(|event| event.raw.len()).collect();
        let mut transcript = Transcript::holding(&request);
        let sent = transcript.push(Bytes::copy_from_slice(&whole[..lengths[..=cut.index(lengths.len())].iter().sum()]));
        let said = decoded(api, &sent);

        let (next, mut continuation) = Continuation::begin(&request, &sent, Usage::default(), OPTIONS).unwrap();
        let rest = continuation.rewrite(&encoded(api, &second, 2)).unwrap();
        let stream = [&*sent, &rest, &continuation.end(Usage::default())].concat();

        assert_well_formed(api, &stream);
        let second: Answer = second.into_iter().collect();
        let answer = decoded(api, &stream);
        prop_assert_eq!(answer.text, said.text.clone() + &second.text);
        prop_assert_eq!(answer.tool_calls, second.tool_calls);
        prop_assert_eq!(next.object.bytes() == request.object.bytes(), said.text.is_empty());
    }
}
