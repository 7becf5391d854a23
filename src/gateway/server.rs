//! The HTTP/1.1 server. It is built from actix-web's parts, since `HttpServer` cannot take a socket of ours.

use std::{io, net::SocketAddr, rc::Rc, sync::Arc, time::Duration};

use actix_http::HttpService;
use actix_server::Server;
use actix_service::{IntoServiceFactory, ServiceFactoryExt, fn_service, map_config};
use actix_web::{App, dev::AppConfig, middleware::NormalizePath};
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream};

use super::{
    connections::Connections,
    routes::{self, Worker},
};

const BACKLOG: u32 = 4096;
/// Longer than the pools of SDKs and load balancers keep a connection, so that we are not the ones to close it.
const KEEP_ALIVE: Duration = Duration::from_secs(120);
/// How long a caller has to take the last response on a connection that we close.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// What a few reads from a provider bring leaves in one write.
const WRITE_BUFFER: usize = 64 << 10;
/// Seconds for finished answers to leave our buffers once the actors have stopped.
const FLUSH_SECONDS: u64 = 5;

/// Listens on `address`, and returns the server with its bound address. Once the server is polled, each of its `workers`
/// threads calls `start_worker`.
pub(super) fn bind(
    address: SocketAddr,
    workers: usize,
    connections: Arc<Connections>,
    start_worker: impl Fn() -> Worker + Clone + Send + 'static,
) -> io::Result<(Server, SocketAddr)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(cfg!(unix))?;
    if cfg!(windows) && address.is_ipv6() {
        SockRef::from(&socket).set_only_v6(false)?;
    }
    socket.bind(address)?;
    let listener = socket.listen(BACKLOG)?.into_std()?;
    let address = listener.local_addr()?;

    let builder = Server::build()
        .workers(workers)
        .max_concurrent_connections((connections.max() / workers).max(1))
        .shutdown_timeout(FLUSH_SECONDS)
        .disable_signals();
    let shutdown = builder.graceful_shutdown_signal();
    let service = move || {
        let worker = Rc::new(start_worker());
        let app = App::new().wrap(NormalizePath::trim()).configure(|app| routes::configure(&worker, app));
        let app = app.into_factory().map_err(|error| error.error_response());
        let shutdown = shutdown.clone();
        let http = HttpService::build()
            .graceful_shutdown_signal(move || {
                let shutdown = shutdown.clone();
                async move { shutdown.notified().await }
            })
            .keep_alive(KEEP_ALIVE)
            .client_disconnect_timeout(DISCONNECT_TIMEOUT)
            .h1_write_buffer_size(WRITE_BUFFER)
            // Otherwise a client's disconnect would not cancel its upstream call.
            .h1_allow_half_closed(false)
            .h1(map_config(app, |()| AppConfig::default()));
        let connections = connections.clone();
        fn_service(move |tcp: TcpStream| std::future::ready(Ok((connections.admit(tcp), None)))).and_then(http)
    };
    Ok((builder.listen("gateway", listener, service)?.run(), address))
}
