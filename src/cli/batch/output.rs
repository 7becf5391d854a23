//! A batch's output, format 1: OpenAI's batch lines, each led by an `understudy` object that says which line of which
//! input it answers. So the file alone tells what is left to do.

use std::{
    collections::HashSet,
    fs::{File, TryLockError},
    io::{self, BufRead, BufReader, Write},
    path::Path,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{json, value::RawValue};

use super::{Ended, Input};
use crate::{Usd, cli::CommandError, wire::protocol};

const FORMAT: u32 = 1;
const LINE_START: &[u8] = br#"{"understudy":"#;
/// A killed process loses nothing that was written. This bounds what a power cut can.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Mark<'a> {
    format: u32,
    input: &'a str,
    line: u64,
    #[serde(skip_deserializing)]
    provider: Option<&'a str>,
    #[serde(skip_deserializing)]
    cost_usd: Option<Usd>,
}

#[derive(Deserialize)]
struct Written<'a> {
    #[serde(borrow)]
    understudy: Mark<'a>,
    error: Option<IgnoredAny>,
}

#[derive(Serialize)]
struct Line<'a> {
    understudy: Mark<'a>,
    id: String,
    custom_id: &'a RawValue,
    response: Option<Response<'a>>,
    error: Option<serde_json::Value>,
}

#[derive(Serialize)]
struct Response<'a> {
    status_code: u16,
    body: &'a RawValue,
}

pub(super) struct Output {
    file: File,
    fingerprint: String,
    done: HashSet<u64>,
    pub failed: u64,
    synced_at: Instant,
}

impl Output {
    /// Starts a new output, or carries on one that was begun for the same input.
    pub fn open(path: &Path, input: &Input) -> Result<Self, CommandError> {
        let refused = |why: &str| CommandError::Usage(format!("`{}` {why}", path.display()));
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path)
            .map_err(|error| refused(&format!("cannot be written: {error}")))?;
        if !file.metadata()?.is_file() {
            return Err(refused("must be a file, because it is also the record of what is done"));
        }
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(refused("is being written by another process"));
        }
        let mut output = Self {
            file,
            fingerprint: input.fingerprint.clone(),
            done: HashSet::new(),
            failed: 0,
            synced_at: Instant::now(),
        };
        let mut reader = BufReader::new(&output.file);
        let mut line = Vec::new();
        let mut whole_length = 0;
        for number in 1.. {
            line.clear();
            reader.read_until(b'\n', &mut line)?;
            let is_torn = !line.ends_with(b"\n")
                && (line.starts_with(LINE_START) || LINE_START.starts_with(&line) || (number > 1 && line[0] == 0));
            if is_torn && serde_json::from_slice::<Written>(&line).is_err() {
                break;
            }
            let foreign = |_| refused(&format!("is not a batch's output (see its line {number}), so it is left alone"));
            let Written { understudy: mark, error } = serde_json::from_slice(&line).map_err(foreign)?;
            if mark.format != FORMAT {
                return Err(refused(&format!("has format {}, and this release writes format {FORMAT}", mark.format)));
            }
            if mark.input != input.fingerprint {
                return Err(refused(
                    "answers an input that has since changed; restore the input, or name another output",
                ));
            }
            output.failed += u64::from(output.done.insert(mark.line) && error.is_some());
            whole_length += line.len() as u64;
            // An editor may have taken the last line's end.
            if !line.ends_with(b"\n") {
                (&output.file).write_all(b"\n")?;
                whole_length += 1;
                break;
            }
        }
        output.file.set_len(whole_length)?;
        Ok(output)
    }

    pub fn has(&self, number: u64) -> bool {
        self.done.contains(&number)
    }

    pub fn done(&self) -> u64 {
        self.done.len() as u64
    }

    pub fn write(&mut self, ended: &Ended) -> io::Result<()> {
        let Some(result) = &ended.result else { return Ok(()) };
        let number = ended.number;
        let reply = result.as_ref().ok();
        let (status_code, body) = match result {
            Ok(reply) => (200, Some(reply.bytes().clone())),
            Err(error) => {
                (error.http_status(), (!error.attempts().is_empty()).then(|| protocol::error_body(ended.api, error)))
            }
        };
        let custom_id = ended.custom_id.clone().unwrap_or_else(|| format!("\"line-{number}\"").into());
        let provider = reply.map(|reply| reply.provider());
        let cost_usd = reply.and_then(|reply| reply.cost().usd());
        let line = Line {
            understudy: Mark { format: FORMAT, input: &self.fingerprint, line: number, provider, cost_usd },
            id: format!("batch_req_{number}"),
            custom_id: serde_json::from_slice(&custom_id)?,
            response: body
                .as_deref()
                .and_then(|body| serde_json::from_slice(body).ok())
                .map(|body| Response { status_code, body }),
            error: result
                .as_ref()
                .err()
                .map(|error| json!({"code": error.kind().as_str(), "message": format!("line {number}: {error}")})),
        };
        // Line ends in a provider's JSON can only be white space. One write keeps a line whole under a kill.
        let mut bytes = serde_json::to_vec(&line)?;
        bytes.retain(|byte| !matches!(byte, b'\n' | b'\r'));
        bytes.push(b'\n');
        self.file.write_all(&bytes)?;
        self.done.insert(number);
        self.failed += u64::from(reply.is_none());
        if self.synced_at.elapsed() >= SYNC_INTERVAL { self.sync() } else { Ok(()) }
    }

    pub fn sync(&mut self) -> io::Result<()> {
        self.synced_at = Instant::now();
        self.file.sync_data()
    }
}
