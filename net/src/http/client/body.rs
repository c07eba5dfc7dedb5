//! The bodies of a request and of its reply.

use super::ClientError;
use super::pool::Lease;
use crate::http::BoxError;
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use ringfence::time::{now, sleep};
use ringfence::{Cancelled, Local};
use std::cell::Cell;
use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

/// A request's body, which notes when it last made progress.
pub(super) struct Upload {
    body: Pin<Box<dyn Body<Data = Bytes, Error = BoxError>>>,
    pub(super) progress: Rc<Cell<Instant>>,
}

impl Upload {
    pub(super) fn new(body: impl Body<Data = Bytes, Error: Into<BoxError>> + 'static) -> Upload {
        Upload { body: Box::pin(body.map_err(Into::into)), progress: Rc::new(Cell::new(now())) }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(self.body.as_mut().poll_frame(cx));
        self.progress.set(now());
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// The body of a reply to a [`Client`](super::Client). It holds a slot of the pool until it has
/// been read to its end or dropped. Dropping it early closes an HTTP/1.1 connection.
///
/// It is `Send`, so that a handler can stream it on, and panics if it is used on another thread.
///
/// # Cancellation
/// A wait for the next frame fails with the scope of whoever polls it, and loses nothing.
pub struct ReplyBody(Local<Download>);

type Timer = Pin<Box<dyn Future<Output = Result<(), Cancelled>>>>;

struct Download {
    body: Incoming,
    lease: Option<Lease>,
    read_timeout: Duration,
    /// Runs while a frame is awaited.
    timer: Option<Timer>,
}

impl ReplyBody {
    pub(super) fn new(body: Incoming, lease: Lease, read_timeout: Duration) -> ReplyBody {
        let mut lease = Some(lease);
        lease.take_if(|_| body.is_end_stream()).into_iter().for_each(Lease::recycle);
        ReplyBody(Local::new(Download { body, lease, read_timeout, timer: None }))
    }

    /// Reads all of it.
    ///
    /// # Errors
    /// [`ClientError::TooLarge`] as soon as it is known to be longer than `limit` bytes.
    ///
    /// # Cancellation
    /// What was read is dropped.
    pub async fn bytes(mut self, limit: usize) -> Result<Bytes, ClientError> {
        let mut all = BytesMut::new();
        while self.size_hint().lower() <= (limit - all.len()) as u64 {
            let Some(frame) = self.frame().await else { return Ok(all.freeze()) };
            match frame?.into_data() {
                Ok(data) if data.len() > limit - all.len() => break,
                Ok(data) if all.is_empty() && self.is_end_stream() => return Ok(data),
                Ok(data) => all.extend_from_slice(&data),
                Err(_trailers) => {}
            }
        }
        Err(ClientError::TooLarge(limit))
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = ClientError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, ClientError>>> {
        let Download { body, lease, read_timeout, timer } = &mut *self.get_mut().0;
        let Poll::Ready(frame) = Pin::new(&mut *body).poll_frame(cx) else {
            let waiting = timer.get_or_insert_with(|| Box::pin(sleep(*read_timeout)));
            let rang = ready!(waiting.as_mut().poll(cx));
            *timer = None;
            let error = rang.map_or_else(Into::into, |()| ClientError::ReadTimeout(*read_timeout));
            return Poll::Ready(Some(Err(error)));
        };
        *timer = None;
        match &frame {
            Some(Err(_)) => *lease = None,
            Some(Ok(_)) if !body.is_end_stream() => {}
            _ => lease.take().into_iter().for_each(Lease::recycle),
        }
        Poll::Ready(frame.map(|frame| frame.map_err(ClientError::Exchange)))
    }

    fn is_end_stream(&self) -> bool {
        self.0.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.body.size_hint()
    }
}

impl fmt::Debug for ReplyBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplyBody").finish_non_exhaustive()
    }
}
