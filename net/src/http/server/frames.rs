//! Following HTTP/2's frames as they pass, for what hyper does not tell: which uploads are waiting
//! for the client, how much data has moved, and what a last `GOAWAY` must say (RFC 9113).

use std::collections::BTreeMap;
use std::mem;

/// The requests that one connection may have in progress.
pub(super) const MAX_STREAMS: u32 = 200;

/// How much a client may send that has not been read, on a stream and on all together.
pub(super) const WINDOW: u32 = 1 << 20;

/// The most that a request's trailers may take on the wire. hyper would drop what exceeds its limit on a
/// head in silence, and Huffman coding keeps this much text below that.
const MAX_TRAILERS: usize = 32 * 1024;

/// A connection's window until the server raises it.
const FIRST_WINDOW: i64 = 65_535;

const PREFACE_LEN: usize = 24;
const HEAD_LEN: usize = 9;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;

const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

/// The highest stream id. A `GOAWAY` that names it is only a warning.
const ANY_STREAM: u32 = u32::MAX >> 1;

/// An empty frame of an unassigned type, which a client must ignore. A `PING` would ask for an answer.
pub(super) const IGNORED_FRAME: [u8; HEAD_LEN] = [0, 0, 0, 0xb5, 0, 0, 0, 0, 0];

/// Why the server ends a connection, as `GOAWAY` spells it.
#[derive(Clone, Copy)]
pub(super) enum ErrorCode {
    None = 0,
    Protocol = 1,
}

/// The start of a frame.
struct Head {
    len: usize,
    kind: u8,
    flags: u8,
    stream: u32,
    /// The first 31 bits of a `GOAWAY` or a `WINDOW_UPDATE`.
    number: u32,
}

/// Finds the frames in one direction of the stream.
#[derive(Default)]
struct Scanner {
    start: [u8; HEAD_LEN + 4],
    filled: usize,
    /// What is left of the last frame, and its kind.
    rest: usize,
    kind: u8,
    data_bytes: u64,
}

impl Scanner {
    /// Passes over `bytes` up to the end of the next head, if they reach that far.
    fn next(&mut self, bytes: &mut &[u8]) -> Option<Head> {
        let skipped = self.rest.min(bytes.len());
        (self.rest, *bytes) = (self.rest - skipped, &bytes[skipped..]);
        self.data_bytes += if self.kind == DATA { skipped as u64 } else { 0 };

        self.fill(HEAD_LEN, bytes)?;
        let (len, kind) = (self.number_at(0) as usize >> 8, self.start[3]);
        let peeked = if matches!(kind, GOAWAY | WINDOW_UPDATE) { len.min(4) } else { 0 };
        self.fill(HEAD_LEN + peeked, bytes)?;
        (self.filled, self.rest, self.kind) = (0, len - peeked, kind);
        let [stream, number] = [5, HEAD_LEN].map(|at| self.number_at(at) & ANY_STREAM);
        Some(Head { len, kind, flags: self.start[4], stream, number })
    }

    fn fill(&mut self, len: usize, bytes: &mut &[u8]) -> Option<()> {
        let (taken, rest) = bytes.split_at(len.saturating_sub(self.filled).min(bytes.len()));
        self.start[self.filled..][..taken.len()].copy_from_slice(taken);
        (self.filled, *bytes) = (self.filled + taken.len(), rest);
        (self.filled >= len).then_some(())
    }

    fn number_at(&self, at: usize) -> u32 {
        u32::from_be_bytes(*self.start[at..].first_chunk().expect("it is within the start"))
    }
}

pub(super) struct Frames {
    inbound: Scanner,
    outbound: Scanner,
    /// The streams on which the client has more to send, and how much of that each allows now.
    uploads: BTreeMap<u32, i64>,
    window: i64,
    last_stream: u32,
    is_head_continued: bool,
    /// The size of the latest block of fields, if that is trailers.
    trailers: Option<usize>,
    has_gone_away: bool,
    /// Streams that the client has reset, less the requests that have started since.
    resets: u32,
    /// A gRPC stream is often quiet for long, and has a deadline of its own.
    pub(super) carries_grpc: bool,
}

impl Frames {
    pub(super) fn new() -> Frames {
        Frames {
            inbound: Scanner { rest: PREFACE_LEN, kind: SETTINGS, ..Scanner::default() },
            outbound: Scanner::default(),
            uploads: BTreeMap::new(),
            window: FIRST_WINDOW,
            last_stream: 0,
            is_head_continued: false,
            trailers: None,
            has_gone_away: false,
            resets: 0,
            carries_grpc: false,
        }
    }

    /// Whether the client has lately given up on a request. gRPC also resets streams that went well.
    pub(super) fn take_reset(&mut self) -> bool {
        let has_any = self.resets > 0;
        self.resets -= u32::from(has_any);
        has_any && !self.carries_grpc
    }

    pub(super) fn note_received(&mut self, mut bytes: &[u8]) {
        while let Some(Head { len, kind, flags, stream, .. }) = self.inbound.next(&mut bytes) {
            if kind == DATA {
                self.change_window(0, -(len as i64));
                self.change_window(stream, -(len as i64));
            }
            self.is_head_continued =
                matches!(kind, HEADERS | CONTINUATION) && flags & END_HEADERS == 0;
            let is_new = kind == HEADERS && stream > self.last_stream;
            self.trailers = match kind {
                _ if self.has_excess_trailers() => self.trailers,
                HEADERS if !is_new => Some(len),
                CONTINUATION => self.trailers.map(|so_far| so_far + len),
                _ => None,
            };
            self.resets = MAX_STREAMS.min(self.resets + u32::from(kind == RST_STREAM));
            if is_new {
                self.last_stream = stream;
            }
            if kind == RST_STREAM || (matches!(kind, DATA | HEADERS) && flags & END_STREAM != 0) {
                self.uploads.remove(&stream);
            } else if is_new && self.uploads.len() < 2 * MAX_STREAMS as usize {
                // The bound is for streams that hyper ignores, and so never resets.
                self.uploads.insert(stream, WINDOW.into());
            }
        }
    }

    pub(super) fn note_sent(&mut self, mut bytes: &[u8]) {
        while let Some(Head { kind, stream, number, .. }) = self.outbound.next(&mut bytes) {
            match kind {
                WINDOW_UPDATE => self.change_window(stream, number.into()),
                RST_STREAM => _ = self.uploads.remove(&stream),
                GOAWAY => self.has_gone_away |= number != ANY_STREAM,
                _ => {}
            }
        }
    }

    fn change_window(&mut self, stream: u32, change: i64) {
        let window =
            if stream == 0 { Some(&mut self.window) } else { self.uploads.get_mut(&stream) };
        window.into_iter().for_each(|window| *window += change);
    }

    /// Whether a request's head has begun to arrive, and is not whole.
    pub(super) fn is_in_head(&self) -> bool {
        self.is_head_continued
            || (self.inbound.rest > 0 && matches!(self.inbound.kind, HEADERS | CONTINUATION))
    }

    pub(super) fn has_excess_trailers(&self) -> bool {
        self.trailers > Some(MAX_TRAILERS)
    }

    pub(super) fn has_uploads(&self) -> bool {
        !self.uploads.is_empty()
    }

    /// Whether the client owes part of a request's body, and is free to send it.
    pub(super) fn awaits_upload(&self) -> bool {
        !self.carries_grpc && self.window > 0 && self.uploads.values().any(|&window| window > 0)
    }

    /// The bytes of request bodies, and those of reply bodies.
    pub(super) fn data_bytes(&self) -> (u64, u64) {
        (self.inbound.data_bytes, self.outbound.data_bytes)
    }

    /// The frame that tells the client which requests it may send again. It is empty if one has been
    /// sent, or another frame is half written.
    pub(super) fn take_go_away(&mut self, code: ErrorCode) -> Vec<u8> {
        let is_between_frames = (self.outbound.filled, self.outbound.rest) == (0, 0);
        if mem::replace(&mut self.has_gone_away, true) || !is_between_frames {
            return Vec::new();
        }
        let head = [0, 0, 8, GOAWAY, 0, 0, 0, 0, 0];
        [&head[..], &self.last_stream.to_be_bytes(), &(code as u32).to_be_bytes()].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
        let len = (payload.len() as u32).to_be_bytes();
        [&len[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    }

    #[test]
    fn frames_are_followed_however_the_stream_is_divided() {
        let received = [
            vec![b'P'; PREFACE_LEN],
            frame(HEADERS, 0, 1, b"head"),
            frame(HEADERS, END_STREAM, 3, b""),
            frame(WINDOW_UPDATE, 0, 0, b"?"),
            frame(DATA, 0, 1, &[0; FIRST_WINDOW as usize]),
        ];
        let sent = [
            frame(GOAWAY, 0, 0, &[0x7f, 0xff, 0xff, 0xff, 0, 0, 0, 0]),
            frame(DATA, END_STREAM, 3, b"reply"),
            frame(WINDOW_UPDATE, 0, 0, &[0, 0, 0, 1]),
        ];
        for piece in 1..40 {
            let mut frames = Frames::new();
            received.concat().chunks(piece).for_each(|bytes| frames.note_received(bytes));
            assert!(frames.has_uploads() && !frames.awaits_upload());
            sent.concat().chunks(piece).for_each(|bytes| frames.note_sent(bytes));
            assert!(frames.awaits_upload());
            assert_eq!(frames.data_bytes(), (FIRST_WINDOW as u64, 5));
            frames.note_sent(&frame(RST_STREAM, 0, 1, &[0; 4]));
            assert!(!frames.has_uploads());
            let last = frame(GOAWAY, 0, 0, &[0, 0, 0, 3, 0, 0, 0, 1]);
            assert_eq!(frames.take_go_away(ErrorCode::Protocol), last);
            assert_eq!(frames.take_go_away(ErrorCode::None), b"");
        }
    }
}
