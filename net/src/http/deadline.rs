//! The `grpc-timeout` header, which carries a deadline from one service to the next.

use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use ringfence::time;
use std::time::Duration;

const HEADER: HeaderName = HeaderName::from_static("grpc-timeout");

/// The largest value: the header has at most 8 digits.
const MAX: u128 = 99_999_999;

/// Each unit with its nanoseconds, finest first.
const UNITS: [(u8, u128); 6] = [
    (b'n', 1),
    (b'u', 1_000),
    (b'm', 1_000_000),
    (b'S', 1_000_000_000),
    (b'M', 60_000_000_000),
    (b'H', 3_600_000_000_000),
];

/// The caller's budget, which is `Duration::MAX` if it gave none. `None` if it is malformed.
#[inline]
pub(super) fn read(headers: &HeaderMap) -> Option<Duration> {
    let mut values = headers.get_all(HEADER).into_iter();
    match (values.next(), values.next()) {
        (None, _) => Some(Duration::MAX),
        (Some(only), None) => parse(only.as_bytes()),
        _ => None,
    }
}

/// Passes on what is left of the current deadline, unless the request asks for less.
pub(super) fn write(headers: &mut HeaderMap) {
    if let Some(deadline) = time::deadline() {
        let left = deadline.saturating_duration_since(time::now());
        if read(headers).is_none_or(|asked| asked > left) {
            headers.insert(HEADER, format(left));
        }
    }
}

/// Whether a message is gRPC's, in which the header is part of the protocol.
#[inline]
pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| {
        matches!(kind.as_bytes().strip_prefix(b"application/grpc"), Some([] | [b'+' | b';', ..]))
    })
}

fn parse(text: &[u8]) -> Option<Duration> {
    let (unit, digits) = text.split_last()?;
    let (_, nanos) = UNITS.iter().find(|(name, _)| name == unit)?;
    if digits.len() > 8 || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    Some(Duration::from_nanos_u128(str::from_utf8(digits).ok()?.parse::<u128>().ok()? * nanos))
}

/// Rounds down, so that a deadline only shrinks.
fn format(budget: Duration) -> HeaderValue {
    let counts = UNITS.iter().map(|&(unit, nanos)| (budget.as_nanos() / nanos, unit));
    let (count, unit) = counts.into_iter().find(|&(count, _)| count <= MAX).unwrap_or((MAX, b'H'));
    HeaderValue::try_from(format!("{count}{}", char::from(unit)))
        .expect("it is digits and a letter")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_digits_and_a_unit_are_a_budget() {
        assert_eq!(parse(b"250m"), Some(Duration::from_millis(250)));
        assert_eq!(parse(b"99999999H"), Some(Duration::from_hours(99_999_999)));
        for bad in ["", "m", "5", "5s", "+5m", "-5m", "5 m", "1.5S", "123456789n", "5mm", "٥m"] {
            assert_eq!(parse(bad.as_bytes()), None, "{bad}");
        }
    }

    #[test]
    fn a_budget_that_is_passed_on_shrinks_by_next_to_nothing() {
        for budget in (0..42).map(|power| Duration::from_nanos_u128(3u128.pow(power))) {
            let passed = parse(format(budget).as_bytes()).unwrap();
            assert!(passed <= budget && budget - passed <= budget / 100_000, "{budget:?}");
        }
        assert_eq!(format(Duration::MAX), "99999999H");
    }
}
