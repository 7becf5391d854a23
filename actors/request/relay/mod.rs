//! Passes a provider's stream on to the caller, until it is whole or cannot go on.

mod downstream;
mod pace;
mod recovery;
mod silence;

use std::{future::poll_fn, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use tokio::{sync::mpsc, time::sleep_until};

use self::{
    downstream::{Downstream, join},
    pace::PaceMeter,
    silence::Silence,
};
use super::{
    Caller, RequestTask,
    failover::FailoverLoop,
    in_flight::{InFlight, WATCH_AFTER},
    sticky,
};
use crate::{
    actors::now,
    api::{ReplyMeta, ReplyStream, StreamItem},
    clock::timer_for,
    policy::request::{Delivered, Recovery},
    store::MemoryPermit,
    types::{Error, ErrorKind, Failure},
    upstream::UpstreamStream,
    wire::{Continuation, Request, Transcript, final_response},
};

/// Runs of events that are buffered for a slow caller. Beyond that, the provider waits.
const BUFFERED_RUNS: usize = 4;

pub(super) struct Relay<'a> {
    failover: &'a mut FailoverLoop,
    /// The request as the caller made it. Its body is dropped once nothing can need it.
    original: Arc<Request>,
    request_memory: &'a mut MemoryPermit,
    /// The stream can still be recovered if it breaks off.
    is_recoverable: bool,
    /// The response is to be kept as a stored conversation.
    keeps_copy: bool,
    downstream: Downstream,
}

/// One provider's side of the stream.
struct Upstream {
    attempt: InFlight,
    stream: Box<UpstreamStream>,
    silence: Silence,
    pace: PaceMeter,
}

impl Upstream {
    fn new(attempt: InFlight, stream: Box<UpstreamStream>) -> Self {
        let silence = Silence::new(&attempt.permit.provider.settings().timeouts, now());
        let mut upstream = Self { attempt, stream, silence, pace: PaceMeter::default() };
        upstream.on_chunk();
        upstream
    }

    /// Tells the timeouts and the permit of the chunk that was last read.
    fn on_chunk(&mut self) {
        let now = now();
        self.attempt.permit.record_usage(&self.stream);
        if !self.silence.on_chunk(&self.stream.reader, now) {
            return;
        }
        self.attempt.permit.on_content(now);
        self.attempt.watch_from(now + WATCH_AFTER);
        // Reasoning may be hidden or summarised, so only the answer has a pace.
        if self.stream.reader.has_answer()
            && let Some(per_token) = self.pace.on_content(self.stream.reader.estimated_output_tokens(), now)
        {
            self.attempt.permit.report_pace(per_token);
        }
    }
}

/// Why events stopped being passed on.
enum StopReason {
    /// The stream is whole. These are its last events, which the caller has not been sent.
    Whole(Bytes),
    Cut(Failure),
    /// It has been silent this long, and its model is stalled.
    Stalled(Duration),
    CallerLeft,
    CallerIdle,
}

impl<'a> Relay<'a> {
    pub async fn run(
        task: &'a mut RequestTask,
        attempt: InFlight,
        stream: Box<UpstreamStream>,
        caller: &mut Caller<ReplyStream>,
    ) {
        let (sender, receiver) = mpsc::channel(BUFFERED_RUNS + 1);
        // Reserves a channel slot for the last message, so that it fits when the channel is full.
        let Ok(last_slot) = sender.clone().try_reserve_owned() else { return };
        let FailoverLoop { context, request, trace, .. } = &mut task.failover;
        trace.on_first_token(now());
        sticky::record_holder(context, stream.reader.stored_id.clone(), &attempt);
        let so_far = attempt.permit.attempt(None, now());
        let meta = ReplyMeta::new(
            &so_far,
            [&trace.attempts[..], std::slice::from_ref(&so_far)].concat(),
            None,
            &trace.request,
        );
        caller.reply(Ok(ReplyStream::new(request.api, meta, receiver)));

        let stopped = context.router.stopped.clone();
        let mut relay = Self::new(task, sender, attempt.permit.provider.settings().timeouts.idle);
        let result = tokio::select! {
            biased;
            result = relay.relay_to_end(Upstream::new(attempt, stream)) => result,
            () = stopped.notified() => Err(Error::shutting_down()),
        };
        let (result, stream) = match result {
            Ok((meta, stream)) => (Ok(meta), Some(stream)),
            Err(error) => (Err(error), None),
        };
        // A request whose caller has left counts as abandoned, and not as lost.
        if result.is_ok() || !relay.downstream.sender.is_closed() {
            relay.failover.trace.finish(result.as_ref());
        }
        last_slot.send(StreamItem::End(Box::new(result)));
        OptionFuture::from(stream.map(UpstreamStream::drain)).await;
    }

    fn new(task: &'a mut RequestTask, sender: mpsc::Sender<StreamItem>, idle: Duration) -> Self {
        let RequestTask { failover, cache, memory } = task;
        let continues =
            |delivered| failover.plan.recovery(delivered, failover.context.config()) == Some(Recovery::Continue);
        let transcript = if continues(Delivered::Text) && Continuation::is_possible(&failover.request) {
            Some(Transcript::holding(&failover.request))
        } else {
            (continues(Delivered::Reasoning) || cache.is_leader()).then(Transcript::default)
        };
        let transcript_memory = memory.another();
        Self {
            original: failover.request.clone(),
            is_recoverable: true,
            keeps_copy: failover.context.shared().conversations.wants(&failover.request),
            downstream: Downstream {
                sender,
                cache: std::mem::take(cache),
                transcript,
                transcript_memory,
                continuation: None,
                idle,
            },
            request_memory: memory,
            failover,
        }
    }

    async fn relay_to_end(&mut self, mut upstream: Upstream) -> Result<(ReplyMeta, Box<UpstreamStream>), Error> {
        loop {
            upstream = match self.forward(&mut upstream).await {
                StopReason::Whole(last) => {
                    upstream.attempt.permit.pace =
                        upstream.pace.of_short_answer(upstream.stream.reader.estimated_output_tokens());
                    return Ok((self.finish(upstream.attempt, last).await?, upstream.stream));
                }
                StopReason::Cut(failure) => Box::pin(self.on_cut(upstream, failure)).await?,
                StopReason::Stalled(silence) => Box::pin(self.on_stalled(upstream, silence)).await?,
                reason @ (StopReason::CallerLeft | StopReason::CallerIdle) => {
                    return Err(self.abandon(upstream, &reason));
                }
            };
        }
    }

    /// Passes events on for as long as they come and are wanted.
    async fn forward(&mut self, upstream: &mut Upstream) -> StopReason {
        let sender = self.downstream.sender.clone();
        let no_followers = OptionFuture::from(self.downstream.cache.no_followers());
        let mut unwanted = pin!(async {
            sender.closed().await;
            no_followers.await;
        });
        let mut timer = pin!(sleep_until(timer_for(upstream.silence.deadline())));
        let mut failure = None;
        loop {
            if let Err(reason) = self.forward_ready(upstream).await {
                return reason;
            }
            if let Some(failure) = failure {
                return StopReason::Cut(failure);
            }
            let Upstream { attempt, stream, silence, .. } = upstream;
            let is_complete = stream.reader.is_complete();
            let watch_at = attempt.watch_at().filter(|_| !is_complete);
            timer.as_mut().reset(timer_for(watch_at.map_or(silence.deadline(), |at| at.min(silence.deadline()))));
            let read = tokio::select! {
                biased;
                () = &mut unwanted => return if is_complete { StopReason::Whole(Bytes::new()) } else { StopReason::CallerLeft },
                read = stream.advance() => read,
                _ = poll_fn(|cx| attempt.poll_overdue(cx, now())), if !is_complete => {
                    return StopReason::Stalled(now() - silence.last_content);
                }
                () = &mut timer => match now() >= silence.deadline() {
                    true if is_complete => stream.end(),
                    true => Err(silence.timeout()),
                    false => continue,
                },
            };
            failure = read.err();
            upstream.on_chunk();
        }
    }

    /// Passes on the events that have been read.
    async fn forward_ready(&mut self, upstream: &mut Upstream) -> Result<(), StopReason> {
        self.release_unneeded(&upstream.stream);
        while let Some(run) = upstream.stream.ready.pop_front() {
            let events = self.downstream.rewrite(run).map_err(StopReason::Cut)?;
            if upstream.stream.is_over() && upstream.stream.ready.is_empty() {
                return Err(StopReason::Whole(events));
            }
            let is_caller_behind = self.downstream.sender.capacity() == 0;
            self.downstream.send_events(events).await?;
            if is_caller_behind {
                upstream.pace.restart();
            }
        }
        if upstream.stream.is_over() { Err(StopReason::Whole(Bytes::new())) } else { Ok(()) }
    }

    /// What the caller has been sent, as far as that is known without decoding it.
    fn delivered(&self, stream: &UpstreamStream) -> Delivered {
        if stream.reader.has_answer() { Delivered::Text } else { Delivered::Reasoning }
    }

    /// How the stream would be recovered if it broke off now.
    fn recovery(&self, stream: &UpstreamStream) -> Option<Recovery> {
        self.failover.plan.recovery(self.delivered(stream), self.failover.context.config())
    }

    /// Frees the request's body and the transcript, as soon as no recovery can need them.
    fn release_unneeded(&mut self, stream: &UpstreamStream) {
        if !self.is_recoverable || self.recovery(stream).is_some() {
            return;
        }
        self.is_recoverable = false;
        if !self.downstream.cache.is_leader() {
            self.downstream.drop_transcript();
        }
        if !self.keeps_copy {
            self.original = Arc::new(self.original.without_body());
            self.request_memory.release();
        }
        self.failover.request = self.original.clone();
    }

    /// Ends a whole stream with its `last` events.
    async fn finish(&mut self, mut attempt: InFlight, last: Bytes) -> Result<ReplyMeta, Error> {
        let record = attempt.finish(None, now());
        let last = join(last, self.downstream.closing_events(record.usage));
        // The copy comes first, since the caller may follow up as soon as it has the last event.
        if self.keeps_copy
            && let Some(response) = final_response(&last)
        {
            let context = &self.failover.context;
            // No provider has stored an answer that two have written.
            let holder = self.downstream.continuation.is_none().then(|| attempt.permit.provider.settings().issuer);
            Box::pin(context.shared().conversations.keep(
                &context.options.credential,
                &self.original,
                response,
                holder,
            ))
            .await;
        }
        if let Err(reason @ StopReason::CallerIdle) = self.downstream.send_events(last).await {
            self.failover.trace.attempts.push(record);
            return Err(self.cut_error(format!("the stream was closed: {}", why_closed(&reason))));
        }
        if let Some(transcript) = &self.downstream.transcript {
            self.downstream.cache.store(
                transcript.sent(),
                &record,
                &self.failover.plan.candidates()[attempt.candidate],
            );
        }
        let mut meta = self.failover.trace.take_meta(record);
        meta.usage += self.downstream.continuation.as_ref().map_or_default(|continuation| continuation.earlier);
        Ok(meta)
    }

    /// Ends a stream that the caller no longer reads.
    fn abandon(&mut self, mut upstream: Upstream, reason: &StopReason) -> Error {
        let why = why_closed(reason);
        self.failover.trace.attempts.push(upstream.attempt.finish(Some(&Failure::abandoned(why)), now()));
        self.cut_error(format!("the stream was closed: {why}"))
    }

    fn cut_error(&mut self, headline: String) -> Error {
        Error::new(ErrorKind::Cut, headline).with_attempts(std::mem::take(&mut self.failover.trace.attempts))
    }
}

fn why_closed(reason: &StopReason) -> &'static str {
    if matches!(reason, StopReason::CallerIdle) { "the reader took nothing for `idle`" } else { "the caller left" }
}
