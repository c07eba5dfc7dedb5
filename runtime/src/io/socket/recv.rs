//! The future behind every receiving call.
//!
//! A socket has one inbound operation at a time. A call that has to wait takes hold of it, which
//! moves it under the caller's node, so cancelling the wait cancels the operation. When the call
//! succeeds, an operation that is still armed moves to the scope of the pool, and stands by there.

use super::queue::Queue;
use super::shared::Shared;
use crate::buf::{Buf, Pool};
use crate::context::op::Op;
use crate::driver::{Peer, Request, SharedFd};
use crate::error::Cancelled;
use crate::io::backoff::Backoff;
use crate::memory::PoolAccount;
use crate::task::cancellable;
use crate::tree::{NodePtr, Notify};
use socket2::SockAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::{io, mem};

/// Connections in a row that an accept passes over, before further attempts are paced.
const FAILED_CONNECTIONS: u32 = 64;

/// What one kind of call wants from the queue.
pub(super) trait RecvKind: Unpin {
    type Output;

    /// The operation that brings more.
    fn request(&self, socket: Rc<SharedFd>) -> Request {
        Request::Recv { socket, private: None }
    }

    /// The pool that the output is charged to.
    fn pool(&self) -> Option<Pool<'_>>;

    #[inline]
    fn is_ready(&self, queue: &Queue) -> bool {
        !queue.is_empty()
    }

    /// Tries to make the queue ready with no wait, and says whether it has.
    #[inline]
    fn fill_at_once(&self, _: &Shared) -> bool {
        false
    }

    /// Called when the queue is ready and the pool has room.
    fn take(&self, queue: &mut Queue) -> io::Result<Self::Output>;
}

enum Stage<'a> {
    /// Not admitted yet, or between two waits.
    No,
    /// It has returned the socket's own answer.
    Answered,
    ForKernel(Op),
    /// For room in the pool, or for another call's operation. Rare, so boxed.
    Otherwise(Pin<Box<dyn Future<Output = Result<(), Cancelled>> + 'a>>),
}

impl<'a> Stage<'a> {
    #[cold]
    fn for_room(socket: &Shared, account: Rc<PoolAccount>) -> Self {
        // A receive that stands by would go on reading for a full pool, and outlast this call if
        // it were cancelled. Taking hold of it and letting go stops it, under the caller's node.
        drop(socket.inbound.op.get().and_then(|op| Op::resume(socket.core(), op, Notify::NOBODY)));
        Stage::Otherwise(Box::pin(async move { cancellable("pool", account.room(1)).await }))
    }

    #[cold]
    fn behind(socket: &'a Shared, op: NodePtr) -> Self {
        Stage::Otherwise(Box::pin(next_event(socket, op)))
    }
}

pub(super) struct Receive<'a, I> {
    socket: &'a Rc<Shared>,
    kind: I,
    stage: Stage<'a>,
}

impl<'a, I: RecvKind> Receive<'a, I> {
    pub(super) fn new(socket: &'a Rc<Shared>, kind: I) -> Self {
        Receive { socket, kind, stage: Stage::No }
    }

    fn is_ready(&self) -> bool {
        self.kind.is_ready(&self.socket.inbound.queue.borrow())
    }

    /// Sees the present wait out.
    fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Cancelled>> {
        let is_ready = self.is_ready();
        match &mut self.stage {
            Stage::No | Stage::Answered => return self.socket.core().admit(cx),
            Stage::ForKernel(_) if is_ready => {}
            Stage::ForKernel(op) => {
                ready!(op.poll_end(cx));
                op.check()?;
            }
            Stage::Otherwise(wait) => ready!(wait.as_mut().poll(cx))?,
        }
        if let (Stage::ForKernel(op), Some(pool)) =
            (mem::replace(&mut self.stage, Stage::No), self.kind.pool())
        {
            op.leave_standing(pool.owner);
            self.socket.inbound.others.wake_all();
        }
        Poll::Ready(Ok(()))
    }

    /// Begins the next wait: for the pool if that is full, else for the kernel.
    fn begin_wait(&mut self, cx: &Context<'_>) {
        self.stage = match self.kind.pool().filter(|pool| !pool.account.has_room(1)) {
            Some(full) => Stage::for_room(self.socket, full.account.clone()),
            None => match self.socket.hold_inbound(cx, |socket| self.kind.request(socket)) {
                Ok(op) => Stage::ForKernel(op),
                Err(other) => Stage::behind(self.socket, other),
            },
        };
    }

    /// Waits until the queue is ready and the pool has room.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Cancelled>> {
        loop {
            ready!(self.poll_wait(cx))?;
            if self.is_ready() && self.kind.pool().is_none_or(|pool| pool.account.has_room(1)) {
                return Poll::Ready(Ok(()));
            }
            self.socket.core().check()?;
            if self.kind.fill_at_once(self.socket) {
                return Poll::Ready(Ok(()));
            }
            self.begin_wait(cx);
            if let Stage::ForKernel(_) = self.stage {
                return Poll::Pending;
            }
        }
    }
}

impl Shared {
    /// Takes the next bytes that have been received already, if `pool` has room. It never waits and
    /// starts nothing, so it is for gathering what came along with a `recv`.
    #[inline]
    pub(super) fn take_received<'s>(&self, pool: Pool<'s>) -> Option<Buf<'s>> {
        let mut queue = self.inbound.queue.borrow_mut();
        if queue.bytes == 0 || !pool.account.has_room(1) {
            return None;
        }
        Next(pool).take(&mut queue).ok()?
    }

    pub(super) fn unread(&self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.inbound.queue.borrow_mut().unread(bytes);
            self.inbound.others.wake_all();
            if let Some(op) = self.inbound.op.get() {
                self.core().with_tree(|tree| tree.wake(op));
            }
        }
    }

    /// Takes hold of the inbound operation, which `request` makes if there is none. Fails with one
    /// that another call holds, or that is stopping.
    pub(super) fn hold_inbound(
        self: &Rc<Self>,
        cx: &Context<'_>,
        request: impl FnOnce(Rc<SharedFd>) -> Request,
    ) -> Result<Op, NodePtr> {
        let (core, inbound) = (self.core(), &self.inbound);
        // First, because it may run user code.
        let notify = core.notify(cx.waker());
        match inbound.op.get() {
            Some(op) => Op::resume(core, op, notify).ok_or(op),
            None => Ok(self.arm(notify, request(self.handle.clone()))),
        }
    }

    #[inline(never)]
    fn arm(self: &Rc<Self>, notify: Notify, request: Request) -> Op {
        self.accepting.set(matches!(request, Request::Accept { .. }));
        let op = Op::start(self.core(), notify, self.clone(), || request);
        self.inbound.op.set(Some(op.node()));
        op
    }
}

/// Waits until the queue has changed, or the operation `op` has ended or can be taken hold of.
pub(super) async fn next_event(socket: &Shared, op: NodePtr) -> Result<(), Cancelled> {
    let inbound = &socket.inbound;
    let bytes = inbound.queue.borrow().bytes;
    let changed = || {
        inbound.op.get() != Some(op) || inbound.queue.borrow().bytes != bytes || op.is_standing()
    };
    cancellable("recv", inbound.others.until(|_| changed())).await
}

impl<I: RecvKind> Future for Receive<'_, I> {
    type Output = io::Result<I::Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let ready = ready!(this.poll_ready(cx));
        if let Err(cancelled) = ready.and_then(|()| this.socket.core().check_wanted()) {
            this.stage = Stage::No;
            this.socket.interrupted.set(true);
            return Poll::Ready(Err(cancelled.into()));
        }
        this.stage = Stage::Answered;
        Poll::Ready(this.kind.take(&mut this.socket.inbound.queue.borrow_mut()))
    }
}

impl<I> Drop for Receive<'_, I> {
    fn drop(&mut self) {
        // Even one that was never polled: a timeout in a cancelled scope refuses before that.
        if !matches!(self.stage, Stage::Answered) {
            self.socket.interrupted.set(true);
        }
    }
}

pub(super) struct Next<'s>(pub(super) Pool<'s>);

impl<'s> RecvKind for Next<'s> {
    type Output = Option<Buf<'s>>;

    #[inline]
    fn pool(&self) -> Option<Pool<'_>> {
        Some(self.0)
    }

    #[inline]
    fn take(&self, queue: &mut Queue) -> io::Result<Option<Buf<'s>>> {
        Ok(queue.pop_bytes()?.map(|chunk| self.0.hand_out(chunk)))
    }
}

pub(super) struct Exact<'s>(pub(super) Pool<'s>, pub(super) usize);

impl<'s> RecvKind for Exact<'s> {
    type Output = Buf<'s>;

    fn pool(&self) -> Option<Pool<'_>> {
        Some(self.0)
    }

    fn is_ready(&self, queue: &Queue) -> bool {
        queue.has_exact(self.1)
    }

    fn take(&self, queue: &mut Queue) -> io::Result<Buf<'s>> {
        Ok(self.0.hand_out(queue.pop_exact(self.0, self.1)?))
    }
}

struct Accept;

impl RecvKind for Accept {
    type Output = (SharedFd, SockAddr);

    fn request(&self, socket: Rc<SharedFd>) -> Request {
        Request::Accept { socket, peer: Peer::new() }
    }

    fn pool(&self) -> Option<Pool<'_>> {
        None
    }

    /// A request brings one connection a turn. Those behind it are taken here, each when it is asked
    /// for, so a caller that stops asking leaves the rest in the kernel's backlog.
    fn fill_at_once(&self, socket: &Shared) -> bool {
        let follows_another = socket.accepting.get() && socket.inbound.is_quiet();
        match follows_another.then(|| socket.handle.accept_waiting()).flatten() {
            Some(Ok(accepted)) => socket.inbound.accept_ended(Some(accepted), 0),
            Some(Err(error)) => {
                socket.inbound.accept_ended(None, -error.raw_os_error().unwrap_or(libc::EIO))
            }
            None => {}
        }
        !socket.inbound.queue.borrow().is_empty()
    }

    fn take(&self, queue: &mut Queue) -> io::Result<Self::Output> {
        queue.pop_connection()
    }
}

pub(super) async fn accept(socket: &Rc<Shared>) -> io::Result<(SharedFd, SockAddr)> {
    let mut backoff = Backoff::after(FAILED_CONNECTIONS);
    loop {
        match Receive::new(socket, Accept).await {
            Err(error) if is_of_one_connection(&error) => {}
            outcome => return outcome,
        }
        backoff.pause().await?;
    }
}

/// Whether `accept(2)` has passed on a new connection's error, and the listener is as good as before.
fn is_of_one_connection(error: &io::Error) -> bool {
    use libc::{ECONNABORTED, EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH};
    use libc::{ENONET, ENOPROTOOPT, EPROTO};
    let unreachable = [EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH, ENONET];
    // Not `EOPNOTSUPP`, which is also the lasting answer of a socket that cannot accept.
    let broken = [ECONNABORTED, ENOPROTOOPT, EPROTO];
    error.raw_os_error().is_some_and(|it| unreachable.contains(&it) || broken.contains(&it))
}
