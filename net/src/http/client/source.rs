//! A request's body, which can be read again from its start while little of it has been taken.

use crate::http::BoxError;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame};
use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// How much is kept for a replay, beside the frame that goes past it. So a body that is in memory
/// as one frame is kept whole, which costs no copy.
const REPLAY_LIMIT: usize = 1 << 20;

/// The least that a frame counts for. A small one has its bookkeeping, and may pin a larger buffer.
const FRAME_COST: usize = 1 << 10;

pub(super) struct Source {
    /// `None` once it has ended.
    body: Option<Pin<Box<dyn Body<Data = Bytes, Error = BoxError>>>>,
    /// How many bytes `body` still owes, if the head gives a length.
    owed: Option<u64>,
    /// Frames that were taken from `body`, and come before its next.
    ahead: VecDeque<Frame<Bytes>>,
    /// All that was handed out, with its cost. `None` once some of that is gone.
    behind: Option<(Vec<Frame<Bytes>>, usize)>,
}

impl Source {
    pub(super) fn new(
        body: impl Body<Data = Bytes, Error: Into<BoxError>> + 'static,
        length: Option<u64>,
    ) -> Source {
        Source {
            body: Some(Box::pin(body.map_err(Into::into))),
            owed: length,
            ahead: VecDeque::new(),
            behind: Some(Default::default()),
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.body.is_none() && self.ahead.is_empty()
    }

    pub(super) fn can_rewind(&self) -> bool {
        self.behind.is_some()
    }

    /// The same body from its start.
    pub(super) fn rewind(mut self) -> Source {
        let (behind, _) = self.behind.replace(Default::default()).expect("its start was kept");
        self.ahead = behind.into_iter().chain(self.ahead).collect();
        self
    }

    /// Frees what was kept for a replay, and keeps no more.
    pub(super) fn forget(&mut self) {
        self.behind = None;
    }

    pub(super) fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, BoxError>> {
        while self.ahead.is_empty() && self.body.is_some() {
            ready!(self.poll_body(cx))?;
        }
        // A server takes the declared length for the whole, so look for more before it has that.
        while self.owed == Some(0) && self.body.is_some() && self.poll_body(cx)?.is_ready() {}

        let Some(frame) = self.ahead.pop_front() else { return Poll::Ready(Ok(None)) };
        self.behind.take_if(|(_, cost)| *cost > REPLAY_LIMIT);
        if let Some((frames, cost)) = &mut self.behind {
            *cost += frame.data_ref().map_or(0, Bytes::len).max(FRAME_COST);
            frames.push(match frame.trailers_ref() {
                Some(trailers) => Frame::trailers(trailers.clone()),
                None => Frame::data(frame.data_ref().cloned().unwrap_or_default()),
            });
        }
        Poll::Ready(Ok(Some(frame)))
    }

    /// Takes one step of the body, and holds it to its declared length.
    fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        let Some(body) = &mut self.body else { return Poll::Ready(Ok(())) };
        let frame = ready!(body.as_mut().poll_frame(cx)).transpose()?;
        if frame.as_ref().is_none_or(Frame::is_trailers) || body.is_end_stream() {
            self.body = None;
        }
        let len = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        if let Some(owed) = &mut self.owed {
            let longer = "the request's body is longer than its `Content-Length`";
            *owed = owed.checked_sub(len as u64).ok_or(longer)?;
            if *owed > 0 && self.body.is_none() {
                let shorter = "the request's body is shorter than its `Content-Length`";
                return Poll::Ready(Err(shorter.into()));
            }
        }
        self.ahead.extend(frame.filter(|frame| len > 0 || frame.is_trailers()));
        Poll::Ready(Ok(()))
    }
}
