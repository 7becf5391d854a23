//! Starting the actors, inside an actix `System` or on a thread of their own.

use std::{fmt, sync::mpsc, thread};

use actix::Addr;
use actix_rt::{Arbiter, System};

use crate::{
    actors::{Router, Supervisor, SystemHandle, ValidatedConfig},
    config::{Config, ConfigError},
};

/// A running set of actors. They run until [`shutdown`](Self::shutdown), whether or not this handle is kept.
#[derive(Clone)]
pub struct Understudy {
    router: Addr<Router>,
    system: SystemHandle,
}

impl Understudy {
    /// Checks the settings, and starts a Supervisor, a Provider for each provider and a Router.
    ///
    /// Inside an actix `System` they run on the calling thread. Anywhere else, as in a plain tokio program, they
    /// get a thread of their own.
    pub fn start(config: Config) -> Result<Self, ConfigError> {
        let launch = Self::prepare(config)?;
        if is_actix_thread() {
            return Ok(launch());
        }
        let (sender, started) = mpsc::channel();
        let run = move || {
            System::new().block_on(async {
                let understudy = launch();
                let stopped = understudy.system.stopped();
                let _ = sender.send(understudy);
                stopped.await;
                // The reply to a `Shutdown` message is still to be sent from this thread.
                tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            });
        };
        let no_thread =
            |why: &dyn fmt::Display| ConfigError::new("", format!("the actors' thread cannot start: {why}"));
        thread::Builder::new().name("understudy".into()).spawn(run).map_err(|error| no_thread(&error))?;
        started.recv().map_err(|error| no_thread(&error))
    }

    /// Does all of a start that can fail. The result starts the actors on the thread that calls it.
    pub(crate) fn prepare(config: Config) -> Result<impl FnOnce() -> Self + Send + use<>, ConfigError> {
        crate::clock::watch_for_pauses();
        let launch = Supervisor::prepare(config, rand::make_rng())?;
        Ok(move || {
            let (router, system) = launch();
            Self { router, system }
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
        if is_actix_thread() { Router::launch(self.system.clone()) } else { self.router() }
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

/// A thread that once ran a `System` still claims to, so the runtime is asked as well.
fn is_actix_thread() -> bool {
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
