//! Mistakes in the settings, and files as people save them.

use super::*;

const START: &str = "[[provider]]\nname = \"a\"\nbase_url = \"http://127.0.0.1:1/v1\"\n";

fn mistake(text: &str) -> String {
    Config::from_toml(text).and_then(Understudy::start).unwrap_err().to_string()
}

#[test]
fn each_mistake_has_its_line_its_cause_and_a_fix_but_never_a_key() {
    for (lines, line, told) in [
        ("prioirty = 1", 4, "unknown key `prioirty`\n  fix: did you mean `priority`?"),
        ("[retry]\nMax_Attempts = 1", 5, "did you mean `max_attempts`?"),
        ("on_limit = \"Wait\"", 4, "did you mean `wait`?"),
        ("api_key_env = \"NOBODY_SETS_THIS\"", 4, "the variable `NOBODY_SETS_THIS` is not set"),
        ("api_key_env = \"${MY_KEY}\"", 4, "write \"MY_KEY\""),
        (&format!("api_key = \"{KEY}\""), 4, "would put a key in the settings file"),
        (&format!("api_key_env = \"{KEY}\""), 4, "looks like a key"),
        (&format!("headers = {{ Authorization = \"{KEY}\" }}"), 4, "would put a key in the settings"),
        (&format!("tries = \"{KEY}\""), 4, "invalid type"),
        (START, 5, "two providers are named `a`"),
        (
            "[[provider]]\nname = \"b\"\nbase_url = \"https://x.test/v1/chat/completions/\"",
            6,
            "ends in `/chat/completions`",
        ),
        (&format!("[[provider]]\nname = \"b\"\nbase_url = \"https://x.test/v1?key={KEY}\""), 6, "holds a key"),
        ("[[provider]]\nname = \"b\"\nbase_url = \"localhost:8080\"", 6, "not an http or https URL"),
        ("[[provider]]\nname = \"b\"", 4, "`base_url` is missing"),
        ("[timeouts]\nidle = 30", 5, "a duration such as"),
        ("[timeouts]\nidle = \"0s\"", 5, "`timeouts.idle` must be between"),
        ("rpm = 0", 4, "`rpm` must be at least 1"),
        ("models = { chat = \"big\" }\nlimits.chat.rpm = 1", 5, "not a model of this provider"),
        ("ca_file = \"no-such.pem\"", 4, "cannot be read"),
        ("models = { chat = \"nobody-knows-it\" }\ndaily_budget_usd = 5", 4, "has no known price"),
        ("[budget]\nledger = \"/no/such/folder/ledger\"", 5, "cannot be written"),
        ("[redis]\nurl = \"redis://127.0.0.1:1\"\nca_file = \"no-such.pem\"", 6, "cannot be read"),
        ("[cache]", 4, "`stale_for`"),
    ] {
        let text = format!("{START}{lines}\n");
        let message = mistake(&text);
        assert_eq!(Config::from_toml(&text).and_then(|config| config.validate()).unwrap_err().to_string(), message);
        assert!(
            message.starts_with(&format!("line {line}: ")) && message.contains(told) && !message.contains(KEY),
            "{message}"
        );
    }
    assert!(mistake("").contains("there is no provider"));
    assert!(mistake("[provider]\nname = \"a\"").contains("[[provider]]"));
}

#[actix_rt::test]
async fn a_file_as_people_save_it_means_the_same() {
    let fake = FakeProvider::start("a").unwrap();
    let url = fake.url().replace("http", "HTTP");
    let text = format!(
        "\u{feff}\r\n[[provider]]\r\nname = \" a \"\r\nbase_url = \" {url}/ \"\r\napi_key_env = \"A_KEY \"\r\n\
         models = {{ \"chat \" = \" big\" }}\r\n\r\n[timeouts]\r\nidle = \" 2 M \"\r\n[server]\r\nmax_body = \"1 mib\"\r\n"
    );
    let config = Config::from_toml(&text).unwrap().variables([("A_KEY".into(), format!("{KEY}\r\n"))]);
    assert_eq!((config.timeouts.idle, config.server.max_body), (Duration::from_secs(120), 1 << 20));
    assert_eq!(ask(&start(config)).await.provider(), "a");
    let request = &fake.requests()[0];
    assert_eq!((&*request.path, &request.json()["model"]), ("/v1/chat/completions", &"big".into()));
    assert_eq!(request.header("authorization"), Some(&*format!("Bearer {KEY}")));
}

#[test]
fn the_documented_defaults_are_the_real_ones() {
    let page = include_str!("../../docs/settings.md");
    let shown = Config::from_toml(page.split("```toml\n").nth(2).unwrap().split("```").next().unwrap()).unwrap();
    let tables =
        |c: Config| format!("{:?}", (c.server, c.timeouts, c.retry, c.breaker, c.health, c.queue, c.stream, c.routing));
    assert_eq!(tables(shown), tables(Config::new()));
}

#[actix_rt::test]
async fn a_ledger_is_shared_and_a_damaged_one_stops_the_start() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ledger");
    let text = format!("{START}[budget]\nledger = {path:?}");
    let first = Understudy::start(Config::from_toml(&text).unwrap()).unwrap();
    Understudy::start(Config::from_toml(&text).unwrap()).unwrap().shutdown().await;
    first.shutdown().await;
    std::fs::write(&path, "{\"understudy_ledger\":1}\nrubbish\n").unwrap();
    assert!(mistake(&text).contains("is damaged at line 2"));
    assert!(std::fs::read_to_string(&path).unwrap().contains("rubbish"));
}
