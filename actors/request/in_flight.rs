//! An attempt that is running: its permit, its timeout, and its watch for being raced.

use std::{
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::sync::oneshot;
use tracing::Span;

use super::trace::record_attempt;
use crate::{
    actors::provider::{Permit, RacePermit},
    policy::{RaceReason, provider::RaceResult, request::AttemptId},
    types::{Attempt, Failure, Race, Verdict, format_duration},
    upstream::{FirstResponse, UpstreamStream},
    wire::Request,
};

/// No attempt is raced after a shorter silence, so one that ends sooner never has to ask its Provider.
pub(super) const WATCH_AFTER: Duration = Duration::from_secs(1);

/// Whether the Provider will say when the attempt should be raced.
enum Watch {
    Off,
    /// It will be asked to at that time.
    From(Instant),
    Listening(oneshot::Receiver<RacePermit>),
    Racing(RacePermit),
}

pub(super) struct InFlight {
    pub id: AttemptId,
    pub candidate: usize,
    pub permit: Box<Permit>,
    pub started: Instant,
    /// Another attempt has run beside it.
    pub was_raced: bool,
    watch: Watch,
    span: Span,
    /// The setting that limits the wait for `response`, and its value.
    timeout: (&'static str, Duration),
    response: Option<LocalBoxFuture<'static, Result<FirstResponse, Failure>>>,
}

pub(super) enum AttemptEvent {
    Answered(FirstResponse),
    Failed(Failure),
    Overdue(RaceReason),
}

impl InFlight {
    pub fn start(
        id: AttemptId,
        candidate: usize,
        mut permit: Box<Permit>,
        request: &Request,
        response: impl Future<Output = Result<FirstResponse, Failure>> + 'static,
        span: Span,
        now: Instant,
    ) -> Self {
        permit.on_sent(now);
        let timeouts = &permit.provider.settings().timeouts;
        let timeout =
            if request.is_stream { ("first_token", timeouts.first_token) } else { ("request", timeouts.request) };
        let watch = if request.has_side_effects() { Watch::Off } else { Watch::From(now + WATCH_AFTER) };
        let response = Some(response.boxed_local());
        Self { id, candidate, permit, started: now, was_raced: false, watch, span, timeout, response }
    }

    /// Waits again, for a silent stream's next content, for up to `idle`.
    pub fn await_more(&mut self, stream: Box<UpstreamStream>, now: Instant) {
        self.response = Some(stream.until_content().boxed_local());
        self.timeout = ("idle", self.permit.provider.settings().timeouts.idle);
        self.started = now;
    }

    /// Ends any race without a result, and watches again from that time.
    pub fn watch_from(&mut self, from: Instant) {
        self.watch = Watch::From(from);
    }

    /// When the Provider is to be asked to watch, if it has not been yet.
    pub fn watch_at(&self) -> Option<Instant> {
        if let Watch::From(at) = self.watch { Some(at) } else { None }
    }

    /// Stops watching, and tells the Provider the result if a race has run.
    pub fn end_race(&mut self, result: RaceResult) {
        if let Watch::Racing(race) = &mut self.watch
            && self.was_raced
        {
            race.result = result;
        }
        self.watch = Watch::Off;
    }

    /// When [`poll`](Self::poll) has something to do that no waker announces.
    pub fn wake_at(&self) -> Instant {
        let (_, limit) = self.timeout;
        self.watch_at().into_iter().fold(self.started + limit, Instant::min)
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, now: Instant) -> Poll<AttemptEvent> {
        if let Some(Poll::Ready(result)) = self.response.as_mut().map(|response| response.poll_unpin(cx)) {
            self.response = None;
            return Poll::Ready(match result {
                Ok(response) => {
                    self.permit.on_response(&response);
                    AttemptEvent::Answered(response)
                }
                Err(failure) => AttemptEvent::Failed(failure),
            });
        }
        let (setting, limit) = self.timeout;
        if now >= self.started + limit {
            let failure = Failure::timeout(format!("nothing came within `{setting}` ({})", format_duration(limit)));
            return Poll::Ready(AttemptEvent::Failed(failure));
        }
        self.poll_overdue(cx, now).map(AttemptEvent::Overdue)
    }

    pub fn poll_overdue(&mut self, cx: &mut Context<'_>, now: Instant) -> Poll<RaceReason> {
        if self.watch_at().is_some_and(|at| at <= now) {
            self.watch = Watch::Listening(self.permit.watch());
        }
        let Watch::Listening(overdue) = &mut self.watch else { return Poll::Pending };
        let Ok(race) = ready!(overdue.poll_unpin(cx)) else {
            self.watch = Watch::Off;
            return Poll::Pending;
        };
        let reason = race.reason;
        self.watch = Watch::Racing(race);
        Poll::Ready(reason)
    }

    /// Why it is being raced. Only a hedge needs no permit from the Provider.
    pub fn race_reason(&self) -> RaceReason {
        if let Watch::Racing(race) = &self.watch { race.reason } else { RaceReason::Hedge }
    }

    /// Ends the attempt. It was a success, unless there is a `failure`.
    pub fn finish(&mut self, failure: Option<&Failure>, now: Instant) -> Attempt {
        let attempt = self.permit.finish(failure, now);
        record_attempt(&std::mem::replace(&mut self.span, Span::none()), &attempt);
        let race = match attempt.verdict {
            Verdict::Success => Race::Won,
            Verdict::Abandoned => Race::Cancelled,
            _ => Race::Lost,
        };
        Attempt { id: self.id, race: self.was_raced.then_some(race), ..attempt }
    }
}
