//! What a socket's two directions share, and where its completions arrive.

use super::queue::Inbound;
use crate::context::Core;
use crate::driver::{Request, SharedFd, Sink, Unsent};
use crate::error::Cancelled;
use crate::memory::Chunk;
use crate::task::cancellable;
use crate::util::WaitList;
use std::cell::{Cell, OnceCell};
use std::rc::Rc;

/// What outlives the [`Socket`](super::Socket) while an operation is in flight.
pub(super) struct Shared {
    pub(super) handle: Rc<SharedFd>,
    pub(super) core: OnceCell<Rc<Core>>,
    pub(super) inbound: Inbound,
    pub(super) outbound: Outbound,
    pub(super) interrupted: Cell<bool>,
    /// The latest inbound operation is an accept, which a drop need not wait for.
    pub(super) accepting: Cell<bool>,
    /// Bytes that have come from the peer.
    pub(super) received: Cell<u64>,
}

impl Shared {
    #[inline]
    pub(super) fn core(&self) -> &Rc<Core> {
        let core = self.core.get_or_init(Core::current);
        core.assert_current();
        core
    }

    pub(super) fn acknowledged(&self) -> u64 {
        let (sent, known) = (self.handle.sent.get(), &self.outbound.acknowledged);
        if known.get() != sent {
            known.set(sent.wrapping_sub(self.send_backlog().unwrap_or(0) as u64));
        }
        known.get()
    }

    pub(super) fn send_backlog(&self) -> Option<usize> {
        let mut backlog: libc::c_int = 0;
        // SAFETY: on a socket this request writes one `int`. The descriptor is an open socket, which
        // `from_fd` checks, or -1.
        let result = unsafe { libc::ioctl(self.handle.raw(), libc::TIOCOUTQ, &raw mut backlog) };
        usize::try_from(backlog).ok().filter(|_| result == 0)
    }
}

impl Sink for Shared {
    fn received(&self, bytes: Chunk) {
        self.received.update(|count| count + bytes.len() as u64);
        self.inbound.received(bytes);
    }

    fn ended(&self, request: Request, result: i32) {
        match request {
            Request::Send { outgoing, .. } => {
                self.inbound.note_if_broken(result);
                self.outbound.sending.set(false);
                outgoing.end(result, &self.outbound.unsent);
                self.outbound.turns.wake_first();
            }
            Request::Recv { .. } => self.inbound.recv_ended(result),
            Request::Accept { peer, .. } => self.inbound.accept_ended(peer.accepted, result),
            Request::Ready { .. } => self.inbound.wait_ended(result),
            Request::Connect { .. } | Request::File(_) => {
                unreachable!("those have sinks of their own")
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Outbound {
    /// A send is in flight. One that was cancelled counts until it has been reaped.
    pub(super) sending: Cell<bool>,
    /// Dropping the socket is to reset the connection.
    pub(super) is_cut: Cell<bool>,
    /// What the peer had acknowledged when the kernel was last asked.
    pub(super) acknowledged: Cell<u64>,
    pub(super) unsent: Unsent,
    pub(super) turns: WaitList,
}

impl Outbound {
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
