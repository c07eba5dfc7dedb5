//! The body of a reply.

use super::attempt::Attempt;
use super::connection::Received;
use super::error::ClientError;
use super::pool::Slot;
use crate::http::deadline::is_grpc;
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::{Body, Frame, SizeHint};
use ringfence::Local;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

/// A reply of up to this length waits in buffers, so the server need not wait for it to be read.
const SHORT: u64 = 16 << 10;

/// The body of a reply to a [`Client`](super::Client). It holds a slot of the pool until it has
/// been read to its end or dropped. Dropping it early cancels the call: that closes an HTTP/1.1
/// connection, and resets an HTTP/2 stream.
///
/// It is `Send`, so that a handler can stream it on, and panics if it is used on another thread.
///
/// # Cancellation
/// A wait for the next frame fails with the scope of whoever polls it, and loses nothing.
pub struct ReplyBody(Local<Reading>);

struct Reading {
    body: Received,
    call: Result<Call, Outcome>,
}

/// How a call that is no longer in progress has ended.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Whole,
    Failed,
}

type Wait = Pin<Box<dyn Future<Output = Result<(), ClientError>>>>;

struct Call {
    stage: Stage,
    /// Runs while the caller waits: for a frame, or for the request to be sent.
    wait: Option<Wait>,
    attempt: Rc<Attempt>,
    _slot: Slot,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Frames are due. After the last, the rest of the request is given up.
    Receiving,
    /// Frames are due. After the last, the rest of the request is awaited.
    ReceivingAndSending,
    /// The reply has ended, and the request has not.
    Sending,
}

impl ReplyBody {
    /// A server may report success and go on reading. Its caller must not take that for the end of
    /// the call and cut the upload. So a short reply is held back here until the request has been
    /// sent, and the end of any other is.
    pub(super) async fn attach(
        reply: Response<Received>,
        attempt: Attempt,
        _slot: Slot,
    ) -> Result<Response<ReplyBody>, ClientError> {
        let mut stage = Stage::Receiving;
        if let Some(upload) = &attempt.upload {
            upload.commit();
            // In gRPC the end of the reply is the end of the call, whatever its HTTP status.
            let is_wanted = reply.status().is_success() && !is_grpc(reply.headers());
            if is_wanted && (upload.has_failed() || !attempt.is_sent()) {
                match reply.body().size_hint().upper() {
                    Some(..=SHORT) => Box::pin(attempt.sent()).await?,
                    _ => stage = Stage::ReceivingAndSending,
                }
            }
        }
        Ok(reply.map(|body| {
            let call = Call { stage, wait: None, attempt: Rc::new(attempt), _slot };
            let mut reading = Reading { body, call: Ok(call) };
            if reading.body.is_end_stream() {
                reading.note_last_frame();
            }
            ReplyBody(Local::new(reading))
        }))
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

impl Reading {
    fn note_last_frame(&mut self) {
        match &mut self.call {
            Ok(call) if call.stage == Stage::ReceivingAndSending => call.stage = Stage::Sending,
            _ => self.finish(),
        }
    }

    fn finish(&mut self) {
        if let Ok(call) = mem::replace(&mut self.call, Err(Outcome::Whole))
            && call.attempt.is_sent()
        {
            call.attempt.lease.finish();
        }
    }

    fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, ClientError>> {
        while let Ok(call) = &mut self.call {
            if call.stage == Stage::Sending {
                let sent = ready!(call.poll_wait(cx));
                if let Err(ClientError::Exchange(_)) = sent {
                    self.call = Err(Outcome::Failed);
                }
                sent?;
                self.finish();
                break;
            }
            let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) else {
                return call.poll_wait(cx).map_ok(|()| unreachable!("it ends only in an error"));
            };
            call.wait = None;
            match frame {
                Some(Ok(frame)) => {
                    if frame.is_trailers() || self.body.is_end_stream() {
                        self.note_last_frame();
                    }
                    return Poll::Ready(Ok(Some(frame)));
                }
                Some(Err(error)) => {
                    let error = call.attempt.explain(error);
                    self.call = Err(Outcome::Failed);
                    return Poll::Ready(Err(error));
                }
                None => self.note_last_frame(),
            }
        }
        Poll::Ready(match self.call {
            Err(Outcome::Failed) => Err(ClientError::Exchange("the reply was cut short".into())),
            _ => Ok(None),
        })
    }
}

impl Call {
    fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), ClientError>> {
        let wait = self.wait.get_or_insert_with(|| {
            let attempt = self.attempt.clone();
            match self.stage {
                Stage::Sending => Box::pin(async move { attempt.sent().await }),
                _ => Box::pin(async move { attempt.stalled().await }),
            }
        });
        let ended = ready!(wait.as_mut().poll(cx));
        self.wait = None;
        Poll::Ready(ended)
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = ClientError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, ClientError>>> {
        self.get_mut().0.poll_frame(cx).map(Result::transpose)
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.0.call, Err(Outcome::Whole))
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
