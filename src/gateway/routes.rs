//! Which message each path stands for.

use std::{rc::Rc, sync::Arc};

use actix::Addr;
use actix_web::{HttpRequest, HttpResponse, web::Payload};
use serde_json::json;

use super::{body, completions, door::Door, respond::Problem};
use crate::{GetCostReport, GetStatus, Router, Understudy, types::one_line};

/// What one worker thread serves with.
pub(super) struct Worker {
    pub router: Addr<Router>,
    pub system: Understudy,
    pub door: Arc<Door>,
    pub max_body: usize,
}

pub(super) async fn dispatch(worker: Rc<Worker>, request: HttpRequest, payload: Payload) -> HttpResponse {
    route(&worker, &request, payload).await.unwrap_or_else(Problem::into_response)
}

async fn route(worker: &Worker, request: &HttpRequest, payload: Payload) -> Result<HttpResponse, Problem> {
    let (path, shared) = (request.path().trim_end_matches('/'), &worker.system.wiring.shared);
    match path {
        "/readyz" if shared.is_stopping() => return Ok(HttpResponse::ServiceUnavailable().body("shutting down\n")),
        "/healthz" | "/readyz" => return Ok(HttpResponse::Ok().body("ok\n")),
        _ => worker.door.check(request.headers())?,
    }
    let wrong_method = |right| Err(Problem::new(405, "method_not_allowed", format!("`{path}` takes {right}")));
    match (request.method().as_str(), path) {
        ("POST", "/v1/chat/completions") => {
            let body = body::read(request, payload, worker.max_body, &shared.buffers).await?;
            completions::answer(&worker.router, request.headers(), body).await
        }
        ("GET" | "HEAD", "/v1/models") => {
            let routes = worker.router.send(GetStatus).await?.routes;
            let models =
                routes.iter().map(|id| json!({"id": id, "object": "model", "created": 0, "owned_by": "understudy"}));
            Ok(HttpResponse::Ok().json(json!({"object": "list", "data": models.collect::<Vec<_>>()})))
        }
        ("GET" | "HEAD", "/status") => Ok(HttpResponse::Ok().json(worker.router.send(GetStatus).await?)),
        ("GET" | "HEAD", "/report") => Ok(HttpResponse::Ok().json(worker.router.send(GetCostReport).await?)),
        (_, "/v1/chat/completions") => wrong_method("POST"),
        (_, "/v1/models" | "/status" | "/report") => wrong_method("GET"),
        _ => {
            let message =
                format!("there is nothing at `{}`; an OpenAI client's base URL ends in `/v1`", one_line(path));
            Err(Problem::new(404, "not_found", message))
        }
    }
}
