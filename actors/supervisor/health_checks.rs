//! The Supervisor's health checks: it keeps the schedule of pings, and sends every ping and probe.
//!
//! A Provider says when it needs one, and draws the conclusions. Each check has a connection of its own, so that it
//! never waits on a pooled one that has died unnoticed.

use std::{rc::Rc, sync::Arc};

use actix::{AsyncContext, Context, Handler};
use actix_http::{Method, header::HeaderMap};

use super::Supervisor;
use crate::{
    actors::{
        messages::{CheckHealth, Ping, PingResult},
        now,
        provider::{Permit, ProviderHandle},
        shared::Shared,
    },
    clock::timeout,
    policy::provider::PROBE_TIMEOUT,
    store::lock,
    types::{Failure, format_duration},
    upstream::{Client, Destination, FirstResponse, Forwarded, Role, UpstreamRequest},
    wire::{Request, protocol},
};

/// The most repairs that one probe tries.
const MAX_PROBE_REPAIRS: usize = 3;

impl Supervisor {
    /// Starts the schedule of pings for the present settings, in place of any earlier one.
    pub(super) fn schedule_pings(&mut self, actor: &mut Context<Self>) {
        let table = lock(&self.table).clone();
        actor.cancel_future(self.pings);
        self.pings = actor.run_interval(table.settings.config.health.interval, move |_, _| {
            for provider in &table.providers {
                provider.tell(Ping);
            }
        });
    }
}

impl Handler<CheckHealth> for Supervisor {
    type Result = ();

    fn handle(&mut self, check: CheckHealth, _: &mut Context<Self>) {
        let shared = self.shared.clone();
        actix_rt::spawn(async move {
            match check {
                CheckHealth::Ping(provider) => {
                    provider.tell(PingResult(ping(&provider, &shared).await));
                }
                CheckHealth::Probe(permit) => probe(permit, &shared).await,
            }
        });
    }
}

/// Asks for the list of models, which is free.
pub(in crate::actors) async fn ping(provider: &ProviderHandle, shared: &Shared) -> Result<(), Failure> {
    let to = Destination::Path(Method::GET, provider.settings().preset.ping.unwrap_or("/models").into());
    let client = Client::for_health_check(provider.connector.clone());
    client.pass_through(to, &HeaderMap::new(), &[], shared.memory.permit()).await.map(drop)
}

/// Sends the smallest real request, and returns the permit with the result.
async fn probe(mut permit: Box<Permit>, shared: &Shared) {
    let limit = PROBE_TIMEOUT.min(permit.provider.settings().timeouts.request);
    permit.on_sent(now());
    let timed_out = || Err(Failure::timeout(format!("no answer to a probe in {}", format_duration(limit))));
    let result = timeout(limit, send_probe(&permit, shared)).await.unwrap_or_else(timed_out);
    if let Ok(response) = &result {
        permit.on_response(response);
    }
    permit.finish(result.err().as_ref(), now());
}

/// Only an answer shows that the model works, so a rejected probe is repaired, and at last sent in its barest form.
async fn send_probe(permit: &Permit, shared: &Shared) -> Result<FirstResponse, Failure> {
    let client = Rc::new(Client::for_health_check(permit.provider.connector.clone()));
    let (api, [usual, bare]) =
        protocol::probes(permit.grant.api, &permit.grant.model, permit.provider.settings().preset);
    let parse = |body| Request::parse(api, body).map(Arc::new).map_err(|_| Failure::abandoned("the probe is invalid"));
    let mut request = parse(usual)?;
    let mut bare = Some(parse(bare)?);
    let mut repairs = Vec::new();
    loop {
        let attempt = UpstreamRequest {
            request: request.clone(),
            model: permit.grant.model.clone(),
            role: Role::PRIMARY,
            repairs: repairs.clone(),
            fields: None,
            forwarded: Forwarded::default(),
        };
        let failure = match attempt.send(client.clone(), shared.memory.permit(), now()).await {
            Ok(response) => return Ok(response),
            Err(failure) => failure,
        };
        if let Some(repair) = failure.repair.clone().filter(|_| repairs.len() < MAX_PROBE_REPAIRS) {
            repairs.push(repair);
        } else if let Some(bare) = bare.take_if(|_| failure.is_rejection()) {
            request = bare;
        } else {
            return Err(failure);
        }
    }
}
