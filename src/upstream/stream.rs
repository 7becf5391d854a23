//! A provider's stream: reads its chunks, and turns them into whole events in the caller's protocol.

use std::{
    collections::VecDeque,
    rc::Rc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::{FirstResponse, ResponseMeta, body::Body};
use crate::{
    store::{MemoryBudget, MemoryPermit},
    types::Failure,
    wire::{AnswerFilter, Redactor, StreamReader},
};

/// A connection is only reused once its body has been read to the end.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// What a stream holds back counts toward `max_buffered` in steps, so that an ordinary one never touches the counter.
const COUNTED_IN: usize = 32 << 10;

pub(crate) struct UpstreamStream {
    redactor: Rc<Redactor>,
    /// Set unless the events pass untouched.
    filter: Option<Box<AnswerFilter>>,
    body: Body,
    memory: MemoryPermit,
    has_ended: bool,
    pub reader: StreamReader,
    /// Events that have been checked and not yet passed on.
    pub ready: VecDeque<Bytes>,
    pub meta: ResponseMeta,
}

impl UpstreamStream {
    pub(super) fn new(
        redactor: Rc<Redactor>,
        body: Body,
        reader: StreamReader,
        filter: Option<Box<AnswerFilter>>,
        meta: ResponseMeta,
        memory: MemoryPermit,
    ) -> Box<Self> {
        Box::new(Self { redactor, filter, body, memory, has_ended: false, reader, ready: VecDeque::new(), meta })
    }

    /// The answer is whole and nothing more will come.
    pub fn is_over(&self) -> bool {
        self.has_ended
    }

    /// Reads on until there is new content or a clean finish.
    pub async fn until_content(mut self: Box<Self>) -> Result<FirstResponse, Failure> {
        let before = self.reader.progress();
        while self.reader.progress() == before && !self.reader.is_complete() {
            // One chunk at a time, so that a failure which follows the content does not discard it.
            let next = self.body.next().await;
            self.on_next(next)?;
        }
        Ok(FirstResponse::Stream(self))
    }

    /// Reads what comes next into `ready`. Cancelling loses nothing.
    pub async fn advance(&mut self) -> Result<(), Failure> {
        let next = self.body.next_burst().await;
        self.on_next(next)
    }

    fn on_next(&mut self, next: Result<Option<Bytes>, Failure>) -> Result<(), Failure> {
        let broke = match next {
            Ok(Some(chunk)) => return self.read(chunk),
            // Some servers leave out the blank line after their last event.
            Ok(None) if self.reader.has_unfinished_event() => {
                let was_complete = self.reader.is_complete();
                self.read("\n\n".into()).or_else(|failure| if was_complete { Ok(()) } else { Err(failure) })?;
                None
            }
            other => other.err(),
        };
        if !self.reader.is_complete() {
            return Err(broke.unwrap_or(Failure::fault("the stream ended without a finish")));
        }
        self.end()
    }

    fn read(&mut self, chunk: Bytes) -> Result<(), Failure> {
        let known = self.ready.len();
        let result = self.reader.read(chunk, &mut self.ready, &self.redactor, SystemTime::now);
        if let Some(filter) = &mut self.filter {
            for run in self.ready.split_off(known) {
                self.ready.push_back(filter.events(run).map_err(unreadable)?);
            }
        }
        let in_memory = self.reader.held_back() + self.filter.as_ref().map_or(0, |filter| filter.retained());
        if !self.memory.resize(in_memory / COUNTED_IN * COUNTED_IN) {
            return Err(MemoryBudget::no_room_for_reply());
        }
        result?;
        if self.reader.is_over() { self.end() } else { Ok(()) }
    }

    /// Stops waiting for what may follow a complete answer.
    pub fn end(&mut self) -> Result<(), Failure> {
        if let Some(mut filter) = self.filter.take() {
            let closing = filter.end().map_err(unreadable)?;
            self.ready.extend((!closing.is_empty()).then_some(closing));
        }
        self.has_ended = true;
        Ok(())
    }

    /// Lets the connection go back to the pool.
    pub async fn drain(mut self: Box<Self>) {
        let reading = async { while let Ok(Some(_)) = self.body.next().await {} };
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, reading).await;
    }
}

fn unreadable(_: serde_json::Error) -> Failure {
    Failure::fault("the stream cannot be put in the caller's protocol")
}
