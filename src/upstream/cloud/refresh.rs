//! Keeps a credential fresh in the background, so that no request waits for one that is about to expire.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use crate::{
    store::lock,
    types::{AuthHeaders, AuthRequest, Authorize, BoxError},
};

/// A credential is not used this close to its end, which the provider's clock may have passed.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// Even a credential without an end is read again, since it may have been replaced.
const MAX_INTERVAL: Duration = Duration::from_mins(10);
const FETCH_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Expiring<T> {
    pub value: T,
    pub expires_at: Option<SystemTime>,
}

impl<T> Expiring<T> {
    fn time_left(&self) -> Duration {
        let left = |end: SystemTime| end.duration_since(SystemTime::now() + EXPIRY_MARGIN).unwrap_or_default();
        self.expires_at.map_or(Duration::MAX, left)
    }
}

type Fetch<T> = dyn Fn() -> BoxFuture<'static, Result<Expiring<T>, BoxError>> + Send + Sync;

struct State<T> {
    /// The last one that was fetched. It outlives a failed refresh.
    credential: Option<Expiring<T>>,
    /// Why the last fetch failed.
    error: Option<String>,
}

impl<T> State<T> {
    fn valid(&self) -> Option<&Expiring<T>> {
        self.credential.as_ref().filter(|credential| !credential.time_left().is_zero())
    }
}

pub(super) struct Refreshed<T> {
    fetch: Arc<Fetch<T>>,
    /// Set at the first use. The background task ends when this is dropped.
    state: Mutex<Option<watch::Receiver<State<T>>>>,
    /// Tells the task that a request waits for a credential.
    wanted: Arc<Notify>,
}

impl<T: Clone + Send + Sync + 'static> Refreshed<T> {
    pub fn new<R>(fetch: impl Fn() -> R + Send + Sync + 'static) -> Self
    where
        R: Future<Output = Result<Expiring<T>, BoxError>> + Send + 'static,
    {
        Self { fetch: Arc::new(move || fetch().boxed()), state: Mutex::new(None), wanted: Arc::default() }
    }

    /// The credential. Without a valid one, this waits for the result of one fetch.
    pub async fn get(&self) -> Result<T, BoxError> {
        let mut state = self.subscribe();
        if let Some(credential) = state.borrow_and_update().valid() {
            return Ok(credential.value.clone());
        }
        self.wanted.notify_waiters();
        state.changed().await?;
        let state = state.borrow();
        let error = || state.error.as_deref().unwrap_or("the credentials have expired").into();
        state.valid().map(|credential| credential.value.clone()).ok_or_else(error)
    }

    /// Starts the task, unless it runs. It ends with its runtime, and is then started on another.
    fn subscribe(&self) -> watch::Receiver<State<T>> {
        let mut running = lock(&self.state);
        running.take_if(|state| state.has_changed().is_err());
        let start = || {
            let (sender, receiver) = watch::channel(State { credential: None, error: None });
            let refreshing = keep_fresh(self.fetch.clone(), sender.clone(), self.wanted.clone());
            tokio::spawn(async move {
                tokio::select! {
                    () = refreshing => {}
                    () = sender.closed() => {}
                }
            });
            receiver
        };
        running.get_or_insert_with(start).clone()
    }
}

/// Fetches again when half of the time that is left has passed, so that a failed refresh gets further tries.
async fn keep_fresh<T>(fetch: Arc<Fetch<T>>, state: watch::Sender<State<T>>, wanted: Arc<Notify>) {
    loop {
        let fetched = timeout(FETCH_TIMEOUT, fetch()).await.unwrap_or_else(|_| Err("the search timed out".into()));
        let is_wanted = wanted.notified();
        state.send_modify(|state| {
            state.error = fetched.as_ref().err().map(ToString::to_string);
            state.credential = fetched.ok().or(state.credential.take());
        });
        let interval = state.borrow().valid().map_or(MAX_INTERVAL, |credential| credential.time_left() / 2);
        sleep(MIN_INTERVAL).await;
        let _ = timeout(interval.min(MAX_INTERVAL).saturating_sub(MIN_INTERVAL), is_wanted).await;
    }
}

/// A token authorises every request alike.
impl Authorize for Refreshed<AuthHeaders> {
    fn authorize(&self, _: AuthRequest) -> BoxFuture<'_, Result<AuthHeaders, BoxError>> {
        self.get().boxed()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use futures_util::future::join_all;

    use super::*;

    /// A credential that is the number of its fetch, which takes a second. It fails for the numbers in `failing`.
    fn counted(life: Duration, failing: std::ops::Range<u32>) -> (Refreshed<u32>, Arc<AtomicU32>) {
        let fetches = Arc::new(AtomicU32::new(0));
        let count = fetches.clone();
        let refreshed = Refreshed::new(move || {
            let number = count.fetch_add(1, SeqCst) + 1;
            let fails = failing.contains(&number);
            async move {
                sleep(Duration::from_secs(1)).await;
                if fails {
                    Err("refused".into())
                } else {
                    Ok(Expiring { value: number, expires_at: Some(SystemTime::now() + life) })
                }
            }
        });
        (refreshed, fetches)
    }

    #[tokio::test(start_paused = true)]
    async fn waiters_share_one_fetch_and_the_next_comes_unasked() {
        let (refreshed, fetches) = counted(Duration::from_mins(10), 0..0);
        assert!(join_all((0..20).map(|_| refreshed.get())).await.into_iter().all(|value| value.unwrap() == 1));
        sleep(Duration::from_mins(6)).await;
        assert_eq!(fetches.load(SeqCst), 2);
        assert_eq!(refreshed.get().now_or_never().unwrap().unwrap(), 2);
        drop(refreshed);
        sleep(Duration::from_hours(1)).await;
        assert_eq!(fetches.load(SeqCst), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_refresh_leaves_the_valid_credential_in_use() {
        let (refreshed, fetches) = counted(Duration::from_mins(10), 2..9);
        refreshed.get().await.unwrap();
        sleep(Duration::from_mins(6)).await;
        assert_eq!(fetches.load(SeqCst), 2);
        assert_eq!(refreshed.get().await.unwrap(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_is_told_and_the_next_request_tries_again() {
        let (refreshed, _) = counted(Duration::from_hours(1), 1..2);
        assert_eq!(refreshed.get().await.unwrap_err().to_string(), "refused");
        assert_eq!(refreshed.get().await.unwrap(), 2);
        let (expired, _) = counted(Duration::from_secs(5), 0..0);
        assert_eq!(expired.get().await.unwrap_err().to_string(), "the credentials have expired");
    }
}
