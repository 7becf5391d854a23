//! Which message each path stands for.

use std::{rc::Rc, sync::Arc};

use actix::Addr;
use actix_web::{
    HttpRequest, HttpResponse,
    http::{ConnectionType, StatusCode, header},
    web::Payload,
};
use serde_json::{Value, json};

use super::{
    Stage, admin, body, completions,
    connections::Connections,
    door::{Door, identity},
    page::page,
    respond::{JSON, Problem, REQUEST_ID},
};
use crate::{
    Complete, GetCostReport, GetMetrics, GetStatus, Router, StoredResponse, Understudy,
    types::{Api, one_line},
};

/// What one worker thread serves with.
pub(super) struct Worker {
    pub router: Addr<Router>,
    pub system: Understudy,
    pub door: Arc<Door>,
    pub connections: Arc<Connections>,
    pub max_body: usize,
    pub stage: Option<Stage>,
}

pub(super) async fn dispatch(worker: Rc<Worker>, request: HttpRequest, payload: Payload) -> HttpResponse {
    let mut response = route(&worker, &request, payload).await.unwrap_or_else(|problem| {
        problem.into_response(if request.path().starts_with("/v1/messages") { Api::Messages } else { Api::Chat })
    });
    if let Some(id) = request.headers().get(REQUEST_ID) {
        response.headers_mut().insert(REQUEST_ID, id.clone());
    }
    if worker.connections.are_crowded() {
        response.head_mut().set_connection_type(ConnectionType::Close);
    }
    response
}

async fn route(worker: &Worker, request: &HttpRequest, payload: Payload) -> Result<HttpResponse, Problem> {
    let (path, shared) = (request.path().trim_end_matches('/'), &worker.system.wiring.shared);
    match path {
        "/readyz" if shared.is_stopping() => return Ok(HttpResponse::ServiceUnavailable().body("shutting down\n")),
        "/healthz" | "/readyz" => return Ok(HttpResponse::Ok().body("ok\n")),
        "" => match worker.door.check(request.headers()) {
            Ok(()) => return Ok(page(StatusCode::OK, worker.stage.is_some())),
            Err(Problem::Refused { status: 401, .. }) => return Ok(page(StatusCode::UNAUTHORIZED, false)),
            Err(problem) => return Err(problem),
        },
        _ if path.starts_with("/admin/") => {
            return Box::pin(admin::route(worker, request, &path["/admin".len()..])).await;
        }
        _ => worker.door.check(request.headers())?,
    }
    let allow = |methods: &[&str]| match methods.contains(&request.method().as_str()) {
        true => Ok(()),
        false => {
            Err(Problem::new(405, "method_not_allowed", format!("`{}` takes {}", one_line(path), methods.join(" or "))))
        }
    };
    let (router, below_v1) = (&worker.router, path.strip_prefix("/v1").unwrap_or_default());
    let api = Api::at(below_v1);
    if api.is_some()
        && request.headers().get(header::UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
    {
        return Err(Problem::new(426, "upgrade_required", "this gateway has no WebSocket endpoint; use HTTP"));
    }
    if api.is_some() || matches!(below_v1, "/messages/count_tokens" | "/responses/input_tokens" | "/responses/compact")
    {
        allow(&["POST"])?;
        let body = body::read(request, payload, worker.max_body, &shared.buffers).await?;
        let count = |message| Box::pin(completions::count_tokens(router, message, request.headers()));
        return match (api, below_v1) {
            (Some(api), _) => completions::answer(router, api, request, body).await,
            (None, "/responses/compact") => Box::pin(completions::compact(router, request, body)).await,
            (None, "/responses/input_tokens") => count(Complete::from_responses_json(body)).await,
            (None, _) => count(Complete::from_messages_json(body)).await,
        };
    }
    if let Some(id) = below_v1.strip_prefix("/models/") {
        allow(&["GET", "HEAD"])?;
        let id = id.replace("%2F", "/");
        worker.system.wiring.table().route(&id)?;
        return Ok(HttpResponse::Ok().json(model(&id)));
    }
    match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["v1", "responses", id] => allow(&["GET", "DELETE"]).map(|()| stored(router, request, id, ""))?.await,
        ["v1", "responses", id, "cancel"] => allow(&["POST"]).map(|()| stored(router, request, id, "/cancel"))?.await,
        ["v1", "responses", id, "input_items"] => {
            allow(&["GET"]).map(|()| stored(router, request, id, "/input_items"))?.await
        }
        #[cfg(feature = "redis")]
        ["v1", "jobs"] => {
            allow(&["POST"])?;
            let body = body::read(request, payload, worker.max_body, &shared.buffers).await?;
            Box::pin(super::jobs::submit(router, request.headers(), body)).await
        }
        #[cfg(feature = "redis")]
        ["v1", "jobs", id] => allow(&["GET", "DELETE"]).map(|()| super::jobs::get(router, request, id))?.await,
        #[cfg(feature = "redis")]
        ["v1", "jobs", id, "cancel"] => allow(&["POST"]).map(|()| super::jobs::get(router, request, id))?.await,
        ["demo", provider, act]
            if allow(&["POST"]).is_ok() && worker.stage.as_ref().is_some_and(|stage| stage(provider, act)) =>
        {
            Ok(HttpResponse::NoContent().finish())
        }
        ["v1", "models"] | ["status" | "report" | "metrics"] => {
            allow(&["GET", "HEAD"])?;
            Ok(match path {
                "/metrics" => {
                    HttpResponse::Ok().content_type("text/plain; version=0.0.4").body(router.send(GetMetrics).await?)
                }
                "/report" => HttpResponse::Ok().json(router.send(GetCostReport).await?),
                "/status" => HttpResponse::Ok().json(router.send(GetStatus).await?),
                _ => HttpResponse::Ok().json(models(&router.send(GetStatus).await?.routes)),
            })
        }
        _ => {
            let hint = match below_v1.is_empty() || below_v1.starts_with("/v1") {
                true => "an OpenAI client's base URL ends in `/v1`, and an Anthropic client's does not",
                false => "the gateway has no such endpoint",
            };
            Err(Problem::new(404, "not_found", format!("there is nothing at `{}`; {hint}", one_line(path))))
        }
    }
}

async fn stored(router: &Addr<Router>, request: &HttpRequest, id: &str, action: &str) -> Result<HttpResponse, Problem> {
    let suffix = match request.query_string() {
        "" => action.into(),
        query if query.contains("stream=true") => {
            return Err(Problem::new(400, "invalid_request", "a stored response cannot be streamed"));
        }
        query => format!("{action}?{query}"),
    };
    let body = router
        .send(StoredResponse::new(id, request.method().clone(), suffix).credential(identity(request.headers())))
        .await??;
    Ok(HttpResponse::Ok().insert_header(JSON).body(body))
}

/// A route as a model that both OpenAI's and Anthropic's clients can read.
fn model(id: &str) -> Value {
    json!({"id": id, "object": "model", "created": 0, "owned_by": "understudy",
        "type": "model", "display_name": id, "created_at": "1970-01-01T00:00:00Z"})
}

fn models(routes: &[Arc<str>]) -> Value {
    json!({"object": "list", "data": routes.iter().map(|id| model(id)).collect::<Vec<_>>(), "has_more": false})
}
