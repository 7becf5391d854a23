//! Passes a stream on to its caller, and finds it another provider if it breaks off and the caller wants that.

use std::{future::poll_fn, pin::pin, rc::Rc, time::Duration};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use tokio::{
    sync::mpsc::{self, error::TrySendError},
    time::{sleep, timeout},
};

use super::{
    Call, Caller, Found,
    flight::{Flight, Watch},
};
use crate::{
    actors::{ReplyStream, now, reply::Receipt, reply_stream::Piece},
    config::{OnCut, Timeouts},
    store::{Copy, Held, Lead, unix_time},
    types::{Api, Error, ErrorKind, Failure, Usage, spoken},
    upstream::{Answered, Flow},
    wire::{Continuation, Request},
};

/// Runs of events between us and a slow reader. Beyond that it is the provider that waits.
const BUFFERED_RUNS: usize = 4;
/// Once the answer is whole, its usage and end marker get this long.
const AFTER_FINISH: Duration = Duration::from_secs(5);
/// A longer stream is neither cached nor continued.
const LONGEST_TRANSCRIPT: usize = 16 << 20;

pub(super) fn replay(api: Api, copy: &Copy, receipt: Receipt) -> ReplyStream {
    let (sender, receiver) = mpsc::channel(2);
    for piece in [Piece::Events(copy.body.clone()), Piece::End(Box::new(Ok(receipt.clone())))] {
        let _ = sender.try_send(piece);
    }
    ReplyStream::new(api, receipt, receiver)
}

/// What is done about a cut.
#[derive(Clone, Copy, PartialEq)]
enum Remedy {
    None,
    Continue,
    Restart,
}

/// The caller's side of a stream, which outlasts any one provider's.
struct Outlet {
    sender: mpsc::Sender<Piece>,
    remedy: Remedy,
    keeps_copy: bool,
    /// The request as the caller made it.
    original: Rc<Request>,
    /// All that the caller has been sent, while the cache or a continuation may need it.
    transcript: Option<(Vec<u8>, Held)>,
    /// Set while a second model is finishing the text.
    continuation: Option<Continuation>,
    /// What the earlier parts of a continued text used.
    earlier: Usage,
}

/// Why a stream stopped flowing.
enum Halt {
    Whole,
    Cut(Failure),
    Stalled,
    Abandoned(&'static str),
}

impl Call {
    pub(super) async fn relay(&mut self, mut flight: Flight, flow: Box<Flow>, caller: &mut Caller<ReplyStream>) {
        let (sender, receiver) = mpsc::channel(BUFFERED_RUNS + 1);
        // The end has its place from the start, so that even a reader who has stopped will find it.
        let Ok(end) = sender.clone().try_reserve_owned() else { return };
        self.story.note_first_token(now());
        flight.read_meter(&flow);
        let so_far = flight.permit.attempt(None, now());
        let receipt = Receipt::new(&so_far, [&self.attempts[..], std::slice::from_ref(&so_far)].concat(), None);
        self.pin(flow.reader.stored_id.clone(), &so_far);
        caller.reply(Ok(ReplyStream::new(self.request.api, receipt, receiver)));

        let (home, mut outlet) = (self.home.clone(), self.outlet(sender));
        let result = tokio::select! {
            biased;
            result = self.relay_to_the_end(flight, flow, &mut outlet) => result,
            () = home.has_stopped.notified() => Err(Error::shutting_down()),
        };
        let (result, flow) =
            result.map_or_else(|error| (Err(error), None), |(receipt, flow)| (Ok(receipt), Some(flow)));
        if result.is_ok() || !outlet.sender.is_closed() {
            self.tell_end(result.as_ref());
        }
        end.send(Piece::End(Box::new(result)));
        OptionFuture::from(flow.map(Flow::drain)).await;
    }

    fn outlet(&mut self, sender: mpsc::Sender<Piece>) -> Outlet {
        let keeps_copy = self.home.shared.conversations.wants(&self.request);
        let remedy = match self.config().stream.on_cut {
            _ if self.options.restarts_on_cut && !self.request.has_side_effects() => Remedy::Restart,
            OnCut::Continue if Continuation::is_possible(&self.request) => Remedy::Continue,
            _ => Remedy::None,
        };
        if remedy == Remedy::None && !keeps_copy {
            self.request = Rc::new(self.request.without_body());
            self.held.release();
        }
        let is_recorded = remedy == Remedy::Continue || self.lead.is_some();
        let transcript = is_recorded.then(|| (Vec::new(), self.running.shared.buffers.share()));
        Outlet {
            sender,
            remedy,
            keeps_copy,
            original: self.request.clone(),
            transcript,
            continuation: None,
            earlier: Usage::default(),
        }
    }

    async fn relay_to_the_end(
        &mut self,
        mut flight: Flight,
        mut flow: Box<Flow>,
        outlet: &mut Outlet,
    ) -> Result<(Receipt, Box<Flow>), Error> {
        loop {
            let halt = self.pump(&mut flight, &mut flow, outlet).await;
            (flight, flow) = match halt {
                Halt::Whole => return Ok((self.conclude(flight, outlet).await, flow)),
                Halt::Abandoned(why) => return Err(self.abandon(flight, why)),
                Halt::Cut(failure) => Box::pin(self.take_over(flight, flow, Some(failure), outlet)).await?,
                Halt::Stalled => Box::pin(self.take_over(flight, flow, None, outlet)).await?,
            };
        }
    }

    fn abandon(&mut self, mut flight: Flight, why: &'static str) -> Error {
        self.attempts.push(flight.finish(Some(&Failure::abandoned(why)), now()));
        self.error(ErrorKind::Cut, format!("the stream was closed: {why}"))
    }

    /// Passes events on for as long as they come and are wanted.
    async fn pump(&mut self, flight: &mut Flight, flow: &mut Flow, outlet: &mut Outlet) -> Halt {
        let Timeouts { idle, first_token, .. } = flight.permit.provider.endpoint().timeouts;
        let (sender, deserted) = (outlet.sender.clone(), self.lead.as_ref().map(Lead::deserted));
        let mut unwanted = pin!(async {
            sender.closed().await;
            OptionFuture::from(deserted).await;
        });
        let (mut silence, mut progress, mut cut) = (pin!(sleep(idle)), 0, None);
        let (mut reached, mut moved_at) = (None, now());
        loop {
            if std::mem::replace(&mut progress, flow.reader.progress()) != progress || progress == 0 {
                flight.permit.flows(now());
            }
            flight.read_meter(flow);
            // The copy comes first, since the caller may follow up as soon as it has the last event.
            if outlet.keeps_copy
                && flow.is_over()
                && let Some(response) = flow.ready.back().and_then(|run| crate::wire::final_response(run))
            {
                Box::pin(self.keep_copy(response, flight.permit.provider.endpoint().issuer)).await;
            }
            while let Some(run) = flow.ready.pop_front() {
                if let Err(halt) = self.pass_on(run, outlet, idle).await {
                    return halt;
                }
            }
            if let Some(halt) = cut.take().map(Halt::Cut).or(flow.is_over().then_some(Halt::Whole)) {
                return halt;
            }
            let (now, is_complete) = (now(), flow.reader.is_complete());
            if matches!(flight.watch, Watch::Off) && outlet.remedy != Remedy::None && !is_complete {
                flight.watch = Watch::From(now);
            }
            if reached.replace((progress, is_complete)) != Some((progress, is_complete)) {
                moved_at = now;
            }
            // Keep-alives put off `idle`, but not for ever.
            let without_content = moved_at + if is_complete { AFTER_FINISH } else { first_token.max(idle) };
            silence.as_mut().reset(without_content.min(now + idle).into());
            cut = tokio::select! {
                biased;
                () = &mut unwanted => return if is_complete { Halt::Whole } else { Halt::Abandoned("the caller left") },
                advanced = flow.advance() => advanced.err(),
                () = poll_fn(|cx| flight.poll_stall(cx, now)), if !is_complete => return Halt::Stalled,
                () = &mut silence => match is_complete {
                    true => flow.end().err(),
                    false if without_content < now + idle => {
                        Some(Failure::timeout(format!("only keep-alives came for {}", spoken(without_content - moved_at))))
                    }
                    false => Some(Failure::timeout(format!("nothing came within `idle` ({})", spoken(idle)))),
                },
            };
        }
    }

    async fn pass_on(&mut self, mut run: Bytes, outlet: &mut Outlet, idle: Duration) -> Result<(), Halt> {
        if let Some(continuation) = &mut outlet.continuation {
            run = continuation
                .rewrite(&run)
                .map_err(|_| Halt::Cut(Failure::fault("the stream held an unreadable event")))?
                .into();
        }
        if let Some((transcript, held)) = &mut outlet.transcript {
            if transcript.len() + run.len() <= LONGEST_TRANSCRIPT && held.grow(run.len()) {
                transcript.extend_from_slice(&run);
            } else {
                (outlet.transcript, self.lead) = (None, None);
            }
        }
        if run.is_empty() { Ok(()) } else { self.send(Piece::Events(run), outlet, idle).await }
    }

    async fn send(&self, piece: Piece, outlet: &Outlet, idle: Duration) -> Result<(), Halt> {
        let is_taken = match outlet.sender.try_send(piece) {
            Err(TrySendError::Full(piece)) => {
                let sent = Box::pin(timeout(idle, outlet.sender.send(piece))).await;
                sent.map_err(|_| Halt::Abandoned("the reader took nothing for `idle`"))?.is_ok()
            }
            sent => sent.is_ok(),
        };
        let is_wanted = is_taken || self.lead.as_ref().is_some_and(Lead::has_followers);
        is_wanted.ok_or(Halt::Abandoned("the caller left"))
    }

    async fn conclude(&mut self, mut flight: Flight, outlet: &mut Outlet) -> Receipt {
        let (attempt, idle) = (flight.finish(None, now()), flight.permit.provider.endpoint().timeouts.idle);
        if let Some(end) = outlet.continuation.take().map(|mut continuation| continuation.end(attempt.usage)) {
            let _ = self.send(Piece::Events(end.into()), outlet, idle).await;
        }
        if let (Some(lead), Some((transcript, _))) = (self.lead.take(), &outlet.transcript) {
            lead.keep(transcript, attempt.clone(), now());
        }
        let mut receipt = self.receipt(attempt);
        receipt.usage += outlet.earlier;
        receipt
    }

    /// Finds the stream that follows one which was `cut`, or else has stalled. A stalled one may still win by resuming.
    async fn take_over(
        &mut self,
        mut flight: Flight,
        flow: Box<Flow>,
        cut: Option<Failure>,
        outlet: &mut Outlet,
    ) -> Result<(Flight, Box<Flow>), Error> {
        let (now, idle) = (now(), flight.permit.provider.endpoint().timeouts.idle);
        let mut used = outlet.earlier;
        used += flight.permit.attempt(cut.as_ref(), now).usage;
        let sequel = match outlet.remedy {
            _ if flow.reader.is_complete() => None,
            Remedy::Restart => Some((outlet.original.clone(), None)),
            Remedy::Continue => (outlet.transcript.as_ref())
                .and_then(|(seen, _)| Continuation::begin(&outlet.original, seen, used, unix_time().as_secs()))
                .map(|(request, continuation)| (Rc::new(request), Some(continuation))),
            Remedy::None => None,
        };
        let broke_off = format!("the stream from {} broke off", flight.permit.provider.endpoint().name);
        match (cut, sequel.is_some()) {
            (Some(failure), _) => {
                self.book_failure(&mut flight, &failure);
                drop((flight, flow));
            }
            (None, true) => self.flights.push(flight.awaiting(flow.until_content(), ("idle", idle), now)),
            (None, false) => {
                (flight.watch, outlet.remedy) = (Watch::Off, Remedy::None);
                return Ok((flight, flow));
            }
        }
        let Some((request, continuation)) = sequel else { return Err(self.error(ErrorKind::Cut, broke_off)) };

        // An answer from two providers is not one to keep, and no kept one can finish this.
        (self.lead, self.request) = (None, request);
        self.deadline = now + self.options.deadline.unwrap_or(self.config().timeouts.deadline);
        self.plan.renew(self.deadline);
        self.fail_over().await?;
        let found = tokio::select! {
            biased;
            () = outlet.sender.closed() => return Err(Error::new(ErrorKind::Cut, "the caller left")),
            found = self.search() => found,
        };
        let (mut flight, flow) = match found {
            Ok(Found::Live(flight, Answered::Stream(flow))) => (flight, flow),
            Ok(_) => return Err(Error::internal()),
            Err(error) => {
                return Err(error.retold(ErrorKind::Cut, format!("{broke_off}, and nobody could take it over")));
            }
        };
        let has_resumed = !flight.permit.flows(self::now());
        if !has_resumed {
            let provider = flight.permit.provider.endpoint().name.clone();
            self.pin(flow.reader.stored_id.clone(), &flight.permit.attempt(None, now));
            let seam = if continuation.is_some() { Piece::Continued(provider) } else { Piece::Restart(provider) };
            outlet.earlier = if continuation.is_some() { used } else { Usage::default() };
            outlet.continuation = continuation;
            if let Err(Halt::Abandoned(why)) = self.send(seam, outlet, idle).await {
                return Err(self.abandon(flight, why));
            }
        }
        Ok((flight, flow))
    }
}
