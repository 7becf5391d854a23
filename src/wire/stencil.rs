//! Recognises an event that differs from the one before only in its text.
//!
//! Nearly every event of a stream does. Comparing the rest byte for byte proves as much as parsing it again would,
//! in a fraction of the time.

use std::ops::Range;

use super::{json_text::span, scan::leaf_length};

/// A larger event is not worth keeping a copy of.
const LARGEST_MODEL: usize = 4 << 10;

/// An event that was parsed and found to be plain content, with holes where the next one may differ.
#[derive(Debug, Default)]
pub(super) struct Stencil {
    model: Vec<u8>,
    holes: Vec<Range<usize>>,
    content_at: usize,
}

impl Stencil {
    /// `holes` are JSON strings or numbers borrowed from `event`. The first is a string, and its content.
    pub fn cut<'a>(&mut self, event: &'a [u8], holes: impl Iterator<Item = &'a str>) {
        self.holes.clear();
        if event.len() <= LARGEST_MODEL {
            event.clone_into(&mut self.model);
            self.holes.extend(holes.map(|hole| span(event, hole.as_bytes())));
            self.content_at = self.holes.first().map_or(0, |content| content.start);
            self.holes.sort_by_key(|hole| hole.start);
        }
    }

    /// If `run` begins with an event that fits: the length of that event, and of its content.
    pub fn fit(&self, run: &[u8]) -> Option<(usize, usize)> {
        let (mut rest, mut matched, mut content) = (run, 0, None);
        for hole in &self.holes {
            rest = rest.strip_prefix(&self.model[matched..hole.start])?;
            let is_same_kind = rest.starts_with(b"\"") == (self.model[hole.start] == b'"');
            let length = leaf_length(rest).filter(|_| is_same_kind)?;
            content = content.or((hole.start == self.content_at).then(|| length - 2));
            (rest, matched) = (&rest[length..], hole.end);
        }
        let content = content?;
        Some((run.len() - rest.strip_prefix(&self.model[matched..])?.len(), content))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_holes_may_differ() {
        let (event, mut stencil) = (r#"{"n":9,"pad":"","text":"a","end":null}"#, Stencil::default());
        assert_eq!(stencil.fit(b""), None);
        stencil.cut(event.as_bytes(), [&event[23..26], &event[5..6], &event[13..15]].into_iter());
        assert_eq!(stencil.fit(br#"{"n":10,"pad":"x","text":"b\"\\","end":null}next"#), Some((44, 5)));
        for other in [
            r#"{"n":9,"pad":"","text":"a","end":"stop"}"#,
            r#"{"n":9,"pad":"","text":"a","error":"x","end":null}"#,
            r#"{"n":9,"pad":"","text":"a\","end":null}"#,
            r#"{"n":9,"pad":"","text":"\x","end":null}"#,
            r#"{"n":9,"pad":"","text":1,"end":null}"#,
            r#"{"n":,"pad":"","text":"a","end":null}"#,
        ] {
            assert_eq!(stencil.fit(other.as_bytes()), None, "{other}");
        }
    }
}
