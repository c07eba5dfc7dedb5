//! Requests and replies on the wire, in RESP2 and RESP3. Their requests are the same.
//!
//! A request is a flat list. General RESP decoders, such as `redis-protocol`'s, accept arrays within
//! arrays by recursion, so a client could overflow the stack with one.

use smallvec::SmallVec;
use std::borrow::Cow;

/// The most bytes of one request, and so of one value.
const MAX_REQUEST: usize = 1 << 20;
const MAX_WORDS: usize = 1024;
/// The limits on lines also bound the work of parsing a request again as more of it arrives.
const MAX_INLINE: usize = 4096;
const MAX_LENGTH_LINE: usize = 24;

/// Why the input does not start with a request.
pub(crate) enum NoRequest {
    Incomplete,
    /// There is no telling where the next request starts.
    Malformed(&'static str),
}

use NoRequest::{Incomplete, Malformed};

pub(crate) type Words<'a> = SmallVec<[&'a [u8]; 8]>;

/// Leaves in `words` those of the first request in `input`, and returns the rest.
pub(crate) fn parse<'a>(input: &'a [u8], words: &mut Words<'a>) -> Result<&'a [u8], NoRequest> {
    words.clear();
    if !input.starts_with(b"*") {
        let (line, rest) = line(input, MAX_INLINE, "an inline command is limited to 4 KiB")?;
        words.extend(line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()));
        return Ok(rest);
    }
    let (count, mut rest) = length(&input[1..])?;
    if count > MAX_WORDS {
        return Err(Malformed("a request is limited to 1024 words"));
    }
    for _ in 0..count {
        let (len, body) = match rest {
            [] => return Err(Incomplete),
            [b'$', rest @ ..] => length(rest)?,
            _ => return Err(Malformed("expected '$'")),
        };
        if len.saturating_add(input.len() - body.len() + 2) > MAX_REQUEST {
            return Err(Malformed("a request is limited to 1 MiB"));
        }
        let (word, after) = body.split_at_checked(len + 2).ok_or(Incomplete)?;
        words.push(
            word.strip_suffix(b"\r\n").ok_or(Malformed("a word is not of its stated length"))?,
        );
        rest = after;
    }
    Ok(rest)
}

#[inline]
fn length(input: &[u8]) -> Result<(usize, &[u8]), NoRequest> {
    let digit = |byte: &u8| usize::from(byte - b'0');
    match input {
        [ones @ b'0'..=b'9', b'\r', b'\n', rest @ ..] => Ok((digit(ones), rest)),
        [tens @ b'0'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n', rest @ ..] => {
            Ok((10 * digit(tens) + digit(ones), rest))
        }
        _ => long_length(input),
    }
}

fn long_length(input: &[u8]) -> Result<(usize, &[u8]), NoRequest> {
    const INVALID: &str = "invalid length";
    let (line, rest) = line(input, MAX_LENGTH_LINE, INVALID)?;
    Ok((line.strip_suffix(b"\r").and_then(number).ok_or(Malformed(INVALID))?, rest))
}

fn line<'a>(
    input: &'a [u8],
    limit: usize,
    too_long: &'static str,
) -> Result<(&'a [u8], &'a [u8]), NoRequest> {
    match input.iter().take(limit).position(|&byte| byte == b'\n') {
        Some(end) => Ok((&input[..end], &input[end + 1..])),
        None if input.len() < limit => Err(Incomplete),
        None => Err(Malformed(too_long)),
    }
}

pub(crate) fn number<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// The version that a connection speaks.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Version {
    Resp2 = 2,
    Resp3 = 3,
}

/// Only values hold a client's bytes, so nothing that it sends can break a reply's framing.
pub(crate) enum Reply<'a> {
    Status(&'static str),
    Error(&'static str),
    Malformed(&'static str),
    Count(usize),
    Value(Cow<'a, [u8]>),
    Missing,
    EmptyList,
    Map(Vec<(&'static str, Reply<'static>)>),
}

impl Reply<'_> {
    pub(crate) fn text(text: &str) -> Reply<'static> {
        Reply::Value(Vec::from(text).into())
    }

    pub(crate) fn write_to(&self, version: Version, output: &mut Vec<u8>) {
        match self {
            Reply::Status(text) => write_line(b"+", text.as_bytes(), output),
            Reply::Error(text) => write_line(b"-", text.as_bytes(), output),
            Reply::Malformed(why) => write_line(b"-ERR Protocol error: ", why.as_bytes(), output),
            Reply::Count(count) => write_number(b":", *count, output),
            Reply::Value(value) => write_value(value, output),
            Reply::Missing if version == Version::Resp2 => output.extend(b"$-1\r\n"),
            Reply::Missing => output.extend(b"_\r\n"),
            Reply::EmptyList => output.extend(b"*0\r\n"),
            Reply::Map(pairs) => {
                match version {
                    Version::Resp2 => write_number(b"*", 2 * pairs.len(), output),
                    Version::Resp3 => write_number(b"%", pairs.len(), output),
                }
                for (name, value) in pairs {
                    write_value(name.as_bytes(), output);
                    value.write_to(version, output);
                }
            }
        }
    }
}

fn write_value(value: &[u8], output: &mut Vec<u8>) {
    write_number(b"$", value.len(), output);
    write_line(b"", value, output);
}

#[inline]
fn write_number(prefix: &[u8], number: usize, output: &mut Vec<u8>) {
    write_line(prefix, itoa::Buffer::new().format(number).as_bytes(), output);
}

#[inline]
fn write_line(prefix: &[u8], text: &[u8], output: &mut Vec<u8>) {
    output.reserve(prefix.len() + text.len() + 2);
    output.extend_from_slice(prefix);
    output.extend_from_slice(text);
    output.extend_from_slice(b"\r\n");
}
