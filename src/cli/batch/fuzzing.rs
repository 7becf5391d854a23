//! What must hold for any bytes as a batch's files.

use std::fs;

use super::{Ended, Input, Output};
use crate::{Error, api::JobRequest, types::Api, wire::Request};

/// An input, a form feed, and an earlier output. That is left alone if refused, and otherwise ends with each line once.
pub fn batch(data: &[u8]) {
    let path = |name| std::env::temp_dir().join(format!("understudy-fuzz-{}.{name}", std::process::id()));
    let (lines, earlier) = data.split_at(memchr::memchr(b'\x0c', data).unwrap_or(data.len()));
    fs::write(path("in"), lines).unwrap();
    let Ok(mut input) = Input::open(&path("in"), 512) else { return };
    input.fingerprint = "same".into();
    let earlier = earlier.get(1..).unwrap_or_default();
    fs::write(path("out"), earlier).unwrap();
    let Ok(mut output) = Output::open(&path("out"), &input) else {
        return assert_eq!(fs::read(path("out")).unwrap(), earlier);
    };
    let lines: Vec<_> = input.lines().unwrap().map(Result::unwrap).collect();
    let numbers: Vec<_> = lines.iter().map(|line| line.number).collect();
    assert_eq!(numbers.len() as u64, input.requests);
    for line in lines {
        let (custom_id, job) = line.text.map_or_else(|error| (None, Err(error)), JobRequest::from_line);
        let error = job.and_then(|job| Request::parse(job.api, job.body)).err().unwrap_or(Error::internal());
        if !output.has(line.number) {
            let ended = Ended { number: line.number, size: 0, custom_id, api: Api::Chat, result: Some(Err(error)) };
            output.write(&ended).unwrap();
        }
    }
    let done = output.done();
    drop(output);
    let resumed = Output::open(&path("out"), &input).ok().unwrap();
    assert!(resumed.done() == done && numbers.iter().all(|number| resumed.has(*number)));
}
