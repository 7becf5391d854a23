//! A response's body, in chunks or whole.

use std::{io::Write, rc::Rc};

use actix_http::{
    error::PayloadError,
    header::{self, HeaderMap},
};
use bytes::Bytes;
use flate2::write::GzDecoder;
use futures_util::{Stream, StreamExt, future::poll_immediate, stream::LocalBoxStream};
use tokio::sync::Notify;

use crate::{
    store::{MemoryBudget, MemoryPermit},
    types::Failure,
};

/// A chunk is joined with those behind it until it has this size.
const MAX_BURST_SIZE: usize = 4 << 10;
/// Gzip can grow a thousandfold, so it is unpacked in steps between which limits are checked.
const GZIP_STEP: usize = 4 << 10;

/// The chunks, as server-sent events if they are in AWS's framing.
#[cfg_attr(not(feature = "aws"), expect(unused_variables, reason = "only AWS has a framing of its own"))]
fn unframed(chunks: impl Stream<Item = Result<Bytes, PayloadError>> + 'static, headers: &HeaderMap) -> Chunks {
    #[cfg(feature = "aws")]
    {
        use super::cloud::event_stream::{CONTENT_TYPE, Decoder};
        if headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind == CONTENT_TYPE) {
            let mut decoder = Decoder::new();
            return chunks.map(move |chunk| decoder.decode(&chunk?)).boxed_local();
        }
    }
    chunks.boxed_local()
}

type Chunks = LocalBoxStream<'static, Result<Bytes, PayloadError>>;

/// A response body, unpacked if the provider packed it unasked.
pub(super) struct Body {
    /// Gone after the end or an error, which awc would otherwise repeat for ever.
    chunks: Option<Chunks>,
    gzip: Option<Box<(GzDecoder<Vec<u8>>, Bytes)>>,
    /// Is told of the end, at which the connection returns to the pool.
    on_end: Option<Rc<Notify>>,
    /// A failure that was found at the end of a burst. It is the next result.
    deferred_failure: Option<Box<Failure>>,
}

impl Body {
    pub fn new(
        chunks: impl Stream<Item = Result<Bytes, PayloadError>> + 'static,
        headers: &HeaderMap,
        on_end: Option<Rc<Notify>>,
    ) -> Self {
        let is_gzip =
            headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding.as_bytes().eq_ignore_ascii_case(b"gzip"));
        Self {
            chunks: Some(unframed(chunks, headers)),
            gzip: is_gzip.then(|| Box::new((GzDecoder::new(Vec::new()), Bytes::new()))),
            on_end,
            deferred_failure: None,
        }
    }

    pub fn of(bytes: Bytes) -> Self {
        Self::of_chunks(futures_util::stream::iter([bytes]))
    }

    pub fn of_chunks(chunks: impl Stream<Item = Bytes> + 'static) -> Self {
        Self { chunks: Some(chunks.map(Ok).boxed_local()), gzip: None, on_end: None, deferred_failure: None }
    }

    /// The next chunk, which may be empty. Cancelling loses nothing.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        if let Some(failure) = self.deferred_failure.take() {
            return Err(*failure);
        }
        if let Some((decoder, packed)) = self.gzip.as_deref_mut().filter(|(_, packed)| !packed.is_empty()) {
            let step = packed.split_to(packed.len().min(GZIP_STEP));
            decoder
                .write_all(&step)
                .and_then(|()| decoder.flush())
                .map_err(|_| Failure::fault("the reply's gzip is damaged"))?;
            return Ok(Some(std::mem::take(decoder.get_mut()).into()));
        }
        let Some(chunks) = &mut self.chunks else { return Ok(None) };
        match (chunks.next().await, self.gzip.as_deref_mut()) {
            (Some(Ok(chunk)), None) => Ok(Some(chunk)),
            (Some(Ok(chunk)), Some((_, packed))) => {
                *packed = chunk;
                Ok(Some(Bytes::new()))
            }
            (end, _) => {
                self.chunks = None;
                if let Some(on_end) = &self.on_end {
                    on_end.notify_one();
                }
                end.transpose().map_err(|_| Failure::fault("the connection broke in the middle of the reply"))
            }
        }
    }

    /// The next chunk together with those that have already come behind it, since a provider sends one for each event.
    /// Cancelling loses nothing.
    pub async fn next_burst(&mut self) -> Result<Option<Bytes>, Failure> {
        let Some(first) = self.next().await? else { return Ok(None) };
        let mut rest = Vec::new();
        while first.len() + rest.len() < MAX_BURST_SIZE && self.deferred_failure.is_none() {
            match poll_immediate(self.next()).await {
                Some(Ok(Some(chunk))) => rest.extend_from_slice(&chunk),
                Some(Err(failure)) => self.deferred_failure = Some(failure.into()),
                Some(Ok(None)) | None => break,
            }
        }
        Ok(Some(if rest.is_empty() { first } else { [&first, &*rest].concat().into() }))
    }

    /// All of it. A body that comes in one chunk is not copied.
    pub async fn whole(&mut self, limit: usize, memory: &mut MemoryPermit) -> Result<Bytes, Failure> {
        let first = self.next().await?.unwrap_or_default();
        let mut whole = Vec::new();
        while let Some(chunk) = self.next().await? {
            if whole.is_empty() {
                whole.extend_from_slice(&first);
            }
            if whole.len() + chunk.len() > limit {
                return Err(Failure::fault(format!("the reply passed {} MiB", limit >> 20)));
            }
            if !memory.grow(chunk.len()) {
                return Err(MemoryBudget::no_room_for_reply());
            }
            whole.extend_from_slice(&chunk);
        }
        Ok(if whole.is_empty() { first } else { whole.into() })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    #[tokio::test]
    async fn a_burst_is_bounded_and_comes_before_the_failure_behind_it() {
        let half = Bytes::from(vec![0; MAX_BURST_SIZE / 2]);
        let chunks = stream::repeat(half).take(3).map(Ok).chain(stream::iter([Err(PayloadError::Incomplete(None))]));
        let mut body = Body::new(chunks, &HeaderMap::new(), None);
        for size in [MAX_BURST_SIZE, MAX_BURST_SIZE / 2] {
            assert_eq!(body.next_burst().await.unwrap().unwrap().len(), size);
        }
        assert!(body.next_burst().await.is_err());
    }
}
