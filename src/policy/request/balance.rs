//! Load balancing: the order in which a request asks the targets of its route.

use std::time::Duration;

use aws_lc_rs::digest;
use rand::{Rng, RngExt};

use crate::{config::Balance, types::Health};

/// The share of requests that ignore latency, so that a provider which was slow once can show that it is not.
const EXPLORATION_RATE: f64 = 0.05;

/// One target, with what orders it.
#[derive(Clone, Debug)]
pub(crate) struct Choice<'a> {
    /// Its index in the route.
    pub index: usize,
    pub name: &'a str,
    pub priority: u64,
    pub weight: u32,
    pub health: Health,
    /// Of answers only, so that failing fast does not look fast. Zero until the first.
    pub latency: Duration,
    pub in_flight: u64,
}

/// Sorts by priority, then health. Equals are shuffled by weight, in the same way every time for one `affinity`.
pub(crate) fn order(choices: &mut [Choice], balance: Balance, affinity: Option<&str>, rng: &mut impl Rng) {
    let rank = |choice: &Choice| (choice.priority, choice.health);
    choices.sort_by_key(rank);
    for equals in choices.chunk_by_mut(|a, b| rank(a) == rank(b)).filter(|equals| equals.len() > 1) {
        // The smallest of exponential draws falls on each in proportion to its weight. Positive floats sort as their bits.
        equals.sort_by_cached_key(|choice| {
            let chance = affinity.map_or_else(|| rng.random(), |key| fixed_chance(key, choice.name));
            (-(1.0 - chance).ln() / f64::from(choice.weight)).abs().to_bits()
        });
        let second_is_better = match balance {
            _ if affinity.is_some() => false,
            Balance::Weight => false,
            Balance::Latency => equals[1].latency < equals[0].latency && !rng.random_bool(EXPLORATION_RATE),
            Balance::InFlight => equals[1].in_flight < equals[0].in_flight,
        };
        if second_is_better {
            equals.swap(0, 1);
        }
    }
}

/// Rendezvous hashing: when a provider drops out, only its own keys move. SHA-256 is the same in every build, so
/// replicas agree.
fn fixed_chance(key: &str, provider: &str) -> f64 {
    let hash = digest::digest(&digest::SHA256, format!("{provider}\n{key}").as_bytes());
    let bits = hash.as_ref().first_chunk().map_or(0, |bytes| u32::from_be_bytes(*bytes));
    f64::from(bits) / 2f64.powi(32)
}

#[cfg(test)]
mod tests {
    use rand::{SeedableRng, rngs::SmallRng};

    use super::*;

    fn equals() -> Vec<Choice<'static>> {
        let choice = |(index, name)| Choice {
            index,
            name,
            priority: 1,
            weight: 1,
            health: Health::Healthy,
            latency: Duration::ZERO,
            in_flight: 0,
        };
        ["a", "b", "c"].into_iter().enumerate().map(choice).collect()
    }

    /// Who comes first for each of 3,000 requests.
    fn firsts(choices: &[Choice], balance: Balance, has_affinity: bool, seed: u64) -> Vec<usize> {
        let mut rng = SmallRng::seed_from_u64(seed);
        let first = |request: usize| {
            let mut choices = choices.to_vec();
            order(&mut choices, balance, has_affinity.then(|| request.to_string()).as_deref(), &mut rng);
            choices[0].index
        };
        (0..3000).map(first).collect()
    }

    fn tenths(firsts: &[usize]) -> [usize; 3] {
        [0, 1, 2].map(|index| (firsts.iter().filter(|first| **first == index).count() + 150) / 300)
    }

    #[test]
    fn priority_comes_before_health_and_health_before_weight() {
        let mut choices = equals();
        choices[0].weight = 1;
        choices[1].weight = 3;
        choices[2].weight = 6;
        assert_eq!(tenths(&firsts(&choices, Balance::Weight, false, 1)), [1, 3, 6]);
        choices[1].weight = 4;
        choices[2].health = Health::Degraded;
        assert_eq!(tenths(&firsts(&choices, Balance::Weight, false, 1)), [2, 8, 0]);
        choices[2].priority = 0;
        assert_eq!(tenths(&firsts(&choices, Balance::Weight, false, 1)), [0, 0, 10]);
    }

    #[test]
    fn two_choices_favour_the_quick_or_the_idle() {
        let mut choices = equals();
        for (n, choice) in (0..).zip(&mut choices) {
            choice.latency = Duration::from_secs(n);
            choice.in_flight = 2 - n;
        }
        assert_eq!(tenths(&firsts(&choices, Balance::InFlight, false, 1)), [0, 3, 7]);
        let by_latency = firsts(&choices, Balance::Latency, false, 1);
        assert!(tenths(&by_latency)[0] >= 6 && tenths(&by_latency)[2] == 0 && by_latency.contains(&2));
    }

    #[test]
    fn a_key_hashes_alike_in_every_build() {
        assert_eq!(fixed_chance("conversation 7", "a") * 2f64.powi(32), 74_752_070.0);
    }

    #[test]
    fn a_key_stays_with_its_provider_while_that_is_healthy() {
        let mut choices = equals();
        let before = firsts(&choices, Balance::Latency, true, 1);
        assert_eq!(tenths(&before), [3, 3, 3]);
        choices[0].health = Health::Degraded;
        let after = firsts(&choices, Balance::Latency, true, 2);
        assert!(before.iter().zip(&after).all(|(before, after)| *after != 0 && (before == after || *before == 0)));
    }
}
