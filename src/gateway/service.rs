//! The gateway's routes as a `tower` service, for HTTP clients in the same process.
//!
//! The routes are actix-web's and cannot leave their thread. So they run on a Router's, and each request goes there
//! through a channel.

use std::{
    convert::Infallible,
    fmt,
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use actix::Addr;
use actix_service::{IntoServiceFactory, Service as _, ServiceFactory};
use actix_web::{App, HttpResponse, body::MessageBody, dev::AppConfig, middleware::NormalizePath};
use bytes::Bytes;
use futures_util::{FutureExt, Stream, future::BoxFuture};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::sync::{mpsc, oneshot};

use super::{
    auth::Auth,
    body,
    connections::Connections,
    respond::{HttpError, api_of},
    routes::{self, Worker},
};
use crate::{BoxError, Error, Router, Understudy, api::internal::RunOnRouter};

/// The gateway's routes, without a socket and without a key. It is made by [`Understudy::service`].
///
/// It reads only a URL's path and query, so give a client any base URL that ends in `/v1`. `/admin` is off.
#[derive(Clone)]
pub struct Service {
    exchanges: mpsc::UnboundedSender<Exchange>,
    max_body: usize,
}

struct Exchange {
    request: Request<Bytes>,
    reply: oneshot::Sender<Response<ServiceBody>>,
}

impl Understudy {
    /// The gateway's routes as a `tower::Service`, on which an HTTP client in this process can run.
    pub fn service(&self) -> Service {
        let max_body = self.max_body;
        let (exchanges, received) = mpsc::unbounded_channel();
        self.router().do_send(RunOnRouter(Box::new(move |router| serve(router, received, max_body).boxed_local())));
        Service { exchanges, max_body }
    }
}

impl Service {
    /// Answers one request. Every failure is a response, as from the gateway. Dropping the future or the body
    /// cancels the call.
    pub fn send<B>(&self, request: Request<B>) -> BoxFuture<'static, Response<ServiceBody>>
    where
        B: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let service = self.clone();
        let api = api_of(request.uri().path());
        async move { service.exchange(request).await.unwrap_or_else(|error| convert(error.into_response(api)).0) }
            .boxed()
    }

    async fn exchange<B>(&self, request: Request<B>) -> Result<Response<ServiceBody>, HttpError>
    where
        B: http_body::Body<Error: Into<BoxError>>,
    {
        let (head, body) = request.into_parts();
        let body = Limited::new(body, self.max_body).collect().await.map_err(|error| {
            if error.is::<LengthLimitError>() { body::too_large(self.max_body) } else { body::broke_off() }
        })?;
        let (reply, response) = oneshot::channel();
        // If the actors have stopped, the reply's sender is dropped.
        let _ = self.exchanges.send(Exchange { request: Request::from_parts(head, body.to_bytes()), reply });
        Ok(response.await.map_err(|_| Error::shutting_down())?)
    }
}

impl<B> tower_service::Service<Request<B>> for Service
where
    B: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<ServiceBody>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        self.send(request).map(Ok).boxed()
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Service").finish_non_exhaustive()
    }
}

/// Answers requests until the last [`Service`] has been dropped.
async fn serve(router: Addr<Router>, mut exchanges: mpsc::UnboundedReceiver<Exchange>, max_body: usize) {
    let worker = Rc::new(Worker {
        router,
        auth: Arc::new(Auth::in_process()),
        connections: Arc::new(Connections::new(Duration::ZERO)),
        max_body,
        memory: Default::default(),
        demo: None,
    });
    let app = App::new().wrap(NormalizePath::trim()).configure(|app| routes::configure(&worker, app));
    let Ok(app) = app.into_factory().new_service(AppConfig::default()).await else { return };
    while let Some(Exchange { request, mut reply }) = exchanges.recv().await {
        let answering = app.call(for_actix(request));
        actix_rt::spawn(async move {
            let response = tokio::select! {
                response = answering => response.map_or_else(HttpResponse::from_error, HttpResponse::from),
                () = reply.closed() => return,
            };
            let (response, rest) = convert(response);
            let _ = reply.send(response);
            if let Some(rest) = rest {
                rest.pass_on().await;
            }
        });
    }
}

/// actix-web has types of its own, from an older `http`.
fn for_actix(request: Request<Bytes>) -> actix_http::Request {
    let (head, body) = request.into_parts();
    let length = body.len();
    let mut converted = actix_http::Request::with_payload(body.into());
    let own = converted.head_mut();
    own.method = head.method.as_str().parse().unwrap_or_default();
    own.uri = head.uri.path_and_query().and_then(|target| target.as_str().parse().ok()).unwrap_or_default();
    for (name, value) in &head.headers {
        if let (Ok(name), Ok(value)) = (name.as_str().parse(), value.as_bytes().try_into()) {
            own.headers.append(name, value);
        }
    }
    own.headers.insert(actix_http::header::CONTENT_LENGTH, length.into());
    converted
}

/// The response in `http`'s types, and what is still to be passed on if its body is a stream.
fn convert(response: HttpResponse) -> (Response<ServiceBody>, Option<PendingBody>) {
    let (head, body) = response.into_parts();
    let (chunks, receiver) = mpsc::channel(1);
    let mut converted = Response::new(ServiceBody(receiver));
    *converted.status_mut() = head.status().as_u16().try_into().unwrap_or_default();
    for (name, value) in head.headers() {
        if let (Ok(name), Ok(value)) = (name.as_str().parse::<http::HeaderName>(), value.as_bytes().try_into()) {
            converted.headers_mut().append(name, value);
        }
    }
    match body.try_into_bytes() {
        Ok(whole) => {
            let _ = chunks.try_send(whole);
            (converted, None)
        }
        Err(body) => (converted, Some(PendingBody { body, chunks })),
    }
}

struct PendingBody {
    body: actix_web::body::BoxBody,
    chunks: mpsc::Sender<Bytes>,
}

impl PendingBody {
    async fn pass_on(mut self) {
        let passing = async {
            while let Some(Ok(chunk)) = poll_fn(|cx| Pin::new(&mut self.body).poll_next(cx)).await
                && self.chunks.send(chunk).await.is_ok()
            {}
        };
        tokio::select! {
            () = passing => {}
            () = self.chunks.closed() => {}
        }
    }
}

/// The body of a [`Service`]'s response. It is an `http_body::Body`, and a stream of chunks.
#[derive(Debug)]
pub struct ServiceBody(mpsc::Receiver<Bytes>);

impl Stream for ServiceBody {
    type Item = Result<Bytes, Infallible>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_recv(cx).map(|chunk| chunk.map(Ok))
    }
}

impl http_body::Body for ServiceBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.poll_next(cx).map_ok(Frame::data)
    }
}
