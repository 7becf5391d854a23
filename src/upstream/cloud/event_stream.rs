//! Bedrock streams in AWS's binary framing. This turns its frames into the server-sent events that they carry.

use actix_http::error::PayloadError;
use aws_smithy_eventstream::frame::{DecodedFrame, MessageFrameDecoder};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Bytes, BytesMut};
use serde_json::json;

use crate::wire::{Object, sse};

pub(in crate::upstream) const CONTENT_TYPE: &str = "application/vnd.amazon.eventstream";

pub(in crate::upstream) struct Decoder {
    frames: MessageFrameDecoder,
    unread: BytesMut,
}

impl Decoder {
    pub fn new() -> Self {
        Self { frames: MessageFrameDecoder::new_with_size_limits(), unread: BytesMut::new() }
    }

    /// The events of the frames that `chunk` completes.
    pub fn decode(&mut self, chunk: &[u8]) -> Result<Bytes, PayloadError> {
        self.unread.extend_from_slice(chunk);
        let mut events = Vec::new();
        while let DecodedFrame::Complete(frame) =
            self.frames.decode_frame(&mut self.unread).map_err(|_| PayloadError::EncodingCorrupted)?
        {
            let header = |name: &str| {
                let header = frame.headers().iter().find(|header| header.name().as_str() == name)?;
                Some(header.value().as_string().ok()?.as_str())
            };
            let payload = Object::parse(frame.payload().clone()).unwrap_or_default();
            if header(":message-type") != Some("event") {
                let code = header(":exception-type").or(header(":error-code"));
                let message = payload.get::<String>("message").or(header(":error-message").map(String::from));
                let error = json!({"type": code, "message": message});
                sse::write_typed(&mut events, "error", |out| out.key("error").raw(&error.to_string()));
            } else if header(":event-type") == Some("chunk") {
                write_chunk(&payload, &mut events).ok_or(PayloadError::EncodingCorrupted)?;
            }
        }
        Ok(events.into())
    }
}

fn write_chunk(payload: &Object, events: &mut Vec<u8>) -> Option<()> {
    let mut data = BASE64_STANDARD.decode(payload.get::<String>("bytes")?).ok()?;
    // A line break would end the event, and in JSON it is only ever space.
    data.retain(|byte| !b"\r\n".contains(byte));
    let event = Object::parse(data.into()).ok()?;
    let text = str::from_utf8(event.bytes()).ok()?;
    sse::write(events, event.get("type").unwrap_or_default(), |out| out.raw(text));
    Some(())
}
