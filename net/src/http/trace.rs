//! The headers of W3C Trace Context: `traceparent` and `tracestate`.

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use ringfence::observe::{TraceContext, TraceId, trace_context};
use std::num::NonZeroU64;

const PARENT: HeaderName = HeaderName::from_static("traceparent");
const STATE: HeaderName = HeaderName::from_static("tracestate");

/// "Sampled" and "random trace id". The other flags are reserved, and must be sent as zero.
const KNOWN_FLAGS: u8 = 0b11;

/// The most entries that `tracestate` may have, and the longest key or value in one.
const MAX_ENTRIES: usize = 32;
const MAX_FIELD: usize = 256;

/// The caller's trace. `None` unless there is exactly one `traceparent`, and it is valid.
#[inline]
pub(super) fn read(headers: &HeaderMap) -> Option<TraceContext> {
    let mut values = headers.get_all(PARENT).into_iter();
    let only = values.next().filter(|_| values.next().is_none())?;
    let (id, parent, flags) = parse(only.to_str().ok()?)?;
    let lists = headers.get_all(STATE).into_iter().filter_map(|list| list.to_str().ok());
    Some(TraceContext::new(id, parent, flags & KNOWN_FLAGS, &valid_entries(lists)))
}

/// Passes the current trace on, unless the request has a `traceparent` of its own.
pub(super) fn write(headers: &mut HeaderMap) {
    let Some(trace) = trace_context().filter(|_| !headers.contains_key(PARENT)) else { return };
    let (id, flags) = (trace.id(), trace.flags() & KNOWN_FLAGS);
    let parent = trace.parent().map_or((id.get() as u64).max(1), NonZeroU64::get);
    let value = HeaderValue::try_from(format!("00-{id}-{parent:016x}-{flags:02x}"));
    headers.insert(PARENT, value.expect("it is digits, letters and dashes"));
    let state = valid_entries([trace.state()].into_iter());
    if !state.is_empty() {
        headers.entry(STATE).or_insert(state.try_into().expect("it is printable ASCII"));
    }
}

/// The trace id, the parent's id and the flags.
fn parse(text: &str) -> Option<(TraceId, NonZeroU64, u8)> {
    let mut fields = text.split('-');
    let mut hex = |len| {
        let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        let field = fields.next().filter(|field| field.len() == len && field.bytes().all(is_digit));
        u128::from_str_radix(field?, 16).ok()
    };
    let (version, id, parent, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)? as u8);
    // Only later versions may have more fields.
    let is_valid = version != 0xff && (version > 0 || fields.next().is_none());
    Some((TraceId::new(id).filter(|_| is_valid)?, NonZeroU64::new(parent)?, flags))
}

/// Joins lists of `key=value` into one, in order, without the entries that are malformed.
fn valid_entries<'a>(lists: impl Iterator<Item = &'a str>) -> String {
    let entries = lists.flat_map(|list| list.split(',')).map(str::trim_ascii);
    entries.filter(|entry| is_entry(entry)).take(MAX_ENTRIES).collect::<Vec<_>>().join(",")
}

fn is_entry(entry: &str) -> bool {
    let Some((key, value)) = entry.split_once('=') else { return false };
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    [key, value].iter().all(|field| (1..=MAX_FIELD).contains(&field.len()))
        && key.starts_with(is_plain)
        && key.chars().all(|c| is_plain(c) || "_-*/@".contains(c))
        && value.chars().all(|c| matches!(c, ' '..='~') && c != '=')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_state_keeps_its_first_32_valid_entries_in_order() {
        let joined = |lists: &[&str]| valid_entries(lists.iter().copied());
        assert_eq!(joined(&["b=1 ,\t, 7@a/c= x y", "", "a=2"]), "b=1,7@a/c= x y,a=2");
        let long = format!("a={}", "x".repeat(257));
        for bad in ["a", "a=", "=1", "A=1", "_a=1", "a=1=2", "a=1\r\nb: 2", "a=é", &long] {
            assert_eq!(joined(&[bad, "z=9"]), "z=9", "{bad}");
        }
        let many: Vec<_> = (0..40).map(|n| format!("k{n}=v")).collect();
        assert_eq!(joined(&[&many.join(",")]), many[..32].join(","));
    }

    #[test]
    fn only_a_valid_header_is_a_trace() {
        let (id, span) = ("000000000000000000000000000000ab", "00000000000000cd");
        let valid = Some((TraceId::new(0xab).unwrap(), NonZeroU64::new(0xcd).unwrap(), 1));
        assert_eq!(parse(&format!("00-{id}-{span}-01")), valid);
        assert_eq!(parse(&format!("01-{id}-{span}-01-later")), valid);
        for bad in [
            format!("00-{id}-{span}-01-later"),
            format!("ff-{id}-{span}-01"),
            format!("00-{id}-{span}"),
            format!("00-{id}-{span}-+1"),
            format!("00-{}-{span}-01", id.to_uppercase()),
            format!("00-{:032}-{span}-01", 0),
            format!("00-{id}-{:016}-01", 0),
        ] {
            assert_eq!(parse(&bad), None, "{bad}");
        }
    }
}
