//! A bounded queue between any threads.

use crate::error::Cancelled;
use crate::sync::{FairPermits, SendError, send_late};
use crate::task::cancellable;
use crate::time::within;
use crate::util::lock;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};
use std::time::Duration;
use std::{fmt, mem};

/// Makes a queue between cores that holds at most `capacity` messages. Both ends can be cloned or
/// shared, each message goes to one receiver, and waiters are served in order of arrival.
///
/// # Panics
/// If `capacity` is zero.
#[track_caller]
#[must_use]
pub fn channel<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    assert!(capacity > 0, "a channel between cores needs room for a message: use 1 or more");
    let state = Arc::new(Mutex::new(State {
        queue: VecDeque::new(),
        room: FairPermits::new(capacity),
        messages: FairPermits::new(0),
        senders: 1,
        receivers: 1,
    }));
    (Sender(state.clone()), Receiver(state))
}

/// A message enters and leaves the queue only in a poll that returns, so no dropped future holds one.
struct State<T> {
    queue: VecDeque<T>,
    /// Closed once the receivers are gone.
    room: FairPermits,
    /// Closed once the senders are gone and the queue is empty.
    messages: FairPermits,
    senders: usize,
    receivers: usize,
}

type Locked<'a, T> = MutexGuard<'a, State<T>>;

/// Needs a permit of `room`.
#[inline]
fn push<T>(mut state: Locked<'_, T>, message: T) {
    state.queue.push_back(message);
    let receiver = state.messages.give();
    drop(state);
    receiver.into_iter().for_each(Waker::wake);
}

/// Needs a permit of `messages`.
#[inline]
fn pop<T>(mut state: Locked<'_, T>) -> T {
    let message = state.queue.pop_front().expect("each permit has its message");
    let sender = state.room.give();
    unlock(state, sender);
    message
}

/// Unlocks and wakes `senders`, and the receivers too if nothing more can come.
#[inline]
fn unlock<T>(mut state: Locked<'_, T>, senders: impl IntoIterator<Item = Waker>) {
    let receivers = (state.senders == 0 && state.queue.is_empty()).then(|| state.messages.close());
    drop(state);
    senders.into_iter().chain(receivers.into_iter().flatten()).for_each(Waker::wake);
}

/// A place in line at one of the two turnstiles.
struct InLine<'a, T> {
    state: &'a Mutex<State<T>>,
    fair_permits: fn(&mut State<T>) -> &mut FairPermits,
    ticket: Option<u64>,
}

impl<T> Drop for InLine<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let left = (self.fair_permits)(&mut lock(self.state)).leave(ticket);
            left.err().flatten().into_iter().for_each(Waker::wake);
        }
    }
}

/// Waits for a permit, and uses it under the same lock. Gives `None` if the turnstile is closed.
#[inline]
fn with_permit<'a, T, U>(
    name: &'static str,
    state: &'a Mutex<State<T>>,
    fair_permits: fn(&mut State<T>) -> &mut FairPermits,
    mut spend: impl FnMut(Locked<'a, T>) -> U,
) -> impl Future<Output = Result<Option<U>, Cancelled>> {
    let mut line = InLine { state, fair_permits, ticket: None };
    let turn = poll_fn(move |cx| {
        let line = &mut line;
        let mut waker = Some(cx.waker().clone());
        let mut state = lock(line.state);
        match (line.fair_permits)(&mut state).poll_take(&mut line.ticket, &mut waker) {
            Poll::Ready(true) => Poll::Ready(Some(spend(state))),
            Poll::Ready(false) => Poll::Ready(None),
            Poll::Pending => Poll::Pending,
        }
    });
    cancellable(name, turn)
}

/// The sending end of a [`channel`].
pub struct Sender<T>(Arc<Mutex<State<T>>>);

impl<T> Sender<T> {
    /// Waits for room, and queues `message`.
    ///
    /// # Errors
    /// [`SendError::Closed`] if every receiver is gone.
    ///
    /// # Cancellation
    /// As for [`sync::Sender::send`](crate::sync::Sender::send).
    pub async fn send(&self, message: T) -> Result<(), SendError<T>> {
        let mut message = Some(message);
        let queue = |state| push(state, message.take().expect("it is sent once"));
        let sent = with_permit("remote send", &self.0, |state| &mut state.room, queue).await;
        match (message, sent) {
            (None, _) => Ok(()),
            (Some(message), Ok(_)) => Err(SendError::Closed(message)),
            (Some(message), Err(cancelled)) => Err(SendError::Cancelled(message, cancelled)),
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

    /// Queues `message` if there is room now. It needs no runtime.
    ///
    /// # Errors
    /// [`SendError::Full`] if there is none, and [`SendError::Closed`] if every receiver is gone.
    pub fn try_send(&self, message: T) -> Result<(), SendError<T>> {
        let mut state = lock(&self.0);
        if state.room.take(1) == 0 {
            let refusal = if state.room.is_closed() { SendError::Closed } else { SendError::Full };
            return Err(refusal(message));
        }
        push(state, message);
        Ok(())
    }

    /// Waits for room for one message. Gives `None` if every receiver is gone.
    ///
    /// # Cancellation
    /// Only the place in line is lost.
    pub fn reserve(&self) -> impl Future<Output = Result<Option<Reservation<'_, T>>, Cancelled>> {
        with_permit("remote send", &self.0, |state| &mut state.room, |_| Reservation(self))
    }

    /// Whether every receiver is gone.
    #[must_use]
    pub fn is_closed(&self) -> bool {
        lock(&self.0).room.is_closed()
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Sender<T> {
        lock(&self.0).senders += 1;
        Sender(self.0.clone())
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        let mut state = lock(&self.0);
        state.senders -= 1;
        unlock(state, None);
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
        let Sender(state) = mem::ManuallyDrop::new(self).0;
        let state = lock(state);
        if state.room.is_closed() {
            return Err(SendError::Closed(message));
        }
        push(state, message);
        Ok(())
    }
}

impl<T> Drop for Reservation<'_, T> {
    fn drop(&mut self) {
        let next = lock(&self.0.0).room.give();
        next.into_iter().for_each(Waker::wake);
    }
}

/// The receiving end of a [`channel`]. Dropping the last one drops the messages that are queued.
pub struct Receiver<T>(Arc<Mutex<State<T>>>);

impl<T> Receiver<T> {
    /// Waits for the next message. Gives `None` once the senders are gone and the queue is empty.
    ///
    /// # Cancellation
    /// A message is either returned or left in the queue, also if this future is dropped.
    pub fn recv(&self) -> impl Future<Output = Result<Option<T>, Cancelled>> {
        with_permit("remote recv", &self.0, |state| &mut state.messages, pop)
    }

    /// Waits for a message, and appends all that are there to `batch`, under one lock. Returns how
    /// many, which is 0 only once the senders are gone and the queue is empty.
    ///
    /// # Cancellation
    /// As for [`recv`](Self::recv).
    pub async fn recv_all(&self, batch: &mut Vec<T>) -> Result<usize, Cancelled> {
        let drain = |mut state: Locked<'_, T>| {
            let count = 1 + state.messages.take(usize::MAX);
            batch.extend(state.queue.drain(..count));
            let senders: Vec<_> = (0..count).filter_map(|_| state.room.give()).collect();
            unlock(state, senders);
            count
        };
        let count = with_permit("remote recv", &self.0, |state| &mut state.messages, drain);
        Ok(count.await?.unwrap_or(0))
    }

    /// Takes a message if there is one. It works in a cancelled scope, and needs no runtime.
    #[must_use]
    pub fn try_recv(&self) -> Option<T> {
        let mut state = lock(&self.0);
        (state.messages.take(1) == 1).then(|| pop(state))
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Receiver<T> {
        lock(&self.0).receivers += 1;
        Receiver(self.0.clone())
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        let mut state = lock(&self.0);
        state.receivers -= 1;
        if state.receivers == 0 {
            // A queued request may hold the reply's sender, and somebody may wait for that.
            let (_unread, senders) = (mem::take(&mut state.queue), state.room.close());
            unlock(state, senders);
        }
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Reservation<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").finish_non_exhaustive()
    }
}
