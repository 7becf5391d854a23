//! Recognises an event that differs from the one before only in its text.
//!
//! Nearly every event of a stream does. Comparing the rest byte for byte proves as much as parsing it again would,
//! in a fraction of the time: 0.03 µs for an event of 243 bytes, where sonic-rs 0.5 and serde_json take 0.5 µs.

use std::{borrow::Cow, range::Range};

use super::sse::Event;
use crate::wire::{json::scan::leaf_length, protocol::Slots};

/// A larger event is not worth keeping a copy of.
const MAX_TEMPLATE_SIZE: usize = 4 << 10;

/// An event that was parsed and found to be plain content, with slots where the next one may differ.
#[derive(Debug, Default)]
pub(crate) struct Template {
    model: Vec<u8>,
    slots: Vec<Range<usize>>,
    content_at: usize,
}

/// An event that fits.
pub(crate) struct Fit<'a> {
    pub length: usize,
    /// A JSON string.
    pub content: &'a [u8],
}

impl Fit<'_> {
    pub fn content_length(&self) -> usize {
        self.content.len() - 2
    }
}

impl Template {
    /// `slots` are JSON strings or numbers in the event's data. Without the first, a string, nothing will fit.
    pub fn cut(&mut self, event: &Event, slots: Slots) {
        self.slots.clear();
        if slots[0].is_some() && event.raw.len() <= MAX_TEMPLATE_SIZE && matches!(event.data, Cow::Borrowed(_)) {
            event.raw.clone_into(&mut self.model);
            self.slots
                .extend(slots.iter().flatten().filter_map(|slot| event.raw.subslice_range(slot.get().as_bytes())));
            self.content_at = self.slots[0].start;
            self.slots.sort_by_key(|slot| slot.start);
        }
    }

    /// The event that `run` begins with, if it fits.
    pub fn fit<'a>(&self, run: &'a [u8]) -> Option<Fit<'a>> {
        let mut rest = run;
        let mut matched = 0;
        let mut content = None;
        for slot in &self.slots {
            rest = rest.strip_prefix(&self.model[matched..slot.start])?;
            let is_same_kind = rest.starts_with(b"\"") == (self.model[slot.start] == b'"');
            let (value, after) = rest.split_at(leaf_length(rest).filter(|_| is_same_kind)?);
            content = content.or((slot.start == self.content_at).then_some(value));
            rest = after;
            matched = slot.end;
        }
        let content = content?;
        Some(Fit { length: run.len() - rest.strip_prefix(&self.model[matched..])?.len(), content })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_slots_may_differ() {
        let text = r#"{"n":9,"pad":"","text":"a","end":null}"#;
        let mut template = Template::default();
        assert!(template.fit(b"").is_none());
        let event = Event { raw: text.as_bytes(), data: text.as_bytes().into(), name: b"" };
        template.cut(&event, [23..26, 5..6, 13..15].map(|slot| serde_json::from_str(&text[slot]).unwrap()));
        let fit = template.fit(br#"{"n":10,"pad":"x","text":"b\"\\","end":null}next"#).unwrap();
        assert_eq!((fit.length, fit.content_length()), (44, 5));
        for other in [
            r#"{"n":9,"pad":"","text":"a","end":"stop"}"#,
            r#"{"n":9,"pad":"","text":"a","error":"x","end":null}"#,
            r#"{"n":9,"pad":"","text":"a\","end":null}"#,
            r#"{"n":9,"pad":"","text":"\x","end":null}"#,
            r#"{"n":9,"pad":"","text":1,"end":null}"#,
            r#"{"n":,"pad":"","text":"a","end":null}"#,
        ] {
            assert!(template.fit(other.as_bytes()).is_none(), "{other}");
        }
    }
}
