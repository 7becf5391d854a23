//! Starting the actors, inside an actix `System` or on threads of their own, and the plain methods that message them.

use std::{
    fmt, io,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use actix::Addr;
use actix_rt::{Arbiter, System};

use crate::{
    actors::{Router, StopGuard, Supervisor, SystemHandle, ValidatedConfig},
    api::{Complete, CompleteStream, Embed, Embeddings, GetStatus, Reply, ReplyStream},
    config::{Config, ConfigError},
    types::{Error, Status},
};

/// Each thread has connections of its own, so a large machine does not get one for every core unless it asks.
const MAX_DEFAULT_WORKERS: usize = 8;
/// The reply to a `Shutdown` message is still to be sent from a thread whose actors have stopped.
const EXIT_DELAY: Duration = Duration::from_millis(50);

/// A running set of actors. Cloning it is cheap.
///
/// They run until [`shutdown`](Self::shutdown), or until every handle and every Router's address has been dropped and
/// the last request has ended.
#[derive(Clone)]
pub struct Understudy {
    router: Addr<Router>,
    system: SystemHandle,
    guard: Arc<StopGuard>,
    #[cfg(feature = "tower")]
    pub(crate) max_body: usize,
}

impl Understudy {
    /// Checks the settings, and starts a Supervisor, a Provider for each provider and a Router.
    ///
    /// Inside an actix `System` they run on the calling thread. Anywhere else, as in a plain tokio program, they get
    /// `[server] workers` threads of their own: by default one for each core, up to 8.
    pub fn start(config: Config) -> Result<Self, ConfigError> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let workers = config.server.workers.unwrap_or(cores.min(MAX_DEFAULT_WORKERS));
        let launch = Self::prepare(config)?;
        if is_actix_thread() {
            return Ok(launch(0));
        }
        let started = on_new_thread(move || {
            let understudy = launch(workers - 1);
            (understudy.system.clone(), understudy)
        });
        started.map_err(|why| ConfigError::new("", format!("the actors' thread cannot start: {why}")))
    }

    /// Does all of a start that can fail. The result starts the actors on the thread that calls it, and as many further
    /// threads for requests as it is given.
    pub(crate) fn prepare(config: Config) -> Result<impl FnOnce(usize) -> Self + Send + use<>, ConfigError> {
        #[cfg(feature = "tower")]
        let max_body = config.server.max_body;
        let launch = Supervisor::prepare(config, rand::make_rng())?;
        Ok(move |further_threads| {
            let system = launch();
            let start_worker = |_| {
                let system = system.clone();
                on_new_thread(move || (system.clone(), Router::launch(system, None, Vec::new()))).ok()
            };
            let workers = (0..further_threads).filter_map(start_worker).collect();
            let guard = Arc::new(system.stop_guard());
            Self {
                router: Router::launch(system.clone(), Some(guard.clone()), workers),
                system,
                guard,
                #[cfg(feature = "tower")]
                max_body,
            }
        })
    }

    /// The Router to send messages to, from any thread.
    pub fn router(&self) -> Addr<Router> {
        self.router.clone()
    }

    /// Starts one more Router on the calling thread, so that this thread makes its own upstream calls.
    ///
    /// Call it once for each worker: in actix-web's `HttpServer::new` closure, or on an `Arbiter`. Health, limits and
    /// budgets stay shared. On a thread that actix does not run, this is the same as [`router`](Self::router).
    pub fn worker_router(&self) -> Addr<Router> {
        if is_actix_thread() {
            Router::launch(self.system.clone(), Some(self.guard.clone()), Vec::new())
        } else {
            self.router()
        }
    }

    /// Sends a [`Complete`], and waits for the whole answer.
    pub async fn complete(&self, request: Complete) -> Result<Reply, Error> {
        self.router.send(request).await?
    }

    /// Sends a [`CompleteStream`], or a [`Complete`] as one, and waits for the first content.
    pub async fn stream(&self, request: impl Into<CompleteStream>) -> Result<ReplyStream, Error> {
        self.router.send(request.into()).await?
    }

    /// Sends an [`Embed`], and waits for the vectors.
    pub async fn embed(&self, request: Embed) -> Result<Embeddings, Error> {
        self.router.send(request).await?
    }

    /// Sends a [`GetStatus`]. It fails only after a shutdown.
    pub async fn status(&self) -> Result<Status, Error> {
        Ok(self.router.send(GetStatus).await?)
    }

    /// Does what the [`Shutdown`](crate::Shutdown) message does.
    pub async fn shutdown(&self) {
        self.system.shut_down().await;
    }
}

impl Config {
    /// Makes every check that [`Understudy::start`] would make of the settings. It starts, writes and locks nothing.
    pub fn validate(&self) -> Result<(), ConfigError> {
        ValidatedConfig::new(self.clone())?.check_stores()
    }
}

/// Runs `launch` on a new actix thread, which ends when the system that `launch` returns has stopped.
fn on_new_thread<T: Send + 'static>(launch: impl FnOnce() -> (SystemHandle, T) + Send + 'static) -> io::Result<T> {
    let (sender, launched) = mpsc::channel();
    let run = move || {
        System::new().block_on(async {
            let (system, result) = launch();
            let _ = sender.send(result);
            system.stopped().await;
            tokio::time::sleep(EXIT_DELAY).await;
        });
    };
    thread::Builder::new().name("understudy".into()).spawn(run)?;
    launched.recv().map_err(io::Error::other)
}

/// A thread that once ran a `System` still claims to, so the runtime is asked as well.
fn is_actix_thread() -> bool {
    #[cfg(feature = "testing")]
    if crate::upstream::in_memory::is_installed() {
        return true;
    }
    let is_local =
        |runtime: tokio::runtime::Handle| runtime.runtime_flavor() == tokio::runtime::RuntimeFlavor::CurrentThread;
    Arbiter::try_current().is_some_and(|arbiter| arbiter.alive())
        && tokio::runtime::Handle::try_current().is_ok_and(is_local)
}

impl fmt::Debug for Understudy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Understudy").finish_non_exhaustive()
    }
}
