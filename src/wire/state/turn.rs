//! Keeps an answer's state with its turn, sealed, so that the turn can later go to any route and any provider.

use serde_json::{Value, json};

use super::{Issuer, Owner, State, Wrapped};
use crate::{
    types::{Turn, TurnState},
    wire::{Answer, conversation::ToolKind},
};

/// The turn for an `answer` that `issuer` gave.
pub(crate) fn turn_of(answer: &Answer, issuer: Issuer) -> Turn {
    let mut state = TurnState::default();
    let mut reasoning_start = 0;
    for (reasoning_end, piece) in &answer.states {
        let text = &answer.reasoning[reasoning_start..*reasoning_end];
        reasoning_start = *reasoning_end;
        match piece {
            State::ThoughtSignature(signature) => state.call_signatures.push(sealed(signature, issuer)),
            _ => state.reasoning_details.extend(wrapped(piece, text, issuer).map(as_detail)),
        }
    }
    for mut detail in answer.reasoning_details.iter().cloned() {
        for field in ["data", "signature"] {
            if let Some(Value::String(value)) = detail.get_mut(field) {
                *value = sealed(value, issuer);
            }
        }
        state.reasoning_details.push(detail);
    }
    let kinds = answer.tool_kinds.iter().enumerate();
    state.custom_calls = kinds.filter(|(_, kind)| **kind == ToolKind::Custom).map(|(index, _)| index).collect();
    Turn::Assistant {
        text: [&*answer.text, &answer.refusal].concat(),
        reasoning: answer.reasoning.clone(),
        tool_calls: answer.tool_calls.clone(),
        state,
    }
}

/// A value without a seal would be taken for the first provider's, which depends on the route.
fn sealed(value: &str, issuer: Issuer) -> String {
    if Owner::of(value).0 == Owner::Unsealed { issuer.seal(value) } else { value.into() }
}

/// State from Messages or Responses, in the form in which it travels through Chat Completions.
fn wrapped(piece: &State, text: &str, issuer: Issuer) -> Option<String> {
    let (State::Signature(value)
    | State::Redacted(value)
    | State::ThoughtSignature(value)
    | State::Encrypted { content: value, .. }) = piece;
    let (issuer, value) = match Owner::of(value) {
        (Owner::Nobody, _) => return None,
        (Owner::Wrapped(_), _) => return Some(value.clone()),
        (Owner::Sealed(issuer), value) => (issuer, value.to_owned()),
        (Owner::Unsealed, value) => (issuer, value.to_owned()),
    };
    let state = match piece {
        State::Redacted(_) => State::Redacted(value),
        State::Encrypted { id, .. } => State::Encrypted { id: Owner::of(id).1.into(), content: value },
        State::Signature(_) | State::ThoughtSignature(_) => State::Signature(value),
    };
    Some(Wrapped { issuer, text: text.into(), state }.seal())
}

fn as_detail(data: String) -> Value {
    json!({"type": "reasoning.encrypted", "data": data})
}
