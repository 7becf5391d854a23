//! What an operator uses: `/admin`, SIGHUP, and the smaller commands.

use std::fs;

use understudy::testing::Behaviour;

use super::{
    command::{folder_for, outcome},
    gateway::{CHAT, PLAIN, http, serve},
    *,
};

#[actix_rt::test]
async fn admin_is_off_without_its_own_key_and_the_page_asks_for_the_callers() {
    let pair = Pair::new();
    let drain = "/admin/providers/primary/drain";
    let admin = [("x-api-key", "admin")];
    let caller = [("x-api-key", "caller")];
    assert_eq!(http(serve(pair.config()).await.address(), drain, &admin, "{}").await.status, 404);

    let mut config =
        pair.config().variables([("ADMIN_KEY".into(), "admin".into()), ("CALLER_KEY".into(), "caller".into())]);
    config.server.admin_key_env = Some("ADMIN_KEY".into());
    config.server.api_key_env = Some("CALLER_KEY".into());
    let at = serve(config).await.address();
    assert_eq!([http(at, drain, &caller, "{}").await.status, http(at, CHAT, &admin, PLAIN).await.status], [401, 401]);
    assert_eq!(http(at, drain, &admin, "{}").await.status, 204);
    let answer = http(at, CHAT, &[caller[0], ("x-request-id", "r1")], PLAIN).await;
    assert_eq!([answer.header("x-understudy-provider"), answer.header("x-request-id")], ["backup", "r1"]);
    assert!(
        http(at, "/metrics", &caller, "")
            .await
            .body
            .contains("understudy_health{provider=\"primary\",state=\"unavailable\"} 1\n")
    );
    let page = http(at, "/", &[], "").await;
    assert!(page.status == 401 && page.body.contains("needs its key") && !page.body.contains("primary"));
}

#[cfg(unix)]
#[actix_rt::test]
async fn the_file_is_reloaded_on_sighup_or_over_http_unless_it_is_broken() {
    let fake = FakeProvider::start("a").unwrap();
    let folder = folder_for(&fake, "models.chat = 'old'");
    let path = folder.path().join("understudy.toml");
    let text = fs::read_to_string(&path).unwrap().replace("[server]", "[server]\nadmin_key_env = 'ADMIN_KEY'");
    fs::write(&path, &text).and_then(|()| fs::write(folder.path().join(".env"), "ADMIN_KEY=admin")).unwrap();
    let served = Served::start(folder.path());
    let model = async || http(served.1, CHAT, &[], PLAIN).await.json()["model"].clone();

    fs::write(&path, text.replace("'old'", "'new'")).unwrap();
    signal(&served.0, "HUP");
    eventually("the new model is used", async || model().await == "new").await;
    fs::write(&path, text + "\nrpm = 0").unwrap();
    let refused = http(served.1, "/admin/reload", &[("x-api-key", "admin")], "{}").await;
    assert!(
        refused.status == 400 && refused.body.contains("understudy.toml:8: `rpm`") && model().await == "new",
        "{}",
        refused.body
    );

    let (status, table) = outcome(folder.path(), &["status", "--url", &format!("http://{}/", served.1)]);
    assert!(status == 0 && table.contains("healthy") && table.contains("0 lost"), "{table}");
}

#[test]
fn init_writes_a_file_that_ask_can_use_and_the_answer_cannot_steer_the_terminal() {
    let fake = FakeProvider::start("a").unwrap();
    let folder = tempfile::tempdir().unwrap();
    fake.respond_with(|call| {
        if call.is_ping() {
            Behaviour::body(200, r#"{"data":[{"id":"smol"}]}"#)
        } else {
            Behaviour::answer("a\x1b[2J\nb")
        }
    });
    let run = |arguments: &[&str]| {
        understudy(folder.path(), arguments).env_clear().env("GROQ_API_KEY", KEY).output().unwrap()
    };
    let bare = fake.url().replace("http://", "").replace("/v1", "");
    assert_eq!([run(&["init", &bare]).status.code(), run(&["init", &bare]).status.code()], [Some(0), Some(2)]);
    let file = fs::read_to_string(folder.path().join("understudy.toml")).unwrap();
    assert!(file.contains("chat = \"smol\"") && file.contains("# preset = \"groq\"") && !file.contains(KEY), "{file}");
    let asked = run(&["ask", "Hello"]);
    assert!(asked.stdout == b"a[2J\nb\n" && asked.stderr.starts_with(b"local-1 (smol) answered"), "{asked:?}");
    assert!(String::from_utf8(run(&["check"]).stderr).unwrap().contains("the route `chat` has no backup"));
}

#[test]
fn the_schema_and_the_completions_are_printed() {
    let folder = tempfile::tempdir().unwrap();
    let schema: serde_json::Value = serde_json::from_str(&outcome(folder.path(), &["schema"]).1).unwrap();
    assert_eq!(
        [&schema["$defs"]["Timeouts"]["properties"]["idle"]["type"], &schema["properties"]["provider"]["type"]],
        ["string", "array"]
    );
    assert!(outcome(folder.path(), &["completions", "bash"]).1.contains("--dry-run"));
}
