//! Which of a caller's headers may reach a provider.

use actix_http::header::{HeaderMap, HeaderName};

use crate::types::Api;

/// The version in which requests are translated, and the default for callers who name none.
pub(crate) const ANTHROPIC_VERSION: &str = "2023-06-01";

pub(crate) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

const TRACING: [&str; 4] = ["traceparent", "tracestate", "x-request-id", "x-client-request-id"];
/// These name an account at the vendor, and the provider's key may belong to another.
const ACCOUNT_WORDS: [&str; 8] = ["organization", "project", "workspace", "account", "profile", "key", "auth", "token"];
const ANTHROPIC_PREFIXES: [&str; 3] = ["anthropic-", "x-claude-code-", "x-app"];
const OPENAI_PREFIXES: [&str; 8] =
    ["openai-", "x-openai-", "x-codex-", "originator", "session-id", "session_id", "thread-id", "conversation_id"];

fn belongs_to(name: &str, api: Api) -> bool {
    let prefixes = if api == Api::Messages { &ANTHROPIC_PREFIXES[..] } else { &OPENAI_PREFIXES };
    prefixes.iter().any(|prefix| name.starts_with(prefix)) && !ACCOUNT_WORDS.iter().any(|word| name.contains(word))
}

/// Whether any provider may be sent the header with this lower-case name.
pub(crate) fn is_forwarded(name: &str) -> bool {
    TRACING.contains(&name) || belongs_to(name, Api::Messages) || belongs_to(name, Api::Chat)
}

/// Whether the header can change the answer, so that the cache must tell its values apart.
pub(crate) fn affects_answer(name: &str) -> bool {
    name.starts_with("anthropic-") || name.starts_with("openai-") || name.starts_with("x-openai-")
}

/// The beta flags that a Messages request asks for.
pub(super) fn betas(headers: &HeaderMap) -> Vec<&str> {
    let lists = headers.get_all("anthropic-beta").filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim).filter(|beta| !beta.is_empty()).collect()
}

/// The headers for a request that stays in `api`. A translated one, with `None`, only keeps its trace.
pub(crate) fn for_provider(headers: &HeaderMap, api: Option<Api>) -> HeaderMap {
    let is_kept = |name: &str| TRACING.contains(&name) || api.is_some_and(|api| belongs_to(name, api));
    let kept = headers.iter().filter(|(name, _)| is_kept(name.as_str()));
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}
