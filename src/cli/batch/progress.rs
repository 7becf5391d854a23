//! A batch's progress on stderr: one line that is redrawn on a terminal, and a line now and then in a log.

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use crate::{
    Error, ErrorKind, Reply, Usd,
    types::{format_duration, one_line},
};

/// The reason for a wait is given at most this often.
const EXPLAIN_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct ProgressReport {
    total: u64,
    done: u64,
    failed: u64,
    /// These three count this run only.
    pub answered: u64,
    unpriced: u64,
    cost: Usd,
    /// When this run began, and what was done by then.
    began: (Instant, u64),
    shown_at: Instant,
    explained_at: Option<Instant>,
    is_terminal: bool,
}

impl ProgressReport {
    pub fn new(total: u64, done: u64, failed: u64) -> Self {
        let now = Instant::now();
        let is_terminal = io::stderr().is_terminal();
        Self {
            total,
            done,
            failed,
            answered: 0,
            unpriced: 0,
            cost: Usd::ZERO,
            began: (now, done),
            shown_at: now,
            explained_at: None,
            is_terminal,
        }
    }

    pub fn count(&mut self, result: &Result<Reply, Error>) {
        let attempts = result.as_ref().map_or_else(Error::attempts, Reply::attempts);
        self.cost += attempts.iter().filter_map(|attempt| attempt.cost.usd()).sum();
        self.unpriced += u64::from(attempts.iter().any(|attempt| attempt.cost.usd().is_none()));
        self.done += 1;
        self.answered += u64::from(result.is_ok());
        self.failed += u64::from(result.is_err());
        if self.shown_at.elapsed() >= Duration::from_millis(if self.is_terminal { 200 } else { 10_000 }) {
            self.shown_at = Instant::now();
            let left =
                self.began.0.elapsed().mul_f64((self.total - self.done) as f64 / (self.done - self.began.1) as f64);
            let line = format!("{}, {} left", self.summary(), format_duration(left));
            if self.is_terminal { self.overwrite(&line) } else { self.say(&line) }
        }
    }

    pub fn note_wait(&mut self, error: &Error) {
        if error.kind() != ErrorKind::Throttled && self.explained_at.is_none_or(|at| at.elapsed() >= EXPLAIN_INTERVAL) {
            self.explained_at = Some(Instant::now());
            self.say(&format!("Waiting: {}", one_line(&error.to_string())));
        }
    }

    pub fn say(&self, text: &str) {
        self.overwrite(text);
        eprintln!();
    }

    pub fn finish(&self) {
        self.say(&self.summary());
    }

    fn summary(&self) -> String {
        let rate = (self.done - self.began.1) as f64 / self.began.0.elapsed().as_secs_f64();
        let unpriced = if self.unpriced > 0 { format!(" and {} unpriced", self.unpriced) } else { String::new() };
        format!(
            "{} of {} lines, {} failed, {rate:.1} a second, {}{unpriced} in this run",
            self.done, self.total, self.failed, self.cost
        )
    }

    /// On a terminal, this replaces the last progress line.
    fn overwrite(&self, text: &str) {
        eprint!("{}{text}", if self.is_terminal { "\r\x1b[K" } else { "" });
    }
}
