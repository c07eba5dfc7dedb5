//! What the server reads from a request's head, and the checks that hyper leaves to it.

use super::refusal::{self, Refusal};
use crate::http::{deadline, trace};
use hyper::header::{CONNECTION, HOST, HeaderMap, HeaderValue};
use hyper::{Method, Request, Version};
use ringfence::observe::TraceContext;
use std::time::Duration;

/// What decides the form of a request's reply.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    pub(super) version: Version,
    pub(super) is_head: bool,
    pub(super) is_connect: bool,
    pub(super) is_grpc: bool,
    /// It has a body of known length, and lets its HTTP/1.1 connection go on.
    pub(super) is_sized_keep_alive: bool,
}

/// What a valid head says of its request's scope.
pub(super) struct Terms {
    pub(super) budget: Duration,
    pub(super) trace: Option<TraceContext>,
}

/// One pass over the headers costs less than looking up those that matter.
#[inline]
pub(super) fn read<B>(request: &mut Request<B>) -> (Asked, Result<Terms, &'static Refusal>) {
    let (version, method, headers) = (request.version(), request.method(), request.headers());
    let (is_head, is_connect) = (method == Method::HEAD, method == Method::CONNECT);
    let mut asked =
        Asked { version, is_head, is_connect, is_grpc: false, is_sized_keep_alive: false };
    let mut terms = Terms { budget: Duration::MAX, trace: None };
    let (mut host, mut codings, mut has_budget, mut has_trace) = (None, 0, false, false);
    let mut refusal = None;
    for (name, value) in headers {
        match name.as_str() {
            "host" if host.replace(value).is_some() || !is_host(value.as_bytes()) => {
                refusal = Some(&refusal::BAD_HOST);
            }
            "transfer-encoding" => {
                codings += 1;
                if codings > 1 || !value.as_bytes().eq_ignore_ascii_case(b"chunked") {
                    refusal = Some(&refusal::UNKNOWN_CODING);
                }
            }
            "content-type" => asked.is_grpc = deadline::is_grpc(headers),
            "content-length" => {
                asked.is_sized_keep_alive =
                    value != "0" && !is_connect && keeps_alive(version, headers);
            }
            "grpc-timeout" => has_budget = true,
            "traceparent" => has_trace = true,
            _ => {}
        }
    }
    asked.is_sized_keep_alive &= codings == 0;
    if has_budget {
        match deadline::read(headers) {
            Some(budget) => terms.budget = budget,
            None => refusal = Some(&refusal::BAD_BUDGET),
        }
    }
    if has_trace {
        terms.trace = trace::read(headers);
    }
    let target = request.uri().authority().map(|authority| authority.as_str().as_bytes());
    match (version, host.map(HeaderValue::as_bytes), target) {
        (Version::HTTP_11, None, _) | (Version::HTTP_2, None, None) => {
            refusal = Some(&refusal::BAD_HOST);
        }
        (_, _, Some(target)) if !is_host(target) => refusal = Some(&refusal::BAD_HOST),
        (_, Some(host), Some(target)) if !host.eq_ignore_ascii_case(target) => {
            // RFC 9113, 8.3.1 makes this malformed. By RFC 9112, 3.2.2 the target counts.
            match HeaderValue::from_bytes(target).ok().filter(|_| version != Version::HTTP_2) {
                Some(target) => _ = request.headers_mut().insert(HOST, target),
                None => refusal = Some(&refusal::BAD_HOST),
            }
        }
        _ => {}
    }
    (asked, refusal.map_or(Ok(terms), Err))
}

/// Whether a message is sure to let its HTTP/1.1 connection go on.
pub(super) fn keeps_alive(version: Version, headers: &HeaderMap) -> bool {
    let mut options = headers.get_all(CONNECTION).into_iter();
    version == Version::HTTP_11
        && options.all(|it| it.as_bytes().eq_ignore_ascii_case(b"keep-alive"))
}

/// Whether it has only the characters of a host and a port (RFC 3986, 3.2.2).
#[inline]
fn is_host(text: &[u8]) -> bool {
    const ALLOWED: [bool; 256] = {
        let (mut allowed, mut byte) = ([false; 256], 0_u8);
        while byte < 128 {
            allowed[byte as usize] = byte.is_ascii_alphanumeric()
                || matches!(
                    byte,
                    b'!' | b'$'..=b'.' | b':' | b';' | b'=' | b'[' | b']' | b'_' | b'~'
                );
            byte += 1;
        }
        allowed
    };
    text.iter().fold(true, |all, &byte| all & ALLOWED[usize::from(byte)])
}
