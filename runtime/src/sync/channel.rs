//! A bounded queue with any number of senders and receivers.

use super::Permits;
use crate::context::Core;
use crate::error::Cancelled;
use crate::time::within;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::error::Error;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io, mem};

/// Makes a queue that holds at most `capacity` messages. Both ends can be cloned or shared, and
/// each message goes to one receiver.
///
/// # Panics
/// If `capacity` is zero.
#[track_caller]
#[must_use]
pub fn channel<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    assert!(capacity > 0, "nothing could be sent on a channel of capacity 0: use 1 or more");
    let shared = Rc::new(Shared {
        queue: RefCell::default(),
        room: Permits::new(capacity),
        messages: Permits::new(0),
        senders: Cell::new(1),
        receivers: Cell::new(1),
    });
    (Sender(shared.clone()), Receiver(shared))
}

/// A message leaves the queue only in the poll that returns it, so no dropped future holds one.
struct Shared<T> {
    queue: RefCell<VecDeque<T>>,
    /// Closed once the receivers are gone.
    room: Permits,
    /// Closed once the senders are gone and the queue is empty. Not sooner: a receiver may yet pass
    /// on the message that it was granted.
    messages: Permits,
    senders: Cell<usize>,
    receivers: Cell<usize>,
}

impl<T> Shared<T> {
    /// Needs a permit of `messages`.
    fn pop(&self) -> T {
        let message = self.queue.borrow_mut().pop_front().expect("each permit has its message");
        self.room.give();
        self.close_if_drained();
        message
    }

    fn close_if_drained(&self) {
        if self.senders.get() == 0 && self.queue.borrow().is_empty() {
            self.messages.close();
        }
    }
}

/// The sending end of a [`channel`].
pub struct Sender<T>(Rc<Shared<T>>);

impl<T> Sender<T> {
    /// Waits for room, and queues `message`.
    ///
    /// # Errors
    /// [`SendError::Closed`] if every receiver is gone.
    ///
    /// # Cancellation
    /// If this returns, the message is either queued or in the error. To limit the wait, use
    /// [`send_timeout`](Self::send_timeout). In a [`select!`](crate::select!), wait with
    /// [`reserve`](Self::reserve), since a losing arm drops what was moved into it.
    pub async fn send(&self, message: T) -> Result<(), SendError<T>> {
        match self.reserve().await {
            Ok(Some(reservation)) => reservation.send(message),
            Ok(None) => Err(SendError::Closed(message)),
            Err(cancelled) => Err(SendError::Cancelled(message, cancelled)),
        }
    }

    /// Like [`send`](Self::send), but waits for at most `budget`. Zero sends only if there is room now.
    ///
    /// # Errors
    /// [`SendError::TimedOut`], with the message, if no room came. Otherwise as for `send`.
    ///
    /// # Cancellation
    /// As for `send`.
    pub async fn send_timeout(&self, message: T, budget: Duration) -> Result<(), SendError<T>> {
        match within(budget, self.reserve()).await.flatten() {
            Ok(Some(reservation)) => reservation.send(message),
            Ok(None) => Err(SendError::Closed(message)),
            Err(_) => send_late(message, |message| self.try_send(message)),
        }
    }

    /// Queues `message` if there is room now. It never takes the room that a waiter is owed.
    ///
    /// # Errors
    /// [`SendError::Full`] if there is none, and [`SendError::Closed`] if every receiver is gone.
    pub fn try_send(&self, message: T) -> Result<(), SendError<T>> {
        match self.0.room.try_take() {
            true => Reservation(self).send(message),
            false if self.is_closed() => Err(SendError::Closed(message)),
            false => Err(SendError::Full(message)),
        }
    }

    /// Waits for room for one message. Gives `None` if every receiver is gone.
    ///
    /// # Cancellation
    /// Only the place in the queue is lost.
    pub async fn reserve(&self) -> Result<Option<Reservation<'_, T>>, Cancelled> {
        Ok(self.0.room.take("channel send").await?.then(|| Reservation(self)))
    }

    /// Whether every receiver is gone.
    #[must_use]
    pub fn is_closed(&self) -> bool {
        self.0.room.is_closed()
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Sender<T> {
        self.0.senders.update(|count| count + 1);
        Sender(self.0.clone())
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.0.senders.update(|count| count - 1);
        self.0.close_if_drained();
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("closed", &self.is_closed()).finish_non_exhaustive()
    }
}

/// Room for one message, from [`Sender::reserve`]. Dropping it gives the room back.
#[must_use = "the room is given back at once unless it is used"]
pub struct Reservation<'a, T>(&'a Sender<T>);

impl<T> Reservation<'_, T> {
    /// Queues `message`, unless every receiver has gone meanwhile.
    ///
    /// # Errors
    /// [`SendError::Closed`] if they have.
    pub fn send(self, message: T) -> Result<(), SendError<T>> {
        let Sender(shared) = self.0;
        if shared.room.is_closed() {
            return Err(SendError::Closed(message));
        }
        // The room is now the message's, until it is received.
        mem::forget(self);
        shared.queue.borrow_mut().push_back(message);
        shared.messages.give();
        Ok(())
    }
}

impl<T> Drop for Reservation<'_, T> {
    fn drop(&mut self) {
        let Sender(shared) = self.0;
        shared.room.give();
    }
}

impl<T> fmt::Debug for Reservation<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").finish_non_exhaustive()
    }
}

/// The receiving end of a [`channel`]. What is still queued is dropped with the last one.
pub struct Receiver<T>(Rc<Shared<T>>);

impl<T> Receiver<T> {
    /// Waits for the next message. Gives `None` once every sender is gone and the queue is empty.
    ///
    /// # Cancellation
    /// A message is either returned or left in the queue, also if this future is dropped.
    pub fn recv(&self) -> impl Future<Output = Result<Option<T>, Cancelled>> {
        self.recv_as("channel recv")
    }

    pub(super) async fn recv_as(&self, name: &'static str) -> Result<Option<T>, Cancelled> {
        Ok(self.0.messages.take(name).await?.then(|| self.0.pop()))
    }

    /// Takes a message that no waiter is owed, if there is one. It works in a cancelled scope too.
    #[must_use]
    pub fn try_recv(&self) -> Option<T> {
        self.0.messages.try_take().then(|| self.0.pop())
    }

    /// How many messages are queued.
    #[must_use]
    pub fn len(&self) -> usize {
        self.0.queue.borrow().len()
    }

    /// Whether no message is queued.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Receiver<T> {
        self.0.receivers.update(|count| count + 1);
        Receiver(self.0.clone())
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        self.0.receivers.update(|count| count - 1);
        if self.0.receivers.get() == 0 {
            self.0.room.close();
            // At once, since a message may hold the sender of a reply that somebody waits for.
            drop(self.0.queue.take());
        }
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Ends a timed send whose wait was cut short.
pub(crate) fn send_late<T>(
    message: T,
    try_send: impl FnOnce(T) -> Result<(), SendError<T>>,
) -> Result<(), SendError<T>> {
    if let Err(cancelled) = Core::current().check() {
        return Err(SendError::Cancelled(message, cancelled));
    }
    try_send(message).map_err(|error| match error {
        SendError::Full(message) => SendError::TimedOut(message),
        other => other,
    })
}

/// Why a message was not sent, and the message.
///
/// As an [`io::Error`] it is `BrokenPipe`, `WouldBlock`, `TimedOut` or the cancellation, and the
/// message is dropped.
#[derive(Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendError<T> {
    /// Every receiver is gone.
    Closed(T),
    /// There was no room. Only `try_send` gives this.
    Full(T),
    /// No room came in time. Only `send_timeout` gives this.
    TimedOut(T),
    /// The wait for room was cancelled.
    Cancelled(T, Cancelled),
}

impl<T> SendError<T> {
    /// The message that was not sent.
    #[must_use]
    pub fn into_inner(self) -> T {
        let (Self::Closed(message)
        | Self::Full(message)
        | Self::TimedOut(message)
        | Self::Cancelled(message, _)) = self;
        message
    }
}

impl<T> fmt::Debug for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed(_) => write!(f, "Closed(..)"),
            Self::Full(_) => write!(f, "Full(..)"),
            Self::TimedOut(_) => write!(f, "TimedOut(..)"),
            Self::Cancelled(_, cancelled) => write!(f, "Cancelled(.., {cancelled:?})"),
        }
    }
}

impl<T> fmt::Display for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed(_) => write!(f, "the channel has no receiver left"),
            Self::Full(_) => write!(f, "the channel is full"),
            Self::TimedOut(_) => write!(f, "the channel stayed full for too long"),
            Self::Cancelled(_, cancelled) => cancelled.fmt(f),
        }
    }
}

impl<T> Error for SendError<T> {}

impl<T> From<SendError<T>> for io::Error {
    fn from(error: SendError<T>) -> io::Error {
        match error {
            SendError::Closed(_) => Self::new(io::ErrorKind::BrokenPipe, SendError::Closed(())),
            SendError::Full(_) => Self::new(io::ErrorKind::WouldBlock, SendError::Full(())),
            SendError::TimedOut(_) => Self::new(io::ErrorKind::TimedOut, SendError::TimedOut(())),
            SendError::Cancelled(_, cancelled) => cancelled.into(),
        }
    }
}
