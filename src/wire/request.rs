//! A caller's request: the untouched bytes, and the few facts that routing needs.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use memchr::memmem::Finder;
use serde::Deserialize;

use super::{
    Edit, Object, Stored,
    json::{Text, parse},
    to_json,
};
use crate::types::{Api, Error, one_line};

const MAX_MODEL_NAME: usize = 256;
/// What a provider charges for a typical image, whatever its size in bytes.
const TOKENS_PER_IMAGE: u64 = 1000;
/// No model comes near this, and sums of such caps cannot overflow.
const MAX_OUTPUT_CAP: u64 = 1 << 32;

static DATA: LazyLock<Finder> = LazyLock::new(|| Finder::new("data"));

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub api: Api,
    pub object: Object,
    /// The route that it names.
    pub model: Arc<str>,
    pub is_stream: bool,
    /// It may do more than write an answer, so it must not run twice.
    pub can_act: bool,
    /// What it names that only one provider holds.
    pub stored: Option<Box<Stored>>,
    pub choices: u64,
    /// An estimate.
    pub input_tokens: u64,
    pub output_cap: Option<u64>,
}

#[derive(Deserialize)]
struct Tool<'a> {
    #[serde(rename = "type", borrow)]
    kind: Option<Text<'a>>,
}

impl Request {
    pub fn parse(api: Api, body: Bytes) -> Result<Self, Error> {
        let object = Object::parse(body).map_err(Self::unreadable)?;
        let Some(Text(model)) = object.get("model") else {
            return Err(Error::invalid("the request needs a `model`, as a string"));
        };
        if model.is_empty() || model.len() > MAX_MODEL_NAME || model.contains(char::is_control) {
            return Err(Error::invalid(format!("`model` must be 1 to {MAX_MODEL_NAME} bytes of printable text")));
        }
        let is_stream = object.raw("stream").map_or(Ok(false), parse);
        let hosts = |tool: &Tool| tool.kind.as_ref().is_some_and(|kind| is_hosted(&kind.0));
        let choices = object.get::<u64>("n").unwrap_or(1).clamp(1, 128);
        let cap = ["max_completion_tokens", "max_tokens", "max_output_tokens"]
            .iter()
            .find_map(|name| object.get::<u64>(name));
        let cap = if api == Api::Embeddings { Some(0) } else { cap };
        Ok(Self {
            model: model.as_ref().into(),
            is_stream: is_stream.map_err(|_| Error::invalid("`stream` must be true or false"))?,
            can_act: object.get("background") == Some(true)
                || ["web_search_options", "mcp_servers"]
                    .iter()
                    .any(|name| object.raw(name).is_some_and(|value| value != b"[]"))
                || object.get::<Vec<Tool>>("tools").is_some_and(|tools| tools.iter().any(hosts)),
            api,
            stored: Stored::named_in(api, &object).map(Box::new),
            choices,
            input_tokens: estimate_tokens(object.bytes()),
            output_cap: cap.map(|cap| cap.min(MAX_OUTPUT_CAP) * choices),
            object,
        })
    }

    pub fn unreadable(error: serde_json::Error) -> Error {
        Error::invalid(format!("the request is not a valid JSON object: {}", one_line(&error.to_string())))
    }

    /// The same request with some fields changed.
    pub fn with(&self, edits: &[Edit]) -> Result<Self, Error> {
        Self::parse(self.api, self.object.edited(edits).concat().into())
    }

    /// The same request for a stream or for a plain reply.
    pub fn streaming(self, is_stream: bool) -> Result<Self, Error> {
        match (self.is_stream, is_stream) {
            (false, true) => self.with(&[("stream", Some(to_json(&true)))]),
            (true, false) => self.with(&[("stream", None), ("stream_options", None)]),
            _ => Ok(self),
        }
    }

    /// The facts alone, for when the body cannot be needed again.
    pub fn without_body(&self) -> Self {
        Self { object: Object::default(), model: self.model.clone(), stored: None, ..*self }
    }

    pub fn asks_for_usage(&self) -> bool {
        self.api != Api::Chat
            || self.object.child("stream_options").is_some_and(|options| options.get("include_usage") == Some(true))
    }
}

/// Whether a tool of this type is run by the provider, and not by the caller.
fn is_hosted(kind: &str) -> bool {
    let callers_own = ["bash_", "text_editor_", "computer", "memory_"];
    !matches!(kind, "function" | "custom" | "local_shell" | "apply_patch")
        && !callers_own.iter().any(|own| kind.starts_with(own))
}

/// A token for every four bytes, except that inline data counts as an image.
fn estimate_tokens(body: &[u8]) -> u64 {
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/-_\\".contains(byte);
    let (mut text, mut images, mut counted) = (0, 0, 0);
    // Both `data:TYPE;base64,...` and `"data": "..."` are well into their payload after this many bytes.
    while let Some(start) = DATA.find(&body[counted..]).map(|start| counted + start + DATA.needle().len()) {
        (text, counted) = (text + start - counted, start);
        if body.get(start + 96..start + 512).is_some_and(|sample| sample.iter().all(is_base64)) {
            (images, counted) =
                (images + 1, memchr::memchr(b'"', &body[start + 96..]).map_or(body.len(), |end| start + 96 + end));
        }
    }
    (text + body.len() - counted).div_ceil(4) as u64 + images * TOKENS_PER_IMAGE
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(fields: &str) -> Request {
        Request::parse(Api::Chat, format!(r#"{{"model":"m"{fields}}}"#).into()).unwrap()
    }

    #[test]
    fn an_image_counts_as_an_image_not_as_its_bytes() {
        for lead in [r#","url":"data:image/png;base64,"#, r#","type":"base64","data": ""#] {
            let tokens = request(&format!(r#"{lead}{}","text":"some data""#, "A".repeat(4_000_000))).input_tokens;
            assert!((1000..1020).contains(&tokens), "{tokens}");
        }
    }

    #[test]
    fn hosted_tools_and_background_can_act() {
        let fields = [
            r#","tools":[{"type":"function"}]"#,
            r#","tools":[{"type":"function"},{"type":"mcp"}]"#,
            r#","background":true"#,
        ];
        assert_eq!(fields.map(|fields| request(fields).can_act), [false, true, true]);
    }
}
