//! An HTTP server that turns requests into messages, for programs in other languages. It decides nothing itself.

mod admin;
mod auth;
mod body;
mod completions;
mod connections;
mod demo;
#[cfg(feature = "redis")]
mod jobs;
mod keep_alive;
mod page;
mod respond;
mod routes;
mod server;
#[cfg(feature = "tower")]
mod service;
mod socket;

use std::{
    fmt, io,
    net::SocketAddr,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use tokio::sync::Notify;

pub(crate) use self::demo::Demo;
#[cfg(feature = "tower")]
pub use self::service::{Service, ServiceBody};
use self::{auth::Auth, connections::Connections, routes::Worker};
use crate::{Config, ConfigError, Understudy, store::lock};

/// Why a gateway did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GatewayError {
    /// A mistake in the settings.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The address cannot be listened on.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
}

/// A running gateway with its actors. `docs/gateway.md` has the routes and headers.
pub struct Gateway {
    address: SocketAddr,
    system: Understudy,
    server: actix_server::ServerHandle,
}

type Launch = Box<dyn FnOnce(usize) -> Understudy + Send>;

/// Hands the actors from whichever thread starts them to all the others.
struct Launcher {
    launch: Mutex<Option<Launch>>,
    system: OnceLock<Understudy>,
    has_launched: Notify,
}

impl Launcher {
    /// Starts the actors on this thread, unless that has been done.
    fn launch(&self) -> Option<&Understudy> {
        let system = lock(&self.launch).take()?(0);
        let system = self.system.get_or_init(|| system);
        self.has_launched.notify_one();
        Some(system)
    }
}

impl Gateway {
    /// Starts the actors and listens on `[server] listen`. It must be called inside an actix `System`.
    pub async fn start(config: Config) -> Result<Self, GatewayError> {
        Self::start_with_demo(config, None).await
    }

    pub(crate) async fn start_with_demo(config: Config, demo: Option<Arc<Demo>>) -> Result<Self, GatewayError> {
        let auth = Arc::new(Auth::new(&config)?);
        let settings = config.server.clone();
        let workers = settings.workers.or(std::thread::available_parallelism().ok().map(Into::into)).unwrap_or(1);
        let idles = config.providers.iter().filter_map(|provider| provider.timeouts.idle);
        let connections = Arc::new(Connections::new(idles.fold(config.timeouts.idle, Duration::max)));
        let launch = Mutex::new(Some(Box::new(Understudy::prepare(config)?) as _));
        let launcher = Arc::new(Launcher { launch, system: OnceLock::new(), has_launched: Notify::new() });

        let for_workers = launcher.clone();
        let seen_by_workers = connections.clone();
        let start_worker = move || {
            let launched_here = for_workers.launch().map(Understudy::router);
            Worker {
                router: launched_here.unwrap_or_else(|| for_workers.system.wait().worker_router()),
                auth: auth.clone(),
                connections: seen_by_workers.clone(),
                max_body: settings.max_body,
                memory: Default::default(),
                demo: demo.clone(),
            }
        };
        let (server, address) = server::bind(settings.listen, workers, connections, start_worker)
            .map_err(|error| GatewayError::Listen(settings.listen, error))?;

        // A lone worker hosts every actor, so that no message crosses a thread. Several share this thread's.
        if workers > 1 {
            launcher.launch();
        }
        let handle = server.handle();
        let running = actix_rt::spawn(server);
        tokio::select! {
            () = launcher.has_launched.notified() => Ok(Self { address, system: launcher.system.wait().clone(), server: handle }),
            Ok(Err(error)) = running => Err(GatewayError::Listen(address, error)),
        }
    }

    /// The address that it listens on, which tells the port if the settings said 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The actors behind it.
    pub fn system(&self) -> &Understudy {
        &self.system
    }

    /// Fails readiness, refuses new requests, gives running ones up to `drain`, and stops.
    pub async fn shutdown(self) {
        self.system.shutdown().await;
        self.server.stop(true).await;
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway").field("address", &self.address).finish_non_exhaustive()
    }
}
