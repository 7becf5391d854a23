//! Recognises an event that differs from the one before only in its text.
//!
//! Nearly every event of a stream does. Comparing the rest byte for byte proves as much as parsing it again would,
//! in a fraction of the time.

use std::ops::Range;

use super::json_text::span;

/// An event that was parsed and found to be plain content, with holes where the next one may differ.
#[derive(Debug, Default)]
pub(super) struct Stencil {
    model: Vec<u8>,
    holes: Vec<Range<usize>>,
}

impl Stencil {
    /// `holes` are JSON strings or whole numbers borrowed from `data`.
    pub fn cut<'a>(&mut self, data: &'a [u8], holes: impl Iterator<Item = &'a str>) {
        data.clone_into(&mut self.model);
        self.holes.clear();
        self.holes.extend(holes.map(|hole| span(data, hole.as_bytes())));
        self.holes.sort_by_key(|hole| hole.start);
    }

    /// If `data` fits, the length of what fills the first string hole.
    pub fn fit(&self, mut data: &[u8]) -> Option<usize> {
        let (mut matched, mut text_length) = (0, None);
        for hole in &self.holes {
            data = data.strip_prefix(&self.model[matched..hole.start])?;
            let is_string = self.model[hole.start] == b'"';
            let length =
                if is_string { string_length(data)? } else { data.iter().position(|byte| !byte.is_ascii_digit())? };
            text_length = text_length.or(is_string.then(|| length - 2));
            (data, matched) = (&data[length..], hole.end);
        }
        text_length.filter(|_| *data == self.model[matched..])
    }
}

/// The length of the JSON string that `data` begins with, quotes included.
fn string_length(data: &[u8]) -> Option<usize> {
    let mut at = data.starts_with(b"\"").then_some(1)?;
    loop {
        at += match data.get(at)? {
            b'"' => return Some(at + 1),
            b'\\' => 2,
            0..0x20 => return None,
            _ => 1,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_holes_may_differ() {
        let (data, mut stencil) = (r#"{"n":9,"text":"a","end":null}"#, Stencil::default());
        assert_eq!(stencil.fit(b""), None);
        stencil.cut(data.as_bytes(), [&data[14..17], &data[5..6]].into_iter());
        assert_eq!(stencil.fit(br#"{"n":10,"text":"b\"\\","end":null}"#), Some(5));
        for other in [
            r#"{"n":9,"text":"a","end":"stop"}"#,
            r#"{"n":9,"text":"a","error":"x","end":null}"#,
            r#"{"n":9,"text":"a\","end":null}"#,
            r#"{"n":9,"text":null,"end":null}"#,
            r#"{"n":9,"text":"a","end":null}x"#,
        ] {
            assert_eq!(stencil.fit(other.as_bytes()), None, "{other}");
        }
    }
}
