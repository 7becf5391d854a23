//! Where the actors meet Redis: a permit's booking, and the rests that routers tell each other of.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::sync::mpsc;

use super::{Shared, permit::Permit, provider::Progress, table::Table};
use crate::{
    config::{ConfigError, Settings},
    policy::Refusal,
    store::{
        lock,
        redis::{Claim, Jobs, Quota, Server},
    },
};

/// A permit that waited longer for its booked start may have been overtaken by a rest, a drain or an outage.
const PERMIT_LIFE: Duration = Duration::from_millis(50);

/// A provider, its model, and the end of that model's rest.
type Rest = (String, Arc<str>, Instant);

pub(super) struct Sharing {
    pub quota: Arc<Quota>,
    pub jobs: Jobs,
    pub server: Arc<Server>,
    rests: Mutex<Option<mpsc::Receiver<Rest>>>,
}

impl Sharing {
    pub fn new(settings: &Settings) -> Result<Option<Self>, ConfigError> {
        let Some(rules) = &settings.config.redis else { return Ok(None) };
        let (server, (sender, rests)) = (Server::new(rules, &settings.config)?, mpsc::channel(1024));
        // Every heartbeat repeats the rests, so one that does not fit is not lost.
        let on_rest =
            move |provider: &str, model: &str, until| drop(sender.try_send((provider.into(), model.into(), until)));
        let quota = Quota::start(server.clone(), settings, on_rest);
        let quota =
            quota.map_err(|error| ConfigError::new("redis", format!("the thread for Redis cannot start: {error}")))?;
        Ok(Some(Self { quota, jobs: Jobs::new(server.clone(), rules.clone()), server, rests: Mutex::new(Some(rests)) }))
    }
}

/// Hands other routers' rests to this one's Providers.
pub(super) fn pass_on_rests(shared: &Shared, table: Arc<Table>) {
    let Some(mut rests) = shared.redis.as_ref().and_then(|redis| lock(&redis.rests).take()) else { return };
    actix_rt::spawn(async move {
        while let Some((name, model, until)) = rests.recv().await {
            let provider = table.providers.iter().find(|provider| *provider.endpoint().name == name);
            provider.inspect(|provider| provider.tell(Progress::RestsElsewhere(model, until)));
        }
    });
}

/// A permit that is also booked with the other routers, once its time has come. A job that can act is marked last, so
/// that a crash while it waits does not put it in doubt.
pub(super) async fn clear(
    mut permit: Box<Permit>,
    shared: Arc<Shared>,
    claim: Claim,
    acting_job: Option<String>,
) -> Result<Box<Permit>, Refusal> {
    permit.is_cleared = true;
    let Some(redis) = &shared.redis else { return Ok(permit) };
    if redis.quota.governs(claim.provider, &claim.model) {
        book(&mut permit, &redis.quota, claim).await?;
    }
    match acting_job {
        Some(id) if !redis.jobs.mark(&id, true).await => Err(Refusal::QueueFull),
        _ => Ok(permit),
    }
}

async fn book(permit: &mut Permit, quota: &Arc<Quota>, claim: Claim) -> Result<(), Refusal> {
    let (asked_at, booking) = (Instant::now(), quota.reserve(claim).await);
    if let Err(Refusal::OverBudget { kind, .. }) = booking {
        permit.provider.tell(Progress::SpentElsewhere(kind));
    }
    permit.booking = Some(booking?);
    if asked_at.elapsed() >= PERMIT_LIFE
        && let Ok(refusal) = permit.reconsider().await
    {
        return Err(refusal);
    }
    Ok(())
}
