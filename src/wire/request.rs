//! A caller's request: the untouched bytes, and the few facts that routing needs.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use memchr::memmem::Finder;

use super::{
    Edit, History, Links, Object, Stored,
    json::{Text, parse},
    side_effects::Tools,
    to_json,
};
use crate::types::{Api, Error, one_line};

const MAX_MODEL_NAME: usize = 256;
/// What a provider charges for a typical image, whatever its size in bytes.
const TOKENS_PER_IMAGE: u64 = 1000;
/// No model comes near this, and sums of such caps cannot overflow.
const MAX_OUTPUT_CAP: u64 = 1 << 32;

static DATA: LazyLock<Finder> = LazyLock::new(|| Finder::new("data"));

/// Whether a request may reach a provider twice.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Idempotency {
    Repeatable,
    AtMostOnce,
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub api: Api,
    pub object: Object,
    /// The route that it names.
    pub model: Arc<str>,
    pub is_stream: bool,
    /// It is for `/responses/compact`.
    pub is_compaction: bool,
    /// It runs on after its reply.
    pub is_background: bool,
    pub tools: Tools,
    /// The earlier responses and items that it names.
    pub links: Option<Box<Links>>,
    /// Our copy of them, once that has been found.
    pub history: Option<Arc<History>>,
    /// What it names that only one provider holds.
    pub stored: Option<Box<Stored>>,
    pub choices: u64,
    /// An estimate.
    pub input_tokens: u64,
    pub output_cap: Option<u64>,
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
        let choices = object.get::<u64>("n").unwrap_or(1).clamp(1, 128);
        let cap = ["max_completion_tokens", "max_tokens", "max_output_tokens"]
            .iter()
            .find_map(|name| object.get::<u64>(name));
        let cap = if api == Api::Embeddings { Some(0) } else { cap };
        Ok(Self {
            model: model.as_ref().into(),
            is_stream: is_stream.map_err(|_| Error::invalid("`stream` must be true or false"))?,
            is_compaction: false,
            is_background: object.get("background") == Some(true),
            tools: Tools::of(api, &object),
            links: Links::named_in(api, &object).map(Box::new),
            history: None,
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
        let edited = Self::parse(self.api, self.object.edited(edits).concat().into())?;
        Ok(Self {
            is_compaction: self.is_compaction,
            tools: self.tools.clone(),
            history: self.history.clone(),
            stored: self.stored.clone(),
            input_tokens: edited.input_tokens + self.history.as_ref().map_or(0, |history| history.estimate_tokens()),
            ..edited
        })
    }

    /// Whether it may do more than write an answer, so that it must not run twice.
    pub fn has_side_effects(&self) -> bool {
        self.is_background || !self.tools.with_side_effects.is_empty()
    }

    pub fn idempotency(&self) -> Idempotency {
        if self.has_side_effects() { Idempotency::AtMostOnce } else { Idempotency::Repeatable }
    }

    /// About the bytes that it has, with its history.
    pub fn size(&self) -> usize {
        self.object.bytes().len().max(self.input_tokens as usize * 4)
    }

    /// Takes the user's word that tools of these types have no side effects.
    pub fn trust_as_read_only(&mut self, kinds: &[String]) {
        self.tools.with_side_effects.retain(|kind| kinds.iter().all(|trusted| trusted.trim() != kind));
    }

    /// Whether the caller expects its response to be stored, as Responses does unless told otherwise.
    pub fn is_stored(&self) -> bool {
        let is_elsewhere = self.object.raw("conversation").is_some();
        self.api == Api::Responses && self.object.get("store") != Some(false) && !self.is_compaction && !is_elsewhere
    }

    pub fn set_history(&mut self, history: History) {
        for items in history.inputs() {
            self.tools.add_items(items);
        }
        self.input_tokens += history.estimate_tokens();
        self.history = Some(Arc::new(history));
    }

    /// Whether a model has had a turn in it.
    pub fn has_history(&self) -> bool {
        self.links.is_some() || self.mentions(&[r#""assistant""#, r#""call_id""#])
    }

    /// Whether it has tool calls or reasoning, in which vendors differ most.
    pub fn has_model_state(&self) -> bool {
        self.mentions(&[r#""tool_calls""#, r#""tool_use""#, r#""call_id""#, r#""reasoning"#, r#""thinking""#])
    }

    fn mentions(&self, words: &[&str]) -> bool {
        self.object.mentions("messages", words) || self.object.mentions("input", words)
    }

    /// The same request for a stream.
    pub fn into_streamed(self) -> Result<Self, Error> {
        if self.is_stream { Ok(self) } else { self.with(&[("stream", Some(to_json(&true)))]) }
    }

    /// The same request for a plain reply.
    pub fn into_plain(self) -> Result<Self, Error> {
        if self.is_stream { self.with(&[("stream", None), ("stream_options", None)]) } else { Ok(self) }
    }

    /// Whether the answer must be JSON.
    pub fn wants_structured_output(&self) -> bool {
        self.output_format().is_some()
    }

    /// The object that says which JSON the answer must be.
    pub fn output_format(&self) -> Option<Object> {
        let format = match self.api {
            Api::Chat | Api::Embeddings => self.object.child("response_format"),
            Api::Messages => (self.object.child("output_config").and_then(|config| config.child("format")))
                .or_else(|| self.object.child("output_format")),
            Api::Responses => self.object.child("text").and_then(|text| text.child("format")),
        };
        format.filter(|format| format.get("type") != Some("text"))
    }

    /// The facts alone, for when the body cannot be needed again.
    pub fn without_body(&self) -> Self {
        let tools = self.tools.clone();
        Self {
            object: Object::default(),
            model: self.model.clone(),
            stored: None,
            links: None,
            history: None,
            tools,
            ..*self
        }
    }

    pub fn asks_for_usage(&self) -> bool {
        self.api != Api::Chat
            || self.object.child("stream_options").is_some_and(|options| options.get("include_usage") == Some(true))
    }
}

/// A token for every four bytes, except that inline data counts as an image.
pub(super) fn estimate_tokens(body: &[u8]) -> u64 {
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/-_\\".contains(byte);
    let mut text = 0;
    let mut images = 0;
    let mut counted = 0;
    // Both `data:TYPE;base64,...` and `"data": "..."` are well into their payload after this many bytes.
    while let Some(start) = DATA.find(&body[counted..]).map(|start| counted + start + DATA.needle().len()) {
        text = text + start - counted;
        counted = start;
        if body.get(start + 96..start + 512).is_some_and(|sample| sample.iter().all(is_base64)) {
            images += 1;
            counted = memchr::memchr(b'"', &body[start + 96..]).map_or(body.len(), |end| start + 96 + end);
        }
    }
    (text + body.len() - counted).div_ceil(4) as u64 + images * TOKENS_PER_IMAGE
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(fields: &str) -> Request {
        Request::parse(Api::Messages, format!(r#"{{"model":"m"{fields}}}"#).into()).unwrap()
    }

    #[test]
    fn an_image_counts_as_an_image_not_as_its_bytes() {
        for lead in [r#","url":"data:image/png;base64,"#, r#","type":"base64","data": ""#] {
            let tokens = request(&format!(r#"{lead}{}","text":"some data""#, "A".repeat(4_000_000))).input_tokens;
            assert!((1000..1020).contains(&tokens), "{tokens}");
        }
    }

    #[test]
    fn only_what_a_provider_runs_and_may_change_something_has_side_effects() {
        let mcp = r#"{"type":"mcp"}"#;
        let harmless = [
            r#"{"type":"function"},{"name":"f"},{"type":"custom"},{"type":"namespace","tools":[{"type":"function"}]}"#,
            r#"{"type":"shell"},{"type":"shell","environment":{"type":"local"}},{"type":"apply_patch"}"#,
            r#"{"type":"web_search"},{"type":"file_search"},{"type":"tool_search"},{"type":"web_fetch_20260318"}"#,
            r#"{"type":"bash_20250124"},{"type":"computer_toolset_20260801"},{"type":"wait_20261101"}"#,
        ];
        for tools in harmless {
            assert!(!request(&format!(r#","tools":[{tools}],"mcp_servers":[ ]"#)).has_side_effects(), "{tools}");
        }
        for fields in [
            format!(r#""tools":[{{"type":"function"}},{mcp}]"#),
            format!(r#""tools":[{{"type":"namespace","tools":[{mcp}]}}]"#),
            format!(r#""input":[{{"type":"additional_tools","tools":[{mcp}]}}]"#),
            format!(r#""input":[{{"type":"tool_search_output","tools":[{mcp}]}}]"#),
            format!(r#""messages":[{{"content":[{{"type":"tool_addition","tool":{{"definition":{mcp}}}}}]}}]"#),
            r#""input":[{"type":"mcp_approval_response"}]"#.into(),
            r#""tools":[{"type":"shell","environment":{"type":"container_auto"}}]"#.into(),
            r#""tools":[{"type":"code_execution_20260521"}]"#.into(),
            r#""mcp_servers":[{}]"#.into(),
            r#""background":true"#.into(),
        ] {
            assert!(request(&format!(",{fields}")).has_side_effects(), "{fields}");
        }
    }

    #[test]
    fn an_unknown_hosted_tool_has_side_effects_unless_it_is_trusted() {
        let mut request = request(r#","tools":[{"type":"tide_tables"}]"#);
        assert!(request.has_side_effects());
        request.trust_as_read_only(&["tide_tables".into()]);
        assert!(!request.has_side_effects());
    }
}
