//! TLS, with certificates made on the spot.

use std::sync::Arc;

use rustls::pki_types::PrivateKeyDer;
use tokio::net::{TcpListener, TcpStream};
use understudy::ProviderConfig;

use super::*;

/// Puts TLS for `name` in front of `fake`, and gives the port and the certificate as PEM.
pub async fn tls_front(fake: &FakeProvider, name: &str) -> (u16, String) {
    let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    #[expect(deprecated, reason = "the library's own choice of ring")]
    let config = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let acceptor =
        tokio_rustls::TlsAcceptor::from(Arc::new(config.with_single_cert(vec![made.cert.der().clone()], key).unwrap()));
    let (listener, behind) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), fake.url().split('/').nth(2).unwrap().to_owned());
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((outer, _)) = listener.accept().await {
            if let (Ok(mut outer), Ok(mut inner)) = (acceptor.accept(outer).await, TcpStream::connect(&behind).await) {
                tokio::spawn(async move { tokio::io::copy_bidirectional(&mut outer, &mut inner).await });
            }
        }
    });
    (port, made.cert.pem())
}

#[actix_rt::test]
async fn only_a_trusted_certificate_for_the_right_name_is_accepted() {
    let (pair, folder) = (Pair::new(), tempfile::tempdir().unwrap());
    let (right, misnamed) = (tls_front(&pair.primary, "localhost").await, tls_front(&pair.primary, "other.test").await);
    for (port, trusted, expected) in
        [(right.0, &right.1, "primary"), (right.0, &misnamed.1, "backup"), (misnamed.0, &misnamed.1, "backup")]
    {
        let ca_file = folder.path().join("ca.pem");
        std::fs::write(&ca_file, trusted).unwrap();
        let secure =
            ProviderConfig::new("primary", format!("https://localhost:{port}/v1")).with(|p| p.ca_file = Some(ca_file));
        let router = start(Config::new().provider(secure).provider(pair.backup.config()));
        let reply = ask(&router).await;
        assert!(
            reply.provider() == expected
                && (expected == "primary" || reply.attempts()[0].to_string().contains("certificate")),
            "{reply:?}"
        );
        assert_eq!(stream(&router, hello()).await.0, format!("Hello from {expected}"));
    }
    assert_eq!(pair.primary.requests().len(), 2);
}
