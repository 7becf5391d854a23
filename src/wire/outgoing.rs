//! A request as one provider gets it: in its protocol and its dialect, with its name for the model.

use bytes::Bytes;

use super::{Edit, Object, Request, dialect, to_json, translate};
use crate::{
    config::Endpoint,
    types::{Api, Delivery, Failure, Verdict, one_line},
};

#[derive(Debug)]
pub(crate) struct Outgoing {
    pub api: Api,
    pub pieces: Vec<Bytes>,
    /// We added `stream_options`, to learn a stream's usage.
    pub asks_for_usage: bool,
    /// The caller does not expect that usage.
    pub hides_usage: bool,
    /// Hints that this provider does not take.
    pub left_out: Vec<String>,
}

/// What a request needs and a provider cannot give, such as "`n` above 1".
#[derive(Debug)]
pub(crate) struct Unsupported(pub String);

impl From<serde_json::Error> for Unsupported {
    fn from(error: serde_json::Error) -> Self {
        // The parser's message may quote the prompt, and ours are logged.
        Self(
            format!("a request of this shape ({:?} error at column {})", error.classify(), error.column())
                .to_lowercase(),
        )
    }
}

pub(crate) fn unsupported<T>(what: impl Into<String>) -> Result<T, Unsupported> {
    Err(Unsupported(what.into()))
}

/// The changes to make to a body, and the hints that they leave out.
#[derive(Default)]
pub(crate) struct Changes<'a> {
    pub edits: Vec<Edit<'a>>,
    pub left_out: Vec<String>,
}

impl<'a> Changes<'a> {
    /// Records that a hint does not reach the provider.
    pub fn note(&mut self, hint: &str) {
        if !self.left_out.iter().any(|known| known == hint) {
            self.left_out.push(one_line(hint));
        }
    }

    pub fn leave_out(&mut self, body: &Object, name: &'a str) {
        if body.has(name) {
            self.edits.push((name, None));
            self.note(name);
        }
    }
}

impl Outgoing {
    /// Fails with "cannot serve this" if the provider would lose some of the request's meaning.
    pub fn new(request: &Request, endpoint: &Endpoint, model: &str, may_ask_for_usage: bool) -> Result<Self, Failure> {
        Self::build(request, endpoint, model, may_ask_for_usage).map_err(|Unsupported(what)| {
            Failure::new(Verdict::CannotServe, Delivery::Unsent, format!("it cannot take {}", one_line(&what)))
        })
    }

    fn build(
        request: &Request,
        endpoint: &Endpoint,
        model: &str,
        may_ask_for_usage: bool,
    ) -> Result<Self, Unsupported> {
        let api =
            endpoint.api_for(request.api).ok_or_else(|| Unsupported(format!("calls to `{}`", request.api.path())))?;
        let mut changes = Changes::default();
        let translated = match (request.api, api) {
            (Api::Chat, Api::Messages) => Some(translate::to_messages(&request.object, model, &mut changes)?),
            (Api::Messages, Api::Chat) => Some(translate::to_chat(&request.object, endpoint.preset, &mut changes)?),
            _ => None,
        };
        let translated = translated.map(|body| Object::parse(body.into())).transpose()?;
        let body = translated.as_ref().unwrap_or(&request.object);

        if *request.model != *model {
            changes.edits.push(("model", Some(to_json(model))));
        }
        match api {
            Api::Chat => dialect::adapt_chat(body, endpoint.preset, model, &mut changes)?,
            Api::Messages if request.api == api => dialect::unsign_foreign_thinking(body, &mut changes),
            _ => {}
        }
        let is_askable =
            api == Api::Chat && request.is_stream && endpoint.preset.takes_stream_options && may_ask_for_usage;
        let hides_usage = is_askable && !request.asks_for_usage();
        let asks_for_usage = hides_usage || (is_askable && request.api != api);
        if asks_for_usage {
            let own =
                body.child("stream_options").map(|own| own.edited(&[("include_usage", Some(to_json(&true)))]).concat());
            changes.edits.push(("stream_options", Some(own.map_or(r#"{"include_usage":true}"#.into(), Bytes::from))));
        }
        if api != Api::Embeddings {
            changes.edits.extend(endpoint.set.iter().map(|(name, value)| (&**name, Some(value.clone()))));
        }
        for name in &endpoint.drop {
            changes.leave_out(body, name);
            changes.edits.push((name, None));
        }
        Ok(Self { api, pieces: body.edited(&changes.edits), asks_for_usage, hides_usage, left_out: changes.left_out })
    }
}
