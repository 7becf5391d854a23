//! The routes behind the demo's buttons, which break and mend its fake providers.

use std::{collections::BTreeMap, sync::Mutex};

use actix_web::HttpResponse;

use super::{respond::HttpError, routes::Incoming};
use crate::store::lock;

/// Gives a fake provider a behaviour. Returns false if either name is unknown.
type Control = dyn Fn(&str, &str) -> bool + Send + Sync;

pub(crate) struct Demo {
    control: Box<Control>,
    /// The behaviour that each provider was last given.
    in_force: Mutex<BTreeMap<String, String>>,
}

impl Demo {
    #[cfg(feature = "cli")]
    pub fn new(control: impl Fn(&str, &str) -> bool + Send + Sync + 'static) -> Self {
        Self { control: Box::new(control), in_force: Mutex::default() }
    }

    pub(super) fn behaviours(&self) -> HttpResponse {
        HttpResponse::Ok().json(&*lock(&self.in_force))
    }

    pub(super) fn set_behaviour(&self, incoming: &Incoming) -> Result<HttpResponse, HttpError> {
        let (provider, behaviour): (String, String) = incoming.parameter()?;
        (self.control)(&provider, &behaviour)
            .ok_or_else(|| HttpError::new(404, "not_found", "the demo has no such button"))?;
        lock(&self.in_force).insert(provider, behaviour);
        Ok(HttpResponse::NoContent().finish())
    }
}
