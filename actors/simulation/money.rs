//! Cost, budgets and the cache.

use tokio::time::timeout;

use super::*;
use crate::{Cached, Cost, ErrorKind, GetCostReport, Usd};

/// Costs $0.006 at the simulation's prices, and reserves a little less.
fn priced() -> (Behaviour, impl Fn(u32) -> Complete) {
    (well().usage(1000, 500), |_| hello().user("word ".repeat(770)).max_tokens(500))
}

fn with_ledger(folder: &tempfile::TempDir, lines: &str) -> String {
    format!("[budget]\nledger = {:?}\n{lines}", folder.path().join("ledger"))
}

#[test]
fn cost_is_exact_estimated_or_unpriced_but_never_silently_free() {
    World::run(&["models = { chat = 'm', odd = 'nobody-knows-it', listed = 'gpt-4o' }"], "", async |world, [a, ..]| {
        a.set(priced().0);
        let exact = |dollars| Cost::Exact(Usd::from_dollars(dollars));
        assert_eq!(world.reply().await.cost(), exact(0.006));
        assert_eq!(world.stream(hello().stream()).await.1.unwrap().cost(), exact(0.006));
        assert_eq!(world.send(Complete::new("listed").user("Hi")).await.0.unwrap().cost(), exact(0.0075));
        assert_eq!(world.send(Complete::new("odd").user("Hi")).await.0.unwrap().cost(), Cost::Unpriced);
        a.script
            .queue([Behaviour::body(200, r#"{"choices":[{"message":{}}],"usage":{"prompt_tokens":9,"cost":0.5}}"#)]);
        assert_eq!(world.reply().await.cost(), exact(0.5));
        a.script.queue([well().pace(secs(0.1)).cut_after(2)]);
        let cut = world.stream(hello().stream()).await.1.unwrap_err();
        std::assert_matches!(cut.attempts()[0].cost, Cost::Estimated(usd) if usd > Usd::ZERO);
        let status = world.status(0).await;
        assert_eq!((status.unpriced_requests, status.models[2].cost_usd), (1, None));
    });
}

#[test]
fn concurrent_calls_keep_to_a_budget_that_a_restart_does_not_reset() {
    let folder = tempfile::tempdir().unwrap();
    let (behaviour, request) = priced();
    for expected in ["a".repeat(10) + "bbbbb!!!!!", "!".repeat(20)] {
        World::run(
            &["daily_budget_usd = 0.06", ""],
            &with_ledger(&folder, "daily_usd = 0.09"),
            async |world, fakes| {
                fakes.iter().for_each(|fake| fake.set(behaviour.clone()));
                assert_eq!(sources(&world.traffic(20, 0.0, &request).await), expected);
                let (error, _) = world.error(request(0)).await;
                assert_eq!(error.kind(), ErrorKind::OverBudget);
                assert!(error.to_string().contains("`daily_usd` of $0.09, which resets at 00:00 UTC"), "{error}");
                assert_eq!(world.router.send(GetCostReport).await.unwrap().total.cost_usd, Usd::from_dollars(0.09));
            },
        );
    }
}

#[test]
fn a_requests_budget_covers_its_races() {
    let folder = tempfile::tempdir().unwrap();
    let (_, request) = priced();
    World::run(
        &["", ""],
        &with_ledger(&folder, "per_request_usd = 0.01\n[hedge]\nafter = '1s'"),
        async |world, [a, b, _]| {
            a.set_for_requests(well().delay(secs(9.0)));
            assert_eq!((world.send(request(0)).await.0.unwrap().provider(), b.requests()), ("a", 0));
            assert!(
                world.error(request(0).max_tokens(5000)).await.0.to_string().contains("`per_request_usd` of $0.01")
            );
        },
    );
}

#[test]
fn a_stale_copy_stands_in_for_a_wait_or_an_error_only() {
    World::run(&[""], "[cache]\nstale_for = '1h'", async |world, [a, ..]| {
        assert_eq!([world.reply().await.cached(), world.reply().await.cached()], [None, None]);
        a.set(down());
        let (reply, took) = world.send(hello()).await;
        assert_eq!(
            (reply.as_ref().unwrap().cached(), reply.unwrap().text(), took),
            (Some(Cached::Stale), "Hello from a", 0.0)
        );
        for other in
            [hello().field("x", 1), hello().credential("stranger"), hello().skip_cache(), hello().refresh_cache()]
        {
            assert_eq!(world.error(other).await.0.kind(), ErrorKind::Unavailable);
        }
        sleep(secs(3600.0)).await;
        assert_eq!(world.error(hello()).await.0.kind(), ErrorKind::Unavailable);
    });
}

#[test]
fn identical_requests_share_one_call_even_if_its_first_caller_leaves() {
    World::run(&[""], "[cache]\nfresh_for = '5m'", async |world, [a, ..]| {
        a.set(priced().0.pace(secs(0.1)));
        let (_, answers) = tokio::join!(timeout(secs(0.05), world.reply()), world.traffic(4, 0.01, |_| hello()));
        assert_eq!((sources(&answers), a.requests()), ("aaaa".into(), 1));
        let (_, followed) =
            tokio::join!(timeout(secs(0.35), world.stream(hello().stream())), world.stream(hello().stream()));
        let replayed = world.stream(hello().stream()).await;
        assert_eq!((&*followed.0, &*replayed.0, a.requests()), ("Hello from a", "Hello from a", 2));
        let report = world.router.send(GetCostReport).await.unwrap();
        assert_eq!(
            [report.total, report.cache_saved].map(|totals| totals.cost_usd),
            [0.012, 0.036].map(Usd::from_dollars)
        );
        sleep(secs(300.0)).await;
        assert_eq!(world.reply().await.cached(), None);
    });
}

#[test]
fn cut_streams_and_requests_that_act_or_name_state_are_never_cached() {
    World::run(&[""], "[cache]\nfresh_for = '5m'", async |world, [a, ..]| {
        a.script.queue([well().pace(secs(0.1)).cut_after(1)]);
        world.stream(hello().stream()).await.1.unwrap_err();
        assert_eq!(world.stream(hello().stream()).await.1.unwrap().cached(), None);
        for _ in 0..2 {
            for request in [
                hello().field("background", true),
                hello().message(serde_json::json!({"content": [{"file": {"file_id": "f"}}]})),
            ] {
                assert_eq!(world.send(request).await.0.unwrap().cached(), None);
            }
        }
    });
}
