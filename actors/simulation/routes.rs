//! Routes that are written apart from their providers.

use super::*;
use crate::ErrorKind;

/// A line for a provider that gets its models from the routes.
const ROUTED: &str = "# models";

fn ask(model: &str) -> Complete {
    Complete::new(model).user("Hello")
}

fn last_sent(fake: &Fake) -> serde_json::Value {
    fake.seen(Received::is_request).last().unwrap().json()
}

#[test]
fn an_exact_name_wins_and_then_the_longest_pattern() {
    let routes = "[[route]]\nname = 'x-*'\ntargets = [{ provider = 'a' }]\n\
        [[route]]\nname = 'x-big-*'\ntargets = [{ provider = 'b', model = 'm' }, { provider = 'a' }]\n\
        [[route]]\nname = 'x-big-1'\ntargets = [{ provider = 'C' }]";
    World::run(&[ROUTED, ROUTED, ROUTED], routes, async |world, [a, b, c]| {
        for (name, fake, sent) in [("x-1", a, "x-1"), ("x-big-2", b, "m"), ("x-big-1", c, "x-big-1")] {
            world.send(ask(name)).await.0.unwrap();
            assert_eq!((fake.requests(), last_sent(fake)["model"].as_str()), (1, Some(sent)));
        }
        let (error, _) = world.error(ask("y")).await;
        assert!(error.kind() == ErrorKind::UnknownModel && error.to_string().contains("`x-big-*`"), "{error}");
    });
}

#[test]
fn targets_of_one_provider_have_their_own_fields_and_breakers_and_share_its_limits() {
    let route = "[[route]]\nname = 'chat'\ntargets = [{ provider = 'a', model = 'big' },\n\
        { provider = 'a', model = 'm', set = { tier = 2 }, drop = ['seed'], max_output_tokens = 100 }, { provider = 'b' }]";
    World::run(&["rpm = 4\nset = { tier = 1 } # models", ROUTED], route, async |world, [a, ..]| {
        a.script.respond_with(|call| if call.json()["model"] == "big" { down() } else { well() });
        let answers = world.traffic(4, 1.0, |_| hello().field("seed", 1).max_tokens(500)).await;
        assert_eq!(sources(&answers), "aabb");
        let sent = last_sent(a);
        assert!(sent["tier"] == 2 && sent["max_tokens"] == 100 && sent["seed"].is_null(), "{sent}");
    });
}

#[test]
fn a_mistake_in_a_route_has_its_line_and_a_fix() {
    for (route, told) in [
        ("name = 'x'\ntargets = [\n{ provider = 'aa' }]", "line 10: there is no provider named `aa`"),
        ("name = 'x'", "the route `x` has no target"),
        ("name = 'chat'\ntargets = [{ provider = 'a' }]", "line 8: there are two routes named `chat`"),
        ("name = 'x'\ntargets = [{ provider = 'a', model = 'x-*' }]", "`model` must be one model's name"),
    ] {
        let error = settings(&[""], &format!("[[route]]\n{route}")).validate().unwrap_err().to_string();
        assert!(error.contains(told), "{error}");
    }
}

#[test]
fn a_backup_without_credit_shows_before_it_is_needed() {
    World::run(&["", "standby_interval = '1h'", ""], "", async |world, [_, b, c]| {
        sleep(secs(3700.0)).await;
        assert_eq!([b, c].map(|fake| fake.seen(Received::is_probe).len()), [1, 0]);
        b.script.respond_with(|call| if call.is_ping() { well() } else { Behaviour::error(402, "no credit") });
        sleep(secs(3600.0)).await;
        assert_eq!(world.status(1).await.health, crate::Health::Unavailable);
    });
}
