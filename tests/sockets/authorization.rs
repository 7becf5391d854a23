//! The hook that authorises requests, and the URLs and key headers of Messages servers.

use understudy::{AuthHeaders, AuthRequest, BoxError, config::Protocol, testing::Behaviour};

use super::*;

#[actix_rt::test]
async fn a_hook_sees_the_request_as_it_is_sent_and_its_secret_stays_out_of_errors() {
    let fake = FakeProvider::start("a").unwrap();
    fake.respond_with(|call| Behaviour::error(400, &format!("bad {}", call.header("authorization").unwrap())));
    let hook = async |request: AuthRequest| {
        let seen = format!("{} {} {}", request.method, request.url, request.body.concat().len());
        Ok(AuthHeaders::bearer(KEY).header("x-seen", seen).header("expect", "100-continue"))
    };
    let error = start(Config::new().provider(fake.config().authorize(hook))).send(hello()).await.unwrap().unwrap_err();
    let call = &fake.requests()[0];
    assert_eq!(call.header("x-seen"), Some(&*format!("POST {}/chat/completions {}", fake.url(), call.body.len())));
    assert_eq!(call.header("expect"), None, "it belongs to the HTTP client");
    assert!(error.to_string().contains("bad Bearer [redacted]"), "{error}");
}

#[actix_rt::test]
async fn a_hook_that_fails_hangs_or_panics_costs_only_its_provider() {
    for trouble in ["the vault is sealed", "none came within", "panicked", "forbidden character"] {
        let pair = Pair::new();
        let hook = move |_: AuthRequest| async move {
            match trouble {
                "none came within" => std::future::pending().await,
                "panicked" => panic!("on purpose"),
                "forbidden character" => Ok(AuthHeaders::bearer("two\nlines")),
                _ => Err(BoxError::from(trouble)),
            }
        };
        let mut config = pair.config();
        config.providers[0] = pair.primary.config().authorize(hook);
        config.providers[0].timeouts.connect = Some(Duration::from_millis(50));
        let reply = ask(&start(config)).await;
        assert_eq!(verdicts(reply.attempts()), "primary:unusable backup:success");
        assert!(reply.attempts()[0].to_string().contains(trouble), "{}", reply.attempts()[0]);
        assert!(pair.primary.received().is_empty());
    }
}

#[actix_rt::test]
async fn a_messages_server_is_found_at_the_url_that_its_vendor_prints() {
    for (path, preset, expected, has_key_header) in [
        ("", None, "/v1/messages", true),
        ("/anthropic/", None, "/anthropic/v1/messages", true),
        ("/v1", Some("vllm"), "/v1/messages", false),
        ("/own/messages", None, "/own/messages", true),
    ] {
        let fake = FakeProvider::start("a").unwrap();
        let provider = fake.config().api_key(KEY).with(|provider| {
            provider.base_url = fake.url().replace("/v1", path);
            provider.preset = preset.map(Into::into);
            provider.protocol = Some(Protocol::Anthropic);
        });
        ask(&start(Config::new().provider(provider))).await;
        let call = &fake.requests()[0];
        assert_eq!(call.path, expected);
        assert_eq!(call.header("authorization"), Some(&*format!("Bearer {KEY}")));
        assert_eq!(call.header("x-api-key").is_some(), has_key_header);
    }
}

#[actix_rt::test]
async fn a_callers_name_for_a_model_cannot_leave_its_place_in_a_clouds_path() {
    let fake = FakeProvider::start("a").unwrap();
    fake.set(Behaviour::error(400, "no"));
    let provider = fake.config().api_key(KEY).with(|provider| provider.preset = Some("bedrock-anthropic".into()));
    let router = start(Config::new().provider(provider));
    for model in ["..", "../../x?y#z"] {
        router.send(Complete::new(model).user("Hello")).await.unwrap().unwrap_err();
    }
    assert!(!fake.requests().is_empty());
    assert!(fake.requests().iter().all(|call| call.path == "/v1/model/..%2F..%2Fx%3Fy%23z/invoke"));
}
