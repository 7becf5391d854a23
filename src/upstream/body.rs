//! Bodies on their way out and in.

use std::{
    convert::Infallible,
    io::Write,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use actix_http::{
    body::{BodySize, MessageBody},
    error::PayloadError,
    header::{self, HeaderMap},
};
use bytes::Bytes;
use flate2::write::GzDecoder;
use futures_util::{Stream, StreamExt, stream::LocalBoxStream};
use tokio::sync::Notify;

use crate::{
    store::{MemoryBudget, MemoryPermit},
    types::Failure,
};

/// awc copies each slice into a buffer that lives as long as the response.
const UPLOAD_SLICE: usize = 128 << 10;
/// awc gathers pieces of up to this size in its own buffer, but writes after each one that fills it.
const SMALL_PIECE: usize = 1 << 10;
/// Gzip can grow a thousandfold, so it is unpacked in steps between which limits are checked.
const GZIP_STEP: usize = 4 << 10;

/// A request body of known length, sent from the pieces that it is made of.
pub(super) struct Upload {
    /// Last piece first.
    pieces: Vec<Bytes>,
}

impl Upload {
    pub fn new(pieces: &[Bytes]) -> Self {
        Self { pieces: pieces.iter().rev().cloned().collect() }
    }

    fn next_slice(&mut self) -> Option<Bytes> {
        let mut piece = self.pieces.pop()?;
        if piece.len() > UPLOAD_SLICE {
            self.pieces.push(piece.split_off(UPLOAD_SLICE));
            return Some(piece);
        }
        // A copy costs less than a further write for the few bytes that follow an edit.
        let mut size = piece.len();
        let fits = |next: &&Bytes| {
            size += next.len();
            size <= UPLOAD_SLICE
        };
        let following = self.pieces.iter().rev().take_while(fits).count();
        if piece.len() <= SMALL_PIECE || following == 0 {
            return Some(piece);
        }
        let following = self.pieces.drain(self.pieces.len() - following..).rev();
        Some(Vec::from_iter([piece].into_iter().chain(following)).concat().into())
    }
}

impl MessageBody for Upload {
    type Error = Infallible;

    fn size(&self) -> BodySize {
        BodySize::Sized(self.pieces.iter().map(|piece| piece.len() as u64).sum())
    }

    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Bytes, Infallible>>> {
        Poll::Ready(self.next_slice().map(Ok))
    }
}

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
        }
    }

    pub fn of(bytes: Bytes) -> Self {
        Self::of_chunks(futures_util::stream::iter([bytes]))
    }

    pub fn of_chunks(chunks: impl Stream<Item = Bytes> + 'static) -> Self {
        Self { chunks: Some(chunks.map(Ok).boxed_local()), gzip: None, on_end: None }
    }

    /// The next chunk, which may be empty. Cancelling loses nothing.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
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
    use super::*;

    #[test]
    fn an_upload_keeps_its_bytes_and_sends_a_short_tail_with_the_piece_before() {
        let sizes = [10, UPLOAD_SLICE + 5000, 20, 30];
        let pieces: Vec<Bytes> = (0..).zip(sizes).map(|(byte, size)| vec![byte; size].into()).collect();
        let mut upload = Upload::new(&pieces);
        let slices: Vec<_> = std::iter::from_fn(|| upload.next_slice()).collect();
        assert_eq!(slices.concat(), pieces.concat());
        assert_eq!(Vec::from_iter(slices.iter().map(Bytes::len)), [10, UPLOAD_SLICE, 5050]);
    }
}
