//! Requests and replies on the wire, in RESP2 and RESP3. Their requests are the same.
//!
//! A request is a flat list. General RESP decoders, such as `redis-protocol`'s, accept arrays within
//! arrays by recursion, so a client could overflow the stack with one.

use std::io::{self, Write};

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

/// Splits `input` into the words of its first request, and the rest.
pub(crate) fn parse(input: &[u8]) -> Result<(Vec<&[u8]>, &[u8]), NoRequest> {
    if !input.starts_with(b"*") {
        let (line, rest) = line(input, MAX_INLINE, "an inline command is limited to 4 KiB")?;
        let words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        return Ok((words.collect(), rest));
    }
    let (count, mut rest) = length(&input[1..])?;
    if count > MAX_WORDS {
        return Err(Malformed("a request is limited to 1024 words"));
    }
    let mut words = Vec::with_capacity(count);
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
    Ok((words, rest))
}

fn length(input: &[u8]) -> Result<(usize, &[u8]), NoRequest> {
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
pub(crate) enum Reply {
    Status(&'static str),
    Error(&'static str),
    Malformed(&'static str),
    Count(usize),
    Value(Vec<u8>),
    Missing,
    EmptyList,
    Map(Vec<(&'static str, Reply)>),
}

impl Reply {
    pub(crate) fn text(text: &str) -> Reply {
        Reply::Value(text.into())
    }

    pub(crate) fn write_to(&self, version: Version, output: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Reply::Status(text) => write!(output, "+{text}\r\n"),
            Reply::Error(text) => write!(output, "-{text}\r\n"),
            Reply::Malformed(why) => write!(output, "-ERR Protocol error: {why}\r\n"),
            Reply::Count(count) => write!(output, ":{count}\r\n"),
            Reply::Value(value) => write_value(value, output),
            Reply::Missing if version == Version::Resp2 => write!(output, "$-1\r\n"),
            Reply::Missing => write!(output, "_\r\n"),
            Reply::EmptyList => write!(output, "*0\r\n"),
            Reply::Map(pairs) => {
                match version {
                    Version::Resp2 => write!(output, "*{}\r\n", 2 * pairs.len())?,
                    Version::Resp3 => write!(output, "%{}\r\n", pairs.len())?,
                }
                pairs.iter().try_for_each(|(name, value)| {
                    write_value(name.as_bytes(), output)?;
                    value.write_to(version, output)
                })
            }
        }
    }
}

fn write_value(value: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
    write!(output, "${}\r\n", value.len())?;
    output.reserve(value.len() + 2);
    output.write_all(value)?;
    output.write_all(b"\r\n")
}
