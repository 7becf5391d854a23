//! The messages that ask for an answer.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use actix::Message;
use actix_http::header::{HeaderMap, HeaderName, HeaderValue};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::Serialize;
use tracing::Span;

use super::{CountTokens, Reply, ReplyStream, draft::Draft};
use crate::{
    types::{Api, Error, Priority},
    upstream::Forwarded,
    wire::{self, Request},
};

/// The longest query that is passed on.
const MAX_QUERY_LENGTH: usize = 2048;

/// Asks for a whole answer. Dropping the reply's future cancels the call.
///
/// ```
/// use std::time::Duration;
/// use understudy::Complete;
///
/// let built = Complete::new("chat").system("Be brief.").user("Why is the sky blue?").max_tokens(200);
/// let given = Complete::from_json(r#"{"model": "chat", "messages": [{"role": "user", "content": "Hi"}]}"#)
///     .deadline(Duration::from_secs(30));
/// ```
#[derive(Default)]
#[must_use = "a request does nothing until it is sent to a Router"]
pub struct Complete {
    api: Api,
    /// The JSON that the rest is added to.
    base: Bytes,
    /// The request, once it has been parsed.
    parsed: Option<Request>,
    draft: Option<Box<Draft>>,
    is_compaction: bool,
    pub(crate) options: Options,
}

/// What a request asks of us, as opposed to the model.
#[derive(Default)]
pub(crate) struct Options {
    pub deadline: Option<Duration>,
    pub priority: Priority,
    pub affinity: Option<String>,
    pub providers: Option<Vec<String>>,
    /// The index of the one target of its route that it may use.
    pub target: Option<usize>,
    pub forwarded: Forwarded,
    pub credential: Bytes,
    pub skips_cache: bool,
    pub refreshes_cache: bool,
    pub restarts_on_cut: bool,
    /// The id of the job that this request runs.
    pub job: Option<String>,
    pub dispatch_guard: Option<DispatchGuard>,
    /// The span in which the request was made.
    pub parent: Option<Span>,
}

/// Decides whether a request is sent or withdrawn. Its first attempt and its sender race for it.
#[derive(Clone, Default)]
pub(crate) struct DispatchGuard {
    is_sent: Arc<OnceLock<bool>>,
    before_side_effects: Option<SideEffectsHook>,
}

/// Is called before a request with side effects is sent, and returns false if it must not be.
#[derive(Clone)]
pub(crate) struct SideEffectsHook(pub Arc<dyn Fn() -> bool + Send + Sync>);

impl DispatchGuard {
    #[cfg(feature = "redis")]
    pub fn new(before_side_effects: Option<SideEffectsHook>) -> Self {
        Self { is_sent: Arc::default(), before_side_effects }
    }

    /// Returns false if the request has been withdrawn.
    pub fn dispatch(&self, request: &Request) -> bool {
        let hook = self.before_side_effects.as_ref().filter(|_| request.has_side_effects());
        *self.is_sent.get_or_init(|| hook.is_none_or(|SideEffectsHook(may_send)| may_send()))
    }

    /// Returns false if the request has been sent.
    #[cfg(feature = "redis")]
    pub fn withdraw(&self) -> bool {
        !*self.is_sent.get_or_init(|| false)
    }
}

/// The form of reply that a message asks for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReplyForm {
    Plain,
    Stream,
}

impl Options {
    /// Whether the request may go to the provider with this name.
    pub fn allows(&self, provider: &str) -> bool {
        self.providers.as_ref().is_none_or(|names| names.iter().any(|name| name.trim().eq_ignore_ascii_case(provider)))
    }

    pub fn request_id(&self) -> Option<&str> {
        self.forwarded.headers.get("x-request-id")?.to_str().ok()
    }

    /// The headers for a provider that speaks `api`.
    pub fn headers_for(&self, api: Api) -> HeaderMap {
        wire::headers::for_provider(&self.forwarded.headers, Some(api))
    }
}

impl Message for Complete {
    type Result = Result<Reply, Error>;
}

impl Complete {
    /// An empty conversation for the route `model`.
    pub fn new(model: impl AsRef<str>) -> Self {
        Self::from_json([br#"{"model":"#, &*wire::to_json(model.as_ref()), b"}"].concat())
    }

    /// A Chat Completions request as JSON. A provider gets these bytes, changed only where it needs that.
    pub fn from_json(body: impl Into<Bytes>) -> Self {
        Self { base: body.into(), ..Self::default() }.within(Span::current())
    }

    /// An Anthropic Messages request as JSON. The reply's bytes are in that form too, whoever answers.
    pub fn from_messages_json(body: impl Into<Bytes>) -> Self {
        Self::from_json(body).with_api(Api::Messages)
    }

    /// An OpenAI Responses request as JSON. The reply's bytes are in that form too, whoever answers.
    pub fn from_responses_json(body: impl Into<Bytes>) -> Self {
        Self::from_json(body).with_api(Api::Responses)
    }

    /// Makes the request's span a child of this one, in place of the span in which it was built.
    pub fn within(mut self, parent: Span) -> Self {
        self.options.parent = Some(parent);
        self
    }

    pub(crate) fn with_api(self, api: Api) -> Self {
        Self { api, ..self }
    }

    /// Adds a system turn. Like all turns and tools it is written for Chat Completions.
    pub fn system(self, text: impl AsRef<str>) -> Self {
        self.turn_of(&[("role", "system"), ("content", text.as_ref())])
    }

    /// Adds a user turn.
    pub fn user(self, text: impl Into<String>) -> Self {
        self.drafting(|draft| draft.begin_user_turn(text.into()))
    }

    /// Adds an assistant turn.
    pub fn assistant(self, text: impl AsRef<str>) -> Self {
        self.turn_of(&[("role", "assistant"), ("content", text.as_ref())])
    }

    /// Adds an earlier reply as an assistant turn, with its tool calls.
    pub fn reply(self, reply: &Reply) -> Self {
        self.drafting(|draft| draft.turns().push(&[&reply.as_turn()]))
    }

    /// Adds the result of the tool call with this id.
    pub fn tool_result(self, id: impl AsRef<str>, result: impl AsRef<str>) -> Self {
        self.turn_of(&[("role", "tool"), ("tool_call_id", id.as_ref()), ("content", result.as_ref())])
    }

    /// Adds any turn, in the form of Chat Completions.
    pub fn message(self, message: impl Serialize) -> Self {
        self.drafting(|draft| {
            let message = draft.json("a message", &message);
            draft.turns().push(&[&message]);
        })
    }

    /// Adds an image to the last turn if that is the user's, or else as a user turn of its own.
    pub fn image_url(self, url: impl Into<String>) -> Self {
        self.drafting(|draft| draft.add_image(url.into()))
    }

    /// Adds an image from its bytes and a type such as `image/png`, as [`image_url`](Self::image_url) does.
    pub fn image(self, media_type: &str, bytes: impl AsRef<[u8]>) -> Self {
        self.image_url(format!("data:{media_type};base64,{}", BASE64_STANDARD.encode(bytes)))
    }

    /// Offers the model a function, whose `parameters` are a JSON Schema.
    pub fn tool(self, name: &str, description: &str, parameters: impl Serialize) -> Self {
        #[derive(Serialize)]
        struct Function<'a, P> {
            name: &'a str,
            description: &'a str,
            parameters: P,
        }
        self.drafting(|draft| {
            let function = draft.json("a tool", &Function { name, description, parameters });
            draft.tools.push(&[br#"{"type":"function","function":"#, &function, b"}"]);
        })
    }

    /// Sets `temperature`.
    pub fn temperature(self, temperature: f64) -> Self {
        self.field("temperature", temperature)
    }

    /// Sets `top_p`.
    pub fn top_p(self, top_p: f64) -> Self {
        self.field("top_p", top_p)
    }

    /// Caps the answer's length.
    pub fn max_tokens(self, tokens: u32) -> Self {
        self.field("max_tokens", tokens)
    }

    /// Sets any top-level field.
    pub fn field(self, name: impl Into<String>, value: impl Serialize) -> Self {
        self.drafting(|draft| {
            let name = name.into();
            let value = draft.json(&name, &value);
            draft.fields.push((name, value));
        })
    }

    /// Bounds all attempts and waits until the answer begins, in place of `[timeouts] deadline`.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.options.deadline = Some(deadline.min(Duration::from_hours(24 * 366)));
        self
    }

    /// Says who goes first when requests have to wait.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.options.priority = priority;
        self
    }

    /// Sends requests with the same key to the same one of equal providers while that is healthy, so that its prompt
    /// cache stays warm.
    pub fn affinity(mut self, key: impl Into<String>) -> Self {
        self.options.affinity = Some(key.into());
        self
    }

    /// Allows only the providers with these names.
    pub fn providers(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.providers = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Sends a header upstream: `traceparent`, `tracestate`, `x-request-id` or `x-client-request-id` to any provider,
    /// or a protocol's own, such as `anthropic-beta`, to a provider of that protocol. A provider's `headers` setting
    /// takes any other.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let allowed = HeaderName::try_from(name).ok().filter(|name| wire::headers::is_forwarded(name.as_str()));
        let (Some(name), Ok(value)) = (allowed, HeaderValue::from_bytes(value.as_ref())) else {
            return self.drafting(|draft| draft.mistake = Some(format!("the header {name:?} cannot be sent upstream")));
        };
        self.options.forwarded.headers.append(name, value);
        self
    }

    /// Sends a query, such as `beta=true`, to a provider of the request's own protocol. Keys in it are left out.
    pub fn query(mut self, query: &str) -> Self {
        if query.is_empty() {
            return self;
        }
        let is_valid = query.len() <= MAX_QUERY_LENGTH && format!("/?{query}").parse::<actix_http::Uri>().is_ok();
        if !is_valid || query.contains('#') {
            return self.drafting(|draft| draft.mistake = Some("the query is too long, or is not a URL's".into()));
        }
        self.options.forwarded.query = Some(query.to_owned());
        self
    }

    /// Asks for a Responses request's conversation to be compacted, as `/responses/compact` does. A provider without
    /// that endpoint writes a summary, which any provider can be given later.
    pub fn compact(self) -> Self {
        Self { is_compaction: true, ..self }
    }

    /// Says on whose behalf the request is made. Callers with different credentials never share cached answers
    /// or stored conversations.
    pub fn credential(mut self, credential: impl Into<Bytes>) -> Self {
        self.options.credential = credential.into();
        self
    }

    /// Neither reads the cache nor writes to it.
    pub fn skip_cache(mut self) -> Self {
        self.options.skips_cache = true;
        self
    }

    /// Takes no answer from the cache, but leaves its own there.
    pub fn refresh_cache(mut self) -> Self {
        self.options.refreshes_cache = true;
        self
    }

    /// Asks for the same answer as a stream.
    pub fn stream(self) -> CompleteStream {
        CompleteStream(self)
    }

    /// Asks only how many tokens the prompt has.
    pub fn count_tokens(self) -> CountTokens {
        CountTokens(self)
    }

    fn turn_of(self, fields: &[(&str, &str)]) -> Self {
        self.drafting(|draft| draft.turns().push_texts(fields))
    }

    fn drafting(mut self, change: impl FnOnce(&mut Draft)) -> Self {
        change(self.draft.get_or_insert_default());
        self
    }

    /// A request from JSON, parsed now so that its `stream` field is known. The Router will not parse it again.
    #[cfg(feature = "gateway")]
    pub(crate) fn parse(api: Api, body: Bytes) -> Result<(Self, ReplyForm), Error> {
        let request = Request::parse(api, body.clone())?;
        let form = if request.is_stream && api != Api::Embeddings { ReplyForm::Stream } else { ReplyForm::Plain };
        Ok((Self { api, base: body, parsed: Some(request), ..Self::default() }, form))
    }

    /// About the number of bytes that are still to be parsed.
    pub(crate) fn unparsed_size(&self) -> usize {
        match (&self.draft, &self.parsed) {
            (Some(draft), _) => self.base.len() + draft.size(),
            (None, Some(_)) => 0,
            (None, None) => self.base.len(),
        }
    }

    /// The same message with nothing left to parse.
    pub(crate) fn into_parsed(self, form: ReplyForm) -> Result<Self, Error> {
        let (request, options) = self.into_parts(form)?;
        let base = request.object.bytes().clone();
        Ok(Self {
            api: request.api,
            base,
            is_compaction: request.is_compaction,
            parsed: Some(request),
            draft: None,
            options,
        })
    }

    pub(crate) fn into_parts(self, form: ReplyForm) -> Result<(Request, Options), Error> {
        let mut request = match (self.draft, self.parsed) {
            (Some(draft), _) => Request::parse(self.api, draft.added_to(self.api, self.base, form)?)?,
            (None, Some(request)) => request,
            (None, None) => Request::parse(self.api, self.base)?,
        };
        if self.is_compaction && (self.api != Api::Responses || form == ReplyForm::Stream) {
            return Err(Error::invalid("only a plain Responses request can be compacted"));
        }
        request.is_compaction = self.is_compaction;
        let request = if form == ReplyForm::Stream { request.into_streamed() } else { request.into_plain() };
        Ok((request?, self.options))
    }
}

// Prompts must not reach a log by way of `{:?}`.
impl fmt::Debug for Complete {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Complete").finish_non_exhaustive()
    }
}

/// Asks for an answer as a stream. It is made by [`Complete::stream`].
///
/// The reply comes with the first content, so a failure before that is failed over unseen. Dropping the reply's future
/// or the stream cancels the call.
#[derive(Debug)]
#[must_use = "a request does nothing until it is sent to a Router"]
pub struct CompleteStream(pub(crate) Complete);

impl Message for CompleteStream {
    type Result = Result<ReplyStream, Error>;
}

impl CompleteStream {
    /// For callers that can take back what they have shown: if the stream breaks off, a
    /// [`Restart`](crate::StreamEvent::Restart) event comes, and the next provider answers from the beginning.
    pub fn restart_on_cut(mut self) -> Self {
        self.0.options.restarts_on_cut = true;
        self
    }
}
