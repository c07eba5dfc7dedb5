//! A stream socket with poll-style calls, which the I/O traits of other crates are built on.

use super::Socket;
use super::inbound::polled::Reader;
use super::socket::Shared;
use crate::driver::{Nanos, Payload};
use crate::error::Cancelled;
use crate::memory::Chunk;
use crate::op::Op;
use crate::scope::Spawner;
use crate::task::cancellable;
use crate::time::within;
use crate::tree::Notify;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, iter};

/// The most that one write accepts, unless a single buffer holds more.
const MAX_WRITE: usize = 128 * 1024;

/// A stream socket with poll-style calls that copy through a scope's pool. `ringfence_net::Adapter`
/// puts the traits of tokio, futures and hyper on it.
///
/// Accepted bytes go out with no further call. If it is dropped before they have, the scope waits
/// for them for the [`linger`](Self::linger), unless it is cancelled or its children have all ended.
///
/// # Cancellation
/// Its operations belong to the scope that it was made for, whoever polls it. Every call fails once
/// that scope is cancelled or has ended. No other scope's cancellation reaches it, so a cancelled
/// task that waits only for it is dropped, and nothing is lost by that.
pub struct PollStream {
    reader: Reader,
    /// What has been taken from the socket and not consumed. Never empty.
    unread: Option<Chunk>,
    writer: Writer,
    linger: Duration,
    socket: Socket,
    scope: Spawner,
}

impl PollStream {
    /// Ties `socket` to `scope`.
    #[must_use]
    pub fn new(socket: Socket, scope: &Spawner) -> PollStream {
        PollStream {
            reader: Reader::default(),
            unread: None,
            writer: Writer { send: Sending::Idle, timeout: Nanos::MAX, detour: Detour::default() },
            linger: Duration::from_secs(5),
            socket,
            scope: scope.clone(),
        }
    }

    /// How long accepted bytes may take to go out after a drop. The default is 5 seconds.
    #[must_use]
    pub fn linger(mut self, linger: Duration) -> PollStream {
        self.linger = linger;
        self
    }

    /// How long the kernel may take over the bytes of one write. After that, writing fails with
    /// `TimedOut` for good. By default there is no limit.
    #[must_use]
    pub fn send_timeout(mut self, timeout: Duration) -> PollStream {
        self.writer.timeout = timeout.into();
        self
    }

    /// Waits for bytes, and shows some until they are [consumed](Self::consume). They are empty
    /// once the peer has finished sending.
    #[inline]
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let PollStream { reader, unread, socket: Socket(socket), scope, .. } = self;
        ready!(scope.enter(|| {
            ready!(socket.core().admit(cx))?;
            if unread.is_none() {
                *unread = ready!(reader.poll_next(socket, cx))?;
            }
            Poll::Ready(io::Result::Ok(()))
        })?)?;
        Poll::Ready(Ok(unread.as_deref().unwrap_or_default()))
    }

    /// Marks `count` of the bytes from [`poll_fill`](Self::poll_fill) as read.
    #[inline]
    pub fn consume(&mut self, count: usize) {
        match &mut self.unread {
            Some(unread) if count < unread.len() => unread.advance(count),
            unread => *unread = None,
        }
    }

    /// Waits for the previous write to go out, then copies from `parts` and starts sending. Returns
    /// how much it accepted: at most 128 KiB, or one buffer if that is larger.
    #[inline]
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let PollStream { writer, socket: Socket(socket), scope, .. } = self;
        scope.enter(|| {
            ready!(socket.core().admit(cx))?;
            writer.poll_write(socket, scope, cx, parts)
        })?
    }

    /// Waits until the kernel has taken all that was accepted.
    #[inline]
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer.poll_sent(cx)
    }

    /// Flushes, and closes the writing direction.
    pub fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        Poll::Ready(self.socket.0.handle.shutdown(Shutdown::Write))
    }
}

/// For addresses and options. Do not receive or send on it meanwhile.
impl AsRef<Socket> for PollStream {
    fn as_ref(&self) -> &Socket {
        &self.socket
    }
}

impl Drop for PollStream {
    fn drop(&mut self) {
        let sending = self.socket.0.outbound.sending.get();
        if let (Sending::InFlight(op), true) =
            (std::mem::replace(&mut self.writer.send, Sending::Idle), sending)
        {
            let sent = within(self.linger, poll_fn(move |cx| op.poll_end(cx)));
            // A refusal drops the hold, which cancels the send.
            let _ = self.scope.spawn("linger", async { _ = sent.await });
        }
    }
}

impl fmt::Debug for PollStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PollStream")
            .field("socket", &self.socket)
            .field("scope", &self.scope)
            .finish_non_exhaustive()
    }
}

/// A rare wait that stands before the usual path, and so is boxed.
#[derive(Default)]
pub(super) struct Detour(Option<Pin<Box<Wait>>>);

type Wait = dyn Future<Output = Result<(), Cancelled>>;

impl Detour {
    pub(super) fn take(&mut self, wait: impl Future<Output = Result<(), Cancelled>> + 'static) {
        self.0 = Some(Box::pin(wait));
    }

    #[inline]
    pub(super) fn is_taken(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Cancelled>> {
        let Some(wait) = &mut self.0 else { return Poll::Ready(Ok(())) };
        let ended = ready!(wait.as_mut().poll(cx));
        self.0 = None;
        Poll::Ready(ended)
    }
}

enum Sending {
    Idle,
    /// It may have ended: nobody is woken for that unless a call waits for it.
    InFlight(Op),
    /// Accepted bytes were lost, so nothing may follow them.
    Failed(i32),
    Cancelled(Cancelled),
}

struct Writer {
    send: Sending,
    timeout: Nanos,
    detour: Detour,
}

impl Writer {
    #[inline]
    fn poll_sent(&mut self, cx: &Context<'_>) -> Poll<io::Result<()>> {
        if let Sending::InFlight(op) = &self.send {
            self.send = match ready!(op.poll_end(cx)) {
                0.. => Sending::Idle,
                result => op.check().map_or_else(Sending::Cancelled, |()| Sending::Failed(-result)),
            };
        }
        Poll::Ready(match self.send {
            Sending::Failed(number) => Err(io::Error::from_raw_os_error(number)),
            Sending::Cancelled(cancelled) => Err(cancelled.into()),
            _ => Ok(()),
        })
    }

    #[inline]
    fn poll_write(
        &mut self,
        socket: &Rc<Shared>,
        scope: &Spawner,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_sent(cx))?;
        let share = scope.pool().share;
        loop {
            ready!(self.detour.poll(cx))?;
            if !socket.outbound.is_quiet() {
                let socket = socket.clone();
                self.detour.take(async move { socket.outbound.quiet().await });
            } else if !share.has_room(1) {
                let share = share.clone();
                self.detour.take(async move { cancellable("pool", share.room(1)).await });
            } else {
                break;
            }
        }
        socket.outbound.unsent.check()?;

        let (mut parts, mut part) = (parts.iter().filter(|part| !part.is_empty()), &[][..]);
        let mut accepted = 0;
        let mut blocks = iter::from_fn(|| {
            let mut block = None;
            while accepted < MAX_WRITE || block.is_some() {
                if part.is_empty() {
                    let Some(next) = parts.next() else { break };
                    part = next;
                }
                if block.is_none() && !share.has_room(1) {
                    break;
                }
                let count = block.get_or_insert_with(|| share.take_block()).append(part);
                (accepted, part) = (accepted + count, &part[count..]);
                if !part.is_empty() {
                    break;
                }
            }
            block.inspect(|block: &Chunk| block.charge(share))
        });
        let rest = match (blocks.next(), blocks.next()) {
            (None, _) => return Poll::Ready(Ok(0)),
            (Some(only), None) => Payload::One(only),
            (Some(first), Some(second)) => {
                Payload::gather([first, second].into_iter().chain(blocks))
            }
        };

        let op = socket.start_send(Notify::NOBODY, false, || rest);
        if self.timeout != Nanos::MAX {
            socket.core().tree.restart(op.node().reference(), self.timeout);
        }
        self.send = Sending::InFlight(op);
        Poll::Ready(Ok(accepted))
    }
}
