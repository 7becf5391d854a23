//! The messages that ask for an answer.

use std::{fmt, time::Duration};

use actix::Message;
use actix_http::header::{HeaderName, HeaderValue};
use bytes::Bytes;
use tracing::Span;

use super::{
    CountTokens, Options, Reply, ReplyStream,
    checks::{self, Check},
    draft::Draft,
};
use crate::{
    types::{Api, Error, Priority},
    wire::{self, Request},
};

const MAX_TAGS: usize = 16;
/// For a tag's name and value together.
const MAX_TAG_LENGTH: usize = 256;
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
#[derive(Clone, Default)]
#[must_use = "a request does nothing until it is sent to a Router"]
pub struct Complete {
    api: Api,
    /// The JSON that the rest is added to.
    base: Bytes,
    /// The request, once it has been parsed.
    parsed: Option<Box<Request>>,
    draft: Option<Box<Draft>>,
    is_compaction: bool,
    pub(crate) options: Options,
}

/// The form of reply that a message asks for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReplyForm {
    Plain,
    Stream,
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

    /// Makes a reply that is not `usable` a failure. The request goes on to the next provider, the model's breaker counts
    /// the fault, and the cache does not keep the reply. `usable` runs on Understudy's threads, and must be quick.
    ///
    /// A reply must be whole to be judged, so a stream with a check arrives all at once.
    pub fn accept(self, usable: impl Fn(&Reply) -> bool + Send + Sync + 'static) -> Self {
        self.checked_by(checks::accepted_by(usable))
    }

    pub(super) fn checked_by(mut self, check: Check) -> Self {
        self.options.checks.push(check);
        self
    }

    /// Gives the request the id that its events and log lines have. Providers get it as `x-request-id`.
    pub fn request_id(self, id: impl AsRef<str>) -> Self {
        self.header(wire::headers::REQUEST_ID.as_str(), id.as_ref())
    }

    /// Labels the request's events, as with a tenant or a feature. No provider sees it.
    pub fn tag(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let name = name.into();
        let value = value.into();
        let is_too_long = name.len() + value.len() > MAX_TAG_LENGTH;
        self.options.tags.insert(name, value);
        if is_too_long || self.options.tags.len() > MAX_TAGS {
            self.options.tags.clear();
            let mistake = format!("a request can have {MAX_TAGS} tags of {MAX_TAG_LENGTH} bytes each");
            return self.drafting(|draft| draft.mistake = Some(mistake));
        }
        self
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

    pub(super) fn drafting(mut self, change: impl FnOnce(&mut Draft)) -> Self {
        change(self.draft.get_or_insert_default());
        self
    }

    /// A request from JSON, parsed now so that its `stream` field is known. The Router will not parse it again.
    #[cfg(feature = "gateway")]
    pub(crate) fn parse(api: Api, body: Bytes) -> (Self, ReplyForm) {
        // A mistake is left for the Router to find, so that status and the log count it.
        let parsed = Request::parse(api, body.clone()).ok().map(Box::new);
        let is_stream = api != Api::Embeddings && parsed.as_ref().is_some_and(|request| request.is_stream);
        let form = if is_stream { ReplyForm::Stream } else { ReplyForm::Plain };
        let options = Options { is_passed_on: true, ..Options::default() };
        (Self { api, base: body, parsed, options, ..Self::default() }, form)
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
            parsed: Some(request.into()),
            draft: None,
            options,
        })
    }

    pub(crate) fn into_parts(self, form: ReplyForm) -> Result<(Request, Options), Error> {
        let mut request = match (self.draft, self.parsed) {
            (Some(draft), _) => Request::parse(self.api, draft.added_to(self.api, self.base, form)?)?,
            (None, Some(request)) => *request,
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
#[derive(Clone, Debug)]
#[must_use = "a request does nothing until it is sent to a Router"]
pub struct CompleteStream(pub(crate) Complete);

impl Message for CompleteStream {
    type Result = Result<ReplyStream, Error>;
}

impl From<Complete> for CompleteStream {
    fn from(request: Complete) -> Self {
        request.stream()
    }
}

impl CompleteStream {
    /// For callers that can take back what they have shown: if the stream breaks off, a
    /// [`Restart`](crate::StreamEvent::Restart) event comes, and the next provider answers from the beginning.
    pub fn restart_on_cut(mut self) -> Self {
        self.0.options.restarts_on_cut = true;
        self
    }
}
