//! `/admin`: the messages that change a running system. They have a key of their own, and are off without one.

use actix_web::{HttpRequest, HttpResponse};

use super::{respond::Problem, routes::Worker};
use crate::{Drain, Enable, Reconfigure, ResetBreaker};

pub(super) async fn route(worker: &Worker, request: &HttpRequest, path: &str) -> Result<HttpResponse, Problem> {
    worker.door.check_admin(request.headers())?;
    // Names may hold a slash or a space.
    let (target, action) = path.rsplit_once('/').unwrap_or_default();
    let name = target.strip_prefix("/providers/").map(|name| name.replace("%20", " ").replace("%2F", "/"));
    match (request.method().as_str(), name, action) {
        ("POST", Some(name), "drain") => worker.router.send(Drain(name)).await??,
        ("POST", Some(name), "enable") => worker.router.send(Enable(name)).await??,
        ("POST", Some(name), "reset") => worker.router.send(ResetBreaker(name)).await??,
        ("POST", None, "reload") => {
            let config = worker.system.wiring.table().settings.config.read_again();
            let applied = match config {
                Ok(config) => worker.router.send(Reconfigure(config)).await?,
                Err(error) => Err(error),
            };
            applied.map_err(|error| Problem::new(400, "invalid_settings", error.to_string()))?;
        }
        _ => {
            return Err(Problem::new(
                404,
                "not_found",
                "POST to /admin/reload, or to /admin/providers/NAME/drain, /enable or /reset",
            ));
        }
    }
    Ok(HttpResponse::NoContent().finish())
}
