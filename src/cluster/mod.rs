//! What several processes share through Redis: limits, budgets, cooldowns, stored conversations and a job queue.
//!
//! The rest of the program knows only [`Cluster`]. Without the feature `redis` it is the twin in `local.rs`, which
//! shares nothing.

use std::{sync::Arc, time::Instant};

use crate::{policy::provider::Tokens, types::Usd};

cfg_select! {
    feature = "redis" => {
        mod redis;
        pub(crate) use self::redis::{Cluster, JobQueue, QuotaLease, TakenJob};
    }
    _ => {
        mod local;
        pub(crate) use self::local::{Cluster, QuotaLease};
    }
}

/// What one attempt needs of the shared limits and budgets.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "the local twin reads nothing"))]
pub(crate) struct QuotaRequest {
    /// The provider's index in the settings.
    pub provider: usize,
    pub model: Arc<str>,
    pub tokens: Tokens,
    /// What this process has spent and reserved at that provider today, with this attempt. `None` without a budget.
    pub committed: Option<Usd>,
    pub waits_until: Option<Instant>,
    pub is_background: bool,
}

/// A cooldown that a provider has given to another process.
pub(crate) struct SharedCooldown {
    pub provider: String,
    pub model: Arc<str>,
    pub until: Instant,
}

/// What all processes have spent and reserved on one day.
#[derive(Clone, Copy, Default)]
pub(crate) struct SharedSpend {
    pub at_provider: Usd,
    pub in_total: Usd,
}
