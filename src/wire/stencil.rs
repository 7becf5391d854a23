//! Recognises an event that differs from the one before only in its text.
//!
//! Nearly every event of a stream does. Comparing the rest byte for byte proves as much as parsing it again would,
//! in a fraction of the time.

use std::{borrow::Cow, range::Range};

use super::{answer::Holes, scan::leaf_length, sse::Event};

/// A larger event is not worth keeping a copy of.
const LARGEST_MODEL: usize = 4 << 10;

/// An event that was parsed and found to be plain content, with holes where the next one may differ.
#[derive(Debug, Default)]
pub(super) struct Stencil {
    model: Vec<u8>,
    holes: Vec<Range<usize>>,
    content_at: usize,
}

/// An event that fits.
pub(super) struct Fit<'a> {
    pub length: usize,
    /// A JSON string.
    pub content: &'a [u8],
}

impl Fit<'_> {
    pub fn content_length(&self) -> usize {
        self.content.len() - 2
    }
}

impl Stencil {
    /// `holes` are JSON strings or numbers in the event's data. Without the first, a string, nothing will fit.
    pub fn cut(&mut self, event: &Event, holes: Holes) {
        self.holes.clear();
        if holes[0].is_some() && event.raw.len() <= LARGEST_MODEL && matches!(event.data, Cow::Borrowed(_)) {
            event.raw.clone_into(&mut self.model);
            self.holes
                .extend(holes.iter().flatten().filter_map(|hole| event.raw.subslice_range(hole.get().as_bytes())));
            self.content_at = self.holes[0].start;
            self.holes.sort_by_key(|hole| hole.start);
        }
    }

    /// The event that `run` begins with, if it fits.
    pub fn fit<'a>(&self, run: &'a [u8]) -> Option<Fit<'a>> {
        let (mut rest, mut matched, mut content) = (run, 0, None);
        for hole in &self.holes {
            rest = rest.strip_prefix(&self.model[matched..hole.start])?;
            let is_same_kind = rest.starts_with(b"\"") == (self.model[hole.start] == b'"');
            let (value, after) = rest.split_at(leaf_length(rest).filter(|_| is_same_kind)?);
            content = content.or((hole.start == self.content_at).then_some(value));
            (rest, matched) = (after, hole.end);
        }
        let content = content?;
        Some(Fit { length: run.len() - rest.strip_prefix(&self.model[matched..])?.len(), content })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_holes_may_differ() {
        let (text, mut stencil) = (r#"{"n":9,"pad":"","text":"a","end":null}"#, Stencil::default());
        assert!(stencil.fit(b"").is_none());
        let event = Event { raw: text.as_bytes(), data: text.as_bytes().into(), name: b"" };
        stencil.cut(&event, [23..26, 5..6, 13..15].map(|hole| serde_json::from_str(&text[hole]).unwrap()));
        let fit = stencil.fit(br#"{"n":10,"pad":"x","text":"b\"\\","end":null}next"#).unwrap();
        assert_eq!((fit.length, fit.content_length()), (44, 5));
        for other in [
            r#"{"n":9,"pad":"","text":"a","end":"stop"}"#,
            r#"{"n":9,"pad":"","text":"a","error":"x","end":null}"#,
            r#"{"n":9,"pad":"","text":"a\","end":null}"#,
            r#"{"n":9,"pad":"","text":"\x","end":null}"#,
            r#"{"n":9,"pad":"","text":1,"end":null}"#,
            r#"{"n":,"pad":"","text":"a","end":null}"#,
        ] {
            assert!(stencil.fit(other.as_bytes()).is_none(), "{other}");
        }
    }
}
