//! Server-sent events, cut out of a byte stream without being rewritten.

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};
use memchr::{memchr2, memrchr2};

use crate::wire::json::Writer;

/// Keeps a connection open, and means nothing to a client.
pub(crate) const COMMENT: Bytes = Bytes::from_static(b": keep-alive\n\n");

/// Turns arbitrary chunks into runs of whole events.
#[derive(Debug, Default)]
pub(crate) struct Framer {
    unfinished: BytesMut,
}

impl Framer {
    /// The events that `chunk` completes; nothing is copied when it holds whole events only.
    pub fn push(&mut self, mut chunk: Bytes) -> Bytes {
        let Some(end) = end_of_last_event(self.unfinished.last().copied(), &chunk) else {
            self.unfinished.extend_from_slice(&chunk);
            return Bytes::new();
        };
        let mut whole = chunk.split_to(end);
        if !self.unfinished.is_empty() {
            self.unfinished.extend_from_slice(&whole);
            whole = std::mem::take(&mut self.unfinished).freeze();
        }
        self.unfinished.extend_from_slice(&chunk);
        whole
    }

    /// The size of the event that has begun and not ended.
    pub fn unfinished(&self) -> usize {
        self.unfinished.len()
    }
}

/// An event ends at a blank line, which is any two line ends in a row other than the halves of one CRLF.
fn end_of_last_event(before: Option<u8>, chunk: &[u8]) -> Option<usize> {
    let mut rest = chunk;
    while let Some(at) = memrchr2(b'\n', b'\r', rest) {
        let previous = at.checked_sub(1).map(|previous| chunk[previous]).or(before);
        match (previous, chunk[at]) {
            (Some(b'\n' | b'\r'), b'\r') if chunk.get(at + 1) == Some(&b'\n') => return Some(at + 2),
            (Some(b'\n'), _) | (Some(b'\r'), b'\r') => return Some(at + 1),
            _ => rest = &rest[..at],
        }
    }
    None
}

/// One event, or one block of comments.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Event<'a> {
    /// Its bytes, with the blank line.
    pub raw: &'a [u8],
    pub name: &'a [u8],
    pub data: Cow<'a, [u8]>,
}

impl Event<'_> {
    /// It shows that the connection is alive, and nothing more.
    pub fn is_keep_alive(&self) -> bool {
        matches!(self.name, b"ping" | b"keepalive") || (self.data.trim_ascii().is_empty() && self.name != b"error")
    }
}

/// The events in a run from [`Framer::push`].
pub(crate) fn events(mut run: &[u8]) -> impl Iterator<Item = Event<'_>> {
    std::iter::from_fn(move || {
        let whole = run;
        let mut event = Event::default();
        let mut has_data = false;
        while !run.is_empty() {
            let end = if run[0] == b'\n' { 0 } else { memchr2(b'\n', b'\r', run).unwrap_or(run.len()) };
            let (line, rest) = run.split_at(end);
            run = rest.strip_prefix(b"\r\n").unwrap_or(rest.get(1..).unwrap_or_default());
            let field = |name: &[u8]| line.strip_prefix(name).map(|value| value.strip_prefix(b" ").unwrap_or(value));
            if line.is_empty() {
                break;
            } else if let Some(data) = field(b"data:").or_else(|| field("\u{feff}data:".as_bytes())) {
                if std::mem::replace(&mut has_data, true) {
                    event.data.to_mut().extend(b"\n".iter().chain(data));
                } else {
                    event.data = data.into();
                }
            } else if let Some(name) = field(b"event:") {
                event.name = name;
            } else if let Some(data) = field(b"error:") {
                // Older llama.cpp servers report failures in a field of their own.
                event.name = b"error";
                event.data = data.into();
            }
        }
        event.raw = &whole[..whole.len() - run.len()];
        (!whole.is_empty()).then_some(event)
    })
}

/// Appends an event, which has no name if `name` is empty. Its data must hold no line ends.
pub(crate) fn write(out: &mut Vec<u8>, name: &str, data: impl FnOnce(&mut Writer)) {
    if !name.is_empty() {
        out.extend_from_slice(b"event: ");
        out.extend_from_slice(name.as_bytes());
        out.push(b'\n');
    }
    out.extend_from_slice(b"data: ");
    data(&mut Writer::new(out));
    out.extend_from_slice(b"\n\n");
}

/// Appends an event whose data is an object that repeats its name as `type`.
pub(crate) fn write_typed(out: &mut Vec<u8>, name: &str, fields: impl FnOnce(&mut Writer)) {
    write(out, name, |out| out.typed(name, fields));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::policy::seeded())]

        #[test]
        fn any_split_of_the_bytes_gives_the_same_events(
            sent in prop::collection::vec((prop::option::of("[a-z]{1,4}"), prop::collection::vec("[a-c:é🦀][a-c: é🦀]{0,5}", 1..3), any::<bool>()), 0..8),
            line_end in prop::sample::select(vec!["\n", "\r\n", "\r"]),
            space in prop::sample::select(vec!["", " "]),
            sizes in prop::collection::vec(1..24usize, 1..20),
        ) {
            let mut text = String::new();
            for (name, lines, has_comment) in &sent {
                text.extend(has_comment.then(|| format!(": keep-alive{line_end}{line_end}")));
                text.extend(name.iter().map(|name| format!("event:{space}{name}{line_end}")));
                text.extend(lines.iter().map(|line| format!("data:{space}{line}{line_end}")));
                text.push_str(line_end);
            }
            let mut rest = Bytes::from(text.clone());
            let mut framer = Framer::default();
            let mut seen = Vec::new();
            let mut passed = Vec::new();
            for size in sizes.iter().cycle() {
                let run = framer.push(rest.split_to(rest.len().min(*size)));
                for event in events(&run) {
                    passed.extend_from_slice(event.raw);
                    seen.extend((!event.data.is_empty()).then(|| (event.name.to_vec(), event.data.to_vec())));
                }
                if rest.is_empty() {
                    break;
                }
            }
            let expected = sent.iter().map(|(name, lines, _)| (name.clone().unwrap_or_default().into_bytes(), lines.join("\n").into_bytes()));
            prop_assert_eq!(seen, expected.collect::<Vec<_>>());
            passed.extend_from_slice(&framer.unfinished);
            prop_assert_eq!(passed, text.into_bytes());
        }
    }
}
