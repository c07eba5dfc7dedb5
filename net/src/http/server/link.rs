//! What the parts of one connection share: its stream, and what it is doing.
//!
//! hyper only borrows the stream, so the server can speak and close after hyper has ended.

use super::frames::Frames;
use super::send_file::FileSend;
use super::stream::Stream;
use hyper::rt::ReadBufCursor;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ringfence::io::{Progress, Socket};
use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

/// After a piece of this size, more has probably arrived.
const LARGE_PIECE: usize = 4096;

/// What the server is waiting for from the client.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Awaiting {
    /// The next request, of which nothing has come.
    Request,
    RestOfHead,
    /// More of a request's body.
    Body,
    /// It is the server's turn.
    Nothing,
    /// The connection was upgraded, and only its new owner knows.
    Unknown,
}

/// Where an HTTP/1.1 reply has paused, if the bytes that will follow are known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pause {
    BeforeHead,
    BeforeChunk,
}

/// Whether the client has finished sending.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Input {
    Open,
    /// It has half-closed or left. Only sending it something can tell which.
    Ended,
    /// It has been sent something since, which a client that has left answers with a reset.
    Probed,
}

/// Why a connection is given up on.
#[derive(Clone, Copy)]
pub(super) enum Verdict {
    /// It has brought no whole head in time.
    Idle,
    /// The server is waiting for the client, which has made no progress.
    Stalled,
}

/// What hyper's HTTP/1.1 stream and timer share with its driver.
#[derive(Default)]
pub(super) struct Http1State {
    /// The latest request has a body.
    pub(super) has_body: Cell<bool>,
    /// A read has found nothing in this poll, so the next would not either.
    pub(super) is_drained: Cell<bool>,
    /// hyper has the stream, or has passed it on in an upgrade.
    pub(super) is_lent: Cell<bool>,
    /// How much has gone ahead of hyper, and is to be left out of what it writes next.
    pub(super) sent_ahead: Cell<u64>,
    pub(super) file: RefCell<Option<Box<FileSend>>>,
}

impl Http1State {
    /// Takes as much of `parts` as has been sent ahead for written, and says how much that is.
    pub(super) fn leave_out(&self, parts: &[IoSlice<'_>]) -> usize {
        let ahead = self.sent_ahead.get();
        let count = parts.iter().map(|part| part.len() as u64).sum::<u64>().min(ahead);
        self.sent_ahead.set(ahead - count);
        count as usize
    }
}

pub(super) struct Link {
    /// `None` during the handshake, and once it has been closed.
    stream: RefCell<Option<Stream>>,
    /// What a read met after it had taken bytes, for the next.
    read_error: Cell<Option<io::Error>>,
    /// `None` on a Unix socket, or if nobody needs it.
    pub(super) peer: Option<SocketAddr>,
    pub(super) progress: Progress,
    /// How many requests have begun.
    pub(super) requests: Cell<u64>,
    /// Handles of requests, and bodies of replies, that hyper has yet to finish with.
    in_progress: Cell<u32>,
    /// Frames of data that hyper has taken, and not yet written.
    unwritten: Cell<u32>,
    /// hyper holds bytes that the stream has no room for.
    pub(super) is_write_blocked: Cell<bool>,
    pub(super) input: Cell<Input>,
    /// HTTP/1.1's. For HTTP/2 it follows from the frames.
    pub(super) awaiting: Cell<Awaiting>,
    pub(super) pause: Cell<Option<Pause>>,
    /// The latest request has a body of known length, and neither it nor its reply ends the connection.
    pub(super) keeps_alive: Cell<bool>,
    pub(super) http1: Http1State,
    /// It is busy, so hyper's state is kept between its requests.
    pub(super) keeps_state: Cell<bool>,
    /// The period in which it was last counted as active, though it keeps no state.
    pub(super) returned_in: Cell<Option<u32>>,
    pub(super) has_moved: Cell<bool>,
    /// Set if it speaks HTTP/2.
    pub(super) frames: OnceCell<Box<RefCell<Frames>>>,
    /// The server is stopping or needs the room, so the connection is to end after its requests.
    is_closing: Cell<bool>,
    verdict: Cell<Option<Verdict>>,
    /// The watch's notes.
    pub(super) heads_seen: Cell<Option<(u32, u8)>>,
    pub(super) progress_seen: Cell<Option<(u32, u8)>>,
    pub(super) has_keepalive: Cell<bool>,
    /// Its scope has been cancelled, so its requests are refused.
    pub(super) is_cancelled: Cell<bool>,
    /// Waits for a change that hyper does not signal.
    waiter: Cell<Option<Waker>>,
    /// That of the body of the connection's scope.
    body: OnceCell<Waker>,
}

impl Link {
    pub(super) fn new(socket: &Socket, peer: Option<SocketAddr>) -> Rc<Link> {
        Rc::new(Link {
            stream: RefCell::new(None),
            read_error: Cell::new(None),
            peer,
            progress: socket.progress(),
            requests: Cell::new(0),
            in_progress: Cell::new(0),
            unwritten: Cell::new(0),
            is_write_blocked: Cell::new(false),
            input: Cell::new(Input::Open),
            awaiting: Cell::new(Awaiting::Request),
            pause: Cell::new(None),
            keeps_alive: Cell::new(false),
            http1: Http1State::default(),
            keeps_state: Cell::new(false),
            returned_in: Cell::new(None),
            has_moved: Cell::new(false),
            frames: OnceCell::new(),
            is_closing: Cell::new(false),
            verdict: Cell::new(None),
            heads_seen: Cell::new(None),
            progress_seen: Cell::new(None),
            has_keepalive: Cell::new(false),
            is_cancelled: Cell::new(false),
            waiter: Cell::new(None),
            body: OnceCell::new(),
        })
    }

    pub(super) fn attach(&self, stream: Stream) {
        self.stream.replace(Some(stream));
    }

    pub(super) fn detach(&self) -> Option<Stream> {
        self.stream.take()
    }

    /// `None` if there is no stream.
    #[inline]
    pub(super) fn with_stream<T>(&self, work: impl FnOnce(&mut Stream) -> T) -> Option<T> {
        self.stream.borrow_mut().as_mut().map(work)
    }

    /// Whether it has a stream, and no TLS on that.
    pub(super) fn is_plain(&self) -> bool {
        matches!(*self.stream.borrow(), Some(Stream::Plain(_)))
    }

    pub(super) fn with_socket<T>(&self, work: impl FnOnce(&Socket) -> T) -> Option<T> {
        self.with_stream(|stream| work(stream.adapter().as_ref()))
    }

    #[inline]
    pub(super) fn poll_stream<T>(
        &self,
        work: impl FnOnce(&mut Stream) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.with_stream(work).unwrap_or(Poll::Ready(Err(io::ErrorKind::NotConnected.into())))
    }

    /// Shows `take` the next bytes, and consumes as many as it says. Gives how many it was shown,
    /// which is 0 at the end of the stream.
    #[inline]
    pub(super) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        take: impl FnOnce(&[u8]) -> usize,
    ) -> Poll<io::Result<usize>> {
        self.read_error.take().map_or(Ok(()), Err)?;
        self.poll_stream(|stream| {
            let bytes = match ready!(stream.poll_fill(cx)) {
                // TLS without its closing alert. HTTP's own framing shows whether anything is missing.
                Err(error)
                    if error.kind() == io::ErrorKind::UnexpectedEof
                        && self.awaiting.get() != Awaiting::Unknown =>
                {
                    &[]
                }
                bytes => bytes?,
            };
            let (shown, taken) = (bytes.len(), take(bytes));
            if taken > 0 {
                stream.consume(taken);
            }
            Poll::Ready(Ok(shown))
        })
    }

    /// Fills `buf` from all that has arrived, and shows `note` each piece. Gives 0 at the end of the stream.
    #[inline]
    pub(super) fn poll_read_into(
        &self,
        cx: &mut Context<'_>,
        buf: &mut ReadBufCursor<'_>,
        note: impl Fn(&[u8]),
    ) -> Poll<io::Result<usize>> {
        if let Some(Stream::Plain(adapter)) = &mut *self.stream.borrow_mut() {
            return adapter.poll_read_into(cx, buf, note);
        }
        let mut read = |buf: &mut ReadBufCursor<'_>| {
            self.poll_read(cx, |bytes| {
                let bytes = &bytes[..bytes.len().min(buf.remaining())];
                buf.put_slice(bytes);
                note(bytes);
                bytes.len()
            })
        };
        let first = ready!(read(buf))?;
        let mut last = first;
        while last >= LARGE_PIECE && buf.remaining() > 0 {
            let Poll::Ready(next) = read(buf) else { break };
            last = next.unwrap_or_else(|error| {
                self.read_error.set(Some(error));
                0
            });
        }
        Poll::Ready(Ok(first))
    }

    #[inline]
    pub(super) fn poll_write(
        &self,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = self.poll_stream(|stream| stream.poll_write(cx, parts));
        self.is_write_blocked.set(written.is_pending());
        written
    }

    #[inline]
    pub(super) fn poll_flush(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = self.poll_stream(|stream| stream.poll_flush(cx));
        self.is_write_blocked.set(flushed.is_pending());
        flushed
    }

    /// Writes a few bytes in hyper's stead, if that needs no wait. Gives whether it did. With no write
    /// blocked, the stream takes so few bytes whole or not at all.
    pub(super) async fn try_interject(&self, bytes: &[u8]) -> bool {
        poll_fn(|cx| {
            if self.is_write_blocked.get() {
                return Poll::Ready(false);
            }
            let written = self.poll_write(cx, &[IoSlice::new(bytes)]);
            // What is left over, or has gone wrong, shows at hyper's next flush.
            let _ = self.poll_flush(cx);
            Poll::Ready(matches!(written, Poll::Ready(Ok(_))))
        })
        .await
    }

    pub(super) fn awaiting(&self) -> Awaiting {
        match self.frames.get().map(|frames| frames.borrow()) {
            None => self.awaiting.get(),
            Some(frames) if frames.awaits_upload() => Awaiting::Body,
            Some(frames) if frames.has_uploads() || self.is_replying() => Awaiting::Nothing,
            Some(frames) if frames.is_in_head() => Awaiting::RestOfHead,
            Some(_) => Awaiting::Request,
        }
    }

    #[inline]
    pub(super) fn begin_reply(&self) {
        self.in_progress.update(|count| count + 1);
    }

    #[inline]
    pub(super) fn end_reply(&self) {
        self.in_progress.update(|count| count - 1);
        self.note_change();
    }

    /// Whether a reply is being made, or has yet to be written in full.
    pub(super) fn is_replying(&self) -> bool {
        self.in_progress.get() > 0 || self.has_unwritten()
    }

    /// Whether an HTTP/1.1 request is in progress, and its reply has not begun.
    #[inline]
    pub(super) fn is_unanswered(&self) -> bool {
        self.pause.get() == Some(Pause::BeforeHead)
    }

    pub(super) fn has_unwritten(&self) -> bool {
        self.unwritten.get() > 0 || self.is_write_blocked.get()
    }

    /// Whether the client has all its replies, and has begun no other request.
    pub(super) fn is_idle(&self) -> bool {
        self.awaiting() == Awaiting::Request && self.has_delivered()
    }

    /// Whether the client has all that hyper was given. A file can wait for the disk with nothing under way.
    pub(super) fn has_delivered(&self) -> bool {
        !self.has_unwritten() && !self.progress.is_delivering()
    }

    /// Whether the client's end of the stream has arrived, though unread bytes may lie before it.
    pub(super) fn has_end_arrived(&self) -> bool {
        self.with_socket(Socket::has_peer_finished).unwrap_or(false)
    }

    /// Whether the connection has been reset, or has timed out in the kernel.
    pub(super) fn is_broken(&self) -> bool {
        let is_broken = self.with_socket(|socket| match socket.fd() {
            Some(fd) => {
                poll(&mut [PollFd::new(fd, PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
            }
            None => socket.peer_addr().is_err(),
        });
        is_broken.unwrap_or(true)
    }

    #[inline]
    pub(super) fn is_closing(&self) -> bool {
        self.is_closing.get()
    }

    /// Has the connection end after its requests.
    pub(super) fn close_soon(&self) {
        self.is_closing.set(true);
        self.wake();
    }

    pub(super) fn verdict(&self) -> Option<Verdict> {
        self.verdict.get()
    }

    pub(super) fn give_up(&self, verdict: Verdict) {
        self.verdict.update(|earlier| earlier.or(Some(verdict)));
        self.wake();
    }

    /// Waits until it is closing or has a verdict. Only the body of the connection's scope calls this.
    #[inline]
    pub(super) fn poll_notice(&self, cx: &Context<'_>) -> Poll<()> {
        self.body.get_or_init(|| cx.waker().clone());
        if self.is_closing() || self.verdict().is_some() { Poll::Ready(()) } else { Poll::Pending }
    }

    pub(super) fn wake(&self) {
        self.body.get().into_iter().for_each(Waker::wake_by_ref);
    }

    /// Has the caller woken when a request has to wait, a reply ends, the stream is given back, or the
    /// watch has looked.
    pub(super) fn wake_on_change(&self, cx: &Context<'_>) {
        self.waiter.set(Some(cx.waker().clone()));
    }

    /// For a waiter that has been woken otherwise, and would wake itself.
    #[inline]
    pub(super) fn stop_waiting(&self) {
        self.waiter.take();
    }

    #[inline]
    pub(super) fn note_change(&self) {
        if let Some(waiter) = self.waiter.take() {
            waiter.wake();
        }
    }
}

/// A stream that was not closed in order is reset, if the client could miss something.
impl Drop for Link {
    fn drop(&mut self) {
        if matches!(self.awaiting(), Awaiting::Body | Awaiting::Nothing) {
            self.with_socket(Socket::reset_on_drop);
        }
    }
}

/// Counts a reply as in progress.
pub(super) struct InProgress(pub(super) Rc<Link>);

impl InProgress {
    #[inline]
    pub(super) fn new(link: &Rc<Link>) -> InProgress {
        link.begin_reply();
        InProgress(link.clone())
    }
}

impl Drop for InProgress {
    #[inline]
    fn drop(&mut self) {
        self.0.end_reply();
    }
}

/// Counts a frame of data as unwritten.
pub(super) struct Unwritten(Rc<Link>);

impl Unwritten {
    #[inline]
    pub(super) fn new(link: &Rc<Link>) -> Unwritten {
        link.unwritten.update(|count| count + 1);
        Unwritten(link.clone())
    }
}

impl Drop for Unwritten {
    #[inline]
    fn drop(&mut self) {
        self.0.unwritten.update(|count| count - 1);
    }
}
