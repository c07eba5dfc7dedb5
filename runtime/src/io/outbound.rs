//! The sending direction: one send at a time, in the order of their first polls (G5).

use super::Socket;
use super::socket::Shared;
use super::unsent::Unsent;
use crate::buf::Buf;
use crate::context::op::Op;
use crate::driver::{Payload, Request};
use crate::error::Cancelled;
use crate::scope::shield;
use crate::task::cancellable;
use crate::tree::Notify;
use crate::util::WaitList;
use std::cell::Cell;
use std::marker::PhantomData;
use std::net::Shutdown;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{io, mem};

#[derive(Default)]
pub(super) struct Outbound {
    /// A send is in flight. One that was cancelled counts until it has been reaped.
    pub(super) sending: Cell<bool>,
    /// Dropping the socket is to reset the connection.
    pub(super) is_cut: Cell<bool>,
    /// What the peer had acknowledged when the kernel was last asked.
    pub(super) acknowledged: Cell<u64>,
    pub(super) unsent: Unsent,
    turns: WaitList,
}

impl Outbound {
    #[inline]
    pub(super) fn ended(&self, rest: &Payload, stopped_half_way: bool) {
        self.sending.set(false);
        if stopped_half_way {
            self.unsent.keep(rest.to_vec());
        }
        self.turns.wake_first();
    }

    /// Nothing is in flight, and nobody waits for a turn.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        !self.sending.get() && self.turns.is_empty()
    }

    /// Waits until every earlier send has ended.
    pub(super) async fn quiet(&self) -> Result<(), Cancelled> {
        cancellable("send", self.turns.until(|place| !self.sending.get() && place.is_first())).await
    }
}

impl Shared {
    /// Starts a send whose turn it is. The caller has been admitted. What is `owed` is kept as unsent
    /// even if none of it goes out.
    #[inline]
    pub(super) fn start_send(
        self: &Rc<Self>,
        notify: Notify,
        owed: bool,
        rest: impl FnOnce() -> Payload,
    ) -> Op {
        self.outbound.sending.set(true);
        self.outbound.is_cut.set(false);
        let socket = self.handle.clone();
        let request = || Request::Send { socket, rest: rest(), owed };
        Op::start(self.core(), notify, self.clone(), request)
    }
}

impl Socket {
    /// Sends all of `buf` on a stream, after any sends that were begun earlier.
    ///
    /// # Cancellation
    /// Once this or its scope has returned, nothing more goes out and [`bytes_sent`](Self::bytes_sent)
    /// is exact. If only a part went out, further sends fail until [`take_unsent`](Self::take_unsent)
    /// is called. What the peer has seen cannot be undone.
    #[inline]
    pub fn send_all<'s>(&self, buf: impl Into<Buf<'s>>) -> impl Future<Output = io::Result<()>> {
        Sending::new(&self.0, Payload::One(buf.into().chunk))
    }

    /// Sends several buffers as one [`send_all`](Self::send_all), without joining them first.
    ///
    /// # Cancellation
    /// As for `send_all`.
    pub fn send_vectored<'s>(
        &self,
        bufs: impl IntoIterator<Item: Into<Buf<'s>>>,
    ) -> impl Future<Output = io::Result<()>> {
        Sending::new(&self.0, Payload::gather(bufs.into_iter().map(|buf| buf.into().chunk)))
    }

    /// Closes one direction of a stream or both. The writing one closes after earlier sends. It
    /// succeeds on a connection that is over already, even by a reset.
    ///
    /// # Cancellation
    /// Closing is not refused, but waiting for earlier sends is a wait. In a scope that is cancelled
    /// already, sends get 100 ms to stop, which is ample for those that were cancelled too.
    pub async fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        let outbound = &self.0.outbound;
        if how != Shutdown::Read && !outbound.is_quiet() {
            match self.0.core().node().cancelled() {
                None => Box::pin(outbound.quiet()).await?,
                Some(_) => {
                    Box::pin(shield("shutdown", Duration::from_millis(100), outbound.quiet()))
                        .await?
                }
            }
        }
        outbound.is_cut.update(|is_cut| is_cut && how == Shutdown::Read);
        self.0.handle.shutdown(how)
    }

    /// How many bytes the kernel has taken from sends.
    #[must_use]
    pub fn bytes_sent(&self) -> u64 {
        self.0.handle.sent.get()
    }

    /// The rest of a send that stopped half-way, if there is one. Taking it allows sends again.
    #[must_use = "dropping the rest breaks the stream's framing"]
    pub fn take_unsent(&self) -> Option<Vec<u8>> {
        self.0.outbound.unsent.take()
    }
}

enum Stage<'a> {
    Fresh(Payload),
    /// Behind other sends. Rare, so boxed.
    Queued(Pin<Box<dyn Future<Output = Result<Payload, Cancelled>> + 'a>>),
    InFlight(Op),
    Ended,
}

struct Sending<'a, 's> {
    socket: &'a Rc<Shared>,
    stage: Stage<'a>,
    /// The payload must not outlive the scope of its buffers.
    buffers: PhantomData<Buf<'s>>,
}

impl<'a> Sending<'a, '_> {
    #[inline]
    fn new(socket: &'a Rc<Shared>, payload: Payload) -> Self {
        Sending { socket, stage: Stage::Fresh(payload), buffers: PhantomData }
    }

    #[inline]
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (socket, outbound) = (self.socket, &self.socket.outbound);
        if let Stage::InFlight(op) = &self.stage {
            return op.poll_end(cx).map(|result| op.outcome(result).map(drop));
        }
        let (core, is_fresh) = (socket.core(), matches!(self.stage, Stage::Fresh(_)));
        // A send that has to yield takes its place first, so that no later one overtakes it.
        if !(is_fresh && outbound.is_quiet() && core.admit(cx)?.is_ready()) {
            ready!(self.poll_turn(cx))?;
        }
        outbound.unsent.check()?;
        if matches!(&self.stage, Stage::Fresh(payload) if payload.is_empty()) {
            return Poll::Ready(Ok(()));
        }
        let op = socket.start_send(core.notify(cx.waker()), false, || self.stage.take_payload());
        self.stage = Stage::InFlight(op);
        Poll::Pending
    }

    /// Waits behind other sends, and is then fresh again.
    #[cold]
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Cancelled>> {
        let outbound = &self.socket.outbound;
        if let Stage::Fresh(_) = self.stage {
            let (payload, place) = (self.stage.take_payload(), outbound.turns.join());
            let turn = place.until(|place| !outbound.sending.get() && place.is_first());
            let turn = async { cancellable("send", turn).await.map(|()| payload) };
            self.stage = Stage::Queued(Box::pin(turn));
        }
        let Stage::Queued(turn) = &mut self.stage else {
            panic!("a send was polled after it had ended")
        };
        self.stage = Stage::Fresh(ready!(turn.as_mut().poll(cx))?);
        Poll::Ready(self.socket.core().check())
    }
}

impl Stage<'_> {
    #[inline]
    fn take_payload(&mut self) -> Payload {
        match mem::replace(self, Stage::Ended) {
            Stage::Fresh(payload) => payload,
            _ => unreachable!("only a fresh send has its payload"),
        }
    }
}

impl Future for Sending<'_, '_> {
    type Output = io::Result<()>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let result = ready!(this.poll_send(cx));
        this.stage = Stage::Ended;
        if result.as_ref().is_err_and(|error| Cancelled::from_io(error).is_some()) {
            this.socket.interrupted.set(true);
        }
        Poll::Ready(result)
    }
}

impl Drop for Sending<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.stage, Stage::Ended) {
            self.socket.interrupted.set(true);
        }
    }
}
