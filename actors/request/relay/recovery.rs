//! A stream that breaks off or stalls: reporting it to the Router, and handing it to the provider that takes over.

use std::{sync::Arc, time::Duration};

use super::{Relay, Upstream};
use crate::{
    actors::{
        now,
        request::{cache::CacheAccess, sticky},
    },
    api::StreamItem,
    policy::request::{AttemptId, Cause, Delivered, Recovery, Step},
    types::{Error, ErrorKind, Failure, format_duration},
    upstream::{FirstResponse, answer_options},
    wire::{Continuation, Request},
};

/// What another model needs to finish the answer.
type Remainder = (Request, Continuation);

impl Relay<'_> {
    /// Returns the stream that takes over from one that has failed.
    pub(super) async fn on_cut(&mut self, mut upstream: Upstream, failure: Failure) -> Result<Upstream, Error> {
        let (delivered, remainder) = self.assess(&upstream);
        let broke_off = broke_off(&upstream);
        let id = upstream.attempt.id;
        self.failover.trace.on_failure(upstream.attempt.finish(Some(&failure), now()), &failure);
        drop(upstream);
        match self.failover.report(Cause::StreamCut(id, failure, delivered), &CacheAccess::default()).await? {
            Step::Recover(recovery) => self.recover(id, recovery, remainder, &broke_off).await,
            _ => Err(self.cut_error(broke_off)),
        }
    }

    /// Returns the stream to go on with after a `silence` at a stalled model. That may be the same one.
    pub(super) async fn on_stalled(&mut self, mut upstream: Upstream, silence: Duration) -> Result<Upstream, Error> {
        let (delivered, remainder) = self.assess(&upstream);
        let broke_off = broke_off(&upstream);
        let id = upstream.attempt.id;
        match self.failover.report(Cause::StreamStalled(id, silence, delivered), &CacheAccess::default()).await? {
            Step::Recover(recovery) => {
                upstream.attempt.await_more(upstream.stream, now());
                self.failover.in_flight.push(upstream.attempt);
                self.recover(id, recovery, remainder, &broke_off).await
            }
            Step::RaceLater(from) => {
                upstream.attempt.watch_from(from);
                Ok(upstream)
            }
            _ => {
                let failure = Failure::timeout(format!(
                    "nothing came for {}, and the model is stalled",
                    format_duration(silence)
                ));
                self.failover.trace.attempts.push(upstream.attempt.finish(Some(&failure), now()));
                Err(self.cut_error(broke_off))
            }
        }
    }

    /// What the caller has been sent and, if another model could add the rest, how.
    fn assess(&self, upstream: &Upstream) -> (Delivered, Option<Remainder>) {
        if upstream.stream.reader.is_complete() {
            return (Delivered::Everything, None);
        }
        let may_continue =
            self.recovery(&upstream.stream) == Some(Recovery::Continue) && Continuation::is_possible(&self.original);
        let mut used = self.downstream.continuation.as_ref().map_or_default(|continuation| continuation.earlier);
        used += upstream.attempt.permit.attempt(None, now()).usage;
        let transcript = self.downstream.transcript.as_ref().filter(|_| may_continue);
        let remainder = transcript
            .and_then(|sent| Continuation::begin(&self.original, sent.sent(), used, answer_options(&self.original)));
        (if remainder.is_some() { self.delivered(&upstream.stream) } else { Delivered::Other }, remainder)
    }

    /// Runs the failover loop again. A `broken` stream that is only stalled takes part, and wins if it resumes first.
    async fn recover(
        &mut self,
        broken: AttemptId,
        recovery: Recovery,
        remainder: Option<Remainder>,
        broke_off: &str,
    ) -> Result<Upstream, Error> {
        let (request, continuation) = remainder.unzip();
        self.failover.request = request.map_or_else(|| self.original.clone(), Arc::new);
        // An answer from two providers is not cached, and no cached answer can finish this one.
        self.downstream.cache = CacheAccess::default();
        let step = self.failover.report(Cause::Ready, &self.downstream.cache).await?;
        let answered = tokio::select! {
            biased;
            () = self.downstream.sender.closed() => return Err(Error::new(ErrorKind::Cut, "the caller left")),
            answered = self.failover.run(step, &self.downstream.cache) => answered,
        };
        let upstream = match answered {
            Ok((attempt, FirstResponse::Stream(stream))) => Upstream::new(attempt, stream),
            Ok(_) => return Err(Error::internal()),
            Err(error) => {
                return Err(
                    error.with_headline(ErrorKind::Cut, format!("{broke_off}, and no provider could take over"))
                );
            }
        };
        if upstream.attempt.id == broken {
            return Ok(upstream);
        }
        sticky::record_holder(&self.failover.context, upstream.stream.reader.stored_id.clone(), &upstream.attempt);
        self.downstream.continuation = continuation.map(Box::new);
        if let Some(transcript) = &mut self.downstream.transcript {
            transcript.discard_held();
        }
        let provider = upstream.attempt.permit.provider.settings().name.clone();
        let change = match recovery {
            Recovery::Continue => StreamItem::Continued(provider),
            Recovery::Restart => StreamItem::Restart(provider),
        };
        match self.downstream.send(change).await {
            Ok(()) => Ok(upstream),
            Err(reason) => Err(self.abandon(upstream, &reason)),
        }
    }
}

fn broke_off(upstream: &Upstream) -> String {
    format!("the stream from {} broke off", upstream.attempt.permit.provider.settings().name)
}
