//! The durable queue.

use std::{collections::BTreeSet, time::Instant};

use futures_util::{StreamExt, stream};
use understudy::{ErrorKind, GetJob, Job, JobState, Submit, testing::Behaviour};

use super::{
    gateway::{PLAIN, http, serve},
    *,
};

async fn submit(router: &Addr<Router>, submit: Submit) -> String {
    router.send(submit).await.unwrap().unwrap()
}

async fn ended(router: &Addr<Router>, id: &str) -> Job {
    router.send(GetJob::new(id).wait(Duration::from_secs(200))).await.unwrap().unwrap()
}

#[actix_rt::test]
async fn without_redis_a_job_is_refused_with_the_reason() {
    let error = Pair::new().router().send(Submit::new(hello())).await.unwrap().unwrap_err();
    assert!(error.to_string().contains("add `[redis]`"), "{error}");
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn a_job_is_answered_once_and_seen_only_by_its_own_credential() {
    let nodes = Redis::cluster().await;
    let fake = FakeProvider::start("a").unwrap();
    let at = serve(Config::from_toml(&(provider(&fake, "") + &nodes[0].table("jobs"))).unwrap()).await.address();
    let mine = [("authorization", "Bearer mine"), ("idempotency-key", "k")];
    let theirs = [("x-api-key", "theirs"), ("idempotency-key", "k")];
    let submitted = http(at, "/v1/jobs", &mine, PLAIN).await;
    let id = submitted.json()["id"].clone();
    let path = format!("{}?wait=30s", submitted.header("location"));
    let job = http(at, &path, &mine, "").await.json();
    assert_eq!(
        (submitted.status, &job["state"], &job["result"]["choices"][0]["message"]["content"]),
        (202, &"succeeded".into(), &"Hello from a".into())
    );
    assert_eq!((&http(at, "/v1/jobs", &mine, PLAIN).await.json()["id"], fake.requests().len()), (&id, 1));
    assert_eq!(http(at, &path, &theirs, "").await.status, 404);
    assert_ne!(http(at, "/v1/jobs", &theirs, PLAIN).await.json()["id"], id);
    assert_eq!(http(at, "/v1/jobs", &mine, r#"{"model":"nope"}"#).await.status, 404);
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn jobs_wait_out_an_outage_and_every_other_end_is_told() {
    let redis = Redis::start("").await;
    let fake = FakeProvider::start("a").unwrap();
    let settings = format!(
        "queue.outage_wait = '0s'\nretry.max_attempts = 1\n{}{}max_jobs = 2",
        provider(&fake, ""),
        redis.table("ends")
    );
    let router = &routers(1, &settings).await[0];
    fake.script([Behaviour::error(400, "roles must alternate"), Behaviour::error(500, "down"), Behaviour::hang()]);
    let failed = ended(router, &submit(router, Submit::new(hello())).await).await;
    assert_eq!((failed.state, failed.status), (JobState::Failed, Some(400)));
    assert_eq!(
        ended(router, &submit(router, Submit::new(hello().field("background", true))).await).await.state,
        JobState::OutcomeUnknown
    );
    let hung = submit(router, Submit::new(hello())).await;
    eventually("it is called for", async || fake.requests().len() == 3).await;
    assert_eq!(router.send(GetJob::new(hung).cancel()).await.unwrap().unwrap().state, JobState::Cancelled);
    eventually("its call is closed", async || fake.requests()[2].is_cancelled()).await;

    fake.crash();
    let patient = submit(router, Submit::new(hello())).await;
    let brief = Submit::new(hello()).expires_after(Duration::from_secs(2));
    let brief = submit(router, brief).await;
    assert_eq!(router.send(Submit::new(hello())).await.unwrap().unwrap_err().kind(), ErrorKind::Throttled);
    assert_eq!(ended(router, &brief).await.state, JobState::Expired);
    fake.restart().unwrap();
    assert_eq!(ended(router, &patient).await.state, JobState::Succeeded);
}

/// A folder for gateway processes, and a router in this process that only submits and reads.
async fn cluster_of_gateways(settings: &str) -> (tempfile::TempDir, Addr<Router>) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("understudy.toml"),
        format!("server = {{ listen = '127.0.0.1:0', workers = 1 }}\n{settings}"),
    )
    .unwrap();
    (folder, start(Config::from_toml(&format!("{settings}\nconcurrency = 0")).unwrap()))
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn a_dead_routers_jobs_are_reclaimed_and_a_live_ones_are_not() {
    let redis = Redis::start("").await;
    let fake = FakeProvider::start("a").unwrap();
    let (folder, router) =
        cluster_of_gateways(&format!("{}{}reclaim_after = '2s'", provider(&fake, ""), redis.table("dead"))).await;
    fake.script([Behaviour::hang(), Behaviour::hang()]);
    let doomed = Served::start(folder.path());
    let ids = [
        submit(&router, Submit::new(hello())).await,
        submit(&router, Submit::new(hello().field("background", true))).await,
    ];
    eventually("both are called for", async || fake.requests().len() == 2).await;
    let _heir = Served::start(folder.path());
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert_eq!(fake.requests().len(), 2);
    drop(doomed);
    assert_eq!(
        [ended(&router, &ids[0]).await.state, ended(&router, &ids[1]).await.state],
        [JobState::Succeeded, JobState::OutcomeUnknown]
    );
    assert_eq!(fake.requests().len(), 3);
}

/// `JOBS=10000` runs it at full size.
#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn every_job_gets_its_own_result_while_routers_and_redis_are_killed() {
    const RPM: usize = 6000;
    let count = std::env::var("JOBS").map_or(600, |count| count.parse().unwrap());
    let mut redis = Redis::start("").await;
    let fake = FakeProvider::start("a").unwrap();
    let began = Instant::now();
    let calls = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let seen = calls.clone();
    fake.respond_with(move |call| {
        let mark = call.json()["messages"][0]["content"].as_str().unwrap_or_default().to_owned();
        seen.lock().unwrap().push((call.at, mark.clone()));
        Behaviour::answer(mark).delay(Duration::from_millis(50))
    });
    let settings = format!("{}{}reclaim_after = '3s'", provider(&fake, &format!("rpm = {RPM}")), redis.table("kills"));
    let (folder, router) = cluster_of_gateways(&settings).await;
    let mut gateways: Vec<_> = (0..3).map(|_| Served::start(folder.path())).collect();

    let acknowledged = async |n: usize| loop {
        match router
            .send(Submit::new(Complete::new("chat").user(format!("job-{n}"))).idempotency_key(n.to_string()))
            .await
            .unwrap()
        {
            Ok(id) => return id,
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    };
    let havoc = async {
        for round in 1..=6 {
            while calls.lock().unwrap().len() < round * count / 8 {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            gateways[round % 3] = Served::start(folder.path());
            if round % 3 == 0 {
                redis.kill();
                tokio::time::sleep(Duration::from_secs(1)).await;
                redis.restart().await;
            }
        }
    };
    let both = async { tokio::join!(stream::iter(0..count).map(acknowledged).buffered(32).collect::<Vec<_>>(), havoc) };
    let (ids, ()) = tokio::time::timeout(Duration::from_secs(400), both).await.expect("the jobs make progress");
    eventually("Redis is reached again", async || router.send(GetJob::new(&ids[0])).await.unwrap().is_ok()).await;
    for (n, id) in ids.iter().enumerate() {
        let result: serde_json::Value = serde_json::from_slice(&ended(&router, id).await.result.unwrap()).unwrap();
        assert_eq!(result["choices"][0]["message"]["content"], format!("job-{n}"));
    }

    let calls = calls.lock().unwrap();
    let in_minute_from =
        |first: usize| calls[first..].partition_point(|(at, _)| *at < calls[first].0 + Duration::from_secs(60));
    let busiest = (0..calls.len()).map(in_minute_from).max().unwrap();
    let jobs = calls.iter().filter(|(_, mark)| mark.starts_with("job-"));
    let repeats = jobs.count() - count;
    println!("{count} jobs in {:.0?}, {repeats} repeats, at most {busiest} calls in a minute", began.elapsed());
    assert!(busiest <= RPM && ids.iter().collect::<BTreeSet<_>>().len() == count);
    assert_eq!(redis.ask("xlen {kills}:v1:jobs").trim(), "0");
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn jobs_for_a_dead_route_make_way_and_expired_ones_are_not_sent() {
    let redis = Redis::start("").await;
    let pair = Pair::new();
    let dead = provider(&pair.backup, "").replace("models.chat", "models.dead");
    let settings = dead + &provider(&pair.primary, "rpm = 2") + &redis.table("turns");
    let router = &routers(1, &format!("queue.outage_wait = '0s'\n{settings}concurrency = 1")).await[0];
    pair.backup.crash();
    submit(router, Submit::new(Complete::new("dead").user("Hello"))).await;
    assert_eq!(ended(router, &submit(router, Submit::new(hello())).await).await.state, JobState::Succeeded);

    let router = &routers(1, &settings.replace("'turns'", "'late'")).await[0];
    router.send(hello()).await.unwrap().unwrap();
    router.send(hello()).await.unwrap().unwrap();
    let late = submit(router, Submit::new(hello()).expires_after(Duration::from_secs(1))).await;
    assert_eq!((ended(router, &late).await.state, pair.primary.requests().len()), (JobState::Expired, 3));
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn a_job_that_can_act_survives_a_crash_while_it_waits() {
    let redis = Redis::start("").await;
    let fake = FakeProvider::start("a").unwrap();
    let (folder, router) =
        cluster_of_gateways(&format!("{}{}reclaim_after = '2s'", provider(&fake, ""), redis.table("unsent"))).await;
    fake.script([Behaviour::throttle(Duration::from_secs(600))]);
    let doomed = Served::start(folder.path());
    let id = submit(&router, Submit::new(hello().field("background", true))).await;
    let mark = format!("hget {{unsent}}:v1:job:{id} may_have_acted");
    eventually("it has been turned down", async || fake.requests().len() == 1 && redis.ask(&mark).trim() == "0").await;
    drop(doomed);
    // The heir must not inherit the rest.
    redis.ask("del {unsent}:v1:rests");
    let _heir = Served::start(folder.path());
    assert_eq!((ended(&router, &id).await.state, fake.requests().len()), (JobState::Succeeded, 2));
}

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn a_job_that_cannot_be_read_fails() {
    let redis = Redis::start("").await;
    let fake = FakeProvider::start("a").unwrap();
    let settings = provider(&fake, "") + &redis.table("damaged");
    let submitter = &routers(1, &format!("{settings}concurrency = 0")).await[0];
    let id = submit(submitter, Submit::new(hello())).await;
    redis.ask(&format!("hset {{damaged}}:v1:job:{id} request damaged"));
    let job = ended(&start(Config::from_toml(&settings).unwrap()), &id).await;
    assert_eq!((job.state, job.status, fake.requests().len()), (JobState::Failed, Some(400), 0));
}
