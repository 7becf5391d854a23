//! What release 0.1.0 stored must open whole. That release wrote everything in `tests/released`.

use std::{fs, time::SystemTime};

use serde_json::{Value, json};
use understudy::{GetJob, GetStatus, JobState, Submit, Usd, testing::Behaviour};

use super::{command::outcome, *};

/// The settings under which it ran. Each call cost 0.6 cents.
fn settings(fake: &FakeProvider) -> String {
    fake.set(Behaviour::healthy().usage(1000, 500));
    provider(fake, "rpm = 100\n[prices.m]\ninput = 2\noutput = 8\n[budget]\ndaily_usd = 1")
}

#[test]
fn its_batch_resumes_and_its_ledger_keeps_every_call() {
    let fake = FakeProvider::start("a").unwrap();
    let folder = folder_with(&settings(&fake));
    let folder = folder.path();
    let finished: String = include_str!("../released/batch-output.jsonl").split_inclusive('\n').take(2).collect();
    fs::write(folder.join("in"), include_str!("../released/batch-input.jsonl")).unwrap();
    fs::write(folder.join("out"), &finished).unwrap();
    fs::write(folder.join("understudy.ledger"), include_str!("../released/spend.ledger")).unwrap();

    let (status, printed) = outcome(folder, &["batch", "in", "-o", "out"]);
    assert_eq!((status, fake.requests().len()), (0, 1), "{printed}");
    let output = fs::read_to_string(folder.join("out")).unwrap();
    let added: Value = serde_json::from_str(output.strip_prefix(&finished).unwrap()).unwrap();
    assert_eq!(added["custom_id"], "line-3");

    let report: Value = serde_json::from_str(&outcome(folder, &["report", "--json"]).1).unwrap();
    assert_eq!((&report["total"]["requests"], &report["total"]["cost_usd"]), (&json!(4), &json!(0.024)));
}

#[cfg(unix)]
#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn its_jobs_and_spend_in_redis_carry_on() {
    // The keys are as it left them, but for the two dates that would have made them expire.
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    let commands = include_str!("../released/keys.redis")
        .replace("TODAY", &(now.as_secs() / 86_400).to_string())
        .replace("TOMORROW", &(now + Duration::from_hours(24)).as_millis().to_string());
    let redis = Redis::start("").await;
    redis.run(&commands);
    let fake = FakeProvider::start("a").unwrap();
    let router = start(Config::from_toml(&(settings(&fake) + &redis.table("released"))).unwrap());
    let job = async |id: &str| router.send(GetJob::new(id).wait(Duration::from_secs(30))).await.unwrap().unwrap();

    let finished = job("job_91eb0723965345c346848fdb52173a93").await;
    assert!(String::from_utf8_lossy(&finished.result.unwrap()).contains("Stored done"));
    assert_eq!(job("job_69a8d1c589b26e6565a46253f6b7829c").await.state, JobState::Succeeded);
    assert_eq!(fake.requests()[0].json()["messages"][0]["content"], "queued");
    let again = router.send(Submit::new(hello()).idempotency_key("done")).await.unwrap().unwrap();
    assert_eq!(again, "job_91eb0723965345c346848fdb52173a93");

    let left = async || router.send(GetStatus).await.unwrap().providers[0].budget_left_usd;
    eventually("both calls count", async || left().await == Some(Usd::from_dollars(0.988))).await;
}
