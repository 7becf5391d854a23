//! `/v1/jobs`.

use actix::Addr;
use actix_web::{
    HttpRequest, HttpResponse,
    http::{Method, header::HeaderMap},
};
use bytes::Bytes;

use super::{completions::with_options, door::identity, respond::Problem};
use crate::{Error, GetJob, Router, Submit, actors::Order, config::parse_duration};

fn duration(name: &str, text: &str) -> Result<std::time::Duration, Error> {
    let in_seconds = || text.parse().ok().map(std::time::Duration::from_secs);
    parse_duration(text)
        .or_else(in_seconds)
        .ok_or_else(|| Error::invalid(format!("`{name}` must be a duration such as `30s`")))
}

pub(super) async fn submit(router: &Addr<Router>, headers: &HeaderMap, body: Bytes) -> Result<HttpResponse, Problem> {
    let header = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let mut submit = Submit::new(with_options(Order::from_line(body).1?.message(), headers)?);
    submit = header("idempotency-key").into_iter().fold(submit, Submit::idempotency_key);
    if let Some(time) = header("x-understudy-expires-after") {
        submit = submit.expires_after(duration("x-understudy-expires-after", &time)?);
    }
    let id = router.send(submit).await??;
    Ok(HttpResponse::Accepted()
        .insert_header(("location", format!("/v1/jobs/{id}")))
        .json(serde_json::json!({"id": id})))
}

/// A GET reads the job, and any other method cancels it.
pub(super) async fn get(router: &Addr<Router>, request: &HttpRequest, id: &str) -> Result<HttpResponse, Problem> {
    let wait = request
        .query_string()
        .split('&')
        .find_map(|pair| pair.strip_prefix("wait="))
        .map(|wait| duration("wait", wait));
    let get = GetJob::new(id).credential(identity(request.headers())).wait(wait.transpose()?.unwrap_or_default());
    Ok(HttpResponse::Ok().json(router.send(if request.method() == Method::GET { get } else { get.cancel() }).await??))
}
