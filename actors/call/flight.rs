//! A running attempt, and a request's place in a Provider's queue.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::sync::oneshot;
use tracing::Span;

use super::telling::record_attempt;
use crate::{
    actors::{
        permit::{Meter, Permit, RaceSlot},
        provider::{Admit, Handle, Progress, Waiter},
    },
    policy::{Ask, Place, Refusal},
    types::{Api, Attempt, Failure, Purpose, Race, Usd, Verdict, spoken},
    upstream::{Answered, Flow},
};

/// No stall is declared sooner, so a call that ends before this never has to ask about one.
pub(super) const WATCH_AFTER: Duration = Duration::from_secs(1);

/// Whether a flight is to be raced.
pub(super) enum Watch {
    Off,
    /// It will ask then to hear of a stall.
    From(Instant),
    Listening(oneshot::Receiver<RaceSlot>),
    /// It is being raced: for a stall, which takes a slot, or as a hedge.
    Raced(Option<RaceSlot>),
}

pub(super) struct Flight {
    pub seat: usize,
    pub permit: Box<Permit>,
    pub watch: Watch,
    /// Another attempt has run beside it.
    pub was_raced: bool,
    pub began: Instant,
    span: Span,
    /// The setting that bounds it, and that setting's value.
    limit: (&'static str, Duration),
    exchange: Option<LocalBoxFuture<'static, Result<Answered, Failure>>>,
}

/// What a flight can come to.
pub(super) enum News {
    Landed(Result<Answered, Failure>),
    Stalled,
}

impl Flight {
    pub fn new(seat: usize, permit: Box<Permit>, watch: Watch, span: Span, now: Instant) -> Self {
        Self { span, seat, permit, watch, was_raced: false, began: now, limit: ("", Duration::ZERO), exchange: None }
    }

    /// Waits on `exchange` for as long as `limit` allows from `began`.
    pub fn awaiting(
        self,
        exchange: impl Future<Output = Result<Answered, Failure>> + 'static,
        limit: (&'static str, Duration),
        began: Instant,
    ) -> Self {
        Self { exchange: Some(exchange.boxed_local()), limit, began, ..self }
    }

    pub fn is_raced(&self) -> bool {
        matches!(self.watch, Watch::Raced(_))
    }

    /// When [`poll`](Self::poll) has something to do that no waker announces.
    pub fn wake_at(&self) -> Instant {
        let timeout = self.began + self.limit.1;
        if let Watch::From(at) = self.watch { timeout.min(at) } else { timeout }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, now: Instant) -> Poll<News> {
        if let Some(Poll::Ready(result)) = self.exchange.as_mut().map(|exchange| exchange.poll_unpin(cx)) {
            self.exchange = None;
            match &result {
                Ok(Answered::Whole(reply, meta)) => {
                    self.permit.request_id.clone_from(&meta.request_id);
                    let output_tokens =
                        if self.permit.api() == Api::Embeddings { 0 } else { reply.body.len() as u64 / 4 };
                    self.permit.meter = Meter { billing: reply.billing, rest: meta.cooldown, output_tokens };
                }
                Ok(Answered::Stream(flow)) => {
                    self.permit.meter.rest = flow.meta.cooldown;
                    self.permit.request_id.clone_from(&flow.meta.request_id);
                }
                Err(_) => {}
            }
            return Poll::Ready(News::Landed(result));
        }
        let (setting, limit) = self.limit;
        if now >= self.began + limit {
            self.exchange = None;
            return Poll::Ready(News::Landed(Err(Failure::timeout(format!(
                "nothing came within `{setting}` ({})",
                spoken(limit)
            )))));
        }
        self.poll_stall(cx, now).map(|()| News::Stalled)
    }

    pub fn poll_stall(&mut self, cx: &mut Context<'_>, now: Instant) -> Poll<()> {
        if matches!(self.watch, Watch::From(at) if at <= now) {
            self.watch = Watch::Listening(self.permit.stall());
        }
        let Watch::Listening(turn) = &mut self.watch else { return Poll::Pending };
        self.watch = std::task::ready!(turn.poll_unpin(cx)).map_or(Watch::Off, |slot| Watch::Raced(Some(slot)));
        if self.is_raced() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Notes what a stream has used so far, in case it ends abruptly.
    pub fn read_meter(&mut self, flow: &Flow) {
        (self.permit.meter.billing, self.permit.meter.output_tokens) =
            (flow.reader.billing, flow.reader.estimated_output_tokens());
    }

    /// Ends the attempt: a success, unless there is a `failure`.
    pub fn finish(&mut self, failure: Option<&Failure>, now: Instant) -> Attempt {
        let attempt = self.permit.finish(failure, now);
        record_attempt(&std::mem::replace(&mut self.span, Span::none()), &attempt);
        let race = match attempt.verdict {
            Verdict::Success => Race::Won,
            Verdict::Abandoned => Race::Cancelled,
            _ => Race::Lost,
        };
        Attempt { race: self.was_raced.then_some(race), ..attempt }
    }
}

type Admission = Result<Box<Permit>, Refusal>;

/// An `Admit` that has not been answered. Dropping it gives up its place in the queue.
pub(super) struct Asking {
    pub seat: usize,
    answer: Answer,
    queued: Option<(Arc<Handle>, Arc<str>, Place)>,
}

enum Answer {
    FromProvider(oneshot::Receiver<Admission>),
    /// The Provider has given its permit, and the limits that routers share have yet to.
    #[cfg(feature = "redis")]
    FromRedis(LocalBoxFuture<'static, Admission>),
}

impl Asking {
    pub fn new(seat: usize, provider: &Arc<Handle>, ask: Ask, purpose: Purpose, committed: Usd) -> Self {
        let (reply, answer) = oneshot::channel();
        let queued = ask.waits_until.map(|_| (provider.clone(), ask.model.clone(), ask.place));
        provider.tell(Admit(ask, Waiter { reply, purpose, committed }));
        Self { seat, answer: Answer::FromProvider(answer), queued }
    }

    #[cfg(feature = "redis")]
    pub fn redis(seat: usize, booking: impl Future<Output = Admission> + 'static) -> Self {
        Self { seat, answer: Answer::FromRedis(booking.boxed_local()), queued: None }
    }

    /// `None` if the Provider dropped the question.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Admission>> {
        let answer = std::task::ready!(match &mut self.answer {
            Answer::FromProvider(answer) => answer.poll_unpin(cx).map(Result::ok),
            #[cfg(feature = "redis")]
            Answer::FromRedis(booking) => booking.poll_unpin(cx).map(Some),
        });
        self.queued = None;
        Poll::Ready(answer)
    }
}

impl Drop for Asking {
    fn drop(&mut self) {
        if let Some((provider, model, place)) = self.queued.take() {
            provider.tell(Progress::LeftQueue(model, place));
        }
    }
}
