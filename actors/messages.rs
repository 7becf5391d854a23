//! The messages for looking at a running system and for stopping it. Any Router takes them.

use actix::Message;

use crate::types::{CostReport, Status};

/// Asks for every provider's health, breaker and load.
#[derive(Clone, Copy, Debug)]
pub struct GetStatus;

impl Message for GetStatus {
    type Result = Status;
}

/// Asks what has been spent: since the start or, with a ledger, since its first day.
#[derive(Clone, Copy, Debug)]
pub struct GetCostReport;

impl Message for GetCostReport {
    type Result = CostReport;
}

/// Refuses new requests, gives running ones up to `drain`, saves the ledger and stops every actor. The reply comes
/// when all that is done.
#[derive(Clone, Copy, Debug)]
pub struct Shutdown;

impl Message for Shutdown {
    type Result = ();
}
