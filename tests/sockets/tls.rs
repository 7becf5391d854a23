//! TLS, with certificates made on the spot.

use understudy::ProviderConfig;

use super::*;

#[actix_rt::test]
async fn only_a_trusted_certificate_for_the_right_name_is_accepted() {
    let pair = Pair::new();
    let folder = tempfile::tempdir().unwrap();
    let right = tls_front(&pair.primary, "localhost").await;
    let misnamed = tls_front(&pair.primary, "other.test").await;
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
