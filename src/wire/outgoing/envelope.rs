//! The path of a request, and what Bedrock and Vertex want moved between its path, its headers and its body.

use actix_http::header::HeaderMap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{EditedBody, Recipient, Unsupported, unsupported};
use crate::{
    config::Envelope,
    types::Api,
    wire::{
        Request,
        headers::{self, ANTHROPIC_VERSION},
        json::to_json,
    },
};

const IN_BEDROCK_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':');
const IN_VERTEX_PATH: &AsciiSet = &IN_BEDROCK_PATH.add(b':').remove(b'@');

/// Makes the body that the provider's envelope calls for, and returns the path if that is not the endpoint's usual one.
pub(super) fn wrap(
    draft: &mut EditedBody,
    headers: &mut HeaderMap,
    api: Api,
    request: &Request,
    to: &Recipient,
) -> Result<Option<String>, Unsupported> {
    match (to.provider.preset.envelope, api) {
        (Envelope::BedrockInvoke, Api::Messages) => {
            move_version(draft, headers, "bedrock-2023-05-31");
            move_betas(draft, headers);
            draft.edits.extend([("model", None), ("stream", None)]);
            let action = if request.is_stream { "invoke-with-response-stream" } else { "invoke" };
            Ok(Some(format!("/model/{}/{action}", path_segment(to.model, IN_BEDROCK_PATH)?)))
        }
        (Envelope::VertexPredict, Api::Messages) => {
            move_version(draft, headers, "vertex-2023-10-16");
            draft.edits.push(("model", None));
            let action = if request.is_stream { "streamRawPredict" } else { "rawPredict" };
            Ok(Some(format!("/models/{}:{action}", path_segment(to.model, IN_VERTEX_PATH)?)))
        }
        (Envelope::VertexOpenAi, _) if !to.model.contains('/') => {
            draft.edits.push(("model", Some(to_json(&format!("google/{}", to.model)))));
            Ok(None)
        }
        _ => Ok(None),
    }
}

/// Callers may choose the model's name, and it must not lead to another path.
fn path_segment(model: &str, escaped: &'static AsciiSet) -> Result<String, Unsupported> {
    if model.chars().all(|c| c == '.') {
        return unsupported("this name for a model");
    }
    Ok(utf8_percent_encode(model, escaped).to_string())
}

/// Each cloud has a name of its own for the `first` version of the API. Later versions have one name everywhere.
fn move_version(draft: &mut EditedBody, headers: &mut HeaderMap, first: &str) {
    let asked = headers.remove("anthropic-version").next();
    let later = asked.as_ref().and_then(|value| value.to_str().ok()).filter(|version| *version != ANTHROPIC_VERSION);
    draft.edits.push(("anthropic_version", Some(to_json(later.unwrap_or(first)))));
}

fn move_betas(draft: &mut EditedBody, headers: &mut HeaderMap) {
    let mut betas: Vec<String> = draft.body.get("anthropic_beta").unwrap_or_default();
    betas.extend(headers::betas(headers).into_iter().map(String::from));
    headers.remove("anthropic-beta");
    if !betas.is_empty() {
        draft.edits.push(("anthropic_beta", Some(to_json(&betas))));
    }
}
