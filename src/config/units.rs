//! Durations and sizes as people write them.

use std::{fmt, time::Duration};

use jiff::fmt::friendly::SpanParser;
use serde::{
    Deserializer,
    de::{Error, Visitor},
};

pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    SpanParser::new().parse_unsigned_duration(text.trim().to_lowercase()).ok()
}

/// Reads a string with `parse`, and says what was expected of anything else.
pub(super) fn written<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    expected: &'static str,
    parse: fn(&str) -> Option<T>,
) -> Result<T, D::Error> {
    struct Written<T>(&'static str, fn(&str) -> Option<T>);

    impl<T> Visitor<'_> for Written<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str(self.0)
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
            self.1(text).ok_or_else(|| E::custom(format!("{text:?} is not {}", self.0)))
        }
    }

    deserializer.deserialize_str(Written(expected, parse))
}

pub(super) fn duration<'de, D: Deserializer<'de>, T: From<Duration>>(deserializer: D) -> Result<T, D::Error> {
    written(deserializer, r#"a duration such as "500ms", "30s", "10m" or "24h""#, parse_duration).map(T::from)
}

pub(super) fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    let parse = |text: &str| text.trim().parse::<bytesize::ByteSize>().ok()?.as_u64().try_into().ok();
    written(deserializer, r#"a size such as "512KiB", "64MiB" or "1GiB""#, parse)
}
