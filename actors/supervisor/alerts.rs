//! Posts what an operator should hear of to `[alerts] webhook_url`.
//!
//! It is a task of its own behind a bounded queue, so a dead webhook slows nothing else.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use actix_http::{Method, header::HeaderMap};
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::sleep};

use super::SystemHandle;
use crate::{
    actors::status,
    types::{Event, Verdict, one_line},
    upstream::{Client, Destination},
    wire::to_json,
};

/// The pause before each try at one alert.
const TRIES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(5)];
/// The most routes that one alert names in its text.
const MAX_NAMED_ROUTES: usize = 10;

/// Runs until the system stops.
pub(super) async fn send_alerts(system: SystemHandle, mut events: mpsc::Receiver<Event>) {
    let sending = async {
        let mut routes_down = BTreeSet::new();
        while let Some(event) = events.recv().await {
            if system.table().webhook.is_none() {
                continue;
            }
            let newly_down = newly_down(&system, &mut routes_down).await;
            for alert in alert_for(&event).into_iter().chain(alert_for_routes(&newly_down)) {
                post(&system, &alert).await;
            }
        }
    };
    tokio::select! {
        () = sending => {}
        () = system.stopped() => {}
    }
}

/// The routes that have no provider left, and were not `known` to have none.
async fn newly_down(system: &SystemHandle, known: &mut BTreeSet<Arc<str>>) -> Vec<Arc<str>> {
    let routes = status::collect(system.table(), system.shared.clone()).await.route_statuses;
    let down = routes.into_iter().filter(|route| route.is_down()).map(|route| route.name).collect();
    let before = std::mem::replace(known, down);
    known.difference(&before).cloned().collect()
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
