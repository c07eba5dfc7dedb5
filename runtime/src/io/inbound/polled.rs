//! The receiving half of a [`PollStream`](crate::io::PollStream).

use super::Arrival;
use super::calls::ending;
use super::receive::next_event;
use crate::driver::Request;
use crate::io::polled::Detour;
use crate::io::socket::Shared;
use crate::memory::Chunk;
use crate::op::Op;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

/// Holds the socket's receive between reads, so that a read costs no change to the tree.
#[derive(Default)]
pub(in crate::io) struct Reader {
    op: Option<Op>,
    detour: Detour,
}

impl Reader {
    /// The next bytes, or `None` at the end of the stream. The caller has been admitted.
    #[inline]
    pub(in crate::io) fn poll_next(
        &mut self,
        socket: &Rc<Shared>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<Option<Chunk>>> {
        let inbound = &socket.inbound;
        while inbound.queue.borrow().arrivals.is_empty() {
            if self.detour.is_taken() {
                ready!(self.detour.poll(cx))?;
            } else if let Some(op) = &self.op {
                ready!(op.poll_end(cx));
                let checked = op.check();
                self.op = None;
                checked?;
            } else if let Some(standing) = inbound.op.get() {
                self.op = Op::resume(socket.core(), standing, cx);
                if self.op.is_none() {
                    let socket = socket.clone();
                    self.detour.take(async move { next_event(&socket, standing).await });
                }
            } else {
                let request = Request::Recv { socket: socket.handle.clone(), private: None };
                let op = self.op.insert(Op::start(socket.core(), request, socket.clone(), cx));
                inbound.op.set(Some(op.node()));
                return Poll::Pending;
            }
        }
        let mut queue = inbound.queue.borrow_mut();
        Poll::Ready(match queue.arrivals.pop_front_if(|first| matches!(first, Arrival::Bytes(_))) {
            Some(Arrival::Bytes(chunk)) => {
                queue.bytes -= chunk.len();
                Ok(Some(chunk))
            }
            _ => ending(queue.arrivals.front()).map(|()| None),
        })
    }
}
