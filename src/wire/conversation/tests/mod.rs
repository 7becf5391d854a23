mod answers;
mod continuation;
mod requests;
mod state;

use std::collections::HashSet;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Arguments, Part, Turn};
use crate::{
    config::{Config, ProviderConfig, ProviderSettings, Settings},
    types::{Api, Protocol, Repair},
    wire::{
        Answer, AnswerOptions, Decoder, Outgoing, Recipient, Request,
        json::{Tree, unescape},
        outgoing::LeftOut,
        protocol,
    },
};

const APIS: [Api; 3] = [Api::Chat, Api::Messages, Api::Responses];

/// A provider that speaks `api`.
fn provider(name: &str, api: Api) -> std::sync::Arc<ProviderSettings> {
    let mut provider = ProviderConfig::new(name, "http://127.0.0.1:1");
    provider.protocol = Some(match api {
        Api::Messages => Protocol::Anthropic,
        Api::Responses => Protocol::Responses,
        _ => Protocol::OpenAi,
    });
    Settings::new(Config::new().provider(provider)).unwrap().providers[0].clone()
}

/// That provider, once it is known to have no other endpoint.
fn recipient<'a>(provider: &'a ProviderSettings, api: Api, model: &'a str) -> Recipient<'a> {
    let others = APIS.into_iter().filter(|other| *other != api);
    Recipient { repairs: others.map(Repair::Avoid).collect(), ..Recipient::primary(provider, model) }
}

/// The body that a provider of `to` gets, and what was left out; or what it cannot take.
fn translated(from: Api, to: Api, model: &str, body: &str) -> Result<(String, Vec<String>), String> {
    let provider = provider("p", to);
    let request = Request::parse(from, body.to_owned().into()).unwrap();
    let outgoing = Outgoing::new(&request, &recipient(&provider, to, model)).map_err(|failure| failure.message())?;
    Ok((String::from_utf8(outgoing.pieces.concat()).unwrap(), outgoing.left_out.0))
}

fn tree(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}
