//! Checks JSON and finds its members, without decoding any.
//!
//! A prompt is nearly all strings, and a parser stops at each of their escapes. Here a string is checked 64 bytes at a
//! time, whatever it holds. It accepts what serde_json would skip over, and leaves UTF-8 to the caller.
//!
//! A 91 kB conversation takes it 22 µs. sonic-rs 0.5 takes 66 µs, simd-json 0.19 takes 76 µs, and serde_json 151 µs. On
//! very short turns it is level with sonic-rs.

use std::ops::Range;

use fearless_simd::{Level, dispatch, prelude::*, u8x64};

const BLOCK: usize = 64;
/// Objects and arrays in one text. Each may become a large struct when it is translated.
pub(crate) const MAX_CONTAINERS: usize = 250_000;

/// Why a scan ended early.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ScanError {
    Malformed,
    TooManyContainers,
    /// The callback wants no more values.
    Unwanted,
}

/// A value that the scanner has passed. A container comes after everything in it.
pub(crate) struct Value {
    /// The number of containers around it.
    pub depth: usize,
    /// Its name with the quotes; empty in an array.
    pub name: Range<usize>,
    pub span: Range<usize>,
}

/// Checks the whole text, and reports every value in it. `checked` has, in order, spans of strings that an earlier scan
/// of this text has passed. They are not read again.
pub(crate) fn values(
    text: &[u8],
    checked: &[Range<usize>],
    mut on_value: impl FnMut(Value) -> Result<(), ScanError>,
) -> Result<(), ScanError> {
    dispatch!(Level::new(), simd => walk(simd, text, checked, &mut on_value))
}

/// Checks the whole text, and reports the name and span of each member of the object or array that it is.
pub(crate) fn members(
    text: &[u8],
    on_member: &mut dyn FnMut(Range<usize>, Range<usize>) -> Result<(), ScanError>,
) -> Result<(), ScanError> {
    values(text, &[], |value| if value.depth == 1 { on_member(value.name, value.span) } else { Ok(()) })
}

/// The length of the string or number that `text` begins with.
pub(crate) fn leaf_length(text: &[u8]) -> Option<usize> {
    match text.first()? {
        b'"' => dispatch!(Level::new(), simd => string_end(simd, text, 0)),
        _ => number_end(text, 0),
    }
}

/// An object or array that has begun and not ended.
struct Container {
    closer: u8,
    name: Range<usize>,
    start: usize,
}

// Inlined, so that it is compiled for each set of vector instructions.
#[inline(always)]
fn walk<S: Simd>(
    simd: S,
    text: &[u8],
    checked: &[Range<usize>],
    on_value: &mut impl FnMut(Value) -> Result<(), ScanError>,
) -> Result<(), ScanError> {
    use ScanError::Malformed;
    let past_space = |at: usize| at + text[at..].iter().take_while(|byte| b" \n\r\t".contains(byte)).count();
    let past = |at: usize, word: &[u8]| text[at..].starts_with(word).then_some(at + word.len()).ok_or(Malformed);
    let mut open: Vec<Container> = Vec::with_capacity(8);
    let mut checked = checked.iter().peekable();
    let mut containers = 0;
    let mut at = 0;
    loop {
        at = past_space(at);
        let mut name = 0..0;
        if open.last().is_some_and(|container| container.closer == b'}') {
            name = at..string_end(simd, text, at).ok_or(Malformed)?;
            at = past_space(past(past_space(name.end), b":")?);
        }
        let mut start = at;
        at = match text.get(at).ok_or(Malformed)? {
            b'"' if let Some(string) = checked.next_if(|string| string.start == at) => string.end,
            b'"' => string_end(simd, text, at).ok_or(Malformed)?,
            b'{' | b'[' if containers == MAX_CONTAINERS => return Err(ScanError::TooManyContainers),
            opener @ (b'{' | b'[') => {
                let closer = if *opener == b'{' { b'}' } else { b']' };
                containers += 1;
                at = past_space(at + 1);
                if text.get(at) != Some(&closer) {
                    open.push(Container { closer, name, start });
                    continue;
                }
                at + 1
            }
            b't' => past(at, b"true")?,
            b'f' => past(at, b"false")?,
            b'n' => past(at, b"null")?,
            _ => number_end(text, at).ok_or(Malformed)?,
        };
        // A value has ended, and with it perhaps the containers that it was the last of.
        loop {
            on_value(Value { depth: open.len(), name, span: start..at })?;
            at = past_space(at) + 1;
            match text.get(at - 1) {
                None if open.is_empty() => return Ok(()),
                Some(b',') if !open.is_empty() => break,
                byte => {
                    let closed = open.pop_if(|container| byte == Some(&container.closer)).ok_or(Malformed)?;
                    name = closed.name;
                    start = closed.start;
                }
            }
        }
    }
}

fn number_end(text: &[u8], start: usize) -> Option<usize> {
    let past_any = |at: usize, bytes: &[u8]| text.get(at).filter(|byte| bytes.contains(byte)).map(|_| at + 1);
    let past_digits = |at: usize| {
        Some(at + text[at..].iter().take_while(|byte| byte.is_ascii_digit()).count()).filter(|end| *end > at)
    };
    let at = past_any(start, b"-").unwrap_or(start);
    let at = past_any(at, b"0").or_else(|| past_digits(at))?;
    let at = past_any(at, b".").map_or(Some(at), past_digits)?;
    past_any(at, b"eE").map_or(Some(at), |at| past_digits(past_any(at, b"+-").unwrap_or(at)))
}

/// Just past the closing quote of the string at `start`. Each `u64` here has a bit for each byte of a block.
#[inline(always)]
fn string_end<S: Simd>(simd: S, text: &[u8], start: usize) -> Option<usize> {
    let mut at = (text.get(start) == Some(&b'"')).then_some(start + 1)?;
    // What escapes at the end of one block demand of the next.
    let mut escaped = 0u64;
    let mut hex_digits = 0u64;
    loop {
        let block = block_of(simd, text.get(at..)?);
        let is_quote = block.simd_eq(b'"');
        let is_backslash = block.simd_eq(b'\\');
        let mut quotes = is_quote.to_bitmask();
        let mut flaws = block.simd_lt(b' ').to_bitmask();
        let mut escapes = is_backslash.to_bitmask() & !escaped;
        if escapes | escaped | hex_digits != 0 {
            // A backslash that follows an escape is no escape itself.
            while let doubled @ 1.. = escapes & (escapes << 1) {
                escapes ^= 1 << doubled.trailing_zeros();
            }
            escaped |= escapes << 1;
            let is_u = block.simd_eq(b'u');
            let letter = block | 0x20;
            let is_known = is_quote | is_backslash | is_u | block.simd_eq(b'/') | block.simd_eq(b'b');
            let is_known = is_known | block.simd_eq(b'f') | block.simd_eq(b'n');
            let is_known = is_known | block.simd_eq(b'r') | block.simd_eq(b't');
            let is_hex = (block - b'0').simd_lt(10) | (letter - b'a').simd_lt(6);
            let codes = u128::from(escaped & is_u.to_bitmask());
            let digits = u128::from(hex_digits) | codes << 1 | codes << 2 | codes << 3 | codes << 4;
            flaws |= escaped & !is_known.to_bitmask() | digits as u64 & !is_hex.to_bitmask();
            quotes &= !escaped;
            escaped = escapes >> (BLOCK - 1);
            hex_digits = (digits >> BLOCK) as u64;
        }
        if quotes | flaws != 0 {
            let length = quotes.trailing_zeros();
            return (length < flaws.trailing_zeros()).then_some(at + length as usize + 1);
        }
        at += BLOCK;
    }
}

/// The zeros that fill a last block are flaws, so a string that does not end is found out.
#[inline(always)]
fn block_of<S: Simd>(simd: S, rest: &[u8]) -> u8x64<S> {
    if let Some(block) = rest.first_chunk::<BLOCK>() {
        return u8x64::from_slice(simd, block);
    }
    let mut block = [0; BLOCK];
    block[..rest.len()].copy_from_slice(rest);
    u8x64::from_slice(simd, &block)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde::de::IgnoredAny;

    use super::*;

    fn agrees(text: &str) -> bool {
        let expected = serde_json::from_str::<IgnoredAny>(text).is_ok();
        // The second is what a machine without wide vectors runs.
        [Level::new(), Level::baseline()].iter().all(|level| {
            dispatch!(*level, simd => walk(simd, text.as_bytes(), &[], &mut |_| Ok(()))).is_ok() == expected
        })
    }

    #[test]
    fn every_escape_is_judged_rightly_at_every_place_in_a_block() {
        let good = [r#"\""#, r"\\", r"\/\b\f\n\r\t", r"\u00e9", r"\uD83D", r#"\\\""#, r"\\\\", r"\\u", "é\u{7f}"];
        let bad = [r"\", r"\x", r"\u", r"\u123", r"\u123g", r"\u12\u1234", r"\\\", r"\N", r"\u:000", "\n", "\0", "\""];
        for (piece, is_good) in good.map(|piece| (piece, true)).into_iter().chain(bad.map(|piece| (piece, false))) {
            for before in 0..140 {
                let text = format!("\"{}{piece}\"", "x".repeat(before));
                assert!(agrees(&text) && members(text.as_bytes(), &mut |_, _| Ok(())).is_ok() == is_good, "{text}");
            }
        }
    }

    #[test]
    fn containers_are_taken_up_to_their_limit_however_they_nest() {
        for (count, expected) in [(MAX_CONTAINERS, Ok(())), (MAX_CONTAINERS + 1, Err(ScanError::TooManyContainers))] {
            for text in ["[".repeat(count) + &"]".repeat(count), format!("[{}0]", "{},".repeat(count - 1))] {
                assert_eq!(members(text.as_bytes(), &mut |_, _| Ok(())), expected);
            }
        }
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 3000, ..crate::policy::seeded() })]

        #[test]
        fn a_text_with_one_slip_is_judged_as_serde_json_judges_it(at in 0..100usize, cut in 0..3usize, slip in r#"[\[\]{}",:\\ \x0c0-9eE.+\-tu]{0,2}"#) {
            let mut text = String::from(r#" {"a": [1, -0.5e+3, 0, true, false, null, [], {}], "b\n": {"c": "d\u0041\\", "e": [[{"f": 10}]]}}     "#);
            text.replace_range(at..at + cut, &slip);
            prop_assert!(agrees(&text), "{}", text);
        }
    }
}
