//! The datagrams that a socket has taken from the kernel and not yet handed out (G5).

use crate::driver::SharedFd;
use crate::driver::datagram::{Received, RecvBatch};
use std::io;

pub(super) struct Ahead {
    batch: RecvBatch,
    /// So many messages have been handed out, and so many bytes of the next.
    taken: (usize, usize),
}

impl Ahead {
    pub(super) fn new(messages: usize) -> Box<Ahead> {
        Box::new(Ahead { batch: RecvBatch::new(messages), taken: (0, 0) })
    }

    /// What is left of the first message.
    #[inline]
    fn front(&self) -> Option<Received<&[u8]>> {
        self.batch.get(self.taken.0).map(|message| message.with(&message.bytes[self.taken.1..]))
    }

    /// Gives `take` the next datagram, and removes that unless `take` fails. It asks `socket` for more if
    /// none is here.
    #[inline]
    pub(super) fn pop_datagram<T>(
        &mut self,
        socket: &SharedFd,
        take: impl FnOnce(Received<&[u8]>) -> io::Result<T>,
    ) -> io::Result<T> {
        if self.taken.0 == self.batch.len() {
            self.taken = (0, 0);
            socket.receive_batch(&mut self.batch)?;
        }
        let front = self.front().expect("a receive that succeeds brings a message");
        let len = front.segment_size.min(front.bytes.len());
        let taken = take(front.with(&front.bytes[..len]))?;
        self.taken = match len == front.bytes.len() {
            true => (self.taken.0 + 1, 0),
            false => (self.taken.0, self.taken.1 + len),
        };
        Ok(taken)
    }

    /// Moves the first message to the empty batch `into`. Returns false if there is none.
    pub(super) fn pop_message(&mut self, into: &mut RecvBatch) -> bool {
        let Some(front) = self.front() else { return false };
        into.push(front);
        self.taken = (self.taken.0 + 1, 0);
        true
    }
}
