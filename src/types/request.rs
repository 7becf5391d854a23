//! Which request an event or a reply belongs to.

use std::{collections::BTreeMap, sync::Arc};

use serde::Serialize;

/// Says which request something belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RequestInfo {
    /// The caller's `x-request-id`, or else one of ours.
    pub id: String,
    /// The model that the request names.
    pub route: Arc<str>,
    /// The caller's own labels, from [`Complete::tag`](crate::Complete::tag).
    pub tags: BTreeMap<String, String>,
}
