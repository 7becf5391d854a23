//! The second half of admission when limits are shared through Redis.

use super::{Call, flight::Asking};
use crate::{
    actors::{
        now,
        permit::Permit,
        sharing::{self, Sharing},
    },
    config::OnLimit,
    store::redis::Claim,
    types::{Priority, Usd},
};

impl Call {
    pub(super) fn needs_booking(&self, seat: usize, permit: &Permit) -> bool {
        let is_governed = |redis: &Sharing| redis.quota.governs(self.target(seat).slot, permit.model());
        !permit.is_cleared && (self.acting_job().is_some() || self.home.shared.redis.as_ref().is_some_and(is_governed))
    }

    fn acting_job(&self) -> Option<&String> {
        self.options.job.as_ref().filter(|_| self.request.has_side_effects())
    }

    /// Asks the other routers' leave. A request that would wait for this provider anyway says so now, which spares it
    /// a second round trip.
    pub(super) fn book(&self, seat: usize, permit: Box<Permit>, is_waiting: bool) -> Vec<Asking> {
        let (target, reservation) = (self.target(seat), permit.reservation());
        let would_wait =
            is_waiting || self.plan.seats().len() == 1 || target.provider.endpoint().on_limit == OnLimit::Wait;
        let claim = Claim {
            provider: target.slot,
            model: permit.model().clone(),
            tokens: permit.reserved_tokens(),
            position: (reservation.usd > Usd::ZERO).then_some(reservation.position),
            waits_until: would_wait.then(|| self.plan.patience_ends(self.config(), now())),
            is_background: self.options.priority == Priority::Background,
        };
        vec![Asking::redis(seat, sharing::clear(permit, self.home.shared.clone(), claim, self.acting_job().cloned()))]
    }
}
