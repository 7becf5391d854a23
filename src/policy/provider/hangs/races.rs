//! Which attempts can be raced, and how many at once.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// After a stall, an eighth of the waiting attempts are raced at first, within these bounds. A busy model thus costs
/// little, and thousands of races do not knock over the backup.
const MIN_STALL_RACES: usize = 4;
const MAX_FIRST_STALL_RACES: usize = 64;
const FIRST_STRAGGLER_RACES: usize = 3;
/// How often a limit grows while no race ends.
const GROWTH_INTERVAL: Duration = Duration::from_secs(20);
/// How long won races are evidence that attempts get stuck.
const WIN_TTL: Duration = Duration::from_secs(30);

/// How a race ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RaceResult {
    /// The second attempt answered first.
    RacerWon,
    /// The original answered after all.
    OriginalWon,
    Undecided,
}

/// Attempts that are comparable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Group {
    /// It has had no content yet.
    Waiting {
        is_stream: bool,
        is_race: bool,
    },
    Streaming,
}

/// The attempts that want to be told of a race, each with its start. Only a group's oldest can be next.
#[derive(Debug)]
pub(super) struct Watchers<R>(BTreeMap<Group, BTreeMap<u64, (Instant, R)>>);

impl<R> Default for Watchers<R> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<R> Watchers<R> {
    pub fn insert(&mut self, group: Group, id: u64, started: Instant, watcher: R) {
        self.0.entry(group).or_default().insert(id, (started, watcher));
    }

    pub fn remove(&mut self, group: Group, id: u64) {
        if let Some(watchers) = self.0.get_mut(&group) {
            watchers.remove(&id);
        }
    }

    /// The oldest attempt of each group, with its id and its start.
    pub fn oldest(&self) -> impl Iterator<Item = (Group, u64, Instant)> {
        self.0.iter().filter_map(|(group, watchers)| {
            watchers.first_key_value().map(|(id, (started, _))| (*group, *id, *started))
        })
    }

    pub fn pop_oldest(&mut self, group: Group) -> Option<R> {
        self.0.get_mut(&group)?.pop_first().map(|(_, (_, watcher))| watcher)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Growth {
    /// Each win makes room for three more races, and time doubles the limit.
    Fast,
    /// Each win, and each interval, makes room for one more.
    Slow,
}

/// The number of races that may run at once. It grows with wins and with time, and a lost race takes the wins back.
#[derive(Debug)]
pub(super) struct RaceLimit {
    growth: Growth,
    initial: usize,
    /// The start of the growth with time.
    since: Instant,
    running: usize,
    wins: usize,
    last_win: Instant,
}

impl RaceLimit {
    pub fn for_stalls(now: Instant) -> Self {
        Self { growth: Growth::Fast, initial: MIN_STALL_RACES, since: now, running: 0, wins: 0, last_win: now }
    }

    pub fn for_stragglers(now: Instant) -> Self {
        Self { growth: Growth::Slow, initial: FIRST_STRAGGLER_RACES, ..Self::for_stalls(now) }
    }

    /// Starts small again, for a stall with this many `waiting` attempts.
    pub fn restart(&mut self, waiting: usize, now: Instant) {
        self.initial = (waiting / 8).clamp(MIN_STALL_RACES, MAX_FIRST_STALL_RACES);
        self.since = now;
        self.wins = 0;
    }

    pub fn has_wins(&self) -> bool {
        self.wins > 0
    }

    pub fn forget_old_wins(&mut self, now: Instant) {
        if now >= self.last_win + WIN_TTL {
            self.wins = 0;
        }
    }

    /// From when there is room for one more race.
    pub fn room_at(&self) -> Instant {
        let needed = self.running + 1;
        let intervals = match self.growth {
            Growth::Fast => needed.div_ceil(self.initial + 3 * self.wins).next_power_of_two().ilog2(),
            Growth::Slow => needed.saturating_sub(self.initial + self.wins) as u32,
        };
        self.since + GROWTH_INTERVAL * intervals
    }

    pub fn on_started(&mut self, now: Instant) {
        if self.growth == Growth::Slow && self.running < self.initial + self.wins {
            self.since = now;
        }
        self.running += 1;
    }

    pub fn on_ended(&mut self, result: RaceResult, now: Instant) {
        self.running = self.running.saturating_sub(1);
        match result {
            RaceResult::RacerWon => {
                self.wins += 1;
                self.last_win = now;
            }
            RaceResult::OriginalWon => {
                self.wins = 0;
                self.since = now;
            }
            RaceResult::Undecided => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::epoch;

    fn start_all(limit: &mut RaceLimit, now: Instant) -> usize {
        std::iter::from_fn(|| (limit.room_at() <= now).then(|| limit.on_started(now))).count()
    }

    #[test]
    fn only_wins_and_time_make_room_for_more_races() {
        let now = epoch();
        let mut limit = RaceLimit::for_stalls(now);
        for (expected, result) in [
            (4, RaceResult::Undecided),
            (4, RaceResult::RacerWon),
            (16, RaceResult::RacerWon),
            (64, RaceResult::OriginalWon),
        ] {
            assert_eq!(start_all(&mut limit, now), expected);
            (0..expected).for_each(|_| limit.on_ended(result, now));
        }
        assert_eq!([0, 1, 2].map(|intervals| start_all(&mut limit, now + GROWTH_INTERVAL * intervals)), [4, 4, 8]);
        let mut limit = RaceLimit::for_stragglers(now);
        assert_eq!([0, 1, 2].map(|intervals| start_all(&mut limit, now + GROWTH_INTERVAL * intervals)), [3, 1, 1]);
    }
}
