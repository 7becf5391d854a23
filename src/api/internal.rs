//! Messages that only the gateway and the command send.

use actix::Message;

use crate::{config::ConfigError, store::MemoryBudget, types::Error};

/// Asks whether new requests are accepted, which they are until a shutdown begins.
pub(crate) struct GetReadiness;

impl Message for GetReadiness {
    type Result = bool;
}

/// Asks for `max_buffered`, so that bodies count toward it while they are read.
pub(crate) struct GetMemoryBudget;

impl Message for GetMemoryBudget {
    type Result = MemoryBudget;
}

/// Asks whether any provider serves this model.
pub(crate) struct FindRoute(pub String);

impl Message for FindRoute {
    type Result = Result<(), Error>;
}

/// Reads the settings file again, and applies it.
pub(crate) struct Reload;

impl Message for Reload {
    type Result = Result<(), ConfigError>;
}

/// Pings the provider with this name. The error says why no HTTP response came.
pub(crate) struct PingProvider(pub String);

impl Message for PingProvider {
    type Result = Result<(), String>;
}

/// Runs a task on a Router's thread, with that Router's address.
#[cfg(feature = "tower")]
pub(crate) struct RunOnRouter(pub Box<dyn FnOnce(actix::Addr<crate::Router>) -> LocalTask + Send>);

#[cfg(feature = "tower")]
type LocalTask = futures_util::future::LocalBoxFuture<'static, ()>;

#[cfg(feature = "tower")]
impl Message for RunOnRouter {
    type Result = ();
}
