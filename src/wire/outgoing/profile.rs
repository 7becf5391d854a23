//! What is known about the provider that a request goes to, and the choice of its endpoint.

use actix_http::header::HeaderMap;

use crate::{
    config::{FieldChanges, Preset, ProviderSettings, ResponsesSupport, ToolIds, TurnOrder},
    types::{Api, Repair},
    wire::{
        Request,
        state::{Issuer, Wrapped},
    },
};

/// One provider and model, as one attempt meets them.
#[derive(Clone)]
pub(crate) struct Recipient<'a> {
    pub provider: &'a ProviderSettings,
    /// The provider's own name for the model.
    pub model: &'a str,
    /// It is not the route's first provider, so the caller did not write the request for it.
    pub is_stand_in: bool,
    /// State without a seal is this provider's. See [`state`](crate::wire::state).
    pub owns_unsealed: bool,
    /// Those that are remembered for the model, and those that this request has needed.
    pub repairs: Vec<Repair>,
    /// The target's own `set` and `drop`.
    pub fields: Option<&'a FieldChanges>,
    /// The caller's headers, of which it gets some.
    pub headers: Option<&'a HeaderMap>,
}

/// How closely a translated request follows the caller's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Usual,
    /// No state, one leading system turn, alternating roles, plain schemas and no hints.
    Portable,
}

impl<'a> Recipient<'a> {
    /// A provider that the caller wrote the request for.
    #[cfg(any(test, fuzzing))]
    pub fn primary(provider: &'a ProviderSettings, model: &'a str) -> Self {
        Self {
            provider,
            model,
            is_stand_in: false,
            owns_unsealed: true,
            repairs: Vec::new(),
            fields: None,
            headers: None,
        }
    }

    pub(super) fn has(&self, repair: &Repair) -> bool {
        self.repairs.contains(repair)
    }

    /// The ways to send `request`, best first.
    pub(super) fn choices(&self, request: &Request) -> impl Iterator<Item = (Api, Form)> {
        let known = self.provider.apis_for(request.api);
        let mut apis: Vec<_> = known.iter().copied().filter(|api| !self.has(&Repair::Avoid(*api))).collect();
        let is_partial = self.provider.responses() == ResponsesSupport::Basic && request.tools.go_beyond_functions;
        let is_native = apis.first() == Some(&request.api) && !is_partial;
        let is_portable = self.repairs.iter().any(|repair| match repair {
            Repair::Portable { is_for_all: true } => !is_native || request.has_history(),
            Repair::Portable { is_for_all: false } => true,
            _ => false,
        });
        if self.has(&Repair::ToolsOnResponses) && request.object.raw("tools").is_some() {
            apis.sort_by_key(|api| *api != Api::Responses);
        } else if is_partial || (is_portable && !self.provider.preset.has_gpt_rules) {
            apis.sort_by_key(|api| *api != Api::Chat);
        }
        let portable = apis.first().filter(|_| is_portable).map(|api| (*api, Form::Portable));
        portable.into_iter().chain(apis.into_iter().map(|api| (api, Form::Usual)))
    }

    pub(super) fn profile(&self, caller: Api, api: Api, form: Form) -> Profile<'a> {
        Profile {
            caller,
            api,
            form,
            preset: self.provider.preset,
            model: self.model,
            issuer: self.provider.issuer,
            takes_state: form == Form::Usual && !self.has(&Repair::DropState),
        }
    }
}

/// What a conversation is fitted to.
pub(crate) struct Profile<'a> {
    pub caller: Api,
    pub api: Api,
    pub form: Form,
    pub preset: &'static Preset,
    pub model: &'a str,
    pub issuer: Issuer,
    takes_state: bool,
}

impl Profile<'_> {
    pub fn can_read(&self, wrapped: &Wrapped) -> bool {
        self.takes_state && wrapped.issuer == self.issuer && wrapped.api() == self.api
    }

    /// Whether its prompt cache works only with `cache_control`.
    pub fn caches_explicitly(&self) -> bool {
        self.api == Api::Messages && (self.form == Form::Usual || self.model.contains("claude"))
    }

    pub fn turn_order(&self) -> TurnOrder {
        match self.api {
            // Only some Claude models take a system turn later on.
            Api::Messages => TurnOrder::SystemFirst,
            _ => self.preset.turn_order,
        }
    }

    pub fn tool_ids(&self) -> ToolIds {
        match self.api {
            _ if self.form == Form::Portable => ToolIds::NineAlphanumerics,
            Api::Messages => ToolIds::WordCharacters,
            Api::Responses => ToolIds::UpTo64,
            Api::Chat | Api::Embeddings => self.preset.tool_ids,
        }
    }
}
