//! The addresses of one host. Known ones are used at once and refreshed in the background, so that a resolver which
//! is slow or down costs nothing.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tokio::{net::TcpSocket, sync::watch};

const LOOKUP_TTL: Duration = Duration::from_secs(30);

pub(super) struct Resolver {
    host: String,
    port: u16,
    state: Arc<watch::Sender<State>>,
}

#[derive(Default)]
struct State {
    /// From the last lookup that found any, the best first.
    addresses: Vec<SocketAddr>,
    last_error: Option<String>,
    looked_up_at: Option<Instant>,
    is_looking_up: bool,
}

impl State {
    fn is_fresh(&self) -> bool {
        !self.addresses.is_empty() && self.looked_up_at.is_some_and(|at| at.elapsed() < LOOKUP_TTL)
    }

    fn on_lookup(&mut self, found: io::Result<Vec<SocketAddr>>) {
        self.is_looking_up = false;
        self.looked_up_at = Some(Instant::now());
        match found {
            Ok(mut addresses) => {
                addresses.sort_by_key(|address| self.addresses.first() != Some(address));
                self.addresses = addresses;
            }
            Err(error) => self.last_error = Some(error.to_string()),
        }
    }
}

impl Resolver {
    pub fn new(host: &str, port: u16) -> Self {
        Self { host: host.into(), port, state: Arc::default() }
    }

    /// Waits only while no address has ever been found.
    pub async fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        if let Ok(address) = self.host.parse() {
            return Ok(vec![SocketAddr::new(address, self.port)]);
        }
        self.refresh();
        let mut changes = self.state.subscribe();
        let state = changes.wait_for(|state| !state.addresses.is_empty() || !state.is_looking_up).await;
        let state = state.map_err(io::Error::other)?;
        if state.addresses.is_empty() {
            // A resolver that cannot open its own files only says that it knows no such name.
            TcpSocket::new_v4()?;
            return Err(io::Error::other(state.last_error.as_deref().unwrap_or("the name has no address")));
        }
        Ok(state.addresses.clone())
    }

    /// Puts first an address that has just worked.
    pub fn prefer(&self, working: SocketAddr) {
        self.state.send_modify(|state| state.addresses.sort_by_key(|address| *address != working));
    }

    /// Starts a lookup if one is due. It has a thread of its own, so that it outlasts the request that started it.
    fn refresh(&self) {
        let is_due = self.state.send_if_modified(|state| {
            let is_due = !state.is_looking_up && !state.is_fresh();
            state.is_looking_up |= is_due;
            is_due
        });
        if !is_due {
            return;
        }
        let name = (self.host.clone(), self.port);
        let state = self.state.clone();
        let look_up = move || {
            let found = name.to_socket_addrs().map(Vec::from_iter);
            state.send_modify(|state| state.on_lookup(found));
        };
        if let Err(error) = thread::Builder::new().name("understudy-dns".into()).spawn(look_up) {
            self.state.send_modify(|state| state.on_lookup(Err(error)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn known_addresses_are_used_during_a_lookup_and_after_one_that_fails() {
        let known = vec![SocketAddr::from(([127, 0, 0, 1], 1)), SocketAddr::from(([127, 0, 0, 2], 1))];
        let resolver = Resolver::new("localhost", 1);
        resolver.state.send_replace(State { addresses: known.clone(), is_looking_up: true, ..State::default() });
        assert_eq!(resolver.addresses().await.unwrap(), known);

        resolver.state.send_modify(|state| state.on_lookup(Err(io::Error::other("no resolver"))));
        resolver.prefer(known[1]);
        assert_eq!(resolver.addresses().await.unwrap(), [known[1], known[0]]);
    }
}
