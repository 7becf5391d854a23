//! A scriptable provider on loopback, for rehearsing outages in tests.
//!
//! ```
//! use understudy::{Complete, Config, Understudy};
//! use understudy::testing::{Behaviour, FakeProvider};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (primary, backup) = (FakeProvider::start("primary")?, FakeProvider::start("backup")?);
//! let system = Understudy::start(Config::new().provider(primary.config()).provider(backup.config()))?;
//!
//! primary.set(Behaviour::error(503, "overloaded"));
//! let reply = system.router().send(Complete::new("chat").user("Hello")).await??;
//! assert_eq!(reply.text(), "Hello from backup");
//! # Ok(()) }
//! ```

mod behaviour;
mod connection;
mod script;
mod simulation;

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex, mpsc},
    thread::{self, JoinHandle},
};

pub use behaviour::Behaviour;
pub(crate) use connection::serve;
pub use script::Received;
pub(crate) use script::Script;
pub use simulation::simulate;
use tokio::{net::TcpSocket, sync::oneshot};

use self::simulation::Listener;
use crate::{ProviderConfig, config::Protocol, store::lock};

/// A provider that does as it is told. It has a thread of its own, so it works under any runtime, and stops when
/// dropped. Until told otherwise it answers "Hello from NAME", in the protocol that the path asks for.
#[derive(Debug)]
pub struct FakeProvider {
    name: String,
    address: SocketAddr,
    script: Arc<Script>,
    server: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
    /// Set inside [`simulate`], in place of a server.
    simulated: Option<Arc<Listener>>,
}

impl FakeProvider {
    /// Listens on a free port of 127.0.0.1, or on no socket inside [`simulate`].
    pub fn start(name: impl Into<String>) -> io::Result<Self> {
        let name = name.into();
        let script = Arc::new(Script::new(&name));
        let simulated = Listener::start(&script);
        let mut fake =
            Self { name, address: (Ipv4Addr::LOCALHOST, 0).into(), script, server: Mutex::new(None), simulated };
        if fake.simulated.is_none() {
            fake.address = fake.listen()?;
        }
        Ok(fake)
    }

    fn listen(&self) -> io::Result<SocketAddr> {
        let address = self.address;
        let script = self.script.clone();
        let (stop, stopped) = oneshot::channel();
        let (listening, bound) = mpsc::channel();
        let thread = thread::Builder::new().name("fake-provider".into()).spawn(move || {
            let served = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .and_then(|runtime| runtime.block_on(accept(address, script, &listening, stopped)));
            let _ = served.map_err(|error| listening.send(Err(error)));
        })?;
        let address = bound.recv().map_err(io::Error::other)??;
        *lock(&self.server) = Some((stop, thread));
        Ok(address)
    }

    /// Its `base_url`.
    pub fn url(&self) -> String {
        match &self.simulated {
            Some(listener) => format!("http://{}/v1", listener.host),
            None => format!("http://{}/v1", self.address),
        }
    }

    /// Settings for it under its name, without a key and taking any model name.
    pub fn config(&self) -> ProviderConfig {
        ProviderConfig::new(&self.name, self.url()).with(|provider| provider.proxy = Some(false))
    }

    /// The same settings, for a provider that has only this protocol.
    pub fn config_for(&self, protocol: Protocol) -> ProviderConfig {
        self.config().with(|provider| provider.protocol = Some(protocol))
    }

    /// Treats everything this way from now on: requests, probes and pings.
    pub fn set(&self, behaviour: Behaviour) {
        self.respond_with(move |_| behaviour.clone());
    }

    /// Treats the next requests this way, one each, before what [`set`](Self::set) says. Probes and pings do not use
    /// them up.
    pub fn script(&self, behaviours: impl IntoIterator<Item = Behaviour>) {
        self.script.queue(behaviours);
    }

    /// Chooses a behaviour for each request, probe and ping from now on.
    pub fn respond_with(&self, choose: impl FnMut(&Received) -> Behaviour + Send + 'static) {
        self.script.respond_with(choose);
    }

    /// The last 10,000 things that it received, probes and pings included.
    pub fn received(&self) -> Vec<Received> {
        self.script.received()
    }

    /// The same, without probes and pings.
    pub fn requests(&self) -> Vec<Received> {
        self.received().into_iter().filter(Received::is_request).collect()
    }

    /// Drops every connection and refuses new ones, as a dead process does.
    pub fn crash(&self) {
        if let Some(listener) = &self.simulated {
            listener.crash();
        }
        if let Some((stop, thread)) = lock(&self.server).take() {
            drop(stop);
            let _ = thread.join();
        }
    }

    /// Listens again on the same port.
    pub fn restart(&self) -> io::Result<()> {
        self.crash();
        match &self.simulated {
            Some(listener) => listener.restart(),
            None => drop(self.listen()?),
        }
        Ok(())
    }
}

impl Drop for FakeProvider {
    fn drop(&mut self) {
        self.crash();
    }
}

async fn accept(
    address: SocketAddr,
    script: Arc<Script>,
    listening: &mpsc::Sender<io::Result<SocketAddr>>,
    mut stopped: oneshot::Receiver<()>,
) -> io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let listener = socket.listen(4096)?;
    let _ = listening.send(listener.local_addr());
    loop {
        tokio::select! {
            _ = &mut stopped => return Ok(()),
            accepted = listener.accept() => if let Ok((connection, _)) = accepted {
                let _ = connection.set_nodelay(true);
                tokio::spawn(serve(connection, script.clone()));
            },
        }
    }
}
