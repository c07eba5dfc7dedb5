//! Conditional requests and ranges (RFC 9110, 13 and 14).

use httpdate::HttpDate;
use hyper::HeaderMap;
use hyper::header::{HeaderName, IF_MATCH, IF_NONE_MATCH, IF_RANGE, RANGE};
use hyper::header::{IF_MODIFIED_SINCE, IF_UNMODIFIED_SINCE};
use std::ops::Range;

/// What tells one state of a file from another.
pub(super) struct Version {
    pub(super) len: u64,
    /// A strong one, with its quotes.
    pub(super) tag: String,
    pub(super) modified: Option<HttpDate>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    Whole,
    Part(Range<u64>),
    NotModified,
    PreconditionFailed,
    OutOfRange,
}

impl Version {
    /// In the order of RFC 9110, 13.2.2. A date or a range that is malformed is ignored.
    pub(super) fn answer(&self, request: &HeaderMap) -> Answer {
        let only = |name| {
            let mut values = request.get_all(name).into_iter();
            values.next().filter(|_| values.next().is_none())?.to_str().ok()
        };
        let date = |name| only(name)?.parse::<HttpDate>().ok();
        let is_newer = |name| Some(self.modified? > date(name)?);
        let is_as_expected = self.is_listed(request, IF_MATCH, b"");
        if is_as_expected.or_else(|| is_newer(IF_UNMODIFIED_SINCE).map(|it| !it)) == Some(false) {
            return Answer::PreconditionFailed;
        }
        let is_known = self.is_listed(request, IF_NONE_MATCH, b"W/");
        if is_known.or_else(|| is_newer(IF_MODIFIED_SINCE).map(|it| !it)) == Some(true) {
            return Answer::NotModified;
        }
        let has_the_rest = || {
            !request.contains_key(IF_RANGE)
                || only(IF_RANGE) == Some(&self.tag)
                || (self.modified.is_some() && date(IF_RANGE) == self.modified)
        };
        let range = only(RANGE).filter(|_| has_the_rest());
        range.and_then(|range| part(range, self.len)).unwrap_or(Answer::Whole)
    }

    /// Whether a list of tags has this one, with or without `prefix`. `None` if there is no list.
    fn is_listed(&self, request: &HeaderMap, name: HeaderName, prefix: &[u8]) -> Option<bool> {
        let lines = request.get_all(&name).into_iter();
        let mut tags = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
        let is_it = |tag: &[u8]| {
            let tag = tag.trim_ascii();
            tag == b"*" || tag.strip_prefix(prefix).unwrap_or(tag) == self.tag.as_bytes()
        };
        request.contains_key(name).then(|| tags.any(is_it))
    }
}

/// `None` unless `text` is one range of bytes. To answer several would let a short request ask for
/// much work, so they get the whole file.
fn part(text: &str, len: u64) -> Option<Answer> {
    let (unit, range) = text.split_once('=')?;
    let (first, last) =
        range.trim().split_once('-').filter(|_| unit.eq_ignore_ascii_case("bytes"))?;
    let range = match (first, last) {
        // A part of nothing cannot be written down.
        _ if len == 0 => return None,
        ("", count) => len.saturating_sub(number(count)?)..len,
        (first, "") => number(first)?..len,
        (first, last) => {
            let (first, last) = (number(first)?, number(last)?);
            (first <= last).then_some(first..len.min(last.saturating_add(1)))?
        }
    };
    Some(if range.is_empty() { Answer::OutOfRange } else { Answer::Part(range) })
}

/// One that is too large to hold is beyond any file.
fn number(text: &str) -> Option<u64> {
    let is_number = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| text.parse().unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::Answer::*;
    use super::*;

    const BEFORE: &str = "Sat, 05 Nov 1994 08:49:37 GMT";
    const MODIFIED: &str = "Sun, 06 Nov 1994 08:49:37 GMT";

    fn answer(headers: &[(&'static str, &str)]) -> Answer {
        let version = Version { len: 100, tag: "\"a\"".into(), modified: MODIFIED.parse().ok() };
        let header =
            |&(name, value): &(_, &str)| (HeaderName::from_static(name), value.parse().unwrap());
        version.answer(&headers.iter().map(header).collect())
    }

    #[test]
    fn one_range_is_cut_to_the_file_and_anything_else_gets_the_whole() {
        for (range, expected) in [
            ("bytes=0-0", Part(0..1)),
            ("Bytes=10-19", Part(10..20)),
            ("bytes=99-", Part(99..100)),
            ("bytes=90-99999999999999999999999", Part(90..100)),
            ("bytes=-10", Part(90..100)),
            ("bytes=-101", Part(0..100)),
            ("bytes=100-", OutOfRange),
            ("bytes=99999999999999999999999-", OutOfRange),
            ("bytes=-0", OutOfRange),
        ] {
            assert_eq!(answer(&[("range", range)]), expected, "{range}");
        }
        for range in ["bytes=5-4", "bytes=0-1,5-6", "bytes=-", "bytes=+1-2", "lines=0-1", "0-1", ""]
        {
            assert_eq!(answer(&[("range", range)]), Whole, "{range}");
        }
        assert_eq!(answer(&[("range", "bytes=0-1"), ("range", "bytes=2-3")]), Whole);
        assert_eq!(part("bytes=-5", 0), None);
    }

    #[test]
    fn a_part_is_only_for_a_client_that_has_the_same_version() {
        let resume = |version| answer(&[("range", "bytes=50-"), ("if-range", version)]);
        assert_eq!(["\"a\"", MODIFIED].map(resume), [Part(50..100), Part(50..100)]);
        assert_eq!(["\"b\"", "W/\"a\"", BEFORE, "*"].map(resume), [Whole, Whole, Whole, Whole]);
    }

    #[test]
    fn tags_come_before_dates_and_both_before_a_range() {
        for (headers, expected) in [
            (&[("if-none-match", "\"b\", W/\"a\""), ("range", "bytes=0-1")][..], NotModified),
            (&[("if-none-match", "*")], NotModified),
            (&[("if-none-match", "\"b\""), ("if-modified-since", MODIFIED)], Whole),
            (&[("if-modified-since", MODIFIED)], NotModified),
            (&[("if-modified-since", BEFORE)], Whole),
            (&[("if-modified-since", "yesterday")], Whole),
            (&[("if-match", "W/\"a\""), ("if-none-match", "*")], PreconditionFailed),
            (&[("if-match", "\"a\""), ("if-unmodified-since", BEFORE)], Whole),
            (&[("if-unmodified-since", BEFORE)], PreconditionFailed),
            (&[("if-unmodified-since", MODIFIED)], Whole),
        ] {
            assert_eq!(answer(headers), expected, "{headers:?}");
        }
    }
}
