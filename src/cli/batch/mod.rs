//! `understudy batch`: a file of requests in, and a file of answers out, which is also the record of what is done.

mod estimate;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod input;
mod output;
mod progress;
mod sent;

use std::{cell::RefCell, io, path::PathBuf, sync::Arc};

use actix::Addr;
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::sync::watch;

use self::{
    input::{Input, Line},
    output::Output,
    progress::ProgressReport,
    sent::SentLines,
};
use super::{CommandError, SettingsFile, serve::stop_signals};
use crate::{
    Error, ErrorKind, Reply, Router, Understudy,
    actors::jobs::send_until_answered,
    api::{JobRequest, SideEffectsHook},
    types::Api,
};

/// A line that providers keep failing while they answer others gets an error line after this many rounds.
const MAX_FAILED_ROUNDS: u32 = 5;
/// No more lines are started while those in flight are this large together.
const MAX_BYTES_IN_FLIGHT: usize = 64 << 20;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// JSON Lines: request bodies, or lines of an OpenAI batch file
    input: PathBuf,
    /// Where the answers go. Run again with the same files to resume
    #[arg(long, short, value_name = "FILE", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// Estimate cost and time, and send nothing
    #[arg(long)]
    dry_run: bool,
    /// The most requests in flight at once
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    concurrency: u16,
    #[command(flatten)]
    settings: SettingsFile,
}

/// How one line ended.
struct Ended {
    number: u64,
    size: usize,
    custom_id: Option<bytes::Bytes>,
    api: Api,
    /// `None` if an interruption left it for the next run.
    result: Option<Result<Reply, Error>>,
}

pub(super) async fn run(arguments: &Arguments) -> Result<(), CommandError> {
    let config = arguments.settings.load_for_one_task()?;
    let input = Input::open(&arguments.input, config.server.max_body)?;
    let Some(path) = arguments.output.as_ref().filter(|_| !arguments.dry_run) else {
        return estimate::print(&input, config);
    };
    rlimit::increase_nofile_limit(u64::MAX)?;
    let mut stop = stop_signals()?;
    let system = Understudy::start(config)?;
    let is_resumed = path.exists();
    let mut output = Output::open(path, &input)?;
    let sent = Arc::new(SentLines::open(path, is_resumed)?);
    let router = system.router();
    let (stopping, is_stopping) = watch::channel(false);
    let progress = RefCell::new(ProgressReport::new(input.requests, output.done(), output.failed));

    let mut lines = input.lines()?;
    let mut running = FuturesUnordered::new();
    let mut bytes_in_flight = 0;
    loop {
        while !*is_stopping.borrow()
            && running.len() < usize::from(arguments.concurrency)
            && bytes_in_flight < MAX_BYTES_IN_FLIGHT
        {
            let Some(line) = lines.find(|line| !line.as_ref().is_ok_and(|line| output.has(line.number))).transpose()?
            else {
                break;
            };
            bytes_in_flight += line.size();
            running.push(answer(line, &router, is_stopping.clone(), &progress, &sent));
        }
        tokio::select! {
            ended = running.next() => {
                let Some(ended) = ended else { break };
                bytes_in_flight -= ended.size;
                output.write(&ended)?;
                if let Some(result) = &ended.result {
                    progress.borrow_mut().count(result);
                }
            }
            () = stop() => match stopping.send_replace(true) {
                false => progress.borrow_mut().say("Finishing the requests in flight. Press Ctrl-C again to stop at once."),
                true => break,
            },
        }
    }
    drop(running);
    output.sync()?;
    sent.close(|line| output.has(line))?;
    system.shutdown().await;
    progress.borrow().finish();
    match (input.requests - output.done(), output.failed) {
        (0, 0) => Ok(()),
        (0, failed) => Err(CommandError::Other(format!(
            "{failed} of {} lines have an error in `{}`",
            input.requests,
            path.display()
        ))),
        (left, _) => Err(io::Error::other(format!("{left} lines are left; run the same command to resume")).into()),
    }
}

async fn answer(
    line: Line,
    router: &Addr<Router>,
    mut is_stopping: watch::Receiver<bool>,
    progress: &RefCell<ProgressReport>,
    sent: &Arc<SentLines>,
) -> Ended {
    let number = line.number;
    let size = line.size();
    let (custom_id, job) = line.text.map_or_else(|error| (None, Err(error)), JobRequest::from_line);
    let (api, result) = match job {
        Ok(job) if sent.has(number) => {
            let message = "an earlier run was stopped after sending this request, which has side effects, so it is not sent again";
            (job.api, Some(Err(Error::new(ErrorKind::OutcomeUnknown, message))))
        }
        Ok(mut job) => {
            let marks = sent.clone();
            job.before_side_effects = Some(SideEffectsHook(Arc::new(move || marks.mark(number).is_ok())));
            let was_stopped = is_stopping.clone();
            let began_at = progress.borrow().answered;
            let should_retry = async |error: &Error, failed_rounds| {
                sent.unmark(number);
                progress.borrow_mut().note_wait(error);
                let others_pass = progress.borrow().answered > began_at;
                failed_rounds < if others_pass { MAX_FAILED_ROUNDS } else { 4 * MAX_FAILED_ROUNDS }
            };
            let result =
                send_until_answered(&job, router, is_stopping.wait_for(|is_stopping| *is_stopping), should_retry).await;
            let is_left = |error: &Error| {
                error.kind() == ErrorKind::ShuttingDown || (*was_stopped.borrow() && job.is_retryable(error))
            };
            (job.api, Some(result).filter(|result| !result.as_ref().is_err_and(is_left)))
        }
        Err(error) => (Api::Chat, Some(Err(error))),
    };
    Ended { number, size, custom_id, api, result }
}
