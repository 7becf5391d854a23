//! The project's benchmarks: `cargo bench`, or `cargo bench -- NAME...` for some. They need Linux and `redis-server`.
//!
//! `overhead=WORD` runs the cases that have WORD in their names.

mod burst;
mod cases;
mod command;
mod latency;
mod measure;
mod memory;
mod overhead;
mod scaling;
#[path = "../../tests/support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the tests use the rest")]
mod support;

#[actix_rt::main]
async fn main() {
    rlimit::increase_nofile_limit(u64::MAX).expect("a higher limit on open files");
    let names: Vec<String> = std::env::args().skip(1).filter(|name| !name.starts_with('-')).collect();
    let all = ["overhead", "watching", "latency", "command", "memory", "scaling", "state", "queue", "burst"]
        .map(String::from);
    for name in if names.is_empty() { &all[..] } else { &names } {
        println!("\n{name}\n");
        match name.split_once('=').unwrap_or((name, "")) {
            ("overhead", word) => overhead::of_requests(word).await,
            ("watching", _) => overhead::of_watching().await,
            ("latency", _) => latency::added().await,
            ("command", _) => command::times().await,
            ("memory", _) => memory::of_open_streams().await,
            ("scaling", _) => scaling::at_ten_times().await,
            ("state", _) => scaling::with_much_state().await,
            ("queue", _) => burst::queue_cost().await,
            ("burst", _) => burst::against_a_quota().await,
            _ => panic!("the benchmarks are {all:?}"),
        }
    }
}
