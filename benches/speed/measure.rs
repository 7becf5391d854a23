//! What Linux says of a process.

use std::{collections::HashMap, ffi::OsString, fs, time::Duration};

use futures_util::future::join_all;

/// The CPU time of each of a process's threads, without those that play providers.
pub fn thread_times(process: u32) -> HashMap<OsString, Duration> {
    let of_thread = |thread: fs::DirEntry| {
        let read = |name| fs::read_to_string(thread.path().join(name)).ok();
        read("comm").filter(|name| !name.starts_with("fake-"))?;
        let nanoseconds = read("schedstat")?.split(' ').next()?.parse().ok()?;
        Some((thread.file_name(), Duration::from_nanos(nanoseconds)))
    };
    // The running thread's count is brought up to date when it gives way.
    std::thread::sleep(Duration::from_micros(1));
    fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten().filter_map(of_thread).collect()
}

/// Threads are compared one by one, since an idle one may have ended meanwhile.
pub fn cpu_since(process: u32, before: &HashMap<OsString, Duration>) -> Duration {
    let used = |(id, time): (OsString, Duration)| time - before.get(&id).copied().unwrap_or_default();
    thread_times(process).into_iter().map(used).sum()
}

/// Microseconds of `process`'s CPU for each call, with `callers` making `each` calls one after another.
pub async fn cpu_each(process: u32, (callers, each): (usize, usize), call: impl AsyncFn()) -> f64 {
    let before = thread_times(process);
    join_all((0..callers).map(async |_| {
        for _ in 0..each {
            call().await;
        }
    }))
    .await;
    cpu_since(process, &before).as_secs_f64() * 1e6 / (callers * each) as f64
}

pub fn percentile(samples: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    samples[samples.len() * percent / 100]
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    percentile(samples, 50)
}
