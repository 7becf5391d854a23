//! Calls a [`CustomProvider`], and writes its answer as a Chat Completions server would.

use std::{panic::AssertUnwindSafe, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::body::Body;
use crate::{
    store::unix_time,
    types::{
        Api, BoxError, CustomContent, CustomError, CustomProvider, CustomReply, CustomRequest, Delivery, Failure,
        FinishReason, ToolCall, Usage, Verdict, one_line,
    },
    wire::{
        self, AnswerOptions, Delta, Object,
        protocol::{self, CallStart, Encoder},
    },
};

const PANICKED: &str = "it panicked";
/// A longer wait could overflow the clock.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(24);

/// The body of the answer to the request that these `pieces` make.
pub(super) async fn call(provider: &dyn CustomProvider, pieces: &[Bytes]) -> Result<Body, Failure> {
    let body = Bytes::from(pieces.concat());
    let fields = Object::parse(body.clone()).unwrap_or_default();
    let model: String = fields.get("model").unwrap_or_default();
    let is_stream = fields.get("stream") == Some(true);
    let request = CustomRequest { model: model.clone(), is_stream, body };
    let answered = AssertUnwindSafe(async { provider.complete(request).await }).catch_unwind().await;
    let CustomReply { content, tool_calls, usage } = answered.unwrap_or(Err(PANICKED.into())).map_err(failure)?;
    let unreadable = |_| Failure::fault("its reply is not a completion");
    let text = match content {
        CustomContent::Completion(reply) if is_stream => {
            return wire::as_stream(&reply, Api::Chat).map(Body::of).map_err(unreadable);
        }
        CustomContent::Completion(reply) => return Ok(Body::of(reply)),
        CustomContent::Text(text) => AssertUnwindSafe(text).catch_unwind(),
    };
    let options = AnswerOptions { unix_time: unix_time().as_secs(), shows_usage: true, ..AnswerOptions::default() };
    let start = Delta::Start { id: format!("chatcmpl-{:016x}", rand::random::<u64>()), model };
    let deltas = stream::iter([Ok(start)])
        .chain(text.map(|piece| piece.unwrap_or(Err(PANICKED.into())).map(Delta::Text)))
        .chain(stream::iter(closing_deltas(tool_calls, usage)).map(Ok));
    if !is_stream {
        let deltas = deltas.try_collect().await.map_err(failure)?;
        return protocol::reply(Api::Chat, deltas, options).map(Body::of).map_err(unreadable);
    }
    let mut encoder = Encoder::new(Api::Chat, options);
    let events = deltas.map(Some).chain(stream::iter([None])).map(move |delta| {
        let mut out = Vec::new();
        match delta {
            Some(Ok(delta)) => encoder.encode(delta, &mut out),
            Some(Err(error)) => {
                let event = json!({"error": {"message": error.to_string()}}).to_string();
                wire::sse::write(&mut out, "", |out| out.raw(&event));
            }
            None => encoder.end(&mut out),
        }
        Bytes::from(out)
    });
    Ok(Body::of_chunks(events))
}

fn closing_deltas(calls: Vec<ToolCall>, usage: Option<Usage>) -> Vec<Delta> {
    let finish = if calls.is_empty() { FinishReason::Stop } else { FinishReason::ToolCalls };
    let mut deltas = Vec::new();
    for (index, call) in calls.into_iter().enumerate() {
        deltas.push(Delta::Call { index, call: CallStart::function(call.id, call.name) });
        deltas.push(Delta::Arguments { index, text: call.arguments });
    }
    deltas.push(Delta::Finish(finish));
    deltas.extend(usage.map(Delta::Usage));
    deltas
}

fn failure(error: BoxError) -> Failure {
    let mut failure = match error.downcast_ref() {
        Some(CustomError::Throttled(retry_after)) => {
            let mut failure = Failure::new(Verdict::Throttled, Delivery::Rejected, "it is throttling");
            failure.retry_after = retry_after.map(|wait| wait.min(MAX_RETRY_AFTER));
            failure
        }
        Some(CustomError::CannotServe(_)) => Failure::new(Verdict::CannotServe, Delivery::Rejected, "it declined"),
        None => Failure::new(Verdict::Fault, Delivery::Rejected, "it returned an error"),
    };
    failure.said = Some(one_line(&error.to_string()));
    failure
}
