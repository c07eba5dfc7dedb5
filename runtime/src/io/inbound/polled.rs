//! The receiving half of a [`PollStream`](crate::io::PollStream).

use super::receive::next_event;
use crate::context::op::Op;
use crate::driver::Request;
use crate::io::polled::BoxedWait;
use crate::io::socket::Shared;
use crate::memory::Chunk;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

/// Holds the socket's receive between reads, so that a read costs no change to the tree.
#[derive(Default)]
pub(in crate::io) struct Reader {
    op: Option<Op>,
    boxed_wait: BoxedWait,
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
            if self.boxed_wait.is_taken() {
                ready!(self.boxed_wait.poll(cx))?;
            } else if let Some(op) = &self.op {
                ready!(op.poll_end(cx));
                let checked = op.check();
                self.op = None;
                checked?;
            } else {
                match socket.hold_inbound(cx, |socket| Request::Recv { socket, private: None }) {
                    Ok(op) => self.op = Some(op),
                    Err(other) => {
                        let socket = socket.clone();
                        self.boxed_wait.take(async move { next_event(&socket, other).await });
                    }
                }
            }
        }
        Poll::Ready(inbound.queue.borrow_mut().pop_bytes())
    }
}
