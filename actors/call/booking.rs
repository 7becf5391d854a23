//! The second half of admission when limits are shared through Redis.

use super::{Call, flight::Asking};
use crate::{
    actors::{now, permit::Permit, sharing},
    config::OnLimit,
    store::redis::Claim,
    types::{Priority, Usd},
};

impl Call {
    pub(super) fn needs_booking(&self, seat: usize, permit: &Permit) -> bool {
        let redis = self.home.shared.redis.as_ref();
        permit.booking.is_none()
            && redis.is_some_and(|redis| redis.quota.governs(self.target(seat).slot, permit.model()))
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
        let quota = self.home.shared.redis.as_ref().map(|redis| redis.quota.clone());
        quota.map(|quota| Asking::redis(seat, sharing::book(permit, quota, claim))).into_iter().collect()
    }
}
