//! Puts together the status of the whole system.

use std::sync::Arc;

use futures_util::future::join_all;

use super::{router::Table, shared::Shared};
use crate::{
    config::{Settings, TargetSettings},
    store::{lock, today},
    types::{Health, ProviderStatus, RouteStatus, Status, TargetStatus},
};

pub(super) async fn collect(table: Arc<Table>, shared: Arc<Shared>) -> Status {
    let providers = join_all(table.providers.iter().map(|provider| provider.status())).await;
    let today_so_far = shared.ledger.totals_today();
    let route = |(name, targets): (&Arc<str>, &Vec<_>)| RouteStatus {
        name: name.clone(),
        targets: target_statuses(targets, &table.settings, &providers),
    };
    let mut status = Status {
        routes: table.route_names(),
        route_statuses: table.settings.routes.iter().map(route).collect(),
        providers: providers.into_iter().flatten().collect(),
        running: shared.running(),
        is_stopping: shared.is_stopping(),
        is_over_budget: lock(&shared.total_budget).is_spent(today_so_far.cost_usd, today()),
        cost_today_usd: today_so_far.cost_usd,
        unpriced_requests_today: today_so_far.unpriced_requests,
        ledger_error: shared.ledger.error(),
        redis: shared.cluster.status(),
        ..Status::default()
    };
    shared.telemetry.fill_in(&mut status);
    status
}

/// `providers` are in the order of the settings.
fn target_statuses(
    targets: &[TargetSettings],
    settings: &Settings,
    providers: &[Option<ProviderStatus>],
) -> Vec<TargetStatus> {
    let mut statuses = Vec::new();
    for target in targets {
        let provider = providers[target.provider].as_ref();
        let model = provider
            .and_then(|provider| provider.models.iter().find(|model| Some(&model.name) == target.model.as_ref()));
        let (health, cooldown) = match (model, provider) {
            (Some(model), _) => (model.health, model.vitals.cooldown),
            // It stands for any model, so it cools down only if all do.
            (None, Some(provider)) => {
                (provider.health, provider.models.iter().map(|model| model.vitals.cooldown).min().flatten())
            }
            (None, None) => (Health::Unavailable, None),
        };
        let can_answer = health != Health::Unavailable
            && cooldown.is_none()
            && provider.is_some_and(|provider| !provider.is_over_budget);
        let status = TargetStatus {
            provider: settings.providers[target.provider].name.clone(),
            model: target.model.clone(),
            health,
            is_answering: can_answer,
            is_last_resort: target.is_last_resort,
        };
        statuses.push((target.priority, status));
    }
    statuses.sort_by_key(|(priority, _)| *priority);
    let best = statuses.iter().find(|(_, status)| status.is_answering).map(|(priority, _)| *priority);
    let only_if_best = |(priority, status): (u64, TargetStatus)| TargetStatus {
        is_answering: status.is_answering && Some(priority) == best,
        ..status
    };
    statuses.into_iter().map(only_if_best).collect()
}
