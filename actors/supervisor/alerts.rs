//! Posts what an operator should hear of to `[alerts] webhook_url`.
//!
//! It is a task of its own behind a bounded queue, so a dead webhook slows nothing else.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use actix_http::{Method, header::HeaderMap};
use futures_util::future::OptionFuture;
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::sleep};

use super::SystemHandle;
use crate::{
    actors::{now, status},
    clock::sleep_until,
    types::{Event, RouteStatus, Verdict, one_line},
    upstream::{Client, Destination},
    wire::to_json,
};

/// The pause before each try at one alert.
const TRIES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(5)];
/// The most routes that one alert names in its text.
const MAX_NAMED_ROUTES: usize = 10;
/// A route that is down again within this time is reported only at its end, so that flapping is no flood.
const ROUTE_SETTLING_TIME: Duration = Duration::from_mins(5);

/// Runs until the system stops.
pub(super) async fn send_alerts(system: SystemHandle, mut events: mpsc::Receiver<Event>) {
    let sending = async {
        let mut routes_down = RoutesDown::default();
        loop {
            let event = tokio::select! { biased;
                        Some(event) = events.recv() => Some(event),
                        () = system.shared.telemetry.health_changed.notified() => None,
            Some(()) = OptionFuture::from(routes_down.due_at().map(sleep_until)) => None,
                        };
            if system.table().webhook.is_none() {
                routes_down = RoutesDown::default();
                continue;
            }
            let routes = status::collect(system.table(), system.shared.clone()).await.route_statuses;
            let newly_down = routes_down.update(routes, now());
            for alert in event.iter().filter_map(alert_for).chain(alert_for_routes(&newly_down)) {
                post(&system, &alert).await;
            }
        }
    };
    tokio::select! {
        () = sending => {}
        () = system.stopped() => {}
    }
}

/// The routes that were reported to have no provider left, each with the time at which it was first seen to have one again.
#[derive(Default)]
struct RoutesDown(BTreeMap<Arc<str>, Option<Instant>>);

impl RoutesDown {
    /// Returns the routes to report.
    fn update(&mut self, routes: Vec<RouteStatus>, now: Instant) -> Vec<Arc<str>> {
        let down: BTreeSet<_> = routes.into_iter().filter(RouteStatus::is_down).map(|route| route.name).collect();
        for (_, back_at) in self.0.iter_mut().filter(|(name, _)| !down.contains(*name)) {
            back_at.get_or_insert(now);
        }
        self.0.retain(|_, back_at| back_at.is_none_or(|at| now < at + ROUTE_SETTLING_TIME));
        let new: Vec<_> = down.into_iter().filter(|name| !self.0.contains_key(name)).collect();
        self.0.extend(new.iter().map(|name| (name.clone(), None)));
        new
    }

    /// When a route that is down again by then is to be reported again.
    fn due_at(&self) -> Option<Instant> {
        self.0.values().flatten().min().map(|at| *at + ROUTE_SETTLING_TIME)
    }
}

fn alert_for(event: &Event) -> Option<Value> {
    Some(match event {
        Event::OutageBegan(outage) => alert("outage_began", &outage.to_string(), json!(outage)),
        Event::OutageEnded(outage) => alert("outage_ended", &outage.to_string(), json!(outage)),
        Event::StandbyFailed { provider, model, cause } => {
            let text = format!("{provider} ({model}) failed its standby check: {cause}");
            alert("standby_failed", &text, json!({"provider": provider, "model": model, "cause": cause}))
        }
        Event::Budget { provider, limit, is_spent } => {
            let whose = provider.as_ref().map_or_default(|name| format!(" for {name}"));
            let (kind, state) =
                if *is_spent { ("budget_spent", "spent") } else { ("budget_nearly_spent", "80% spent") };
            let text = format!("the daily budget of {limit}{whose} is {state}");
            alert(kind, &text, json!({"provider": provider, "limit_usd": limit}))
        }
        _ => return None,
    })
}

fn alert_for_routes(routes: &[Arc<str>]) -> Option<Value> {
    let more = if routes.len() > MAX_NAMED_ROUTES { " and more" } else { "" };
    let text = format!("no provider is left for {}{more}", routes[..routes.len().min(MAX_NAMED_ROUTES)].join(", "));
    (!routes.is_empty()).then(|| alert("route_down", &text, json!({"routes": routes})))
}

fn alert(kind: &str, text: &str, mut fields: Value) -> Value {
    // Callers can choose a model's name, and Slack would read `<!channel>` in it as a mention.
    let text = one_line(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    fields["event"] = kind.into();
    fields["text"] = format!("Understudy: {text}").into();
    fields["mrkdwn"] = false.into();
    fields
}

async fn post(system: &SystemHandle, alert: &Value) {
    let table = system.table();
    let (Some(connector), Some(webhook)) = (&table.webhook, &table.settings.webhook) else { return };
    let client = Client::for_health_check(connector.clone());
    let to = Destination::Path(Method::POST, webhook.target.expose_secret().into());
    let mut cause = String::new();
    for pause in TRIES {
        sleep(pause).await;
        let sent =
            client.pass_through(to.clone(), &HeaderMap::new(), &[to_json(alert)], system.shared.memory.permit()).await;
        let Err(failure) = sent else { return };
        cause = failure.status.map_or(failure.what.to_string(), |status| format!("HTTP {status}"));
        if !matches!(failure.verdict, Verdict::Fault | Verdict::Throttled) {
            break;
        }
    }
    tracing::warn!(cause, "an alert could not be posted");
}
