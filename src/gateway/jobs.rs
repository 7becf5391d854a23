//! `/v1/jobs`.

use std::time::Duration;

use actix_web::{HttpResponse, http::Method, web::Query};
use serde::Deserialize;

use super::{auth::identity, completions::with_options, respond::HttpError, routes::Incoming};
use crate::{Error, GetJob, Submit, api::JobRequest, blocking, config::parse_duration};

fn duration(name: &str, text: &str) -> Result<Duration, Error> {
    let in_seconds = || text.parse().ok().map(Duration::from_secs);
    let mistake = || Error::invalid(format!("`{name}` must be a duration such as `30s`"));
    parse_duration(text).or_else(in_seconds).ok_or_else(mistake)
}

pub(super) async fn submit(mut incoming: Incoming) -> Result<HttpResponse, HttpError> {
    let body = incoming.body().await?;
    let (_, job) = blocking::run_sized(body.len(), || JobRequest::from_line(body)).await;
    let headers = incoming.request.headers();
    let header = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let mut submit = Submit::new(with_options(job?.message(), headers)?);
    if let Some(key) = header("idempotency-key") {
        submit = submit.idempotency_key(key);
    }
    if let Some(time) = header("x-understudy-expires-after") {
        submit = submit.expires_after(duration("x-understudy-expires-after", &time)?);
    }
    let id = incoming.router().send(submit).await??;
    Ok(HttpResponse::Accepted()
        .insert_header(("location", format!("/v1/jobs/{id}")))
        .json(serde_json::json!({"id": id})))
}

/// A GET reads the job, and any other method cancels it.
pub(super) async fn get_or_cancel(incoming: Incoming) -> Result<HttpResponse, HttpError> {
    #[derive(Deserialize)]
    struct Parameters {
        wait: Option<String>,
    }
    let request = &incoming.request;
    let mut message = GetJob::new(incoming.parameter::<String>()?).credential(identity(request.headers()));
    let parameters = Query::<Parameters>::from_query(request.query_string());
    if let Some(wait) = &parameters.map_err(|_| Error::invalid("the query cannot be read"))?.wait {
        message = message.wait(duration("wait", wait)?);
    }
    if request.method() != Method::GET {
        message = message.cancel();
    }
    Ok(HttpResponse::Ok().json(incoming.router().send(message).await??))
}
