//! The project's benchmarks: `cargo bench`, or `cargo bench -- NAME...` for some. They need Linux.
//!
//! Everything under test runs on the main thread, whose CPU time is what is measured. The providers have threads of
//! their own.

mod burst;
mod overhead;

use std::time::Duration;

/// The CPU time that this thread has used.
fn cpu_time() -> Duration {
    let counters = std::fs::read_to_string("/proc/thread-self/schedstat").expect("Linux's scheduler statistics");
    Duration::from_nanos(
        counters.split(' ').next().and_then(|nanos| nanos.parse().ok()).expect("a count of nanoseconds"),
    )
}

#[actix_rt::main]
async fn main() {
    rlimit::increase_nofile_limit(u64::MAX).expect("a higher limit on open files");
    let names: Vec<String> = std::env::args().skip(1).filter(|name| !name.starts_with('-')).collect();
    let is_wanted = |name: &str| names.is_empty() || names.iter().any(|wanted| wanted == name);
    if is_wanted("overhead") {
        overhead::run().await;
    }
    if is_wanted("queue") {
        burst::queue_cost().await;
    }
    if is_wanted("burst") {
        burst::against_a_quota().await;
    }
}
