//! Finds the change that may get a refused request accepted, and makes such changes.
//!
//! The phrases here only save a call. A refusal that names nothing still gets the portable form and a second opinion.

use actix_http::header::{HeaderMap, HeaderName, HeaderValue};
use bytes::Bytes;

use super::{EditedBody, LeftOut, Outgoing, Recipient, Unsupported};
use crate::{
    config::Envelope,
    types::{Api, ErrorClass, Failure, Repair},
    wire::{Object, Request, headers, json::to_json},
};

const CAP_FIELDS: [&str; 3] = ["max_completion_tokens", "max_output_tokens", "max_tokens"];
const CAP_WORDS: [&str; 3] = ["output tokens", "completion tokens", "max_new_tokens"];
/// No model's limit is lower, so a smaller number in a refusal is something else.
const MIN_CAP: u64 = 256;
/// What nearly every model allows, for a refusal that names no limit.
const SAFE_CAP: u64 = 8192;

const EFFORT_WORDS: &[&str] = &["effort", "support thinking", "support reasoning"];
/// Fields that a request means the same without, each with other words that a refusal may use for it.
const HINTS: [(&str, &[&str]); 31] = [
    ("reasoning_effort", EFFORT_WORDS),
    ("reasoning.summary", &["reasoning summaries"]),
    ("reasoning.context", &[]),
    ("reasoning.effort", EFFORT_WORDS),
    ("output_config.effort", &["effort"]),
    ("thinking", &["budget_tokens"]),
    ("reasoning", &[]),
    ("temperature", &[]),
    ("top_p", &[]),
    ("top_k", &[]),
    ("seed", &[]),
    ("frequency_penalty", &[]),
    ("presence_penalty", &[]),
    ("verbosity", &[]),
    ("text.verbosity", &["verbosity"]),
    ("service_tier", &["service tier"]),
    ("speed", &[]),
    ("stream_options", &["include_usage"]),
    ("include", &["encrypted content is not supported"]),
    ("context_management", &[]),
    ("cache_control", &[]),
    ("prediction", &[]),
    ("truncation", &[]),
    ("diagnostics", &[]),
    ("prompt_cache_options", &[]),
    ("prompt_cache_retention", &[]),
    ("prompt_cache_key", &[]),
    ("safety_identifier", &[]),
    ("client_metadata", &[]),
    ("metadata", &[]),
    ("user", &[]),
];
/// Their values differ from request to request, so what is remembered is the field.
const IDENTIFIERS: [&str; 5] = ["prompt_cache_key", "safety_identifier", "client_metadata", "metadata", "user"];
/// Ordinary words, which name a field only as its `param` or in quotes.
const COMMON_WORDS: [&str; 6] = ["user", "include", "speed", "reasoning", "seed", "metadata"];

const STATE_WORDS: [&str; 6] =
    ["signature", "encrypted", "item with id", "required 'reasoning' item", "required following item", "].id'"];
const NO_ENDPOINT_WORDS: [&str; 6] = ["not found", "cannot post", "route", "url", "path", "endpoint"];

/// The first repair that the refusal points to and that changes what the provider is sent.
pub(crate) fn diagnose(failure: &Failure, request: &Request, sent: &Outgoing, to: &Recipient) -> Option<Repair> {
    let class = failure.class?;
    let message = failure.said.as_deref().unwrap_or_default().to_lowercase();
    let is_missing = matches!(failure.status, Some(404 | 405 | 501));
    let is_rejection = matches!(class, ErrorClass::BadRequest | ErrorClass::Unsupported | ErrorClass::ContextOverflow);
    if sent.api == Api::Embeddings || !(is_missing || is_rejection) {
        return None;
    }
    let body = Bytes::from(sent.pieces.concat());
    let rejection = Rejection { failure, class, message, request, sent, to, body: Object::parse(body.clone()).ok()? };
    let changes_request = |repair: &Repair| {
        let mut repaired = to.clone();
        repaired.repairs.push(repair.clone());
        Outgoing::new(request, &repaired).is_ok_and(|next| {
            next.api != sent.api
                || headers::betas(&next.headers) != headers::betas(&sent.headers)
                || next.pieces.concat() != body
        })
    };
    let mut candidates = Vec::new();
    if class != ErrorClass::ContextOverflow {
        candidates.extend(rejection.stored_state());
        candidates.extend(rejection.endpoint());
    }
    candidates.extend(rejection.cap());
    if is_rejection && class != ErrorClass::ContextOverflow {
        candidates.extend(rejection.betas());
        candidates.extend(rejection.named_hints());
        candidates.extend(rejection.portable_form());
    }
    candidates.into_iter().filter(|repair| !to.has(repair)).find(changes_request)
}

struct Rejection<'a> {
    failure: &'a Failure,
    class: ErrorClass,
    /// In lower case.
    message: String,
    request: &'a Request,
    sent: &'a Outgoing,
    to: &'a Recipient<'a>,
    body: Object,
}

impl Rejection<'_> {
    fn says(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.message.contains(word))
    }

    fn stored_state(&self) -> Vec<Repair> {
        let is_lost =
            self.failure.status == Some(404) || self.says(&["not found", "previous_response", "previous response"]);
        let history = (is_lost && self.request.history.is_some()).then_some(Repair::SendHistory);
        history.into_iter().chain(self.says(&STATE_WORDS).then_some(Repair::DropState)).collect()
    }

    fn endpoint(&self) -> Option<Repair> {
        let api = self.sent.api;
        if api == Api::Chat && self.says(&["/responses", "responses api", "function tools with reasoning"]) {
            return Some(if self.body.has("tools") { Repair::ToolsOnResponses } else { Repair::Avoid(api) });
        }
        let is_missing = match self.failure.status {
            Some(405 | 501) => true,
            Some(404) if matches!(self.class, ErrorClass::BadRequest | ErrorClass::Unsupported) => false,
            // What is missing may be the file or the response that the request names.
            Some(404) if self.request.stored.is_some() && self.request.history.is_none() => false,
            Some(404) if api == Api::Responses => !self.says(&["item with id"]),
            Some(404) => !self.says(&["model"]) && (self.message.is_empty() || self.says(&NO_ENDPOINT_WORDS)),
            _ => false,
        };
        is_missing.then_some(if self.sent.is_compaction { Repair::Summarize } else { Repair::Avoid(api) })
    }

    fn cap(&self) -> Option<Repair> {
        let (field, asked) = CAP_FIELDS.iter().find_map(|field| Some((*field, self.body.get::<u64>(field)?)))?;
        let digits = self.message.replace(['_', ','], "");
        let numbers = digits.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse::<u64>().ok());
        let numbers: Vec<_> = numbers.collect();
        if self.class == ErrorClass::ContextOverflow {
            return room_in_context(asked, &numbers).map(|tokens| Repair::CapOutput { tokens, is_model_limit: false });
        }
        if !(self.says(&CAP_FIELDS) || self.says(&CAP_WORDS) || self.failure.param.as_deref() == Some(field)) {
            return None;
        }
        if let Some(tokens) = numbers.into_iter().filter(|number| (MIN_CAP..asked).contains(number)).max() {
            return Some(Repair::CapOutput { tokens, is_model_limit: true });
        }
        if self.sent.api == Api::Chat && self.class == ErrorClass::Unsupported {
            return Some(Repair::RenameCap(if field == "max_tokens" { "max_completion_tokens" } else { "max_tokens" }));
        }
        let is_too_large = asked > SAFE_CAP && self.says(&["large", "exceed", "less than", "at most", "range"]);
        is_too_large.then_some(Repair::CapOutput { tokens: SAFE_CAP, is_model_limit: true })
    }

    /// The clouds know fewer beta flags than Anthropic does. Vertex names the ones that it refuses, and Bedrock does not.
    fn betas(&self) -> Option<Repair> {
        let is_ours_to_drop = self.to.is_stand_in || self.to.provider.preset.envelope != Envelope::Plain;
        if !is_ours_to_drop || !self.says(&["beta"]) {
            return None;
        }
        let asked: Vec<_> = headers::betas(self.to.headers?).into_iter().map(String::from).collect();
        let named: Vec<_> = asked.iter().filter(|beta| self.message.contains(&**beta)).cloned().collect();
        Some(Repair::DropBetas { refused: if named.is_empty() { asked.clone() } else { named }, asked })
    }

    fn named_hints(&self) -> impl Iterator<Item = Repair> {
        // A wrong value that the caller wrote for this very provider is the caller's to hear of.
        let is_ours_to_drop = self.class == ErrorClass::Unsupported || self.to.is_stand_in || self.sent.is_translated();
        HINTS.into_iter().filter_map(move |(path, words)| {
            let is_effort_or_ours = words.contains(&"effort") || path == "stream_options";
            let is_named = self.names(path) || self.says(words);
            let value = value_at(&self.body, path).filter(|_| is_named && (is_ours_to_drop || is_effort_or_ours))?;
            Some(Repair::Drop { path, value: (!IDENTIFIERS.contains(&path)).then(|| value.to_vec()) })
        })
    }

    fn names(&self, path: &str) -> bool {
        let is_quoted = || ['\'', '"', '`'].iter().any(|quote| self.message.contains(&format!("{quote}{path}{quote}")));
        let is_role = path == "user" && self.says(&["role", "message"]);
        match self.failure.param.as_deref() {
            Some(param) if param == path || param.strip_prefix(path).is_some_and(|rest| rest.starts_with('.')) => true,
            _ if COMMON_WORDS.contains(&path) => {
                (is_quoted() && !is_role) || self.message.starts_with(&format!("{path}:"))
            }
            // An error about one block of the history is not about the setting of the same name.
            _ => self.message.contains(path) && !self.message.starts_with("messages."),
        }
    }

    fn portable_form(&self) -> Option<Repair> {
        let is_foreign = self.sent.is_translated() || (self.to.is_stand_in && self.request.has_history());
        let is_beyond_it = self.to.is_stand_in && self.request.tools.go_beyond_functions;
        if is_foreign {
            Some(Repair::Portable { is_for_all: true })
        } else {
            // Its own conversation may have been elsewhere for a turn. Its other requests are none the worse for that.
            (is_beyond_it || self.request.has_model_state()).then_some(Repair::Portable { is_for_all: false })
        }
    }
}

/// The cap that fits, if a full context's `numbers` are the cap, the prompt and the window, and perhaps a sum.
fn room_in_context(asked: u64, numbers: &[u64]) -> Option<u64> {
    let is_sum = |number: u64| number.checked_sub(asked).is_some_and(|prompt| numbers.contains(&prompt));
    let others = numbers.iter().copied().filter(|number| *number != asked && !is_sum(*number));
    let room = others.clone().max()? - others.min()?;
    (numbers.contains(&asked) && (4 * MIN_CAP..asked).contains(&room)).then_some(room)
}

/// The JSON text at a path of one or two names.
fn value_at(body: &Object, path: &str) -> Option<Bytes> {
    match path.split_once('.') {
        Some((parent, name)) => body.child(parent)?.value(name),
        None => body.value(path),
    }
}

/// Makes the repairs that change a top-level field. The others are made where the body is built.
pub(super) fn apply(draft: &mut EditedBody, repairs: &[Repair]) -> Result<(), Unsupported> {
    for repair in repairs {
        if matches!(repair, Repair::CapOutput { .. } | Repair::RenameCap(_) | Repair::Drop { .. })
            && !draft.edits.is_empty()
        {
            draft.apply_edits()?;
        }
        let cap = CAP_FIELDS.iter().find_map(|field| Some((*field, draft.body.get::<u64>(field)?)));
        match (repair, cap) {
            (Repair::CapOutput { tokens, .. }, Some((field, asked))) if asked > *tokens => {
                draft.edits.push((field, Some(to_json(tokens))));
                draft.left_out.note(&format!("{field} above {tokens}"));
                // Anthropic wants the budget for thinking below the cap.
                let is_too_large = |thinking: &Object| thinking.get::<u64>("budget_tokens") >= Some(*tokens);
                if let Some(thinking) = draft.body.child("thinking").filter(is_too_large) {
                    let lowered = thinking.edited(&[("budget_tokens", Some(to_json(&(tokens / 2))))]);
                    draft.edits.push(("thinking", Some(lowered.concat().into())));
                }
            }
            (Repair::RenameCap(name), Some((field, asked))) if field != "max_output_tokens" => {
                draft.edits.extend([(field, None), (*name, Some(to_json(&asked)))]);
            }
            (Repair::Drop { path, value }, _) => {
                let found = value_at(&draft.body, path);
                if found.is_some_and(|found| value.as_ref().is_none_or(|value| found == *value)) {
                    drop_path(draft, path);
                }
            }
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn apply_to_headers(headers: &mut HeaderMap, repairs: &[Repair], left_out: &mut LeftOut) {
    if repairs.is_empty() {
        return;
    }
    let betas = headers::betas(headers);
    let is_refused = |beta: &str| {
        repairs.iter().any(|repair| {
            matches!(repair, Repair::DropBetas { asked, refused } if *asked == betas && refused.iter().any(|one| one == beta))
        })
    };
    let (refused, kept): (Vec<&str>, Vec<&str>) = betas.iter().partition(|beta| is_refused(beta));
    if refused.is_empty() {
        return;
    }
    for beta in refused {
        left_out.note(beta);
    }
    match HeaderValue::from_str(&kept.join(",")).ok().filter(|list| !list.is_empty()) {
        Some(list) => headers.insert(HeaderName::from_static("anthropic-beta"), list),
        None => headers.remove("anthropic-beta"),
    };
}

fn drop_path(draft: &mut EditedBody, path: &'static str) {
    draft.left_out.note(path);
    draft.edits.push(match path.split_once('.') {
        Some((parent, name)) => {
            let rest = draft.body.child(parent).filter(|object| object.fields().count() > 1);
            (parent, rest.map(|object| object.edited(&[(name, None)]).concat().into()))
        }
        None => (path, None),
    });
}
