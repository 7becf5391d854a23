//! The order in which a request asks its candidates.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use rand::{Rng, RngExt};

use crate::{config::Balance, types::Health};

/// The share of requests that ignore latency, so that a provider which was slow once can show that it is not.
const EXPLORING: f64 = 0.05;

#[derive(Clone, Debug)]
pub(crate) struct Candidate<'a> {
    /// Its index in the route.
    pub index: usize,
    pub name: &'a str,
    pub priority: u32,
    pub weight: u32,
    pub health: Health,
    /// Of answers only, so that failing fast does not look fast. Zero until the first.
    pub latency: Duration,
    pub in_flight: u64,
}

/// Sorts by priority, then health. Equals are shuffled by weight, in the same way every time for one `affinity`.
pub(crate) fn order(candidates: &mut [Candidate], balance: Balance, affinity: Option<&str>, rng: &mut impl Rng) {
    let rank = |candidate: &Candidate| (candidate.priority, candidate.health);
    candidates.sort_by_key(rank);
    for equals in candidates.chunk_by_mut(|a, b| rank(a) == rank(b)).filter(|equals| equals.len() > 1) {
        // The smallest of exponential draws falls on each in proportion to its weight. Positive floats sort as their bits.
        equals.sort_by_cached_key(|candidate| {
            let chance = affinity.map_or_else(|| rng.random(), |key| fixed_chance(key, candidate.name));
            (-(1.0 - chance).ln() / f64::from(candidate.weight)).abs().to_bits()
        });
        let second_is_better = match balance {
            _ if affinity.is_some() => false,
            Balance::Weight => false,
            Balance::Latency => equals[1].latency < equals[0].latency && !rng.random_bool(EXPLORING),
            Balance::InFlight => equals[1].in_flight < equals[0].in_flight,
        };
        if second_is_better {
            equals.swap(0, 1);
        }
    }
}

/// Rendezvous hashing: when a provider drops out, only its own keys move.
fn fixed_chance(key: &str, provider: &str) -> f64 {
    let mut hasher = DefaultHasher::new();
    (key, provider).hash(&mut hasher);
    (hasher.finish() >> 11) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use rand::{SeedableRng, rngs::SmallRng};

    use super::*;

    fn equals() -> Vec<Candidate<'static>> {
        let candidate = |(index, name)| Candidate {
            index,
            name,
            priority: 1,
            weight: 1,
            health: Health::Healthy,
            latency: Duration::ZERO,
            in_flight: 0,
        };
        ["a", "b", "c"].into_iter().enumerate().map(candidate).collect()
    }

    /// Who comes first for each of 3,000 requests.
    fn firsts(candidates: &[Candidate], balance: Balance, has_affinity: bool, seed: u64) -> Vec<usize> {
        let mut rng = SmallRng::seed_from_u64(seed);
        let first = |request: usize| {
            let mut candidates = candidates.to_vec();
            order(&mut candidates, balance, has_affinity.then(|| request.to_string()).as_deref(), &mut rng);
            candidates[0].index
        };
        (0..3000).map(first).collect()
    }

    fn tenths(firsts: &[usize]) -> [usize; 3] {
        [0, 1, 2].map(|index| (firsts.iter().filter(|first| **first == index).count() + 150) / 300)
    }

    #[test]
    fn priority_comes_before_health_and_health_before_weight() {
        let mut candidates = equals();
        (candidates[0].weight, candidates[1].weight, candidates[2].weight) = (1, 3, 6);
        assert_eq!(tenths(&firsts(&candidates, Balance::Weight, false, 1)), [1, 3, 6]);
        (candidates[1].weight, candidates[2].health) = (4, Health::Degraded);
        assert_eq!(tenths(&firsts(&candidates, Balance::Weight, false, 1)), [2, 8, 0]);
        candidates[2].priority = 0;
        assert_eq!(tenths(&firsts(&candidates, Balance::Weight, false, 1)), [0, 0, 10]);
    }

    #[test]
    fn two_choices_favour_the_quick_or_the_idle() {
        let mut candidates = equals();
        for (n, candidate) in (0..).zip(&mut candidates) {
            (candidate.latency, candidate.in_flight) = (Duration::from_secs(n), 2 - n);
        }
        assert_eq!(tenths(&firsts(&candidates, Balance::InFlight, false, 1)), [0, 3, 7]);
        let by_latency = firsts(&candidates, Balance::Latency, false, 1);
        assert!(tenths(&by_latency)[0] >= 6 && tenths(&by_latency)[2] == 0 && by_latency.contains(&2));
    }

    #[test]
    fn a_key_stays_with_its_provider_while_that_is_healthy() {
        let mut candidates = equals();
        let before = firsts(&candidates, Balance::Latency, true, 1);
        assert_eq!(tenths(&before), [3, 3, 3]);
        candidates[0].health = Health::Degraded;
        let after = firsts(&candidates, Balance::Latency, true, 2);
        assert!(before.iter().zip(&after).all(|(before, after)| *after != 0 && (before == after || *before == 0)));
    }
}
