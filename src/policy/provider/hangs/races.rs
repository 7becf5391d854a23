//! Which of a stalled model's calls are raced next.

use std::collections::BTreeMap;

/// Races at once, to begin with: thousands would knock over the provider that is still well.
const FIRST_WAVE: usize = 64;

/// Calls that would like to hear of a stall, oldest first. `R` is the way to tell one.
#[derive(Debug)]
pub(super) struct Races<R> {
    entrants: BTreeMap<u64, R>,
    running: usize,
    /// Each race that is won makes room for one more, so the width doubles with every wave.
    won: usize,
}

impl<R> Races<R> {
    pub fn new() -> Self {
        Self { entrants: BTreeMap::new(), running: 0, won: 0 }
    }

    pub fn enter(&mut self, serial: u64, entrant: R) {
        self.entrants.insert(serial, entrant);
    }

    pub fn withdraw(&mut self, serial: u64) {
        self.entrants.remove(&serial);
    }

    pub fn start(&mut self) -> Option<R> {
        if self.running >= FIRST_WAVE + self.won {
            return None;
        }
        let (_, entrant) = self.entrants.pop_first()?;
        self.running += 1;
        Some(entrant)
    }

    pub fn end(&mut self, won: bool) {
        self.running = self.running.saturating_sub(1);
        self.won += usize::from(won);
    }

    pub fn begin_afresh(&mut self) {
        self.won = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_first_and_only_wins_widen_the_wave() {
        let mut races = Races::new();
        (0..500).rev().for_each(|serial| races.enter(serial, serial));
        let mut first = 0;
        for (width, won) in [(64, false), (64, true), (128, true)] {
            let wave: Vec<_> = std::iter::from_fn(|| races.start()).collect();
            assert_eq!(wave, Vec::from_iter(first..first + width));
            wave.iter().for_each(|_| races.end(won));
            first += width;
        }
    }
}
