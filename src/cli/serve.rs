//! `understudy serve`.

use std::{io, time::Duration};

use super::{CommandError, SettingsFile};
use crate::gateway::Gateway;

const COLLECT_INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn run(settings: &SettingsFile) -> Result<(), CommandError> {
    // Each open stream takes two descriptors, and the usual soft limit is 1,024.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("the limit on open files could not be raised: {error}");
    }
    let mut stop = stop_signals()?;
    #[cfg(unix)]
    let hangups = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())?;
    let gateway = Gateway::start(settings.load()?).await?;
    actix_rt::spawn(return_free_memory());
    #[cfg(unix)]
    actix_rt::spawn(reload(hangups, settings.clone(), gateway.system().router()));
    tracing::info!("listening on http://{}", gateway.address());
    stop().await;
    tracing::info!("finishing the requests that are running; a second signal stops at once");
    tokio::select! {
        () = gateway.shutdown() => Ok(()),
        () = stop() => Err(CommandError::Other("stopped before the running requests had finished".into())),
    }
}

/// The allocator gives free pages back only while it is in use, so an idle process would stay at its peak.
async fn return_free_memory() {
    loop {
        mimalloc::collect(true);
        tokio::time::sleep(COLLECT_INTERVAL).await;
    }
}

#[cfg(unix)]
async fn reload(mut hangups: tokio::signal::unix::Signal, settings: SettingsFile, router: actix::Addr<crate::Router>) {
    while hangups.recv().await.is_some() {
        let reloaded = async { router.send(crate::Reconfigure(settings.load()?)).await.unwrap_or(Ok(())) };
        match reloaded.await {
            Ok(()) => tracing::info!("the settings are reloaded"),
            Err(error) => tracing::error!("nothing was changed: {}", crate::types::one_line(&error.to_string())),
        }
    }
}

/// Each call of the result waits for one more SIGTERM or Ctrl-C.
#[cfg(unix)]
pub(super) fn stop_signals() -> io::Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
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
