//! `Retry-After`, in any of the forms that providers give it.

use std::time::{Duration, SystemTime};

use jiff::{Timestamp, fmt::friendly::SpanParser};
use serde_json::Value;

use super::Head;

/// A mistaken value must not take a provider out for days.
pub(crate) const MAX_RETRY_AFTER: Duration = Duration::from_hours(1);
/// For a spent quota whose reset is not given.
const DEFAULT_COOLDOWN: Duration = Duration::from_secs(1);

/// An empty bucket of tokens is tried again when it holds this many. If a request needs more, its 429 says when.
const TOKENS_FOR_A_REQUEST: f64 = 2000.0;

/// The most exact wait that an error gives. `error` is the error object of its body.
pub(super) fn retry_after(head: &Head, error: &Value) -> Option<Duration> {
    let header = |name: &str| head.header(name).or_else(|| error["headers"][name].as_str());
    let in_millis =
        ["retry-after-ms", "x-ms-retry-after-ms"].iter().find_map(|name| seconds(number(header(name)?)? / 1e3));
    in_millis
        .or_else(|| moment(header("retry-after")?, head))
        .or_else(|| in_body(error))
        .or_else(|| reset_of_spent_quota(head))
}

/// The cooldown that a reply's headers call for, because they show a quota with nothing left.
pub(crate) fn quota_cooldown(head: &Head) -> Option<Duration> {
    spent_quotas(head).next()?;
    Some(reset_of_spent_quota(head).unwrap_or(DEFAULT_COOLDOWN))
}

fn spent_quotas<'a>(head: &Head<'a>) -> impl Iterator<Item = &'a str> {
    let at_zero = head.headers.iter().filter(|(_, value)| value.as_bytes() == b"0");
    at_zero.map(|(name, _)| name.as_str()).filter(|name| name.contains("ratelimit") && name.contains("remaining"))
}

fn reset_of_spent_quota(head: &Head) -> Option<Duration> {
    spent_quotas(head).filter_map(|name| room_again(name, head)).max()
}

/// When the quota whose `remaining` header has this name has room for a request.
///
/// Quotas of requests and of tokens are buckets that fill steadily, and their reset is the time until they are full.
/// A header that names neither is a gateway's, with a fixed window.
fn room_again(remaining: &str, head: &Head) -> Option<Duration> {
    let sibling = |word| head.header(&remaining.replace("remaining", word));
    let reset = moment(sibling("reset")?, head)?;
    let needed = match remaining {
        name if name.contains("requests") => 1.0,
        name if name.contains("tokens") => TOKENS_FOR_A_REQUEST,
        _ => return Some(reset),
    };
    let size = sibling("limit").and_then(number).filter(|size| *size > needed);
    Some(size.map_or(reset, |size| reset.mul_f64(needed / size)))
}

fn in_body(error: &Value) -> Option<Duration> {
    let details = error["details"].as_array().into_iter().flatten();
    let in_details = details.filter_map(|detail| span(detail["retryDelay"].as_str()?)).next();
    in_details.or_else(|| seconds(error["availability"]["retry_after"].as_f64()?)).or_else(|| {
        let message = error["message"].as_str()?.to_lowercase();
        let (_, rest) =
            ["try again in ", "retry after ", "retry in "].iter().find_map(|lead| message.split_once(lead))?;
        let words: Vec<_> = rest.split(' ').take(2).map(|word| word.trim_end_matches(['.', ',', ')'])).collect();
        span(words[0]).or_else(|| span(&words.join(" ")))
    })
}

/// Seconds, a duration such as `6m0s`, a Unix time in seconds or milliseconds, an HTTP date or an RFC 3339 instant.
fn moment(text: &str, head: &Head) -> Option<Duration> {
    let text = text.trim();
    let unix = |seconds: f64| SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?);
    let instant = match number(text) {
        Some(number) if number < 1e9 => return seconds(number),
        Some(number) => unix(if number < 1e12 { number } else { number / 1e3 }),
        None => httpdate::parse_http_date(text)
            .ok()
            .or_else(|| unix(text.parse::<Timestamp>().ok()?.as_millisecond() as f64 / 1e3)),
    };
    let Some(instant) = instant else { return span(text) };
    // The provider's own clock is the one that it meant.
    let now = head.header("date").and_then(|date| httpdate::parse_http_date(date).ok()).unwrap_or(head.now);
    instant.duration_since(now).ok().map(|wait| wait.min(MAX_RETRY_AFTER))
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

fn seconds(seconds: f64) -> Option<Duration> {
    (seconds >= 0.0).then(|| Duration::from_secs_f64(seconds.abs().min(MAX_RETRY_AFTER.as_secs_f64())))
}

fn span(text: &str) -> Option<Duration> {
    SpanParser::new().parse_unsigned_duration(text).ok().map(|span| span.min(MAX_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use actix_http::header::HeaderMap;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    /// 2027-01-15 08:00:00 UTC.
    const NOW: Duration = Duration::from_secs(1_800_000_000);

    fn millis(headers: &[(&str, &str)], error: &Value) -> Option<u128> {
        let headers: HeaderMap =
            headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        retry_after(&Head { status: 429, headers: &headers, now: SystemTime::UNIX_EPOCH + NOW }, error)
            .map(|retry_after| retry_after.as_millis())
    }

    #[test]
    fn every_documented_header_is_read() {
        let spent = ("x-ratelimit-remaining-tokens", "0");
        type Headers<'a> = &'a [(&'a str, &'a str)];
        let cases: &[(Headers, Option<u128>)] = &[
            (&[("retry-after", "7")], Some(7000)),
            (&[("retry-after", " 0.5")], Some(500)),
            (&[("retry-after", "7"), ("retry-after-ms", "250.5")], Some(250)),
            (&[("x-ms-retry-after-ms", "40")], Some(40)),
            (&[("retry-after", "7"), ("retry-after-ms", "soon")], Some(7000)),
            (&[("retry-after", "Fri, 15 Jan 2027 08:00:30 GMT")], Some(30_000)),
            (
                &[("retry-after", "Fri, 15 Jan 2027 07:00:30 GMT"), ("date", "Fri, 15 Jan 2027 07:00:25 GMT")],
                Some(5000),
            ),
            (&[("retry-after", "Fri, 15 Jan 2027 07:00:30 GMT")], None),
            (&[("retry-after", "86400")], Some(3_600_000)),
            (&[("retry-after", "-1")], None),
            (&[("retry-after", "NaN")], None),
            (&[("retry-after", "inf")], None),
            (&[spent, ("x-ratelimit-reset-tokens", "6m0s")], Some(360_000)),
            (&[spent, ("x-ratelimit-reset-tokens", "2m59.56s")], Some(179_560)),
            (&[spent, ("x-ratelimit-reset-tokens", "577ms"), ("x-ratelimit-reset-requests", "1h")], Some(577)),
            (&[spent, ("x-ratelimit-reset-tokens", "12")], Some(12_000)),
            (&[("x-ratelimit-remaining-tokens", "-1"), ("x-ratelimit-reset-tokens", "0")], None),
            (&[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1800000009000")], Some(9000)),
            (&[("x-ratelimit-remaining-req-minute", "0")], None),
            (&[spent, ("x-ratelimit-reset-tokens", "60s"), ("x-ratelimit-limit-tokens", "200000")], Some(600)),
            (
                &[
                    ("x-ratelimit-remaining-requests", "0"),
                    ("x-ratelimit-reset-requests", "60s"),
                    ("x-ratelimit-limit-requests", "500"),
                ],
                Some(120),
            ),
            (&[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "9"), ("x-ratelimit-limit", "20")], Some(9000)),
            (
                &[
                    ("anthropic-ratelimit-requests-remaining", "0"),
                    ("anthropic-ratelimit-requests-reset", "2027-01-15T08:00:04Z"),
                ],
                Some(4000),
            ),
        ];
        for (headers, expected) in cases {
            assert_eq!(millis(headers, &Value::Null), *expected, "{headers:?}");
        }
    }

    #[test]
    fn every_documented_body_is_read() {
        for (error, expected) in [
            (json!({"details": [{"@type": "QuotaFailure"}, {"retryDelay": "45.837906927s"}]}), Some(45_837)),
            (json!({"availability": {"retry_after": 3}}), Some(3000)),
            (json!({"headers": {"retry-after": "2"}}), Some(2000)),
            (json!({"message": "Limit reached. Please try again in 1m2.5s. Visit the docs."}), Some(62_500)),
            (json!({"message": "Please retry after 20 seconds."}), Some(20_000)),
            (json!({"message": "Please try again in a moment."}), None),
        ] {
            assert_eq!(millis(&[], &error), expected, "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::policy::seeded())]

        #[test]
        fn no_text_panics_or_waits_longer_than_an_hour(text in "-?[0-9]{0,25}[.e]?[0-9]{0,4}(ms|s|m|h|d)?|[ -~]{0,20}") {
            for name in ["retry-after", "retry-after-ms", "x-ratelimit-reset"] {
                let error = json!({"message": format!("try again in {text}"), "details": [{"retryDelay": text}]});
                prop_assert!(millis(&[(name, &text), ("x-ratelimit-remaining", "0")], &error) <= Some(3_600_000));
            }
        }

        #[test]
        fn every_spelling_of_a_wait_means_the_same(wait in 1..3600u64) {
            let then = SystemTime::UNIX_EPOCH + NOW + Duration::from_secs(wait);
            let date = httpdate::fmt_http_date(then);
            let instant = Timestamp::from_second((NOW.as_secs() + wait) as i64).unwrap().to_string();
            for text in [wait.to_string(), format!("{}m{}s", wait / 60, wait % 60), (NOW.as_secs() + wait).to_string(), date, instant] {
                prop_assert_eq!(millis(&[("retry-after", &text)], &Value::Null), Some(u128::from(wait) * 1000));
            }
        }
    }
}
