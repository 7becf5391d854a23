//! Tests on a paused clock, with pipes in place of sockets.

use std::{
    cell::RefCell,
    io,
    sync::{Arc, Mutex},
};

use tokio::{io::DuplexStream, sync::watch};

use super::{Script, serve};
use crate::{store::lock, upstream::in_memory};

const PIPE_SIZE: usize = 16 << 10;

thread_local!(static LISTENERS: RefCell<Option<Vec<Arc<Listener>>>> = RefCell::default());

/// Runs `test` on a clock that jumps ahead whenever all tasks wait, so that minutes pass in milliseconds.
///
/// Inside it, [`FakeProvider::start`](super::FakeProvider::start) and [`Understudy::start`](crate::Understudy::start)
/// use this thread and no socket, and any other provider refuses connections. Measure times with
/// `tokio::time::Instant`. Call it from a plain `#[test]`, and not from inside a runtime.
///
/// ```
/// use std::time::Duration;
/// use understudy::{Complete, Config, Understudy, testing::{Behaviour, FakeProvider, simulate}};
///
/// simulate(async {
///     let primary = FakeProvider::start("primary")?;
///     let backup = FakeProvider::start("backup")?;
///     let system = Understudy::start(Config::new().provider(primary.config()).provider(backup.config()))?;
///
///     primary.set(Behaviour::hang());
///     let began = tokio::time::Instant::now();
///     let reply = system.complete(Complete::new("chat").user("Hello")).await?;
///     assert_eq!(reply.provider(), "backup");
///     assert!(began.elapsed() < Duration::from_secs(15));
///     Ok::<(), understudy::BoxError>(())
/// })?;
/// # Ok::<(), understudy::BoxError>(())
/// ```
///
/// # Panics
///
/// If it is called inside a runtime, or cannot make one.
pub fn simulate<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build();
    let runtime = runtime.expect("a test can make a runtime");
    LISTENERS.set(Some(Vec::new()));
    in_memory::install(dial);
    let _restore = std::mem::DropGuard::new((), |()| {
        LISTENERS.set(None);
        in_memory::uninstall();
    });
    tokio::task::LocalSet::new().block_on(&runtime, test)
}

/// A fake provider's place in the simulated network.
#[derive(Debug)]
pub(super) struct Listener {
    pub host: String,
    script: Arc<Script>,
    /// `None` while it is crashed. Its connections end when this is dropped.
    running: Mutex<Option<watch::Sender<()>>>,
}

impl Listener {
    /// `None` outside a simulation.
    pub fn start(script: &Arc<Script>) -> Option<Arc<Self>> {
        LISTENERS.with_borrow_mut(|listeners| {
            let listeners = listeners.as_mut()?;
            let host = format!("fake-{}.invalid", listeners.len());
            let listener = Self { host, script: script.clone(), running: Mutex::new(Some(watch::Sender::new(()))) };
            Some(listeners.push_mut(listener.into()).clone())
        })
    }

    pub fn crash(&self) {
        *lock(&self.running) = None;
    }

    pub fn restart(&self) {
        *lock(&self.running) = Some(watch::Sender::new(()));
    }

    fn accept(&self) -> Option<DuplexStream> {
        let mut running = lock(&self.running).as_ref()?.subscribe();
        let (ours, theirs) = tokio::io::duplex(PIPE_SIZE);
        let serving = serve(theirs, self.script.clone());
        tokio::task::spawn_local(async move {
            tokio::select! {
                biased;
                _ = running.changed() => {}
                () = serving => {}
            }
        });
        Some(ours)
    }
}

fn dial(host: &str) -> io::Result<DuplexStream> {
    let accepted =
        LISTENERS.with_borrow(|listeners| listeners.iter().flatten().find(|listener| listener.host == host)?.accept());
    accepted.ok_or(io::ErrorKind::ConnectionRefused.into())
}
