//! A request as one provider gets it: at an endpoint that it has, in its dialect, with its name for the model.
//!
//! A request that stays in its protocol is spliced, so every byte that needs no change passes as it came. Any other
//! goes through the [`Conversation`](super::conversation::Conversation).

mod dialect;
mod envelope;
mod profile;
mod repair;

use std::borrow::Cow;

use actix_http::header::HeaderMap;
use bytes::Bytes;

pub(crate) use self::{
    profile::{Form, Profile, Recipient},
    repair::diagnose,
};
use super::{
    Edit, Object, Request, headers,
    json::{Patch, Tree, Writer, to_json},
    protocol::{self, AnswerOptions},
    state::history,
    stream::{
        AnswerFilter,
        rewriter::Rewriter,
        translator::{Translation, Translator},
    },
};
use crate::{
    config::ResponsesSupport,
    types::{Api, Delivery, Failure, Repair, Verdict, one_line},
};

#[derive(Debug)]
pub(crate) struct Outgoing {
    pub api: Api,
    /// It goes to `/responses/compact`.
    pub is_compaction: bool,
    /// Its path below the base URL, if that is not the endpoint's usual one.
    pub path: Option<String>,
    pub headers: HeaderMap,
    pub pieces: Vec<Bytes>,
    /// We asked for a stream's usage, and the caller does not expect it.
    pub hides_usage: bool,
    pub left_out: LeftOut,
    /// Set if it went through the conversation model, as its answer then must.
    translation: Option<Translation>,
}

/// What a request needs and a provider cannot give, such as "`n` above 1".
#[derive(Debug)]
pub(crate) struct Unsupported(String);

impl Unsupported {
    pub(super) fn no_copy(id: &str) -> Self {
        Self(format!("`{id}`, which it does not hold and of which this gateway has no copy"))
    }

    pub(super) fn foreign_compaction() -> Self {
        Self("a compacted history that only another provider can decrypt".into())
    }
}

impl From<serde_json::Error> for Unsupported {
    fn from(_: serde_json::Error) -> Self {
        // The parser's message may quote the prompt, and ours are logged.
        Self("a request with so many parts".into())
    }
}

pub(super) fn unsupported<T>(what: impl Into<String>) -> Result<T, Unsupported> {
    Err(Unsupported(what.into()))
}

/// The names of what a provider was not sent.
#[derive(Debug, Default)]
pub(crate) struct LeftOut(pub Vec<String>);

impl LeftOut {
    pub(super) const REASONING: &str = "earlier reasoning";
    const MAX_NAMES: usize = 64;

    pub(super) fn note(&mut self, name: &str) {
        if self.0.len() < Self::MAX_NAMES && !self.0.iter().any(|known| known == name) {
            self.0.push(one_line(name));
        }
    }
}

/// A body, and the changes still to be made to its top-level fields.
struct EditedBody<'a> {
    body: Cow<'a, Object>,
    edits: Vec<Edit<'a>>,
    left_out: LeftOut,
}

impl<'a> EditedBody<'a> {
    fn leave_out(&mut self, name: &'a str) {
        if self.body.has(name) {
            self.left_out.note(name);
        }
        self.edits.push((name, None));
    }

    /// Makes the edits, so that further ones can depend on them.
    fn apply_edits(&mut self) -> Result<(), Unsupported> {
        let edited = self.body.edited(&std::mem::take(&mut self.edits)).concat();
        self.body = Cow::Owned(Object::parse(edited.into())?);
        Ok(())
    }
}

impl Outgoing {
    /// Fails with "cannot serve this" if the provider would lose some of the request's meaning.
    pub fn new(request: &Request, to: &Recipient) -> Result<Self, Failure> {
        Self::at_best_endpoint(request, to).map_err(|Unsupported(what)| {
            Failure::new(Verdict::CannotServe, Delivery::Unsent, format!("it cannot take {}", one_line(&what)))
        })
    }

    fn at_best_endpoint(request: &Request, to: &Recipient) -> Result<Self, Unsupported> {
        let mut first_error = None;
        for (api, form) in to.choices(request) {
            // A vendor's limits are only known for Chat Completions, so Responses is no way around them.
            if first_error.is_some() && api == Api::Responses && request.api != api && form == Form::Usual {
                continue;
            }
            match Self::build(request, to, &to.profile(request.api, api, form)) {
                Ok(outgoing) => return Ok(outgoing),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| Unsupported(format!("requests to `{}`", request.api.path()))))
    }

    fn build(request: &Request, to: &Recipient, profile: &Profile) -> Result<Self, Unsupported> {
        let api = profile.api;
        let has_full_responses = to.provider.responses() == ResponsesSupport::Full;
        let must_summarize = request.is_compaction && (!has_full_responses || to.has(&Repair::Summarize));
        let is_translated = api != request.api || profile.form == Form::Portable || must_summarize;
        let needs_history = is_translated || !has_full_responses || to.has(&Repair::SendHistory);
        let body = match &request.history {
            Some(history) if needs_history || history.holder != Some(to.provider.issuer) => {
                Cow::Owned(history.inlined(&request.object)?)
            }
            _ => Cow::Borrowed(&request.object),
        };
        let mut draft = EditedBody { body, edits: Vec::new(), left_out: LeftOut::default() };
        let translation = if is_translated {
            Some(translate(&mut draft, request, profile)?)
        } else {
            splice(&mut draft, request, to)?;
            None
        };
        if api == Api::Chat {
            dialect::adapt_fields(&mut draft, profile.preset, profile.model)?;
        }
        let asks_for_usage = api == Api::Chat
            && request.is_stream
            && profile.preset.takes_stream_options
            && (is_translated || !request.asks_for_usage());
        if asks_for_usage {
            let own = draft.body.child("stream_options");
            let own = own.map(|own| own.edited(&[("include_usage", Some(to_json(&true)))]).concat());
            draft.edits.push(("stream_options", Some(own.map_or(r#"{"include_usage":true}"#.into(), Bytes::from))));
        }
        repair::apply(&mut draft, &to.repairs)?;
        for fields in [Some(&to.provider.fields), to.fields].into_iter().flatten() {
            if api != Api::Embeddings {
                draft.edits.extend(fields.set.iter().map(|(name, value)| (&**name, Some(value.clone()))));
            }
            fields.drop.iter().for_each(|name| draft.leave_out(name));
        }
        let native_api = (!is_translated).then_some(api);
        let mut headers = to.headers.map_or_default(|callers| headers::for_provider(callers, native_api));
        repair::apply_to_headers(&mut headers, &to.repairs, &mut draft.left_out);
        let is_compaction = request.is_compaction && !is_translated;
        let path = if is_compaction {
            Some("/responses/compact".into())
        } else {
            envelope::wrap(&mut draft, &mut headers, api, request, to)?
        };
        Ok(Self {
            api,
            is_compaction,
            path,
            headers,
            pieces: draft.body.edited(&draft.edits),
            hides_usage: asks_for_usage && !is_translated,
            left_out: draft.left_out,
            translation,
        })
    }

    pub fn is_translated(&self) -> bool {
        self.translation.is_some()
    }

    /// What turns the provider's answer into the caller's; `None` if it passes untouched.
    pub fn take_answer_filter(
        &mut self,
        request: &Request,
        to: &Recipient,
        options: impl FnOnce() -> AnswerOptions,
    ) -> Option<Box<AnswerFilter>> {
        if let Some(translation) = self.translation.as_mut().map(std::mem::take) {
            return Some(Box::new(AnswerFilter::Translate(Translator::new(
                self.api,
                request.api,
                translation,
                options(),
            ))));
        }
        let issuer = (!to.owns_unsealed && self.api != Api::Embeddings).then_some(to.provider.issuer);
        let standardizes = (to.is_stand_in && self.api == Api::Chat).then(|| options().nonce);
        let is_needed = issuer.is_some() || standardizes.is_some();
        is_needed.then(|| Box::new(AnswerFilter::Rewrite(Rewriter::new(self.api, issuer, standardizes))))
    }
}

/// Replaces the draft's body by the same conversation as `profile` takes it.
fn translate(draft: &mut EditedBody, request: &Request, profile: &Profile) -> Result<Translation, Unsupported> {
    let size = draft.body.bytes().len();
    let tree = Tree::of(&draft.body)?;
    let mut conversation = protocol::read_request(request.api, tree.root(), &mut draft.left_out)?;
    conversation.is_compaction |= request.is_compaction;
    let tools = conversation.fit(profile, &mut draft.left_out)?;
    let write = |out: &mut Writer| protocol::write_request(&conversation, profile, &mut draft.left_out, out);
    let written = Object::written(size + size / 8 + 256, write)?;
    let is_summary = conversation.is_compaction;
    draft.body = Cow::Owned(written);
    if profile.form == Form::Portable {
        draft.left_out.note("portable form");
    }
    Ok(Translation { tools, issuer: profile.issuer, is_summary })
}

/// Changes the model's name, and whatever in the history this provider cannot take.
fn splice(draft: &mut EditedBody, request: &Request, to: &Recipient) -> Result<(), Unsupported> {
    if *request.model != *to.model {
        draft.edits.push(("model", Some(to_json(to.model))));
    }
    let field = if request.api == Api::Responses { "input" } else { "messages" };
    let Some(turns) = draft.body.value(field) else { return Ok(()) };
    let recipient = history::Recipient {
        issuer: to.provider.issuer,
        owns_unsealed: to.owns_unsealed,
        takes_reasoning: !to.has(&Repair::DropState),
    };
    // Most histories need no change, and a search for a few words is far cheaper than reading them.
    let mentions = |words: &[&str]| draft.body.mentions(field, words);
    let preset = to.provider.preset;
    let has_state = mentions(recipient.markers(request.api));
    let has_dialect = request.api == Api::Chat && !preset.name.is_empty() && mentions(&dialect::MARKERS);
    if !has_state && !has_dialect {
        return Ok(());
    }
    let tree = Tree::parse(&turns)?;
    let mut patch = Patch::default();
    if has_state {
        recipient.fit(request.api, tree.root(), &mut patch, &mut draft.left_out)?;
    }
    if has_dialect {
        tree.root().items().for_each(|turn| dialect::adapt_message(turn, preset, &mut patch, &mut draft.left_out));
    }
    if !patch.is_empty() {
        draft.edits.push((field, Some(patch.apply(tree.root()).into())));
    }
    Ok(())
}
