//! What many routers share through Redis: limits, budgets, rests and a durable queue.
//!
//! Every key is `{PREFIX}:v1:...`. The braces put them all in one slot of a cluster, so that one script can use them.

mod copies;
mod fallback;
mod jobs;
mod link;
mod quota;

pub(crate) use copies::SharedCopies;
pub(crate) use jobs::{Jobs, Taken};
pub(crate) use link::Server;
pub(crate) use quota::{Booking, Claim, Quota};
