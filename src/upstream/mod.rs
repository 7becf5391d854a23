//! Talking to providers: the connector, the awc client, and one attempt from sending to its verdict.

mod attempt;
mod authorization;
mod body;
mod client;
#[cfg(any(feature = "aws", feature = "azure", feature = "gcp"))]
mod cloud;
mod connector;
mod custom;
mod repairs;
mod resolver;
mod socket;
mod stream;
mod tls;
mod upload;

pub(crate) use attempt::{FirstResponse, Forwarded, ResponseMeta, Role, UpstreamRequest, answer_options};
pub(crate) use client::{Client, Destination};
pub(crate) use connector::Connector;
#[cfg(feature = "testing")]
pub(crate) use connector::in_memory;
pub(crate) use stream::UpstreamStream;
pub(crate) use tls::RootCertificates;
