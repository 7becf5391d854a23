//! `understudy demo`: real actors and real sockets with default settings, against two fake providers.

use std::{
    cell::RefCell,
    io::{self, Write},
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::Addr;
use serde_json::json;

use super::{
    CommandError,
    serve::stop_signals,
    terminal::{Colour, paint},
};
use crate::{
    BreakerState, Complete, Config, Conversation, Error, GetStatus, Health, ProviderStatus, Router, Turn, Understudy,
    config::{Price, Protocol},
    gateway::{Demo, Gateway},
    testing::{Behaviour, FakeProvider},
    types::format_duration,
};

const REQUESTS_A_SECOND: u32 = 20;
const LATENCY: Duration = Duration::from_millis(100);

/// What the callers have seen: `answered` since the last line, the rest since the start.
#[derive(Default)]
struct Seen {
    answered: [usize; 2],
    slowest: Duration,
    slowest_ever: Duration,
    sent: usize,
    waiting: usize,
    lost: usize,
}

pub(super) async fn run() -> Result<(), CommandError> {
    let primary = FakeProvider::start("primary")?;
    let backup = FakeProvider::start("backup")?;
    let well = Behaviour::healthy().delay(LATENCY);
    backup.set(well.clone());
    let system = Understudy::start(Config::new().provider(primary.config()).provider(backup.config()))?;
    // Each phase has what the primary does with its next request, and with all others.
    let phases = [
        ("Both providers are well", None, well.clone(), 3),
        ("One call gets stuck at the primary, which answers all others", Some(Behaviour::hang()), well.clone(), 3),
        ("The primary hangs: it takes calls and says nothing", None, Behaviour::hang(), 5),
        ("The primary recovers", None, well.clone(), 3),
        ("The primary fails with 503", None, Behaviour::error(503, "overloaded"), 3),
        ("The primary recovers", None, well.clone(), 3),
        ("The primary throttles with 429", None, Behaviour::throttle(Duration::from_secs(2)), 2),
        ("The primary recovers", None, well, 3),
    ];
    let router = system.router();
    let seen = Rc::<RefCell<Seen>>::default();
    let mut out = io::stdout();
    let mut clock = tokio::time::interval(Duration::from_secs(1) / REQUESTS_A_SECOND);
    let mut second = 0;
    writeln!(out, "{REQUESTS_A_SECOND} requests a second go to two fake providers, with default settings.\n")?;
    writeln!(
        out,
        "        answered by      breaker\n      primary  backup  primary    backup     waiting  slowest  lost"
    )?;
    for (title, once, behaviour, seconds) in phases {
        writeln!(out, "{title}")?;
        primary.script(once);
        primary.set(behaviour);
        for _ in 0..seconds {
            for _ in 0..REQUESTS_A_SECOND {
                clock.tick().await;
                actix_rt::spawn(ask(router.clone(), seen.clone()));
            }
            second += 1;
            let status = router.send(GetStatus).await.map_err(Error::from)?;
            writeln!(out, "{}", line(second, &mut seen.borrow_mut(), &status.providers))?;
        }
    }
    while seen.borrow().waiting > 0 {
        clock.tick().await;
    }
    system.shutdown().await;
    let Seen { sent, lost, slowest_ever, .. } = *seen.borrow();
    writeln!(out, "\n{sent} requests, {lost} lost. The slowest took {}.", format_duration(slowest_ever))?;
    cross_protocols(&mut out).await?;
    (lost == 0).ok_or_else(|| CommandError::Other(format!("{lost} requests were lost")))
}

/// A tool loop that begins at a provider of Messages, and ends at one of Responses.
async fn cross_protocols(out: &mut impl Write) -> Result<(), CommandError> {
    let first = FakeProvider::start("messages")?;
    first.script([Behaviour::tool_call("weather", r#"{"city": "Oslo"}"#).reasoning("I should look that up.")]);
    first.set(Behaviour::error(529, "overloaded"));
    let second = FakeProvider::start("responses")?;
    second.set(Behaviour::answer("It is snowing in Oslo."));
    let config =
        Config::new().provider(first.config_for(Protocol::Anthropic)).provider(second.config_for(Protocol::Responses));
    let system = Understudy::start(config)?;

    writeln!(out, "\nAn agent's provider fails between two steps, and its backup speaks another protocol.")?;
    let mut chat = Conversation::new().user("What is the weather in Oslo?");
    for step in 1..=2 {
        let request =
            Complete::new("chat").conversation(&chat).tool("weather", "The weather", json!({"type": "object"}));
        let reply = system.complete(request).await?;
        for attempt in reply.attempts() {
            writeln!(out, "  step {step}: {attempt}")?;
        }
        chat.push(&reply);
        for call in reply.tool_calls() {
            writeln!(out, "          it calls {}({})", call.name, call.arguments)?;
            chat.push_result(&call.id, "snow");
        }
    }
    writeln!(out, "          \"{}\"", chat.turns().last().map_or("", Turn::text))?;
    system.shutdown().await;
    Ok(())
}

/// The same providers behind the status page, under steady traffic until Ctrl-C.
pub(super) async fn serve(port: u16) -> Result<(), CommandError> {
    let fakes = [FakeProvider::start("primary")?, FakeProvider::start("backup")?];
    let well = Behaviour::healthy().delay(LATENCY).usage(900, 120);
    fakes.iter().for_each(|fake| fake.set(well.clone()));
    let provider = |fake: &FakeProvider| fake.config().model("chat", "fake").with(|provider| provider.rpm = Some(3000));
    let mut config = fakes.iter().map(provider).fold(Config::new(), Config::provider);
    config.prices.insert("fake".into(), Price::new(0.1, 0.4));
    config.server.listen.set_port(port);
    let control = move |provider: &str, act: &str| {
        let behaviour = match act {
            "mend" => well.clone(),
            "fail" => Behaviour::error(503, "overloaded"),
            "hang" => Behaviour::hang(),
            "throttle" => Behaviour::throttle(Duration::from_secs(5)),
            _ => return false,
        };
        fakes.iter().find(|fake| fake.config().name == provider).map(|fake| fake.set(behaviour)).is_some()
    };
    let mut stop = stop_signals()?;
    let gateway = Gateway::start_with_demo(config, Some(Arc::new(Demo::new(control)))).await?;
    eprintln!("The demo is at http://{} until Ctrl-C.", gateway.address());
    let router = gateway.system().router();
    let mut clock = tokio::time::interval(Duration::from_secs(1) / REQUESTS_A_SECOND);
    loop {
        tokio::select! {
            _ = clock.tick() => router.do_send(Complete::new("chat").user("Hello").deadline(Duration::from_secs(20))),
            () = stop() => return Ok(()),
        }
    }
}

async fn ask(router: Addr<Router>, seen: Rc<RefCell<Seen>>) {
    let began = Instant::now();
    seen.borrow_mut().sent += 1;
    seen.borrow_mut().waiting += 1;
    let reply = router.send(Complete::new("chat").user("Hello").deadline(Duration::from_secs(20))).await;
    let mut seen = seen.borrow_mut();
    seen.waiting -= 1;
    seen.slowest = seen.slowest.max(began.elapsed());
    seen.slowest_ever = seen.slowest_ever.max(began.elapsed());
    match reply {
        Ok(Ok(reply)) => seen.answered[usize::from(reply.provider() == "backup")] += 1,
        _ => seen.lost += 1,
    }
}

fn line(second: u32, seen: &mut Seen, providers: &[ProviderStatus]) -> String {
    let breaker = |provider: &ProviderStatus| {
        let colour = match provider.breaker {
            BreakerState::Closed => Colour::Green,
            BreakerState::HalfOpen => Colour::Yellow,
            BreakerState::Open => Colour::Red,
        };
        paint(&format!("{:11}", provider.breaker), colour)
    };
    let breakers: String = providers.iter().map(breaker).collect();
    let ailing = providers.iter().find(|provider| provider.health != Health::Healthy);
    let reason = ailing.and_then(|provider| provider.reason.as_deref()?.split([':', '(']).next()).unwrap_or_default();
    let [primary, backup] = std::mem::take(&mut seen.answered);
    let slowest = std::mem::take(&mut seen.slowest);
    let slowest = if slowest.is_zero() { "-".into() } else { format_duration(slowest) };
    let line = format!(
        "{second:3} s {primary:7} {backup:7}  {breakers}{:7} {slowest:>8} {:5}  {reason}",
        seen.waiting, seen.lost
    );
    line.trim_end().into()
}
