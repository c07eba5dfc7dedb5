//! The state of a channel, on one core or between threads.

use super::{FairPermits, SendError, ToWake};
use std::collections::VecDeque;
use std::mem;

/// A message enters and leaves only in a poll that returns, so no dropped future holds one.
pub(crate) struct Queue<T> {
    items: VecDeque<T>,
    /// Closed once the receivers are gone, or one has closed it.
    pub(crate) room: FairPermits,
    /// Closed once nothing can be sent and the queue is empty. Not sooner: a receiver may yet pass
    /// on the message that it was granted.
    pub(crate) messages: FairPermits,
    pub(crate) senders: usize,
    pub(crate) receivers: usize,
}

impl<T> Queue<T> {
    #[track_caller]
    pub(crate) fn new(capacity: usize) -> Queue<T> {
        assert!(capacity > 0, "nothing could be sent on a channel of capacity 0: use 1 or more");
        let (room, messages) = (FairPermits::new(capacity), FairPermits::new(0));
        Queue { items: VecDeque::new(), room, messages, senders: 1, receivers: 1 }
    }

    pub(crate) fn len(&self) -> usize {
        self.items.len()
    }

    /// Needs a permit of `room`, which is then the message's until it is received.
    pub(crate) fn push(&mut self, message: T, to_wake: &mut ToWake) -> Result<(), SendError<T>> {
        if self.room.is_closed() {
            return Err(SendError::Closed(message));
        }
        self.items.push_back(message);
        self.messages.give(1, to_wake);
        Ok(())
    }

    pub(crate) fn try_push(
        &mut self,
        message: T,
        to_wake: &mut ToWake,
    ) -> Result<(), SendError<T>> {
        match self.room.try_take(1) || self.room.is_closed() {
            true => self.push(message, to_wake),
            false => Err(SendError::Full(message)),
        }
    }

    /// Needs a permit of `messages`.
    pub(crate) fn pop(&mut self, to_wake: &mut ToWake) -> T {
        let message = self.items.pop_front().expect("each permit has its message");
        self.room.give(1, to_wake);
        self.close_if_drained(to_wake);
        message
    }

    /// Needs a permit of `messages`. It also takes all the others that no waiter is owed.
    pub(crate) fn pop_all(&mut self, batch: &mut Vec<T>, to_wake: &mut ToWake) {
        let others = self.messages.free();
        let count = 1 + if self.messages.try_take(others) { others } else { 0 };
        batch.extend(self.items.drain(..count));
        self.room.give(count, to_wake);
        self.close_if_drained(to_wake);
    }

    pub(crate) fn try_pop(&mut self, to_wake: &mut ToWake) -> Option<T> {
        self.messages.try_take(1).then(|| self.pop(to_wake))
    }

    pub(crate) fn remove_sender(&mut self, to_wake: &mut ToWake) {
        self.senders -= 1;
        self.close_if_drained(to_wake);
    }

    /// The last one gets what is queued, to drop at once: a message may hold the sender of a reply
    /// that somebody waits for.
    pub(crate) fn remove_receiver(&mut self, to_wake: &mut ToWake) -> Option<VecDeque<T>> {
        self.receivers -= 1;
        (self.receivers == 0).then(|| {
            self.room.close(to_wake);
            mem::take(&mut self.items)
        })
    }

    pub(crate) fn close(&mut self, to_wake: &mut ToWake) {
        self.room.close(to_wake);
        self.close_if_drained(to_wake);
    }

    fn close_if_drained(&mut self, to_wake: &mut ToWake) {
        if (self.senders == 0 || self.room.is_closed()) && self.items.is_empty() {
            self.messages.close(to_wake);
        }
    }
}
