//! Keeps the work on very large bodies off the threads that serve requests.

/// Work on fewer bytes than this takes about a millisecond, and is not worth a change of thread.
pub(crate) const MAX_INLINE_SIZE: usize = 1 << 20;

/// Runs `work`, which handles about `size` bytes: on this thread if that is few, and on the blocking pool otherwise.
pub(crate) async fn run_sized<T: Send + 'static>(size: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if size <= MAX_INLINE_SIZE { work() } else { run(work).await }
}

/// Runs `work` on the blocking pool. A panic in it continues in the caller.
pub(crate) async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
