//! What the tests and the benchmarks both set up.

mod process;
#[cfg(unix)]
mod redis;
mod tls;

use std::time::Duration;

#[cfg(unix)]
pub use self::{
    process::signal,
    redis::{Redis, free_port},
};
pub use self::{
    process::{Served, folder_with, provider, understudy},
    tls::tls_front,
};

/// Waits for what another thread or process is about to do.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    for _ in 0..2000 {
        if holds().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never happened that {what}");
}
