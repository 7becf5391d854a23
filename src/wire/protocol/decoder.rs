//! Turns a reply, or a stream's events, into the steps of an answer, whatever the API.

use std::borrow::Cow;

use super::{Delta, Slots, chat, messages, responses};
use crate::{
    types::Api,
    wire::{json::unquoted, sse, stream::template::Template},
};

#[derive(Debug)]
pub(crate) struct Decoder {
    protocol: ProtocolDecoder,
    template: Template,
    /// The step of the event that the template was cut from. An event that fits is that step with another text.
    model: Option<Delta>,
    /// Pieces of one text that come in the same run become one step.
    joins_pieces: bool,
}

#[derive(Debug)]
enum ProtocolDecoder {
    Chat(chat::Decoder),
    Messages(messages::Decoder),
    Responses(responses::Decoder),
}

impl Decoder {
    pub fn new(api: Api) -> Self {
        let protocol = match api {
            Api::Chat | Api::Embeddings => ProtocolDecoder::Chat(Default::default()),
            Api::Messages => ProtocolDecoder::Messages(Default::default()),
            Api::Responses => ProtocolDecoder::Responses(Default::default()),
        };
        Self { protocol, template: Template::default(), model: None, joins_pieces: false }
    }

    /// The same decoder for a caller who is sent each run whole, and so gains nothing from its separate pieces.
    pub fn joining_pieces(self) -> Self {
        Self { joins_pieces: true, ..self }
    }

    /// Decodes a plain reply, or one event's data.
    pub fn decode<'a>(&mut self, data: &'a [u8], out: &mut impl Extend<Delta>) -> serde_json::Result<Slots<'a>> {
        match &mut self.protocol {
            _ if data.trim_ascii() == b"[DONE]" => Ok(Slots::default()),
            ProtocolDecoder::Chat(decoder) => decoder.decode(data, out),
            ProtocolDecoder::Messages(decoder) => decoder.decode(data, out),
            ProtocolDecoder::Responses(decoder) => decoder.decode(data, out),
        }
    }

    /// Takes one event that fits the template off `run`, or all such if they are joined. Returns their text as JSON.
    fn take_pieces<'a>(&self, run: &mut &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let mut take_one = || {
            let fit = self.template.fit(run).filter(|fit| fit.content_length() > 0)?;
            *run = &run[fit.length..];
            Some(fit.content)
        };
        let mut text = Cow::Borrowed(take_one()?);
        while self.joins_pieces
            && let Some(next) = take_one()
        {
            // The quotes between the two strings go.
            text.to_mut().pop();
            text.to_mut().extend_from_slice(&next[1..]);
        }
        Some(text)
    }

    /// Decodes a run of whole events.
    pub fn decode_run(&mut self, mut run: &[u8], out: &mut impl Extend<Delta>) -> serde_json::Result<()> {
        loop {
            if let Some(model) = &self.model
                && let Some(text) = self.take_pieces(&mut run)
            {
                out.extend([model.with_piece(unquoted(&text)?)]);
                continue;
            }
            let Some(event) = sse::events(run).next() else { return Ok(()) };
            run = &run[event.raw.len()..];
            if !event.is_keep_alive() {
                let mut steps = Vec::new();
                let slots = self.decode(&event.data, &mut steps)?;
                self.template.cut(&event, slots);
                let has_text = slots[0].is_some_and(|content| content.get().len() > 2);
                self.model = match &steps[..] {
                    [only] if has_text && only.is_piece() => Some(only.with_piece(String::new())),
                    _ => None,
                };
                out.extend(steps);
            }
        }
    }
}
