//! The receiving side of a [`PollStream`](super::PollStream).
//!
//! Small messages come through the socket's receive, which costs no system call of its own. For large
//! ones that is the more costly way: each turn fills buffers for every connection, which leave the
//! processor's cache before they are copied out. So while a peer sends in bulk, the reader waits for
//! readiness instead, and then receives in its own poll, into the memory that is about to be used.

use super::boxed_wait::BoxedWait;
use super::recv::next_event;
use super::shared::Shared;
use crate::context::op::Op;
use crate::driver::Request;
use crate::memory::Chunk;
use std::io;
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

/// So many bytes at once are bulk, and are worth a system call of their own.
const BULK: usize = 16 * 1024;

/// After a piece of this size, more has probably arrived.
const LARGE_PIECE: usize = 4096;

/// After this many waits in a row that bring less, the peer no longer counts as sending in bulk.
const PATIENCE: u8 = 4;

/// What one stream may receive by itself before the others get a turn.
const SHARE: u32 = 256 * 1024;

/// Holds the socket's inbound operation between reads, so that a read costs no change to the tree.
#[derive(Default)]
pub(super) struct Reader {
    op: Option<Op>,
    boxed_wait: BoxedWait,
    /// What has been taken from the socket and not consumed. Never empty.
    unread: Option<Chunk>,
    /// The waits for readiness that are left. Zero unless the peer sends in bulk.
    patience: u8,
    /// How much more it may receive by itself before it waits.
    allowance: u32,
}

impl Reader {
    /// Lets go of its wait, and keeps the bytes.
    pub(super) fn stop_waiting(&mut self) {
        *self = Reader { unread: self.unread.take(), ..Reader::default() };
    }

    #[inline]
    pub(super) fn unread(&self) -> &[u8] {
        self.unread.as_deref().unwrap_or_default()
    }

    #[inline]
    pub(super) fn consume(&mut self, count: usize) {
        match &mut self.unread {
            Some(unread) if count < unread.len() => unread.advance(count),
            unread => *unread = None,
        }
    }

    /// Fills the start of `room` from all that has arrived. The caller has been admitted.
    #[inline]
    pub(super) fn poll_read<'a>(
        &mut self,
        socket: &Rc<Shared>,
        cx: &mut Context<'_>,
        room: &'a mut [MaybeUninit<u8>],
    ) -> Poll<io::Result<&'a [u8]>> {
        let mut filled = 0;
        while let rest @ [_, ..] = &mut room[filled..] {
            let received = match self.poll_receive(socket, cx, rest) {
                Poll::Ready(Ok(received)) => received,
                // An error lasts, so the next call meets it again.
                _ if filled > 0 => break,
                failed => ready!(failed)?,
            };
            let copied = self.unread().len().min(rest.len());
            rest[..copied].write_copy_of_slice(&self.unread()[..copied]);
            self.consume(copied);
            filled += received + copied;
            if copied < LARGE_PIECE {
                break;
            }
        }
        // SAFETY: each round wrote as many bytes as it counted, by the kernel or else by the copy, right
        // after those of the round before.
        Poll::Ready(Ok(unsafe { room[..filled].assume_init_ref() }))
    }

    /// Waits for bytes or the end of the stream. It either receives into `room` and says how much, or
    /// gives 0 and leaves the bytes [unread](Self::unread). The caller has been admitted.
    #[inline]
    pub(super) fn poll_receive(
        &mut self,
        socket: &Rc<Shared>,
        cx: &mut Context<'_>,
        room: &mut [MaybeUninit<u8>],
    ) -> Poll<io::Result<usize>> {
        if self.unread.is_some() {
            return Poll::Ready(Ok(0));
        }
        let inbound = &socket.inbound;
        while inbound.queue.borrow().is_empty() {
            if self.boxed_wait.is_taken() {
                ready!(self.boxed_wait.poll(cx))?;
            } else if let Some(op) = &self.op {
                ready!(op.poll_end(cx));
                let checked = op.check();
                self.op = None;
                checked?;
            } else if self.allowance > 0 && inbound.is_quiet() {
                match self.receive_now(socket, room) {
                    0 if self.unread.is_none() => {}
                    count => return Poll::Ready(Ok(count)),
                }
            } else {
                self.begin_wait(socket, cx);
            }
        }
        self.unread = inbound.queue.borrow_mut().pop_bytes()?;
        if self.unread.as_ref().is_some_and(|it| it.len() >= BULK) && socket.handle.fd().is_ok() {
            self.patience = PATIENCE;
        }
        Poll::Ready(Ok(0))
    }

    fn begin_wait(&mut self, socket: &Rc<Shared>, cx: &Context<'_>) {
        let is_bulk = self.patience > 0;
        self.patience -= u8::from(is_bulk);
        self.allowance = if is_bulk { SHARE } else { 0 };
        let request = |handle| match is_bulk {
            true => Request::Ready { handle, events: libc::POLLIN },
            false => Request::Recv { socket: handle, private: None },
        };
        match socket.hold_inbound(cx, request) {
            Ok(op) => self.op = Some(op),
            Err(other) => {
                let socket = socket.clone();
                self.boxed_wait.take(async move { next_event(&socket, other).await });
            }
        }
    }

    /// Receives into `room` if that is large, and says how much. Otherwise the bytes are left unread.
    #[inline(never)]
    fn receive_now(&mut self, socket: &Shared, room: &mut [MaybeUninit<u8>]) -> usize {
        if room.len() >= BULK {
            return self.receive_into(socket, room);
        }
        let mut block = socket.core().arena.take();
        let count = self.receive_into(socket, block.spare());
        // SAFETY: the kernel wrote that many bytes to the block's spare room.
        unsafe { block.assume_filled(count) };
        self.unread = (count > 0).then_some(block);
        0
    }

    /// Says how many bytes the kernel wrote. The end of the stream, or an error, goes to the queue.
    fn receive_into(&mut self, socket: &Shared, room: &mut [MaybeUninit<u8>]) -> usize {
        let count = match socket.handle.receive_at_once(room) {
            Some(count @ 1..) => count as usize,
            // The kernel tells of a reset once, and the send may have had that. A request ends after it.
            Some(0) if socket.outbound.sending.get() => {
                self.patience = 0;
                0
            }
            ending => {
                ending.into_iter().for_each(|result| socket.inbound.recv_ended(result));
                0
            }
        };
        socket.received.update(|total| total + count as u64);
        let may_have_more = count == room.len();
        self.allowance =
            if may_have_more { self.allowance.saturating_sub(count as u32) } else { 0 };
        if count >= BULK {
            self.patience = PATIENCE;
        }
        count
    }
}
