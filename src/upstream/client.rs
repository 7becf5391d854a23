//! One thread's awc client for one provider, with every default that would hurt us turned off.

use std::{
    cell::{Cell, RefCell},
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use actix_http::{HttpMessage, error::ParseError, header::HeaderMap};
use actix_tls::connect::{ConnectError as DialError, ConnectInfo, Connection};
use awc::{
    FrozenClientRequest, SendClientRequest,
    error::{ConnectError, SendRequestError},
    http::{Method, Uri, header},
};
use bytes::Bytes;
use secrecy::ExposeSecret;

use super::{
    Remote,
    body::{Body, Upload},
    socket::Stale,
};
use crate::{
    types::{Delivery, Failure, Scope, Verdict, one_line},
    wire::{Head, Redactor},
};

/// Below the minute after which most load balancers close an idle connection.
const IDLE_LIFE: Duration = Duration::from_secs(50);
/// New connections follow a provider's changes of address.
const WHOLE_LIFE: Duration = Duration::from_secs(120);
const PING_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct Client {
    pub(super) remote: Arc<Remote>,
    pub(super) redactor: Redactor,
    pool: RefCell<Option<Pool>>,
    was_used: Cell<bool>,
}

/// An awc client, and the requests that have been prepared on it.
struct Pool {
    client: awc::Client,
    prepared: Vec<(&'static str, FrozenClientRequest)>,
}

pub(super) struct Response {
    /// awc names its response differently when another crate turns on its compression.
    head: <<SendClientRequest as Future>::Output as IntoIterator>::Item,
    pub body: Body,
}

impl Response {
    pub fn head(&self) -> Head<'_> {
        Head { status: self.head.status().as_u16(), headers: self.head.headers(), now: SystemTime::now() }
    }
}

impl Client {
    pub fn new(remote: Arc<Remote>) -> Self {
        let redactor = remote.endpoint.key.as_ref().map(|key| Redactor::new(key.expose_secret())).unwrap_or_default();
        Self { remote, redactor, pool: RefCell::new(None), was_used: Cell::new(false) }
    }

    /// Closes the idle connections if nothing was sent since the last sweep. awc never does.
    pub fn sweep(&self) {
        if !self.was_used.take() {
            self.pool.take();
        }
    }

    /// Asks for the list of models, which is free. An error has the status, if one came.
    pub async fn ping(&self) -> Result<(), Option<u16>> {
        let no_headers = HeaderMap::new();
        let sent = tokio::time::timeout(PING_TIMEOUT, self.send(Method::GET, "/models", &no_headers, &[], true)).await;
        match sent {
            Ok(Ok(response)) if response.head().is_ok() => Ok(()),
            Ok(Ok(response)) => Err(Some(response.head().status)),
            _ => Err(None),
        }
    }

    /// Sends a request and waits for the head of its response, for as long as that takes.
    pub(super) async fn send(
        &self,
        method: Method,
        path: &'static str,
        headers: &HeaderMap,
        body: &[Bytes],
        mut may_resend: bool,
    ) -> Result<Response, Failure> {
        loop {
            let request = self.prepared(&method, path)?;
            let sending = match (body.is_empty(), headers.is_empty()) {
                (true, _) => request.extra_headers(headers.clone()).send(),
                (false, true) => request.send_body(Upload::new(body)),
                (false, false) => request.extra_headers(headers.clone()).send_body(Upload::new(body)),
            };
            match sending.await {
                Ok(mut head) => return Ok(Response { body: Body::new(head.take_payload(), head.headers()), head }),
                // Its neighbours in the pool are as old, so the second try gets a new connection.
                Err(error) if is_stale(&error) && std::mem::take(&mut may_resend) => drop(self.pool.take()),
                Err(error) => return Err(failure(&error)),
            }
        }
    }

    fn prepared(&self, method: &Method, path: &'static str) -> Result<FrozenClientRequest, Failure> {
        self.was_used.set(true);
        let mut pool = self.pool.borrow_mut();
        let pool = pool.get_or_insert_with(|| Pool { client: connect(self.remote.clone()), prepared: Vec::new() });
        if let Some((_, request)) = pool.prepared.iter().find(|(known, _)| *known == path) {
            return Ok(request.clone());
        }
        let endpoint = &self.remote.endpoint;
        let query = endpoint.url.query.as_ref().map(|query| format!("?{query}")).unwrap_or_default();
        let mut request = (pool.client)
            .request(method.clone(), format!("http://{}{}{path}{query}", endpoint.url.authority, endpoint.url.path))
            .no_decompress()
            .insert_header((header::HOST, &*endpoint.url.authority))
            .insert_header((header::USER_AGENT, concat!("understudy/", env!("CARGO_PKG_VERSION"))))
            .insert_header((header::CONTENT_TYPE, "application/json"))
            .insert_header((header::ACCEPT_ENCODING, "identity"));
        if let Some(key) = &endpoint.key {
            request = request.bearer_auth(key.expose_secret());
        }
        let request = endpoint.headers.iter().cloned().fold(request, awc::ClientRequest::insert_header).freeze();
        let request = request.map_err(|error| unsent(&error.to_string(), Scope::Account))?;
        pool.prepared.push((path, request.clone()));
        Ok(request)
    }
}

fn connect(remote: Arc<Remote>) -> awc::Client {
    let timeout = remote.endpoint.timeouts.connect;
    let dial = actix_service::fn_service(move |target: ConnectInfo<Uri>| {
        let remote = remote.clone();
        async move { Ok(Connection::new(target.request().clone(), Box::pin(remote.dial()).await.map_err(DialError::Io)?)) }
    });
    // A limit on connections would queue calls until they time out, and so blame a healthy provider.
    let connector = awc::Connector::new().connector(dial).limit(0).timeout(timeout);
    let connector = connector.conn_keep_alive(IDLE_LIFE).conn_lifetime(WHOLE_LIFE);
    // A redirect would carry the key to another host. Timeouts are the call's own.
    awc::Client::builder().connector(connector).disable_redirects().disable_timeout().no_default_headers().finish()
}

fn is_stale(error: &SendRequestError) -> bool {
    matches!(error, SendRequestError::Send(io) | SendRequestError::Response(ParseError::Io(io))
        if io.get_ref().is_some_and(|cause| cause.is::<Stale>()))
}

fn unsent(why: &str, scope: Scope) -> Failure {
    Failure::new(Verdict::Fault, Delivery::Unsent, format!("could not connect: {}", one_line(why))).within(scope)
}

fn failure(error: &SendRequestError) -> Failure {
    match error {
        SendRequestError::Connect(ConnectError::Io(error)) if is_our_shortage(error) => {
            unsent(&error.to_string(), Scope::Ours)
        }
        SendRequestError::Connect(ConnectError::Disconnected) => Failure::fault("the connection closed before a reply"),
        SendRequestError::Connect(ConnectError::Timeout) => unsent("timed out", Scope::Account),
        SendRequestError::Connect(error) => unsent(&error.to_string(), Scope::Account),
        SendRequestError::Send(error) | SendRequestError::Response(ParseError::Io(error)) => {
            Failure::fault(format!("the connection broke: {}", one_line(&error.to_string())))
        }
        _ => Failure::fault("the reply was not valid HTTP"),
    }
}

/// We are out of descriptors or memory, which is no fault of the provider's.
fn is_our_shortage(error: &io::Error) -> bool {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    error.kind() == io::ErrorKind::OutOfMemory || (cfg!(unix) && matches!(error.raw_os_error(), Some(ENFILE | EMFILE)))
}
