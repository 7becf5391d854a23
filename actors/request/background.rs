//! A response that runs in the background is billed when it ends, whether or not its caller ever asks for it again.

use std::{rc::Rc, time::Duration};

use actix_http::{Method, header::HeaderMap};
use tokio::time::sleep;

use crate::{
    actors::{now, provider::DeferredCharge, router::RouterContext},
    policy::backoff::doubled,
    types::Api,
    upstream::Destination,
    wire::{Billing, Object, Stored, protocol},
};

const FIRST_POLL_DELAY: Duration = Duration::from_millis(250);
const MAX_POLL_DELAY: Duration = Duration::from_secs(15);
const MAX_RUNNING_TIME: Duration = Duration::from_hours(2);

/// Polls the response with this `id` until it ends, and settles its charge.
pub(super) fn settle_at_end(router: Rc<RouterContext>, provider: usize, id: String, charge: DeferredCharge) {
    actix_rt::spawn(async move {
        let billing = final_billing(&router, provider, id).await;
        // A shutdown books what is still reserved by itself.
        if !router.shared.is_stopping() {
            charge.settle(billing);
        }
    });
}

/// `None` if the response has been deleted, has ended without usage, or does not end.
async fn final_billing(router: &RouterContext, provider: usize, id: String) -> Option<Billing> {
    let to = Destination::Path(Method::GET, Stored::response(id).path()?);
    let give_up_at = now() + MAX_RUNNING_TIME;
    let mut polls = 0;
    while now() < give_up_at && !router.shared.is_stopping() {
        sleep(doubled(FIRST_POLL_DELAY, polls, MAX_POLL_DELAY)).await;
        polls += 1;
        match router.pass_through(provider, to.clone(), &HeaderMap::new(), &[]).await {
            Ok(body) => {
                let status = Object::parse(body.clone()).ok()?.get::<String>("status")?;
                if !matches!(&*status, "queued" | "in_progress") {
                    return protocol::billing_of(Api::Responses, &body);
                }
            }
            Err(failure) if failure.status == Some(404) => return None,
            Err(_) => {}
        }
    }
    None
}
