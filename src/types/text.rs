//! Text for people: outside words made harmless, and durations made readable.

use std::time::Duration;

use serde::Serializer;

const MAX_LINE: usize = 500;

/// Whether a character does something to a terminal or a line, and is not just shown.
pub(crate) fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Outside text as one bounded line that cannot move a cursor, reverse a line or forge a log entry.
pub(crate) fn one_line(text: &str) -> String {
    let mut characters = text.trim().chars().map(|c| if steers(c) { ' ' } else { c });
    let mut line: String = characters.by_ref().take(MAX_LINE).collect();
    line.extend(characters.next().map(|_| '…'));
    line
}

/// A duration with as much precision as a reader needs.
pub(crate) fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{} ms", duration.as_millis()),
        1..10 => format!("{:.1} s", duration.as_secs_f64()),
        whole @ 10..120 => format!("{whole} s"),
        whole @ 120..7200 => format!("{} min", whole / 60),
        whole => format!("{} h", whole / 3600),
    }
}

/// Writes a duration, or its absence, as a number of seconds.
pub(crate) fn seconds<S: Serializer>(
    duration: &(impl Copy + Into<Option<Duration>>),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match (*duration).into() {
        Some(duration) => serializer.serialize_f64(duration.as_micros() as f64 / 1e6),
        None => serializer.serialize_none(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_becomes_one_bounded_line() {
        assert_eq!(one_line(" a\n\x1b[2Jb\u{202e}c\u{9b} "), "a  [2Jb c ");
        assert_eq!(one_line(&"界".repeat(2000)), "界".repeat(500) + "…");
    }
}
