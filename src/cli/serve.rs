//! `understudy serve`.

use std::io;

use tracing_subscriber::EnvFilter;

use super::{Failure, SettingsFile, terminal::has_colour};
use crate::gateway::Gateway;

pub(super) async fn run(settings: &SettingsFile) -> Result<(), Failure> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn,understudy=info"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(has_colour(&io::stderr()))
        .with_target(false)
        .init();
    // Each open stream takes two descriptors, and the usual soft limit is 1,024.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("the limit on open files could not be raised: {error}");
    }
    let mut stop = stop_signals()?;
    let gateway = Gateway::start(settings.load()?).await?;
    tracing::info!("listening on http://{}", gateway.address());
    stop().await;
    tracing::info!("finishing the requests that are running; a second signal stops at once");
    tokio::select! {
        () = gateway.shutdown() => Ok(()),
        () = stop() => Err(Failure::Other("stopped before the running requests had finished".into())),
    }
}

/// Each call of the result waits for one more SIGTERM or Ctrl-C.
#[cfg(unix)]
pub(super) fn stop_signals() -> io::Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
pub(super) fn stop_signals() -> io::Result<impl AsyncFnMut()> {
    Ok(async || drop(tokio::signal::ctrl_c().await))
}
