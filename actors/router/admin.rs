//! The Router's handlers for status, events and an operator's messages.

use actix::{Context, Handler, MessageResult, ResponseFuture};
use futures_util::StreamExt;
use tokio::sync::broadcast::error::RecvError;

use super::Router;
use crate::{
    actors::{messages::Admin, status},
    api::{
        Drain, Enable, Events, GetCostReport, GetMetricFamilies, GetMetrics, GetStatus, Reconfigure, ResetBreaker,
        Shutdown, Subscribe, SubscribeRecipient,
    },
    config::ConfigError,
    types::{CostReport, Error, Event, Metrics, Status},
};

impl Handler<GetStatus> for Router {
    type Result = ResponseFuture<Status>;

    fn handle(&mut self, _: GetStatus, _: &mut Context<Self>) -> Self::Result {
        Box::pin(status::collect(self.context.table.clone(), self.context.shared.clone()))
    }
}

impl Handler<GetMetricFamilies> for Router {
    type Result = ResponseFuture<Metrics>;

    fn handle(&mut self, _: GetMetricFamilies, actor: &mut Context<Self>) -> Self::Result {
        let status = self.handle(GetStatus, actor);
        let shared = self.context.shared.clone();
        Box::pin(async move { shared.telemetry.metrics(&status.await) })
    }
}

impl Handler<GetMetrics> for Router {
    type Result = ResponseFuture<String>;

    fn handle(&mut self, _: GetMetrics, actor: &mut Context<Self>) -> Self::Result {
        let metrics = self.handle(GetMetricFamilies, actor);
        Box::pin(async move { metrics.await.to_string() })
    }
}

impl Handler<GetCostReport> for Router {
    type Result = ResponseFuture<CostReport>;

    fn handle(&mut self, _: GetCostReport, actor: &mut Context<Self>) -> Self::Result {
        let status = self.handle(GetStatus, actor);
        let shared = self.context.shared.clone();
        Box::pin(async move {
            // Once every Provider has answered, it has recorded every attempt that ended before this message.
            status.await;
            shared.ledger.report()
        })
    }
}

impl Handler<Subscribe> for Router {
    type Result = MessageResult<Subscribe>;

    fn handle(&mut self, _: Subscribe, _: &mut Context<Self>) -> Self::Result {
        let state = (self.context.shared.telemetry.subscribe(), Box::pin(self.system.stopped()));
        let events = futures_util::stream::unfold(state, |(mut events, mut stopped)| async move {
            let event = tokio::select! {
                biased;
                event = events.recv() => match event {
                    Err(RecvError::Lagged(count)) => Event::Missed(count),
                    event => event.ok()?,
                },
                () = &mut stopped => return None,
            };
            Some((event, (events, stopped)))
        });
        MessageResult(Events(events.fuse().boxed()))
    }
}

impl Handler<SubscribeRecipient> for Router {
    type Result = ();

    fn handle(&mut self, SubscribeRecipient(recipient): SubscribeRecipient, actor: &mut Context<Self>) {
        let MessageResult(mut events) = self.handle(Subscribe, actor);
        // Each is awaited, so that a slow actor's mailbox cannot grow.
        actix_rt::spawn(async move {
            while let Some(event) = events.next().await
                && recipient.send(event).await.is_ok()
            {}
        });
    }
}

impl Router {
    fn tell_provider(&self, name: &str, message: Admin) -> Result<(), Error> {
        self.context.table.provider(name)?.tell(message);
        Ok(())
    }
}

impl Handler<Drain> for Router {
    type Result = Result<(), Error>;

    fn handle(&mut self, Drain(name): Drain, _: &mut Context<Self>) -> Self::Result {
        self.tell_provider(&name, Admin::Drain)
    }
}

impl Handler<Enable> for Router {
    type Result = Result<(), Error>;

    fn handle(&mut self, Enable(name): Enable, _: &mut Context<Self>) -> Self::Result {
        self.tell_provider(&name, Admin::Enable)
    }
}

impl Handler<ResetBreaker> for Router {
    type Result = Result<(), Error>;

    fn handle(&mut self, ResetBreaker(name): ResetBreaker, _: &mut Context<Self>) -> Self::Result {
        self.tell_provider(&name, Admin::ResetBreakers)
    }
}

impl Handler<Reconfigure> for Router {
    type Result = ResponseFuture<Result<(), ConfigError>>;

    fn handle(&mut self, Reconfigure(config): Reconfigure, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.system.reconfigure(move || Ok(config)))
    }
}

impl Handler<Shutdown> for Router {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Shutdown, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.system.shut_down())
    }
}

/// The handlers of the messages that only the gateway and the command send.
#[cfg(feature = "gateway")]
mod internal {
    use super::*;
    use crate::{
        actors::supervisor::ping,
        api::internal::{FindRoute, GetMemoryBudget, GetReadiness, PingProvider, Reload},
    };

    #[cfg(feature = "tower")]
    impl Handler<crate::api::internal::RunOnRouter> for Router {
        type Result = ();

        fn handle(&mut self, message: crate::api::internal::RunOnRouter, actor: &mut Context<Self>) {
            actix_rt::spawn(message.0(actix::AsyncContext::address(actor)));
        }
    }

    impl Handler<GetReadiness> for Router {
        type Result = bool;

        fn handle(&mut self, _: GetReadiness, _: &mut Context<Self>) -> bool {
            !self.context.shared.is_stopping()
        }
    }

    impl Handler<GetMemoryBudget> for Router {
        type Result = MessageResult<GetMemoryBudget>;

        fn handle(&mut self, _: GetMemoryBudget, _: &mut Context<Self>) -> Self::Result {
            MessageResult(self.context.shared.memory.clone())
        }
    }

    impl Handler<FindRoute> for Router {
        type Result = Result<(), Error>;

        fn handle(&mut self, FindRoute(model): FindRoute, _: &mut Context<Self>) -> Self::Result {
            self.context.table.route(&model).map(drop)
        }
    }

    impl Handler<Reload> for Router {
        type Result = ResponseFuture<Result<(), ConfigError>>;

        fn handle(&mut self, _: Reload, _: &mut Context<Self>) -> Self::Result {
            let settings = self.context.table.settings.clone();
            Box::pin(self.system.reconfigure(move || settings.config.read_again()))
        }
    }

    impl Handler<PingProvider> for Router {
        type Result = ResponseFuture<Result<(), String>>;

        fn handle(&mut self, PingProvider(name): PingProvider, _: &mut Context<Self>) -> Self::Result {
            let context = self.context.clone();
            Box::pin(async move {
                let provider = context.table.provider(&name).map_err(|error| error.to_string())?;
                match ping(provider, &context.shared).await {
                    Err(failure) if failure.status.is_none() => Err(failure.message()),
                    _ => Ok(()),
                }
            })
        }
    }
}
