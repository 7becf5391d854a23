//! This process's share of one limit, for while Redis is unreachable.

use std::time::Instant;

use crate::{
    config::Limits,
    policy::provider::{
        TokenKind, Tokens,
        limiter::{Limiter, Load},
    },
};

/// One limit per minute, of an account or of a model.
#[derive(Clone, Debug)]
pub(super) struct SharedLimit {
    pub key: String,
    pub limit: u64,
    /// `None` if it counts calls.
    pub tokens: Option<TokenKind>,
}

impl SharedLimit {
    pub fn amount(&self, tokens: Tokens) -> u64 {
        self.tokens.map_or(1, |kind| tokens.of(kind))
    }
}

#[derive(Debug)]
pub(super) struct Share {
    limiter: Limiter,
    /// The latest start that is reserved. Reservations go in order, as they do in Redis.
    last: Instant,
}

impl Share {
    /// One of `parts` equal shares, which starts with its part of what all had `used`, oldest first.
    pub fn new(limit: &SharedLimit, parts: u64, used: &[(Instant, u64)], now: Instant) -> Self {
        let mut limits = Limits::default();
        let setting = match limit.tokens {
            None => &mut limits.rpm,
            Some(TokenKind::All) => &mut limits.tpm,
            Some(TokenKind::Input) => &mut limits.input_tpm,
            Some(TokenKind::Output) => &mut limits.output_tpm,
        };
        *setting = Some(limit.limit);
        let mut limiter = Limiter::share_of(&limits, parts);
        let mut all = 0;
        let mut own = 0;
        let mut last = now;
        for (at, amount) in used {
            // Rounding the running sum, and not each slot, keeps many small slots from adding up to too much.
            all += amount;
            let more = all.div_ceil(parts) - own;
            limiter.remember(more, *at);
            own += more;
            last = last.max(*at);
        }
        Self { limiter, last }
    }

    pub fn start_at(&self, tokens: Tokens, now: Instant) -> Instant {
        self.limiter.start_at(Load::default(), tokens, now.max(self.last))
    }

    pub fn reserve(&mut self, tokens: Tokens, start: Instant) {
        self.limiter.reserve(tokens, start);
        self.last = start;
    }

    pub fn settle(&mut self, reserved: Tokens, start: Instant, used: Option<Tokens>, now: Instant) {
        self.limiter.settle(reserved, start, used, now.max(self.last));
    }
}
