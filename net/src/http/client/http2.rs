//! A connection that speaks HTTP/2.
//!
//! It calls h2 itself. hyper's layer over that cannot reset a stream whose reply has begun while
//! its request waits for window, and hides whether a queued request was ever sent.

use super::error::ClientError;
use super::repeat::{Fate, NoReply};
use super::upload::{Aborted, Hold, Upload};
use super::wire::{Io, Wire};
use crate::http::unless;
use bytes::{Buf, Bytes};
use h2::client::{Builder, SendRequest};
use h2::{Ping, PingPong, Reason, RecvStream, SendStream};
use hyper::body::{Body, Frame, SizeHint};
use hyper::header::CONTENT_LENGTH;
use hyper::{Request, Response};
use ringfence::sync::{Mutex, OneshotSender, oneshot};
use ringfence::task::cancellable;
use ringfence::time::sleep;
use ringfence::{Cancelled, Spawner};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

/// How much of one reply may wait unread.
const STREAM_WINDOW: u32 = 2 << 20;

/// The connection's window has room for that of each, so unread replies hold up no other.
const MAX_STREAMS: u32 = 1000;

/// Until the server names its limit, this is the least that RFC 9113 advises it to have.
const ASSUMED_STREAMS: usize = 100;

/// The longest head of a reply, which is about what hyper allows in HTTP/1.1.
const MAX_HEAD: u32 = 400 << 10;

/// The memory that unread replies may waste by arriving in tiny frames.
const FRAME_OVERHEAD: usize = 64 << 20;

/// How much window an upload asks for at a time, so that uploads take turns.
const PIECE: usize = 64 << 10;

/// How long a connection that is no longer wanted gets for its last resets and its `GOAWAY`.
const CLOSING: Duration = Duration::from_secs(1);

pub(super) struct Http2 {
    sender: SendRequest<Piece>,
    pings: Mutex<PingPong>,
    scope: Spawner,
    _wanted: OneshotSender<()>,
}

impl Http2 {
    pub(super) async fn start(io: Io, scope: &Spawner) -> Result<Http2, ClientError> {
        let mut builder = Builder::new();
        if ringfence::is_simulated() {
            // h2 forgets reset streams by the real clock, which would keep a seed from replaying.
            builder.reset_stream_duration(std::time::Duration::MAX);
        }
        let handshake = builder
            .enable_push(false)
            .initial_max_send_streams(ASSUMED_STREAMS)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS)
            .data_frame_budget(FRAME_OVERHEAD)
            .max_header_list_size(MAX_HEAD)
            .handshake(io);
        let (sender, mut driver) =
            handshake.await.map_err(|it| ClientError::Exchange(it.into()))?;
        let pings = Mutex::new(driver.ping_pong().expect("it is taken once"));
        let (_wanted, unwanted) = oneshot::<()>();
        let overdue = async move {
            unwanted.recv().await?;
            sleep(CLOSING).await
        };
        scope.spawn_background("http2", async { _ = unless(pin!(driver), overdue).await })?;
        Ok(Http2 { sender, pings, scope: scope.clone(), _wanted })
    }

    /// How many requests it can carry at once: none after a `GOAWAY` or a failure.
    pub(super) fn capacity(&self) -> usize {
        match self.sender.clone().poll_ready(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(())) => self.sender.current_max_send_streams().min(MAX_STREAMS as usize),
            _ => 0,
        }
    }

    /// Waits until the server has read every frame that was written before, or the connection has ended.
    pub(super) async fn round_trip(&self) -> Result<(), Cancelled> {
        let mut pings = self.pings.lock().await?;
        loop {
            // It is refused while the ping of a caller that was cancelled is still out.
            let is_own = pings.send_ping(Ping::opaque()).is_ok();
            let pong = cancellable("ping", poll_fn(|cx| pings.poll_pong(cx))).await?;
            if is_own || pong.is_err() {
                return Ok(());
            }
        }
    }

    pub(super) async fn send(
        &self,
        wire: &Rc<Wire>,
        request: Request<()>,
        upload: Option<&Rc<Upload>>,
    ) -> Result<Response<Download>, NoReply> {
        let sent = self.sender.clone().send_request(request, upload.is_none());
        let (reply, stream) = sent.map_err(|error| {
            let is_malformed = !error.is_go_away() && !error.is_io();
            let fate = if is_malformed { Fate::Failed } else { Fate::Unprocessed };
            NoReply { fate, error: error.into() }
        })?;
        let is_first = reply.stream_id().as_u32() == 1;
        if let Some(upload) = upload {
            let sending = send_body(stream, upload.clone(), wire.clone());
            let spawned = self.scope.spawn_background("http2 upload", sending);
            spawned.map_err(|closing| NoReply { fate: Fate::Failed, error: closing.into() })?;
        }
        let reply =
            reply.await.map_err(|it| NoReply { fate: fate(&it, is_first), error: it.into() })?;
        let length = reply.headers().get(CONTENT_LENGTH);
        let left = length.and_then(|length| length.to_str().ok()?.parse().ok());
        Ok(reply.map(|stream| Download { stream, left }))
    }
}

/// h2 fails a stream with the server's `GOAWAY` only if it lies past the last that the server will
/// process (RFC 9113, 8.7).
fn fate(error: &h2::Error, is_first: bool) -> Fate {
    match error.reason().filter(|_| error.is_remote()) {
        // A server that finds fault with a new connection would do so with the next too.
        Some(reason) if error.is_go_away() && (reason == Reason::NO_ERROR || !is_first) => {
            Fate::Unprocessed
        }
        Some(Reason::REFUSED_STREAM) => Fate::Unprocessed,
        _ if error.is_io() => Fate::Unanswered,
        _ => Fate::Failed,
    }
}

/// Sends the whole body, or else resets the stream.
async fn send_body(mut stream: SendStream<Piece>, upload: Rc<Upload>, wire: Rc<Wire>) {
    let hold = Rc::new(Hold(upload.written.clone()));
    let sent = unless(pin!(send_frames(&mut stream, &upload, &hold)), upload.unwanted.wait()).await;
    drop(hold);
    match sent {
        Some(Ok(())) => {
            wire.expect_write();
            // This hold on the stream would keep a dropped reply from resetting it.
            drop(stream);
            let _ = upload.written.note_end(&wire).await;
        }
        // A stream that the server has reset keeps the reply that came before.
        Some(Err(Unsent::Refused)) => {}
        Some(Err(Unsent::Aborted)) | None => stream.send_reset(Reason::CANCEL),
    }
}

enum Unsent {
    /// The server has reset the stream, or the connection has ended.
    Refused,
    Aborted,
}

async fn send_frames(
    stream: &mut SendStream<Piece>,
    upload: &Upload,
    hold: &Rc<Hold>,
) -> Result<(), Unsent> {
    let piece = |bytes| Piece { bytes, hold: hold.clone() };
    loop {
        let next = poll_fn(|cx| match stream.poll_reset(cx) {
            Poll::Ready(_) => Poll::Ready(Err(Unsent::Refused)),
            Poll::Pending => upload.poll_frame(cx).map_err(|Aborted| Unsent::Aborted),
        });
        let mut data = match next.await?.map(Frame::into_trailers) {
            Some(Ok(trailers)) => return stream.send_trailers(trailers).or(Err(Unsent::Refused)),
            Some(Err(frame)) => frame.into_data().unwrap_or_default(),
            None => return stream.send_data(piece(Bytes::new()), true).or(Err(Unsent::Refused)),
        };
        while !data.is_empty() {
            stream.reserve_capacity(data.len().min(PIECE));
            let room = poll_fn(|cx| match stream.capacity() {
                0 => stream.poll_capacity(cx).map(|room| room.and_then(Result::ok)),
                room => Poll::Ready(Some(room)),
            });
            let bytes = data.split_to(room.await.ok_or(Unsent::Refused)?.min(data.len()));
            let is_last = data.is_empty() && upload.has_ended();
            stream.send_data(piece(bytes), is_last).or(Err(Unsent::Refused))?;
            if is_last {
                return Ok(());
            }
        }
    }
}

/// Some of a request's body. h2 drops it when it has written it.
struct Piece {
    bytes: Bytes,
    hold: Rc<Hold>,
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.hold.0.pieces.update(|count| count + 1);
    }
}

impl Buf for Piece {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

/// A reply's body. h2 holds it to its declared length.
pub(super) struct Download {
    stream: RecvStream,
    left: Option<u64>,
}

impl Download {
    /// For the reply to a `HEAD`, whose length is that of a body which is not sent.
    pub(super) fn expect_nothing(&mut self) {
        self.left = Some(0);
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let Some(data) = ready!(self.stream.poll_data(cx)).transpose()? else {
            return self
                .stream
                .poll_trailers(cx)
                .map_ok(|it| it.map(Frame::trailers))
                .map(Result::transpose);
        };
        // It fails only for a stream that has ended, which needs no more window.
        let _ = self.stream.flow_control().release_capacity(data.len());
        self.left = self.left.map(|left| left.saturating_sub(data.len() as u64));
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let left = if self.is_end_stream() { Some(0) } else { self.left };
        left.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}
