//! The clock for all timeouts and latencies. It stands still while the process is not running.
//!
//! After a pause, as by SIGSTOP, a debugger or the migration of a virtual machine, timers fire before sockets are read.
//! On the system's clock every provider would then seem to have been silent. So a thread notes the time regularly, and
//! this clock never runs far ahead of its last note.

use std::{
    pin::pin,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

const TICK: Duration = Duration::from_millis(200);
/// The most that one pause adds to this clock.
const MAX_STEP: Duration = Duration::from_millis(500);

static PAUSES: OnceLock<Pauses> = OnceLock::new();

/// Times are in microseconds since `origin`.
struct Pauses {
    origin: Instant,
    /// All earlier pauses together.
    total: AtomicU64,
    /// This clock stops here until the next tick.
    horizon: AtomicU64,
}

impl Pauses {
    fn new(origin: Instant) -> Self {
        Self { origin, total: 0.into(), horizon: micros(MAX_STEP).into() }
    }

    fn total(&self) -> Duration {
        Duration::from_micros(self.total.load(SeqCst))
    }

    /// How far this clock is behind the system's.
    fn lag(&self, system_time: Instant) -> Duration {
        let past_horizon = micros(system_time - self.origin).saturating_sub(self.horizon.load(SeqCst));
        Duration::from_micros(past_horizon.max(self.total.load(SeqCst)))
    }

    fn tick(&self, system_time: Instant) {
        let lag = self.lag(system_time);
        self.total.store(micros(lag), SeqCst);
        self.horizon.store(micros(system_time - self.origin - lag + MAX_STEP), SeqCst);
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros() as u64
}

/// The thread that finds pauses runs while one of these is kept. Without it, this clock is tokio's.
pub(crate) struct PauseWatcher {
    _stop: mpsc::Sender<()>,
}

/// Starts that thread, unless it runs.
pub(crate) fn watch_for_pauses() -> Option<Arc<PauseWatcher>> {
    static RUNNING: Mutex<Weak<PauseWatcher>> = Mutex::new(Weak::new());
    // Unit tests share one process, and need a clock that only they move.
    if cfg!(test) {
        return None;
    }
    let mut running = RUNNING.lock().ok()?;
    if let Some(watcher) = running.upgrade() {
        return Some(watcher);
    }
    let (stop, stopped) = mpsc::channel();
    thread::Builder::new().name("understudy-clock".into()).spawn(move || tick_until(&stopped)).ok()?;
    let watcher = Arc::new(PauseWatcher { _stop: stop });
    *running = Arc::downgrade(&watcher);
    Some(watcher)
}

fn tick_until(stopped: &mpsc::Receiver<()>) {
    let pauses = PAUSES.get_or_init(|| Pauses::new(Instant::now()));
    while stopped.recv_timeout(TICK) == Err(mpsc::RecvTimeoutError::Timeout) {
        pauses.tick(Instant::now());
    }
    pauses.horizon.store(u64::MAX, SeqCst);
}

pub(crate) fn now() -> Instant {
    let now = tokio::time::Instant::now().into_std();
    let Some(pauses) = PAUSES.get() else { return now };
    // In a test, tokio's clock may be far ahead of the system's. So only the system's can show a new pause.
    let lag = pauses.lag(now);
    now - if lag > pauses.total() { pauses.lag(Instant::now()) } else { lag }
}

/// The time on tokio's clock at which this one reaches `at`, if no pause comes first.
pub(crate) fn timer_for(at: Instant) -> tokio::time::Instant {
    (at + PAUSES.get().map_or_default(|pauses| pauses.lag(Instant::now()))).into()
}

pub(crate) async fn sleep_until(at: Instant) {
    while now() < at {
        tokio::time::sleep_until(timer_for(at)).await;
    }
}

/// The result of `work`, or `None` if `deadline` comes first.
pub(crate) async fn timeout_at<T>(deadline: Instant, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        result = pin!(work) => Some(result),
        () = sleep_until(deadline) => None,
    }
}

pub(crate) fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
    timeout_at(now() + limit, work)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_counts_as_one_step_before_and_after_it_is_noticed() {
        let origin = Instant::now();
        let pauses = Pauses::new(origin);
        let read = |system_time| system_time - pauses.lag(system_time) - origin;
        pauses.tick(origin + TICK);
        assert_eq!(read(origin + TICK * 2), TICK * 2);

        let resumed = origin + Duration::from_secs(60);
        assert_eq!(read(resumed), TICK + MAX_STEP);
        pauses.tick(resumed);
        assert_eq!(read(resumed), TICK + MAX_STEP);
        assert_eq!(read(resumed + TICK), TICK * 2 + MAX_STEP);
    }
}
