//! A provider's stream while it flows.

use std::{
    collections::VecDeque,
    rc::Rc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::{Answered, Client, body::Body};
use crate::{types::Failure, wire::StreamReader};

/// A connection is only reused once its body has been read to the end.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Flow {
    client: Rc<Client>,
    body: Body,
    has_ended: bool,
    pub reader: StreamReader,
    /// Events that have been judged and not yet passed on.
    pub ready: VecDeque<Bytes>,
    /// The rest that the response's rate-limit headers call for.
    pub rest: Option<Duration>,
}

impl Flow {
    pub(super) fn new(client: Rc<Client>, body: Body, reader: StreamReader, rest: Option<Duration>) -> Box<Self> {
        Box::new(Self { client, body, has_ended: false, reader, ready: VecDeque::new(), rest })
    }

    /// The answer is whole and nothing more will come.
    pub fn is_over(&self) -> bool {
        self.has_ended || self.reader.is_over()
    }

    /// Reads on until there is new content or a clean finish.
    pub async fn until_content(mut self: Box<Self>) -> Result<Answered, Failure> {
        let before = self.reader.progress();
        while self.reader.progress() == before && !self.reader.is_complete() {
            self.advance().await?;
        }
        Ok(Answered::Stream(self))
    }

    /// Reads one chunk into `ready`. Cancelling loses nothing.
    pub async fn advance(&mut self) -> Result<(), Failure> {
        let redactor = &self.client.redactor;
        let end = match self.body.next().await {
            Ok(Some(chunk)) => return self.reader.read(chunk, &mut self.ready, redactor, SystemTime::now),
            // Some servers leave out the blank line after their last event.
            Ok(None) if self.reader.has_unfinished_event() => {
                self.reader.read("\n\n".into(), &mut self.ready, redactor, SystemTime::now).err()
            }
            other => other.err(),
        };
        self.has_ended = self.reader.is_complete();
        if self.has_ended { Ok(()) } else { Err(end.unwrap_or(Failure::fault("the stream ended without a finish"))) }
    }

    /// Lets the connection go back to the pool.
    pub async fn drain(mut self: Box<Self>) {
        let reading = async { while let Ok(Some(_)) = self.body.next().await {} };
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, reading).await;
    }
}
