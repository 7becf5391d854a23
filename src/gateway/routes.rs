//! Which message each path stands for.

use std::{rc::Rc, sync::Arc};

use actix::Addr;
use actix_web::{
    HttpRequest, HttpResponse, Resource, Route,
    http::{ConnectionType, Method, StatusCode, header},
    web::{self, Payload, ServiceConfig},
};
use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{
    Demo, admin,
    auth::{Auth, identity},
    body, completions,
    connections::Connections,
    page::{Variant, page},
    respond::{HttpError, JSON, api_of},
};
use crate::{
    Complete, GetCostReport, GetMetrics, GetStatus, Router, StoredResponse,
    api::internal::{FindRoute, GetMemoryBudget, GetReadiness},
    store::MemoryBudget,
    types::{Api, one_line},
    wire::headers::REQUEST_ID,
};

/// What one worker thread serves with.
pub(super) struct Worker {
    pub router: Addr<Router>,
    pub auth: Arc<Auth>,
    pub connections: Arc<Connections>,
    pub max_body: usize,
    pub memory: OnceCell<MemoryBudget>,
    pub demo: Option<Arc<Demo>>,
}

/// One HTTP request, with the worker that serves it.
pub(super) struct Incoming {
    pub worker: Rc<Worker>,
    pub request: HttpRequest,
    payload: Payload,
}

impl Incoming {
    pub fn router(&self) -> &Addr<Router> {
        &self.worker.router
    }

    /// The path's variable part, percent-decoded.
    pub fn parameter<T: serde::de::DeserializeOwned>(&self) -> Result<T, HttpError> {
        self.request.match_info().load().map_err(|_| HttpError::new(400, "invalid_request", "the path cannot be read"))
    }

    pub async fn body(&mut self) -> Result<Bytes, HttpError> {
        let memory = self.worker.memory.get_or_try_init(|| self.worker.router.send(GetMemoryBudget)).await?;
        body::read(&self.request, &mut self.payload, self.worker.max_body, memory).await
    }
}

/// Who may use a route.
#[derive(Clone, Copy)]
enum Access {
    Anybody,
    Caller,
    Admin,
}

/// Makes routes that check the same access.
#[derive(Clone, Copy)]
struct Routes<'a> {
    worker: &'a Rc<Worker>,
    access: Access,
}

pub(super) fn configure(worker: &Rc<Worker>, app: &mut ServiceConfig) {
    let [open, callers, admins] =
        [Access::Anybody, Access::Caller, Access::Admin].map(|access| Routes { worker, access });
    let read = [Method::GET, Method::HEAD];
    for api in Api::ALL {
        app.service(
            callers.post(&format!("/v1{}", api.path()), async move |incoming| completions::answer(api, incoming).await),
        );
    }
    app.service(callers.post("/v1/messages/count_tokens", async |incoming| {
        completions::count_tokens(Complete::from_messages_json, incoming).await
    }));
    app.service(callers.post("/v1/responses/input_tokens", async |incoming| {
        completions::count_tokens(Complete::from_responses_json, incoming).await
    }));
    app.service(callers.post("/v1/responses/compact", completions::compact));
    app.service(
        callers.resource("/v1/responses/{id}", &[Method::GET, Method::DELETE], async |incoming| {
            stored("", incoming).await
        }),
    );
    app.service(callers.post("/v1/responses/{id}/cancel", async |incoming| stored("/cancel", incoming).await));
    app.service(callers.resource("/v1/responses/{id}/input_items", &[Method::GET], async |incoming| {
        stored("/input_items", incoming).await
    }));
    app.service(callers.resource("/v1/models", &read, list_models));
    app.service(callers.resource("/v1/models/{id:.+}", &read, get_model));
    #[cfg(feature = "redis")]
    {
        app.service(callers.post("/v1/jobs", super::jobs::submit));
        app.service(callers.resource("/v1/jobs/{id}", &[Method::GET, Method::DELETE], super::jobs::get_or_cancel));
        app.service(callers.post("/v1/jobs/{id}/cancel", super::jobs::get_or_cancel));
    }
    app.service(open.resource("/status", &read, status));
    app.service(callers.resource("/report", &read, async |incoming| {
        Ok(HttpResponse::Ok().json(incoming.router().send(GetCostReport).await?))
    }));
    app.service(callers.resource("/metrics", &read, metrics));
    if let Some(demo) = worker.demo.clone() {
        let shown = demo.clone();
        app.service(callers.resource("/demo", &read, async move |_| Ok(shown.behaviours())));
        app.service(callers.post("/demo/{provider}/{behaviour}", async move |incoming| demo.set_behaviour(&incoming)));
    }
    app.route("/", open.route(status_page));
    app.route("/healthz", open.route(async |_| Ok(HttpResponse::Ok().body("ok\n"))));
    app.route("/readyz", open.route(readiness));
    app.route("/admin/reload", admins.route(admin::reload).method(Method::POST));
    app.route("/admin/providers/{name:.+}/{action}", admins.route(admin::control_provider).method(Method::POST));
    app.route("/admin/{rest:.*}", admins.route(async |_| Err(admin::not_found())));
    app.default_service(callers.route(async |incoming| Err(not_found(incoming.request.path()))));
}

impl Routes<'_> {
    /// Checks access, runs `handler`, and puts an error in the form that the caller's SDK expects.
    fn route(self, handler: impl AsyncFn(Incoming) -> Result<HttpResponse, HttpError> + Clone + 'static) -> Route {
        let worker = self.worker.clone();
        let access = self.access;
        web::to(move |request: HttpRequest, payload: Payload| {
            let worker = worker.clone();
            let handler = handler.clone();
            async move {
                let allowed = match access {
                    Access::Anybody => Ok(()),
                    Access::Caller => worker.auth.check(request.headers()),
                    Access::Admin => worker.auth.check_admin(request.headers()),
                };
                let result = match allowed {
                    Ok(()) => handler(Incoming { worker: worker.clone(), request: request.clone(), payload }).await,
                    Err(error) => Err(error),
                };
                respond(result, &request, &worker)
            }
        })
    }

    /// A path that takes these methods, and says so to any other.
    fn resource(
        self,
        path: &str,
        methods: &[Method],
        handler: impl AsyncFn(Incoming) -> Result<HttpResponse, HttpError> + Clone + 'static,
    ) -> Resource {
        let allowed = methods.iter().map(Method::as_str).collect::<Vec<_>>().join(" or ");
        let resource = web::resource(path)
            .default_service(self.route(async move |incoming| Err(wrong_method(&incoming.request, &allowed))));
        methods
            .iter()
            .fold(resource, |resource, method| resource.route(self.route(handler.clone()).method(method.clone())))
    }

    fn post(
        self,
        path: &str,
        handler: impl AsyncFn(Incoming) -> Result<HttpResponse, HttpError> + Clone + 'static,
    ) -> Resource {
        self.resource(path, &[Method::POST], handler)
    }
}

fn respond(result: Result<HttpResponse, HttpError>, request: &HttpRequest, worker: &Worker) -> HttpResponse {
    let mut response = result.unwrap_or_else(|error| error.into_response(api_of(request.path())));
    if let Some(id) = request.headers().get(REQUEST_ID) {
        response.headers_mut().insert(REQUEST_ID, id.clone());
    }
    if worker.connections.are_crowded() {
        response.head_mut().set_connection_type(ConnectionType::Close);
    }
    response
}

fn wrong_method(request: &HttpRequest, allowed: &str) -> HttpError {
    // On 426, Codex falls back to HTTP at once.
    if request.headers().get(header::UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket")) {
        return HttpError::new(426, "upgrade_required", "this gateway has no WebSocket endpoint; use HTTP");
    }
    HttpError::new(405, "method_not_allowed", format!("`{}` takes {allowed}", one_line(request.path())))
}

fn not_found(path: &str) -> HttpError {
    let has_one_v1 = path.strip_prefix("/v1").is_some_and(|rest| !rest.is_empty() && !rest.starts_with("/v1"));
    let advice = if has_one_v1 {
        "the gateway has no such endpoint"
    } else {
        "an OpenAI client's base URL ends in `/v1`, and an Anthropic client's does not"
    };
    HttpError::new(404, "not_found", format!("there is nothing at `{}`; {advice}", one_line(path)))
}

async fn readiness(incoming: Incoming) -> Result<HttpResponse, HttpError> {
    let is_ready = incoming.router().send(GetReadiness).await.unwrap_or(false);
    Ok(if is_ready {
        HttpResponse::Ok().body("ok\n")
    } else {
        HttpResponse::ServiceUnavailable().body("shutting down\n")
    })
}

async fn status_page(Incoming { worker, request, .. }: Incoming) -> Result<HttpResponse, HttpError> {
    match worker.auth.check(request.headers()) {
        Ok(()) if worker.demo.is_some() => Ok(page(StatusCode::OK, Variant::Demo)),
        Ok(()) => Ok(page(StatusCode::OK, Variant::Plain)),
        Err(HttpError::Refused { status: 401, .. }) => Ok(page(StatusCode::UNAUTHORIZED, Variant::Plain)),
        Err(error) => Err(error),
    }
}

async fn metrics(incoming: Incoming) -> Result<HttpResponse, HttpError> {
    Ok(HttpResponse::Ok().content_type("text/plain; version=0.0.4").body(incoming.router().send(GetMetrics).await?))
}

/// A provider's words may quote one caller's prompt, so only the admin key shows them.
async fn status(incoming: Incoming) -> Result<HttpResponse, HttpError> {
    let headers = incoming.request.headers();
    let is_admin = incoming.worker.auth.check_admin(headers).is_ok();
    if !is_admin {
        incoming.worker.auth.check(headers)?;
    }
    let status = incoming.router().send(GetStatus).await?;
    Ok(HttpResponse::Ok().json(if is_admin { status } else { status.without_providers_words() }))
}

async fn stored(action: &str, incoming: Incoming) -> Result<HttpResponse, HttpError> {
    let request = &incoming.request;
    let suffix = match request.query_string() {
        "" => action.into(),
        query if query.contains("stream=true") => {
            return Err(HttpError::new(400, "invalid_request", "a stored response cannot be streamed"));
        }
        query => format!("{action}?{query}"),
    };
    let message = StoredResponse::new(incoming.parameter::<String>()?, request.method().clone(), suffix);
    let body = incoming.router().send(message.credential(identity(request.headers()))).await??;
    Ok(HttpResponse::Ok().insert_header(JSON).body(body))
}

async fn list_models(incoming: Incoming) -> Result<HttpResponse, HttpError> {
    let models: Vec<_> = incoming.router().send(GetStatus).await?.routes.iter().map(|id| model(id)).collect();
    Ok(HttpResponse::Ok().json(json!({"object": "list", "data": models, "has_more": false})))
}

async fn get_model(incoming: Incoming) -> Result<HttpResponse, HttpError> {
    let id: String = incoming.parameter()?;
    incoming.router().send(FindRoute(id.clone())).await??;
    Ok(HttpResponse::Ok().json(model(&id)))
}

/// A route as a model that both OpenAI's and Anthropic's clients can read.
fn model(id: &str) -> Value {
    json!({"id": id, "object": "model", "created": 0, "owned_by": "understudy",
        "type": "model", "display_name": id, "created_at": "1970-01-01T00:00:00Z"})
}
