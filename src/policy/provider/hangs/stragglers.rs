//! How long comparable attempts take, and so when one of them is a straggler.

use std::{collections::VecDeque, time::Duration};

use crate::policy::samples::Estimate;

/// The longest latency is that of the last one to two times this many answers.
const GENERATION: u32 = 512;
/// An attempt is overtaken once this many that started after it have been answered.
const OVERTAKERS: usize = 5;
const MIN_LIMIT_WHEN_OVERTAKEN: Duration = Duration::from_millis(1500);
/// Without overtakers, every recent request may simply be a hard one. It is doubled until there are many answers.
const MIN_LIMIT_ALONE: Duration = Duration::from_secs(20);
/// With fewer answers than this, the longest says little about the next.
const MIN_ANSWERS: u32 = 10;
const MIN_LIMIT_WITHOUT_HISTORY: Duration = Duration::from_mins(4);
/// With this many answers the tail is well known, and an attempt is a straggler soon after it has passed them all.
const MANY_ANSWERS: u32 = 100;
const MAX_MARGIN: Duration = Duration::from_secs(30);

/// Times to first content, of a model's plain requests or of its streams.
#[derive(Debug, Default)]
pub(super) struct Latencies {
    answers: u32,
    /// Of this generation of answers, and of the one before.
    longest: [Duration; 2],
    /// The ids of the last few attempts that were answered.
    last_ids: VecDeque<u64>,
    overtaken_below: u64,
    median: Estimate<128, 50>,
    lower_quartile: Estimate<32, 25>,
    /// One bit for each of the last answers. A 1 took over three times the median.
    slow_answers: u16,
}

impl Latencies {
    /// Records any answer, however unusual, since it shows that an attempt can take this long and still succeed.
    pub fn record(&mut self, id: u64, latency: Duration) {
        self.answers = self.answers.checked_add(1).unwrap_or(GENERATION);
        if self.answers.is_multiple_of(GENERATION) {
            self.longest = [Duration::ZERO, self.longest[0]];
        }
        self.longest[0] = self.longest[0].max(latency);
        self.last_ids.push_back(id);
        if self.last_ids.len() == OVERTAKERS {
            self.overtaken_below = self.last_ids.iter().min().map_or(0, |id| self.overtaken_below.max(*id));
            self.last_ids.pop_front();
        }
        let is_slow = latency > Duration::from_secs(1) && self.ratio_to_usual(latency).is_some_and(|ratio| ratio > 3.0);
        self.slow_answers = self.slow_answers << 1 | u16::from(is_slow);
    }

    /// Counts an answer toward what is usual.
    pub fn learn(&mut self, latency: Duration) {
        self.median.push(latency);
        self.lower_quartile.push(latency);
    }

    pub fn median(&self) -> Option<Duration> {
        self.median.get()
    }

    pub fn quick(&self) -> Option<Duration> {
        self.lower_quartile.get()
    }

    pub fn longest(&self) -> Option<Duration> {
        (self.answers > 0).then(|| self.longest[0].max(self.longest[1]))
    }

    pub fn ratio_to_usual(&self, latency: Duration) -> Option<f64> {
        self.median().map(|median| latency.div_duration_f64(median.max(Duration::from_millis(1))))
    }

    /// Whether most of the last 16 answers were far slower than usual.
    pub fn has_slowed(&self) -> bool {
        self.slow_answers.count_ones() >= 12
    }

    pub fn is_overtaken(&self, id: u64) -> bool {
        id < self.overtaken_below && self.answers >= MIN_ANSWERS
    }

    /// The wait after which an attempt that later ones have overtaken is a straggler.
    pub fn limit_when_overtaken(&self) -> Duration {
        self.beyond_longest(3).max(MIN_LIMIT_WHEN_OVERTAKEN)
    }

    /// The same for any other attempt. If requests have little `time_left`, half of that is kept for the repeat.
    pub fn limit_alone(&self, time_left: Option<Duration>) -> Duration {
        let min = match self.answers {
            ..MIN_ANSWERS => MIN_LIMIT_WITHOUT_HISTORY,
            MIN_ANSWERS..MANY_ANSWERS => MIN_LIMIT_ALONE * 2,
            _ => MIN_LIMIT_ALONE,
        };
        // The wider the spread so far, the further the next attempt may lie beyond it.
        let spread = self.longest().and_then(|longest| self.ratio_to_usual(longest)).unwrap_or(0.0);
        let limit = self.beyond_longest((spread as u32).clamp(4, 16)).max(min);
        time_left.map_or(limit, |time_left| limit.min((time_left / 2).max(self.limit_when_overtaken())))
    }

    fn beyond_longest(&self, times: u32) -> Duration {
        let longest = self.longest().unwrap_or_default();
        if self.answers < MANY_ANSWERS { longest * times } else { longest + (longest / 2).min(MAX_MARGIN) }
    }
}
