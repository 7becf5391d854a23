//! A batch's input, read a line at a time.

use std::{
    fs::{File, Metadata},
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    time::SystemTime,
};

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;

use crate::{Error, cli::CommandError, store::CacheKey};

pub(super) struct Input {
    path: PathBuf,
    longest_line: usize,
    /// Its length and time of change when it was first read.
    stamp: (u64, SystemTime),
    /// Lines that are not blank.
    pub requests: u64,
    /// Changes when any request or its line's number does.
    pub fingerprint: String,
}

pub(super) struct Line {
    /// From 1, as an editor counts.
    pub number: u64,
    pub text: Result<Bytes, Error>,
}

impl Line {
    pub fn size(&self) -> usize {
        self.text.as_ref().map_or(0, Bytes::len)
    }
}

fn stamp_of(metadata: &Metadata) -> io::Result<(u64, SystemTime)> {
    Ok((metadata.len(), metadata.modified()?))
}

impl Input {
    pub fn open(path: &Path, longest_line: usize) -> Result<Self, CommandError> {
        let refused = |why: String| CommandError::Usage(format!("`{}` {why}", path.display()));
        let unreadable = |error: io::Error| refused(format!("cannot be read: {error}"));
        let metadata = path.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(refused("must be a file, because it is read twice".into()));
        }
        let mut input = Self {
            path: path.into(),
            longest_line,
            stamp: stamp_of(&metadata)?,
            requests: 0,
            fingerprint: String::new(),
        };
        let mut digest = Context::new(&SHA256);
        for line in input.lines().map_err(unreadable)? {
            let Line { number, text } = line.map_err(unreadable)?;
            let text = text.unwrap_or_default();
            if input.requests == 0 && (text.contains(&0) || text.starts_with(b"[") || text == "{") {
                return Err(refused(
                    "is not JSON Lines: save it as UTF-8, with one whole JSON object on each line".into(),
                ));
            }
            if input.requests == 0 && memchr::memmem::find(&text, b"}\r{").is_some() {
                return Err(refused("ends its lines with CR alone: save it with LF or CRLF".into()));
            }
            [&number.to_le_bytes()[..], &text, b"\n"].iter().for_each(|part| digest.update(part));
            input.requests += 1;
        }
        Ok(Self { fingerprint: CacheKey::of([digest.finish().as_ref()]).to_hex(), ..input })
    }

    /// The lines that are not blank.
    pub fn lines(&self) -> io::Result<impl Iterator<Item = io::Result<Line>> + use<>> {
        let mut reader = BufReader::new(File::open(&self.path)?);
        let mut number = 0;
        let limit = self.longest_line;
        let stamp = self.stamp;
        let mut next = move || loop {
            if stamp_of(&reader.get_ref().metadata()?)? != stamp {
                return Err(io::Error::other("the input changed while it was in use; restore it to resume"));
            }
            let mut line = Vec::new();
            if reader.by_ref().take(limit as u64 + 2).read_until(b'\n', &mut line)? == 0 {
                return Ok(None);
            }
            number += 1;
            if line.len() > limit && !line.ends_with(b"\n") {
                reader.skip_until(b'\n')?;
                return Ok(Some(Line {
                    number,
                    text: Err(Error::invalid(format!("the line is longer than `max_body` ({limit} bytes)"))),
                }));
            }
            let line = Bytes::from(line);
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            if !text.is_empty() {
                return Ok(Some(Line { number, text: Ok(line.slice_ref(text)) }));
            }
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }
}
