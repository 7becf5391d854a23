//! Understudy's own threads under tokio. This is a program of its own, so that it can count them.
#![cfg(target_os = "linux")]

use std::{collections::HashSet, fs, thread, time::Duration};

use futures_util::future::join_all;
use tokio::time::sleep;
use understudy::{Complete, Config, CustomReply, CustomRequest, ProviderConfig, Understudy};

fn own_threads() -> usize {
    let name = |task: std::io::Result<fs::DirEntry>| fs::read_to_string(task.ok()?.path().join("comm")).ok();
    fs::read_dir("/proc/self/task").unwrap().filter_map(name).filter(|name| name.starts_with("understudy")).count()
}

#[tokio::test]
async fn requests_are_shared_among_workers_which_stop_when_nobody_can_reach_them() {
    let name_thread = async |_: CustomRequest| {
        sleep(Duration::from_millis(200)).await;
        Ok(CustomReply::text(format!("{:?}", thread::current().id())))
    };
    let mut config = Config::new().provider(ProviderConfig::custom("own", name_thread));
    config.server.workers = Some(3);
    let router = Understudy::start(config).unwrap().router();

    let replies: Vec<_> = (0..12).map(|_| router.send(Complete::new("chat").user("Hello"))).collect();
    drop(router);
    let replies = join_all(replies).await;
    let threads: HashSet<_> = replies.into_iter().map(|reply| reply.unwrap().unwrap().text().to_owned()).collect();
    assert_eq!(threads.len(), 3);

    for _ in 0..1000 {
        if own_threads() > 0 {
            sleep(Duration::from_millis(10)).await;
        }
    }
    assert_eq!(own_threads(), 0);
}
