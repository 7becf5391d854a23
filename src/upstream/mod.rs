//! Talking to providers: the connector, the awc client, and one attempt from sending to its verdict.

mod attempt;
mod body;
mod client;
mod dial;
mod flow;
mod repairs;
mod socket;

pub(crate) use attempt::{Answered, Exchange, Forwarded, ResponseMeta, Role};
pub(crate) use client::{Client, Destination};
#[cfg(test)]
pub(crate) use dial::in_memory;
pub(crate) use dial::{Remote, Trust};
pub(crate) use flow::Flow;
