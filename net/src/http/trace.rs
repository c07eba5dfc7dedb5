//! The W3C `traceparent` header.

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use ringfence::observe::{TraceId, trace_id};
use std::cell::RefCell;
use std::collections::BTreeMap;

const HEADER: HeaderName = HeaderName::from_static("traceparent");

/// What the header holds beside the trace id.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Caller {
    span: u64,
    flags: u8,
}

thread_local! {
    /// The traces of the requests being served, each with the count of those. A scope carries only
    /// the id, and the caller's choice to sample or not must reach the next service too.
    static CALLERS: RefCell<BTreeMap<u128, (Caller, usize)>> = const { RefCell::new(BTreeMap::new()) };
}

/// The trace of a request, for as long as that is being served.
pub(super) struct Trace(pub(super) TraceId);

impl Trace {
    /// `None` unless there is exactly one header, and it is valid.
    #[inline]
    pub(super) fn read(headers: &HeaderMap) -> Option<Trace> {
        let mut values = headers.get_all(HEADER).into_iter();
        let (id, caller) =
            parse(values.next().filter(|_| values.next().is_none())?.to_str().ok()?)?;
        CALLERS.with_borrow_mut(|callers| callers.entry(id.get()).or_insert((caller, 0)).1 += 1);
        Some(Trace(id))
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let _ = CALLERS.try_with(|callers| {
            let (mut callers, id) = (callers.borrow_mut(), self.0.get());
            match callers.get_mut(&id) {
                Some((_, count @ 2..)) => *count -= 1,
                _ => drop(callers.remove(&id)),
            }
        });
    }
}

/// Passes the current trace on, unless the request has one.
pub(super) fn write(headers: &mut HeaderMap) {
    if let Some(id) = trace_id().filter(|_| !headers.contains_key(HEADER)) {
        let caller = CALLERS.with_borrow(|callers| callers.get(&id.get()).map(|known| known.0));
        let Caller { span, flags } =
            caller.unwrap_or(Caller { span: (id.get() as u64).max(1), flags: 0 });
        let value = HeaderValue::try_from(format!("00-{id}-{span:016x}-{flags:02x}"));
        headers.insert(HEADER, value.expect("it is digits, letters and dashes"));
    }
}

fn parse(text: &str) -> Option<(TraceId, Caller)> {
    let mut fields = text.split('-');
    let mut hex = |len| {
        let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        let field = fields.next().filter(|field| field.len() == len && field.bytes().all(is_digit));
        u128::from_str_radix(field?, 16).ok()
    };
    let (version, id, span, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)? as u8);
    // Only later versions may have more fields.
    let is_valid = span != 0 && version != 0xff && (version > 0 || fields.next().is_none());
    Some((TraceId::new(id).filter(|_| is_valid)?, Caller { span, flags }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_header_is_a_trace() {
        let (id, span) = ("000000000000000000000000000000ab", "00000000000000cd");
        let valid = Some((TraceId::new(0xab).unwrap(), Caller { span: 0xcd, flags: 1 }));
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
