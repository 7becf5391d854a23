//! What is logged, and what a panic costs. One test, because a subscriber belongs to the whole process.

use std::{
    io,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use understudy::{
    Complete, Config, ErrorKind, GetStatus, Understudy,
    testing::{Behaviour, FakeProvider},
};

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static PANICS: AtomicBool = AtomicBool::new(false);

struct Log;

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        assert!(!PANICS.load(SeqCst), "a panic on purpose");
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[actix_rt::test]
async fn failovers_and_health_are_logged_without_secrets_and_a_panic_costs_one_request() {
    tracing_subscriber::fmt().with_env_filter("understudy=trace").with_ansi(false).with_writer(|| Log).init();
    let primary = FakeProvider::start("primary").unwrap();
    let backup = FakeProvider::start("backup").unwrap();
    primary.set(Behaviour::error(500, "sk-secret-key failed on: secret prompt"));
    let config = Config::new().provider(primary.config().api_key("sk-secret-key")).provider(backup.config());
    let router = Understudy::start(config).unwrap().router();
    let ask = async || router.send(Complete::new("chat").user("secret prompt")).await.unwrap();

    for _ in 0..4 {
        assert_eq!(ask().await.unwrap().provider(), "backup");
    }
    let log = String::from_utf8(LOG.lock().unwrap().clone()).unwrap();
    assert_eq!(
        log.matches(r#"failover from="primary" to="backup" reason="fault" cause="HTTP 500""#).count(),
        4,
        "{log}"
    );
    assert!(log.contains(r#"provider="primary" health=degraded"#) && !log.contains("secret"), "{log}");

    // The fifth fault opens the breaker, so the subscriber panics both in the Provider's handler and in the call.
    PANICS.store(true, SeqCst);
    assert_eq!(ask().await.unwrap_err().kind(), ErrorKind::Internal);
    PANICS.store(false, SeqCst);
    assert_eq!(ask().await.unwrap().attempts().len(), 1);
    let status = router.send(GetStatus).await.unwrap();
    assert_eq!((status.providers[0].consecutive_failures, status.providers[1].in_flight), (5, 0));
}
