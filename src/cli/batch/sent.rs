//! The lines with side effects that have been sent, so that a run which resumes after a kill does not send them again.
//!
//! They are kept beside the output, in `OUTPUT.sent`, which exists only while there are any. In format 1 each line is
//! a [`Mark`], and the last mark for a line counts.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Mutex,
};

use serde::{Deserialize, Serialize};

use crate::store::lock;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Mark {
    format: u32,
    line: u64,
    is_sent: bool,
}

pub(super) struct SentLines {
    path: PathBuf,
    lines: Mutex<HashSet<u64>>,
}

impl SentLines {
    /// Reads the marks of earlier runs. Those of an output that has since been deleted no longer count.
    pub fn open(output: &Path, is_resumed: bool) -> io::Result<Self> {
        let sent = Self { path: output.with_added_extension("sent"), lines: Mutex::default() };
        if !sent.path.exists() {
            return Ok(sent);
        }
        if !is_resumed {
            fs::remove_file(&sent.path)?;
            return Ok(sent);
        }
        let text = fs::read_to_string(&sent.path)?;
        // A torn mark was never followed by its request.
        for mark in text.lines().filter_map(|line| serde_json::from_str::<Mark>(line).ok()) {
            if mark.format != FORMAT {
                return Err(io::Error::other(format!("`{}` has format {}", sent.path.display(), mark.format)));
            }
            sent.apply(&mark);
        }
        Ok(sent)
    }

    fn apply(&self, mark: &Mark) {
        let mut lines = lock(&self.lines);
        if mark.is_sent {
            lines.insert(mark.line);
        } else {
            lines.remove(&mark.line);
        }
    }

    pub fn has(&self, line: u64) -> bool {
        lock(&self.lines).contains(&line)
    }

    /// Records on disk that a line is about to be sent.
    pub fn mark(&self, line: u64) -> io::Result<()> {
        self.write(&Mark { format: FORMAT, line, is_sent: true })
    }

    /// Records that no provider has run a line. If that cannot be written, the line errs toward "outcome unknown".
    pub fn unmark(&self, line: u64) {
        let _ = self.write(&Mark { format: FORMAT, line, is_sent: false });
    }

    fn write(&self, mark: &Mark) -> io::Result<()> {
        if self.has(mark.line) == mark.is_sent {
            return Ok(());
        }
        let mut file = File::options().append(true).create(true).open(&self.path)?;
        file.write_all(format!("\n{}", serde_json::to_string(mark)?).as_bytes())?;
        file.sync_data()?;
        self.apply(mark);
        Ok(())
    }

    /// Deletes the file, if every marked line `is_done`.
    pub fn close(&self, is_done: impl Fn(u64) -> bool) -> io::Result<()> {
        let is_needed = !lock(&self.lines).iter().copied().all(is_done);
        if is_needed || !self.path.exists() { Ok(()) } else { fs::remove_file(&self.path) }
    }
}
