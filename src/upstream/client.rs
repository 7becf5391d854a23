//! One thread's awc client for one provider, with every default that would hurt us turned off.

use std::{
    borrow::Cow,
    cell::{Cell, RefCell},
    rc::Rc,
    sync::{Arc, LazyLock},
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
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::Notify;

use super::{
    Connector,
    authorization::authorize,
    body::Body,
    connector::{ConnectionFreed, is_our_shortage},
    custom,
    socket::Stale,
    upload::{self, NoChunking},
};
use crate::{
    blocking,
    clock::timeout,
    config::{BaseUrl, Envelope, KeySource, ProviderSettings},
    store::MemoryPermit,
    types::{Api, AuthRequest, Delivery, Failure, Protocol, Scope, Verdict, one_line},
    wire::{Head, Idempotency, Redactor, classify_error, headers::ANTHROPIC_VERSION},
};

/// Below the minute after which most load balancers close an idle connection.
const IDLE_TTL: Duration = Duration::from_secs(50);
/// New connections follow a provider's changes of address.
const CONNECTION_TTL: Duration = Duration::from_secs(120);
const PASSTHROUGH_TIMEOUT: Duration = Duration::from_secs(15);
/// A key file that takes longer to read, as on a hung mount, leaves the last key in use.
const KEY_FILE_TIMEOUT: Duration = Duration::from_secs(1);
/// Callers choose their queries and models, so the requests that are kept ready are bounded.
const MAX_PREPARED: usize = 16;
const MAX_REPLY_SIZE: usize = 256 << 20;
const MAX_ERROR_SIZE: usize = 1 << 20;
/// How long an error's body may take after its status.
const ERROR_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Client {
    pub(super) connector: Arc<Connector>,
    pool: RefCell<Option<Pool>>,
    was_used: Cell<bool>,
    /// Tells a request that waits for a new connection that a response has ended. `None` for a health check.
    freed: Option<Rc<Notify>>,
}

/// An awc client, and what has been prepared on it for the current key.
struct Pool {
    client: awc::Client,
    key: Option<SecretString>,
    redactor: Rc<Redactor>,
    prepared: Vec<(Destination, FrozenClientRequest)>,
}

/// Where a request goes.
#[derive(Clone, PartialEq)]
pub(crate) enum Destination {
    /// An endpoint that runs a model, with its path if that is not the usual one, and the caller's query.
    Model { api: Api, path: Option<String>, query: Option<String> },
    /// Any other path below the base URL.
    Path(Method, String),
}

impl Destination {
    /// The method, and the path with its query.
    fn request_line(&self, url: &BaseUrl) -> (Method, String) {
        match self {
            Self::Path(method, path) => (method.clone(), url.target(path)),
            Self::Model { api, path, query } => {
                let query = query.as_ref().map_or_default(|query| url.callers_query(query));
                (Method::POST, url.target(&[path.as_deref().unwrap_or(api.path()), &query].concat()))
            }
        }
    }
}

pub(super) struct Response {
    /// awc names its response differently when another crate turns on its compression. `None` for a
    /// provider in code, whose response is always a bare 200.
    head: Option<<<SendClientRequest as Future>::Output as IntoIterator>::Item>,
    pub body: Body,
    /// Knows the key that the request was sent with.
    pub redactor: Rc<Redactor>,
}

impl Response {
    pub fn head(&self) -> Head<'_> {
        static NO_HEADERS: LazyLock<HeaderMap> = LazyLock::new(HeaderMap::new);
        let (status, headers) =
            self.head.as_ref().map_or((200, &*NO_HEADERS), |head| (head.status().as_u16(), head.headers()));
        Head { status, headers, now: SystemTime::now() }
    }

    /// The whole body. An error's status says enough without it.
    pub async fn whole(&mut self, memory: &mut MemoryPermit) -> Result<Bytes, Failure> {
        if self.head.as_ref().is_none_or(|head| head.status().is_success()) {
            return self.body.whole(MAX_REPLY_SIZE, memory).await;
        }
        let reading = Box::pin(timeout(ERROR_TIMEOUT, self.body.whole(MAX_ERROR_SIZE, memory)));
        Ok(reading.await.and_then(Result::ok).unwrap_or_default())
    }
}

impl Client {
    pub fn new(connector: Arc<Connector>) -> Self {
        Self { freed: Some(Rc::default()), ..Self::for_health_check(connector) }
    }

    /// A client whose connections do not queue behind those of requests.
    pub fn for_health_check(connector: Arc<Connector>) -> Self {
        Self { connector, pool: RefCell::new(None), was_used: Cell::new(false), freed: None }
    }

    /// Closes the idle connections if nothing was sent since the last sweep. awc never does.
    pub fn sweep(&self) {
        if !self.was_used.take() {
            self.close_idle();
        }
    }

    pub fn close_idle(&self) {
        self.pool.take();
    }

    /// Sends a request that runs no model, such as a ping or a look-up. It is free, quick and safe to repeat.
    pub async fn pass_through(
        &self,
        to: Destination,
        headers: &HeaderMap,
        body: &[Bytes],
        memory: MemoryPermit,
    ) -> Result<Bytes, Failure> {
        self.pass_through_within(PASSTHROUGH_TIMEOUT, to, headers, body, memory).await
    }

    /// The same with another time limit.
    pub async fn pass_through_within(
        &self,
        limit: Duration,
        to: Destination,
        headers: &HeaderMap,
        body: &[Bytes],
        mut memory: MemoryPermit,
    ) -> Result<Bytes, Failure> {
        let running = async {
            let mut response = self.send(&to, headers, body, Idempotency::Repeatable).await?;
            let body = response.whole(&mut memory).await?;
            let head = response.head();
            if head.is_ok() {
                Ok(response.redactor.answer(body))
            } else {
                Err(classify_error(&head, body, &response.redactor))
            }
        };
        timeout(limit, running).await.unwrap_or_else(|| Err(Failure::timeout("it did not answer in time")))
    }

    /// Sends a request and waits for the head of its response, for as long as that takes.
    pub(super) async fn send(
        &self,
        to: &Destination,
        headers: &HeaderMap,
        body: &[Bytes],
        idempotency: Idempotency,
    ) -> Result<Response, Failure> {
        if let Some(custom) = &self.connector.provider.custom {
            let body = match to {
                Destination::Model { .. } => Box::pin(custom::call(&**custom, body)).await?,
                Destination::Path(..) => Body::of("{}".into()),
            };
            return Ok(Response { head: None, body, redactor: Rc::default() });
        }
        if let Some(key) = self.connector.provider.key().filter(|key| key.take_refresh()).cloned() {
            let _ = Box::pin(timeout(KEY_FILE_TIMEOUT, blocking::run(move || key.refresh()))).await;
        }
        let mut headers = Cow::Borrowed(headers);
        let hook_redactor = match self.connector.authorizer {
            Some(_) => Box::pin(self.authorize(to, body, headers.to_mut())).await?,
            None => None,
        };
        let mut may_resend = idempotency == Idempotency::Repeatable;
        loop {
            let (request, redactor) = self.prepared(to)?;
            let result = if request.get_method() == Method::POST {
                upload::send(&request, &headers, body).await
            } else {
                request.extra_headers(HeaderMap::clone(&headers)).send().await
            };
            match result {
                Ok(mut head) => {
                    let body = Body::new(head.take_payload(), head.headers(), self.freed.clone());
                    return Ok(Response { body, head: Some(head), redactor: hook_redactor.unwrap_or(redactor) });
                }
                Err(error) if has_cause::<ConnectionFreed>(&error) => {}
                // Its neighbours in the pool are as old, so the second try gets a new connection.
                Err(error) if has_cause::<Stale>(&error) && std::mem::take(&mut may_resend) => self.close_idle(),
                Err(error) => return Err(failure(&error)),
            }
        }
    }

    /// Adds the headers of the provider's hook, if it has one, and returns the redactor for their secrets.
    async fn authorize(
        &self,
        to: &Destination,
        body: &[Bytes],
        headers: &mut HeaderMap,
    ) -> Result<Option<Rc<Redactor>>, Failure> {
        let Connector { provider, authorizer: Some(hook), .. } = &*self.connector else { return Ok(None) };
        let (method, target) = to.request_line(&provider.url);
        let scheme = if provider.url.is_https { "https" } else { "http" };
        let url = format!("{scheme}://{}{target}", provider.url.authority);
        let request = AuthRequest { method: method.to_string(), url, body: body.into() };
        Ok(Some(authorize(&**hook, provider, request, headers).await?.into()))
    }

    fn prepared(&self, to: &Destination) -> Result<(FrozenClientRequest, Rc<Redactor>), Failure> {
        let provider = &self.connector.provider;
        let mut pool = self.pool.borrow_mut();
        let pool = pool.get_or_insert_with(|| Pool {
            client: connect(self.connector.clone(), self.freed.clone()),
            key: None,
            redactor: Rc::default(),
            prepared: Vec::new(),
        });
        self.was_used.set(true);
        if let Some(source) =
            provider.key().filter(|source| pool.key.is_none() || !matches!(source, KeySource::Fixed(_)))
        {
            let unusable = |why| {
                Failure::new(Verdict::Unusable, Delivery::Unsent, format!("the key {why}")).within(Scope::Account)
            };
            let key = source.current().map_err(unusable)?;
            if pool.key.as_ref().is_none_or(|old| old.expose_secret() != key.expose_secret()) {
                pool.redactor = Redactor::new([key.expose_secret()]).into();
                pool.key = Some(key);
                pool.prepared = Vec::new();
            }
        }
        if let Some((_, known)) = pool.prepared.iter().find(|(known, _)| known == to) {
            return Ok((known.clone(), pool.redactor.clone()));
        }
        let request = pool.request(provider, to)?;
        if let Destination::Model { .. } = to {
            pool.prepared.truncate(MAX_PREPARED - 1);
            pool.prepared.push((to.clone(), request.clone()));
        }
        Ok((request, pool.redactor.clone()))
    }
}

impl Pool {
    fn request(&self, provider: &ProviderSettings, to: &Destination) -> Result<FrozenClientRequest, Failure> {
        let url = &provider.url;
        let (method, target) = to.request_line(url);
        let mut request = self
            .client
            .request(method, format!("http://{}{target}", url.authority))
            .no_decompress()
            .insert_header((header::HOST, &*url.authority))
            .insert_header((header::USER_AGENT, concat!("understudy/", env!("CARGO_PKG_VERSION"))))
            .insert_header((header::CONTENT_TYPE, "application/json"))
            .insert_header((header::ACCEPT_ENCODING, "identity"));
        let speaks_messages = provider.protocol == Protocol::Anthropic;
        let key_header = if speaks_messages { provider.preset.messages_key_header } else { provider.preset.key_header };
        if speaks_messages && provider.preset.envelope == Envelope::Plain {
            request = request.insert_header(("anthropic-version", ANTHROPIC_VERSION));
        }
        request = match (self.key.as_ref().map(ExposeSecret::expose_secret), key_header) {
            // A JSON Web Token, such as Entra's, is a bearer token everywhere.
            (Some(key), _) if key.starts_with("eyJ") => request.bearer_auth(key),
            // An unknown server of Messages may read either header. vLLM reads only the second.
            (Some(key), Some(name)) if provider.preset.name.is_empty() => {
                request.insert_header((name, key)).bearer_auth(key)
            }
            (Some(key), Some(name)) => request.insert_header((name, key)),
            (Some(key), _) => request.bearer_auth(key),
            (None, _) => request,
        };
        let request = provider.headers.iter().cloned().fold(request, awc::ClientRequest::insert_header).freeze();
        request.map_err(|error| unsent(&error.to_string(), Scope::Account))
    }
}

fn connect(connector: Arc<Connector>, freed: Option<Rc<Notify>>) -> awc::Client {
    let dial = actix_service::fn_service(move |target: ConnectInfo<Uri>| {
        let connector = connector.clone();
        let freed = freed.clone();
        async move {
            let socket = Box::pin(connector.dial(freed.as_deref())).await.map_err(DialError::Io)?;
            Ok(Connection::new(target.request().clone(), socket))
        }
    });
    // A limit on connections would queue calls until they time out, and so blame a healthy provider. The dial has its
    // own timeout.
    let connector = awc::Connector::new().connector(dial).limit(0).timeout(Duration::from_hours(24));
    let connector = connector.conn_keep_alive(IDLE_TTL).conn_lifetime(CONNECTION_TTL);
    // A redirect would carry the key to another host. Timeouts are the call's own.
    awc::Client::builder().connector(connector).disable_redirects().disable_timeout().wrap(NoChunking).finish()
}

fn has_cause<E: std::error::Error + 'static>(error: &SendRequestError) -> bool {
    use SendRequestError::{Connect, Response, Send};
    matches!(error, Connect(ConnectError::Io(io)) | Send(io) | Response(ParseError::Io(io))
        if io.get_ref().is_some_and(|cause| cause.is::<E>()))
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

        SendRequestError::Connect(error) => unsent(&error.to_string(), Scope::Account),
        SendRequestError::Send(error) | SendRequestError::Response(ParseError::Io(error)) => {
            Failure::fault(format!("the connection broke: {}", one_line(&error.to_string())))
        }
        _ => Failure::fault("the reply was not valid HTTP"),
    }
}
