//! `/admin`: the messages that change a running system. They have a key of their own, and are off without one.

use actix_web::HttpResponse;

use super::{respond::HttpError, routes::Incoming};
use crate::{Drain, Enable, ResetBreaker, api::internal::Reload};

pub(super) async fn reload(incoming: Incoming) -> Result<HttpResponse, HttpError> {
    let reloaded = incoming.router().send(Reload).await?;
    reloaded.map_err(|error| HttpError::new(400, "invalid_settings", error.to_string()))?;
    Ok(HttpResponse::NoContent().finish())
}

pub(super) async fn control_provider(incoming: Incoming) -> Result<HttpResponse, HttpError> {
    let (name, action): (String, String) = incoming.parameter()?;
    match &*action {
        "drain" => incoming.router().send(Drain(name)).await??,
        "enable" => incoming.router().send(Enable(name)).await??,
        "reset" => incoming.router().send(ResetBreaker(name)).await??,
        _ => return Err(not_found()),
    }
    Ok(HttpResponse::NoContent().finish())
}

pub(super) fn not_found() -> HttpError {
    HttpError::new(404, "not_found", "POST to /admin/reload, or to /admin/providers/NAME/drain, /enable or /reset")
}
