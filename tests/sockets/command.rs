//! The `understudy` command, as a process.

use std::{fs, path::Path, process::Output};

use understudy::testing::Behaviour;

use super::{
    gateway::{CHAT, PLAIN, http},
    *,
};

/// The exit status, and stdout and stderr together.
pub fn outcome(folder: &Path, arguments: &[&str]) -> (i32, String) {
    let Output { status, stdout, stderr } = understudy(folder, arguments).output().unwrap();
    (status.code().unwrap(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

pub fn folder_for(fake: &FakeProvider, rest: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let text =
        format!("[server]\nlisten = 'localhost:0'\n[[provider]]\nname = 'a'\nbase_url = '{}'\n{rest}", fake.url());
    fs::write(folder.path().join("understudy.toml"), text).unwrap();
    folder
}

#[test]
fn exit_statuses_tell_a_mistake_from_a_failure() {
    let fake = FakeProvider::start("a").unwrap();
    let folder = folder_for(&fake, "tires = 2");
    let taken = format!(
        "server.listen = '{}'\n[[provider]]\nname = 'a'\nbase_url = '{}'",
        fake.url().split('/').nth(2).unwrap(),
        fake.url()
    );
    fs::write(folder.path().join("taken.toml"), taken).unwrap();
    for (arguments, status, told) in [
        (&["--version"][..], 0, env!("CARGO_PKG_VERSION")),
        (&["--help"], 0, "Exit status"),
        (&["serv"], 2, "serve"),
        (&["serve"], 2, "understudy.toml:6: unknown key `tires`"),
        (&["serve", "--config", "none.toml"], 2, "none.toml: cannot be read"),
        (&["report", "--config", "taken.toml"], 2, "keep no ledger"),
        (&["serve", "--config", "taken.toml"], 1, "cannot listen on"),
    ] {
        let (found, text) = outcome(folder.path(), arguments);
        assert!(found == status && text.contains(told), "{arguments:?}: {found} {text}");
    }
}

#[actix_rt::test]
async fn keys_come_from_dotenv_and_a_broken_one_is_not_quoted() {
    let fake = FakeProvider::start("a").unwrap();
    let folder = folder_for(&fake, "api_key_env = 'A_KEY'");
    fs::write(folder.path().join(".env"), format!("\u{feff}# keys\r\n\r\n# more\rexport A_KEY = \"{KEY}\"\r\n"))
        .unwrap();
    http(Served::start(folder.path()).1, CHAT, &[], PLAIN).await;
    assert_eq!(fake.requests()[0].header("authorization"), Some(&*format!("Bearer {KEY}")));
    fs::write(folder.path().join(".env"), format!("B=1\nA_KEY: {KEY}\n")).unwrap();
    let (status, text) = outcome(folder.path(), &["serve"]);
    assert!(status == 2 && text.contains(".env:2") && !text.contains(KEY), "{text}");
}

#[cfg(unix)]
#[actix_rt::test]
async fn sigterm_fails_readiness_finishes_the_running_request_and_exits_0() {
    let fake = FakeProvider::start("a").unwrap();
    fake.set(Behaviour::healthy().delay(Duration::from_secs(3)));
    let folder = folder_for(&fake, "");
    let mut served = Served::start(folder.path());
    let stop = async {
        eventually("the call arrives", async || !fake.requests().is_empty()).await;
        signal(&served.0, "TERM");
        eventually("readiness fails", async || http(served.1, "/readyz", &[], "").await.status == 503).await;
    };
    let (response, ()) = tokio::join!(http(served.1, CHAT, &[], PLAIN), stop);
    assert_eq!((response.status, served.0.wait().unwrap().code()), (200, Some(0)));
}

#[actix_rt::test]
async fn spend_survives_a_kill_and_shows_in_the_report() {
    let fake = FakeProvider::start("a").unwrap();
    fake.set(Behaviour::healthy().usage(1000, 500));
    let folder = folder_for(&fake, "daily_budget_usd = 0.008\n[prices.chat]\ninput = 2\noutput = 8");
    let first = Served::start(folder.path());
    assert_eq!(http(first.1, CHAT, &[], PLAIN).await.status, 200);
    eventually("the spend is saved", async || outcome(folder.path(), &["report"]).1.contains("$0.006")).await;
    drop(first);
    let refused = http(Served::start(folder.path()).1, CHAT, &[], PLAIN).await;
    assert!(refused.status == 429 && refused.body.contains("daily_budget_usd"), "{}", refused.body);
    let report: serde_json::Value = serde_json::from_str(&outcome(folder.path(), &["report", "--json"]).1).unwrap();
    assert_eq!((&report["rows"][0]["input_tokens"], &report["total"]["cost_usd"]), (&1000.into(), &0.006.into()));
}

#[test]
fn check_tries_each_model_and_says_what_is_wrong() {
    let fake = FakeProvider::start("a").unwrap();
    fake.respond_with(|call| {
        if call.json()["model"] == "gone" { Behaviour::error(404, "no\x1b[2J model") } else { Behaviour::healthy() }
    });
    let (status, text) = outcome(folder_for(&fake, "models = { chat = 'big', old = 'gone' }").path(), &["check"]);
    let lines: Vec<_> = text.lines().collect();
    assert!(
        status == 1
            && lines[1].contains("ok: answers in")
            && lines[2].ends_with("check the name in `models`, and `base_url`: HTTP 404, unknown model: no [2J model"),
        "{text}"
    );
}

#[test]
fn check_tries_to_reach_a_provider_that_lists_no_models() {
    let fake = FakeProvider::start("a").unwrap();
    let (status, text) = outcome(folder_for(&fake, "").path(), &["check"]);
    assert!(status == 0 && text.contains("reached, but not tried"), "{text}");
    let (status, text) =
        outcome(folder_with("[[provider]]\nname = 'a'\nbase_url = 'http://127.0.0.1:1'").path(), &["check"]);
    assert!(status == 1 && text.contains("that the server is running"), "{text}");
}

#[test]
fn a_command_that_ends_before_the_actors_have_run_does_not_panic() {
    let folder = folder_for(&FakeProvider::start("a").unwrap(), "");
    ["in", "out"].iter().for_each(|name| fs::write(folder.path().join(name), format!("{PLAIN}\n")).unwrap());
    let (status, text) = outcome(folder.path(), &["batch", "in", "--output", "out"]);
    assert!(status == 2 && !text.contains("panicked"), "{text}");
}

#[test]
fn check_hands_the_first_providers_history_to_each_backup() {
    let pair = Pair::new();
    pair.primary.set(Behaviour::tool_call("now", r#"{"from":"the primary"}"#));
    pair.backup.respond_with(|call| {
        let has_history = String::from_utf8_lossy(&call.body).contains("the primary");
        if has_history { Behaviour::error(400, "no tools here") } else { Behaviour::healthy() }
    });
    let tables = [("primary", &pair.primary), ("backup", &pair.backup)]
        .map(|(name, fake)| format!("[[provider]]\nname = '{name}'\nbase_url = '{}'\n", fake.url()));
    let route = "[[route]]\nname = 'c-*'\ntargets = [{ provider = 'primary' }, { provider = 'backup', model = 'b' }]";
    let (status, text) = outcome(folder_with(&(tables.concat() + route)).path(), &["check", "--model", "c-1"]);
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(status == 1 && words.contains("c-1 primary c-1 yes yes yes c-1 backup b NO NO NO"), "{text}");
    assert!(text.contains("backup (b) failed a Messages caller of `c-1`") && text.contains("no tools here"), "{text}");
}

#[actix_rt::test]
async fn init_writes_routes_for_agents_and_says_how_to_use_them() {
    let fake = FakeProvider::start("a").unwrap();
    let models = Behaviour::body(200, r#"{"data": [{"id": "qwen"}]}"#);
    fake.respond_with(move |call| if call.is_ping() { models.clone() } else { Behaviour::healthy() });
    let folder = tempfile::tempdir().unwrap();
    let (status, text) = outcome(folder.path(), &["init", &fake.url()]);
    assert!(status == 0 && text.contains("ANTHROPIC_BASE_URL=") && text.contains("codex -c"), "{text}");
    let router = start(Config::from_file(folder.path().join("understudy.toml")).unwrap());
    for model in ["chat", "claude-opus-5-6", "gpt-6.3-astra"] {
        assert_eq!(router.send(Complete::new(model).user("Hi")).await.unwrap().unwrap().model(), "qwen");
    }
}
