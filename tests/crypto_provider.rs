//! rustls's process-wide provider is the application's to choose. This test needs a process of its own.

use std::net::TcpListener;

use understudy::{Config, Understudy};

#[test]
fn tls_to_a_provider_and_to_redis_installs_no_process_wide_provider() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let settings = format!(
        "[[provider]]\nname = 'a'\nbase_url = 'https://localhost:{port}'\n[redis]\nurl = 'rediss://127.0.0.1:{port}'"
    );
    Understudy::start(Config::from_toml(&settings).unwrap()).unwrap();
    // The first byte of the handshake shows that TLS has been set up.
    listener.accept().unwrap().0.peek(&mut [0]).unwrap();
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}
