//! A stream socket with poll-style calls, which the I/O traits of other crates are built on.

use super::Socket;
use super::boxed_wait::BoxedWait;
use super::progress::{StallTimer, progress_timeout};
use super::reader::Reader;
use super::shared::Shared;
use crate::context::Core;
use crate::context::op::Op;
use crate::driver::{Payload, Request};
use crate::error::{Cancelled, ReportKind};
use crate::memory::{Chunk, PoolAccount};
use crate::scope::Spawner;
use crate::task::cancellable;
use crate::tree::{Kind, Notify, Work};
use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

/// The most that is copied for one send, unless a single buffer holds more.
const MAX_WRITE: usize = 128 * 1024;

/// A write of this size is worth a system call of its own, to save the copy. A frame of HTTP/2 or a
/// record of TLS is smaller, since several of those gain more from sharing a send.
const LARGE_WRITE: usize = 20 * 1024;

/// A stream socket with poll-style calls that copy through a scope's pool. `ringfence_net::Adapter`
/// puts the traits of tokio, futures and hyper on it.
///
/// Accepted bytes go out with no further call. If it is dropped before they have, the scope waits
/// for them as the [`linger`](Self::linger) says. Whenever accepted bytes are discarded, the peer gets
/// a reset.
///
/// # Cancellation
/// Its operations belong to the scope that it was made for, whoever polls it. Every call fails once
/// that scope is cancelled or has ended. No other scope's cancellation reaches it, so a cancelled
/// task that waits only for it is dropped, and nothing is lost by that.
pub struct PollStream {
    reader: Reader,
    output: Output,
    socket: Socket,
}

/// The writer with all that it needs when it is dropped.
struct Output {
    writer: Writer,
    linger: Duration,
    socket: Rc<Shared>,
    scope: Spawner,
}

impl PollStream {
    /// Ties `socket` to `scope`.
    #[must_use]
    pub fn new(socket: Socket, scope: &Spawner) -> PollStream {
        let writer = Writer {
            send: Sending::Idle,
            timeout: Duration::MAX,
            boxed_wait: BoxedWait::default(),
        };
        let (linger, scope) = (Duration::from_secs(5), scope.clone());
        let output = Output { writer, linger, socket: socket.0.clone(), scope };
        PollStream { reader: Reader::default(), output, socket }
    }

    /// After a drop, how long the scope waits for a peer that acknowledges nothing. The default is
    /// 5 seconds. A scope that is cancelled, or whose children have all ended, does not wait.
    ///
    /// Bytes that are then discarded are [reported](crate::ReportKind::DiscardedBytes), unless the
    /// scope fails for its cancellation, or the linger is zero, which asks for that.
    #[must_use]
    pub fn linger(mut self, linger: Duration) -> PollStream {
        self.output.linger = linger;
        self
    }

    /// How long a write or a flush waits for a peer that [acknowledges](super::Progress) nothing.
    /// After that, writing fails with `TimedOut` for good. By default there is no limit.
    #[must_use]
    pub fn send_timeout(mut self, timeout: Duration) -> PollStream {
        self.output.writer.timeout = timeout;
        self
    }

    /// Ties it to another scope, even if its own has been cancelled. No received byte is lost. A
    /// write that has yet to go out stays with the old scope.
    pub fn move_to(&mut self, scope: &Spawner) {
        self.reader.stop_waiting();
        self.output.writer.boxed_wait = BoxedWait::default();
        self.output.scope = scope.clone();
    }

    /// Gives the socket back, with the bytes that have not been consumed. Flush first: a write that has
    /// yet to go out fares as at a drop.
    #[must_use]
    pub fn into_socket(self) -> Socket {
        self.socket.unread(self.reader.unread());
        self.socket
    }

    /// Waits for bytes, and shows some until they are [consumed](Self::consume). They are empty
    /// once the peer has finished sending.
    #[inline]
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let PollStream { reader, output: Output { socket, scope, .. }, .. } = self;
        ready!(scope.enter(|| {
            ready!(socket.core().admit(cx))?;
            reader.poll_receive(socket, cx, &mut [])
        })?)?;
        Poll::Ready(Ok(reader.unread()))
    }

    /// Marks `count` of the bytes from [`poll_fill`](Self::poll_fill) as read.
    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.reader.consume(count);
    }

    /// Waits for bytes, writes them to the start of `room`, and returns that part of it. It is empty
    /// once the peer has finished sending, or if `room` is.
    ///
    /// While the peer sends in bulk, the kernel writes straight to a `room` of 16 KiB or more.
    #[inline]
    pub fn poll_read<'a>(
        &mut self,
        cx: &mut Context<'_>,
        room: &'a mut [MaybeUninit<u8>],
    ) -> Poll<io::Result<&'a [u8]>> {
        let PollStream { reader, output: Output { socket, scope, .. }, .. } = self;
        scope.enter(|| {
            ready!(socket.core().admit(cx))?;
            reader.poll_read(socket, cx, room)
        })?
    }

    /// Accepts the start of `parts`, and returns how much that is.
    ///
    /// Small writes are copied, and those of one turn of the core go out together. A large one goes
    /// straight to the kernel if that has room. A write waits while 128 KiB are copied and not sent, or
    /// the kernel has yet to take those of an earlier turn.
    #[inline]
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Output { writer, socket, scope, .. } = &mut self.output;
        scope.enter(|| {
            ready!(socket.core().admit(cx))?;
            writer.poll_write(socket, scope, cx, parts)
        })?
    }

    /// Waits until the kernel has taken all that was accepted.
    #[inline]
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Output { writer, socket, scope, .. } = &mut self.output;
        writer.poll_sent(socket, scope, cx)
    }

    /// Flushes, and closes the writing direction.
    pub fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        Poll::Ready(self.socket.0.handle.shutdown(Shutdown::Write))
    }
}

/// For addresses and options. Do not receive on it, or send before a flush has ended.
impl AsRef<Socket> for PollStream {
    fn as_ref(&self) -> &Socket {
        &self.socket
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        let op = match std::mem::replace(&mut self.writer.send, Sending::Idle) {
            Sending::InFlight(op, _) if !matches!(op.node().result(), Some(0..)) => op,
            Sending::Idle | Sending::InFlight(..) => return,
            Sending::Failed(_) | Sending::Cancelled(_) => {
                return self.socket.outbound.is_cut.set(true);
            }
        };
        let last = LastSend { op, socket: self.socket.clone(), linger: self.linger };
        if last.op.node().result().is_none() && !last.linger.is_zero() {
            // A refusal drops it.
            let _ = self.scope.spawn("linger", last.finish());
        }
    }
}

/// The send of a stream that has been dropped. Dropping this too gives up its bytes.
struct LastSend {
    op: Op,
    socket: Rc<Shared>,
    linger: Duration,
}

impl LastSend {
    async fn finish(self) {
        let ended = cancellable("send", poll_fn(|cx| self.op.poll_end(cx)));
        let _ = progress_timeout(self.linger, || self.socket.acknowledged(), ended).await;
    }
}

impl Drop for LastSend {
    fn drop(&mut self) {
        let node = self.op.node();
        // Otherwise all went out, or the connection broke by itself.
        if node.result().is_none_or(|result| result == -libc::ECANCELED) {
            self.socket.handle.reset_on_close();
            let scope = node.ancestry().find(|node| node.kind() == Kind::Scope);
            let scope_fails = scope.is_some_and(|scope| scope.check().is_err());
            if let Some(core) = self.socket.core.get()
                && !(scope_fails || self.linger.is_zero())
            {
                let advice = "flush a stream before dropping it, or give it a longer `linger`";
                core.report(ReportKind::DiscardedBytes, node, None, Some(advice));
            }
        }
    }
}

impl fmt::Debug for PollStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PollStream")
            .field("socket", &self.socket)
            .field("scope", &self.output.scope)
            .finish_non_exhaustive()
    }
}

enum Sending {
    Idle,
    /// It may have ended: nobody is woken for that unless a call waits for it. Such a call starts
    /// the timer.
    InFlight(Op, Option<Box<StallTimer>>),
    /// Accepted bytes were lost, so nothing may follow them.
    Failed(i32),
    Cancelled(Cancelled),
}

struct Writer {
    send: Sending,
    timeout: Duration,
    boxed_wait: BoxedWait,
}

impl Writer {
    #[inline]
    fn poll_sent(
        &mut self,
        socket: &Shared,
        scope: &Spawner,
        cx: &Context<'_>,
    ) -> Poll<io::Result<()>> {
        if let Sending::InFlight(op, timer) = &mut self.send {
            let Poll::Ready(result) = op.poll_end(cx) else {
                if self.timeout != Duration::MAX {
                    let timer = timer.get_or_insert_with(|| StallTimer::new(self.timeout).into());
                    // A scope that has ended has cancelled the send.
                    let _ = scope.enter(|| {
                        timer.cancel_when_stalled(cx, || socket.acknowledged(), |_| op.node());
                    });
                }
                return Poll::Pending;
            };
            self.send = match result {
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
        let account = scope.pool().account;
        if let Sending::InFlight(op, _) = &self.send
            && op.node().work() == Work::InFlight
            && let accepted @ 1.. = join(op, socket.core(), parts, account)
        {
            return Poll::Ready(Ok(accepted));
        }
        ready!(self.poll_sent(socket, scope, cx))?;
        loop {
            ready!(self.boxed_wait.poll(cx))?;
            if !socket.outbound.is_quiet() {
                let socket = socket.clone();
                self.boxed_wait.take(async move { socket.outbound.quiet().await });
            } else if !account.has_room(1) {
                let account = account.clone();
                self.boxed_wait.take(async move { cancellable("pool", account.room(1)).await });
            } else {
                break;
            }
        }
        socket.outbound.unsent.check()?;

        if parts.iter().map(|part| part.len()).sum::<usize>() >= LARGE_WRITE
            && let Some(result) = socket.handle.send_at_once(parts)
        {
            socket.outbound.is_cut.set(false);
            socket.inbound.note_if_broken(result);
            return Poll::Ready(usize::try_from(result).map_err(|_| {
                self.send = Sending::Failed(-result);
                io::Error::from_raw_os_error(-result)
            }));
        }
        let Some((rest, accepted)) = copy(parts, account) else { return Poll::Ready(Ok(0)) };
        let op = socket.start_send(Notify::NOBODY, false, || rest);
        self.send = Sending::InFlight(op, None);
        Poll::Ready(Ok(accepted))
    }
}

/// Copies the start of `parts` into buffers of `account`, which has room for one, and says how much that
/// was. `None` if they are empty.
#[inline]
fn copy(parts: &[IoSlice<'_>], account: &Rc<PoolAccount>) -> Option<(Payload, usize)> {
    let mut source = Source::new(parts)?;
    let mut payload = Payload::One(source.next_block(account));
    source.extend(&mut payload, MAX_WRITE, account);
    Some((payload, source.taken))
}

/// Copies the start of `parts` to the end of the send `op`, if that is the caller's and still waits for
/// the driver's turn. Says how much that was.
#[inline(never)]
fn join(op: &Op, core: &Core, parts: &[IoSlice<'_>], account: &Rc<PoolAccount>) -> usize {
    let mut driver = core.driver();
    let send = driver.unstarted(op.node().op()).filter(|_| op.node().parent() == Some(core.node()));
    let (Some(Request::Send { outgoing, .. }), Some(mut source)) = (send, Source::new(parts))
    else {
        return 0;
    };
    let held: usize = outgoing.rest.parts().map(<[u8]>::len).sum();
    if held < MAX_WRITE {
        outgoing.rest.last_mut().into_iter().for_each(|last| source.fill(last));
        source.extend(&mut outgoing.rest, MAX_WRITE - held, account);
    }
    source.taken
}

/// The bytes of a write, as they are copied.
struct Source<'a> {
    /// Empty only once all has been taken.
    part: &'a [u8],
    rest: &'a [IoSlice<'a>],
    taken: usize,
}

impl<'a> Source<'a> {
    /// `None` if there are no bytes.
    #[inline]
    fn new(parts: &'a [IoSlice<'a>]) -> Option<Source<'a>> {
        let first = parts.iter().position(|part| !part.is_empty())?;
        Some(Source { part: &parts[first], rest: &parts[first + 1..], taken: 0 })
    }

    #[inline]
    fn fill(&mut self, block: &mut Chunk) {
        loop {
            let count = block.append(self.part);
            (self.part, self.taken) = (&self.part[count..], self.taken + count);
            match self.rest.split_first() {
                Some((next, rest)) if self.part.is_empty() => (self.part, self.rest) = (next, rest),
                _ => return,
            }
        }
    }

    #[inline]
    fn next_block(&mut self, account: &Rc<PoolAccount>) -> Chunk {
        let mut block = account.take_block();
        self.fill(&mut block);
        block.charge(account);
        block
    }

    /// Adds buffers to `payload` until `limit` bytes have been taken in all, or `account` is full.
    #[inline]
    fn extend(&mut self, payload: &mut Payload, limit: usize, account: &Rc<PoolAccount>) {
        while !self.part.is_empty() && self.taken < limit && account.has_room(1) {
            payload.push(self.next_block(account));
        }
    }
}
