//! A channel in which every receiver gets every message, between any threads.
//!
//! Sending never waits. A receiver that falls more than the capacity behind is told how many messages
//! it has missed, and goes on from the oldest that is left.
//!
//! ```
//! use ringfence::remote::broadcast;
//!
//! # ringfence::Runtime::new()?.block_on(async {
//! let (orders, mut billing) = broadcast::channel(16);
//! let mut shipping = orders.subscribe();
//! orders.send("order 7")?;
//! assert_eq!([billing.recv().await?, shipping.recv().await?], [Some("order 7"); 2]);
//! # std::io::Result::Ok(()) })?;
//! # std::io::Result::Ok(())
//! ```

use super::feed::{Reader, Writer};
use crate::error::Cancelled;
use crate::sync::SendError;
use std::error::Error;
use std::{fmt, io, mem};

/// Makes a channel that keeps the latest `capacity` messages, whether or not they have been received.
///
/// # Panics
/// If `capacity` is zero.
#[track_caller]
#[must_use]
pub fn channel<T: Clone>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    assert!(capacity > 0, "a broadcast of capacity 0 would lose every message: use 1 or more");
    let sender = Sender(Writer::new(capacity));
    let receiver = sender.subscribe();
    (sender, receiver)
}

/// The sending end of a broadcast [`channel`].
#[derive(Clone)]
pub struct Sender<T>(Writer<T>);

impl<T> Sender<T> {
    /// Sends `message`, and returns how many receivers there are. It needs no runtime.
    ///
    /// # Errors
    /// [`SendError::Closed`] if there are none now. More can still [`subscribe`](Self::subscribe).
    pub fn send(&self, message: T) -> Result<usize, SendError<T>> {
        let receivers = self.receiver_count();
        if receivers == 0 {
            return Err(SendError::Closed(message));
        }
        self.0.push(message);
        Ok(receivers)
    }

    /// A receiver of the messages that are sent from now on.
    #[must_use]
    pub fn subscribe(&self) -> Receiver<T> {
        Receiver(self.0.subscribe())
    }

    /// How many receivers there are.
    #[must_use]
    pub fn receiver_count(&self) -> usize {
        self.0.0.readers()
    }
}

/// A receiving end of a broadcast [`channel`]. A clone goes on from the same message.
#[derive(Clone)]
pub struct Receiver<T>(Reader<T>);

impl<T: Clone> Receiver<T> {
    /// Waits for the next message. Gives `None` once the senders are gone and it has had them all.
    ///
    /// # Errors
    /// [`RecvError::Lagged`], once, if it has missed messages.
    ///
    /// # Cancellation
    /// A message is either returned or left for the next call, also if this future is dropped.
    pub async fn recv(&mut self) -> Result<Option<T>, RecvError> {
        self.0.wait("broadcast").await?;
        self.try_recv()
    }

    /// Takes the next message if there is one. It works in a cancelled scope, and needs no runtime.
    ///
    /// # Errors
    /// As for [`recv`](Self::recv).
    pub fn try_recv(&mut self) -> Result<Option<T>, RecvError> {
        let Reader { feed, next } = &mut self.0;
        let Some((number, message)) = feed.at_or_after(*next) else { return Ok(None) };
        if number > *next {
            return Err(RecvError::Lagged(number - mem::replace(next, number)));
        }
        let message = T::clone(&message);
        *next += 1;
        Ok(Some(message))
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("receivers", &self.receiver_count()).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").finish_non_exhaustive()
    }
}

/// Why a broadcast [`Receiver`] gave no message. As an [`io::Error`] it is `Other` or the cancellation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecvError {
    /// It has missed this many. The next call gives the oldest that is left.
    Lagged(u64),
    /// The wait was cancelled.
    Cancelled(Cancelled),
}

impl fmt::Display for RecvError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lagged(count) => {
                write!(f, "the receiver fell behind, and missed {count} of the messages")
            }
            Self::Cancelled(cancelled) => cancelled.fmt(f),
        }
    }
}

impl Error for RecvError {}

impl From<Cancelled> for RecvError {
    fn from(cancelled: Cancelled) -> RecvError {
        RecvError::Cancelled(cancelled)
    }
}

impl From<RecvError> for io::Error {
    fn from(error: RecvError) -> io::Error {
        match error {
            RecvError::Lagged(_) => io::Error::other(error),
            RecvError::Cancelled(cancelled) => cancelled.into(),
        }
    }
}
