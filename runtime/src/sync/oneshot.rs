//! A channel for one value.

use super::{Receiver, SendError, Sender, channel};
use crate::error::Cancelled;
use std::fmt;

/// Makes a channel for one value, such as the reply to a message. Sending never waits.
///
/// ```
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let (reply, answer) = ringfence::sync::oneshot();
/// reply.send(42)?;
/// assert_eq!(answer.recv().await?, Some(42));
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[must_use]
pub fn oneshot<T>() -> (OneshotSender<T>, OneshotReceiver<T>) {
    let (sender, receiver) = channel(1);
    (OneshotSender(sender), OneshotReceiver(receiver))
}

/// The sending end of a [`oneshot`].
pub struct OneshotSender<T>(Sender<T>);

impl<T> OneshotSender<T> {
    /// Sends `value`, in a cancelled scope too.
    ///
    /// # Errors
    /// [`SendError::Closed`], with the value, if the receiver is gone.
    pub fn send(self, value: T) -> Result<(), SendError<T>> {
        self.0.try_send(value)
    }

    /// Whether the receiver is gone, so that the value is no longer wanted.
    #[must_use]
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

impl<T> fmt::Debug for OneshotSender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OneshotSender").field(&self.0).finish()
    }
}

/// The receiving end of a [`oneshot`].
pub struct OneshotReceiver<T>(Receiver<T>);

impl<T> OneshotReceiver<T> {
    /// Waits for the value. Gives `None` if the sender was dropped unused, or the value was taken.
    ///
    /// # Cancellation
    /// The value is either returned or kept for the next call, also if this future is dropped.
    pub fn recv(&self) -> impl Future<Output = Result<Option<T>, Cancelled>> {
        self.0.recv_as("oneshot")
    }

    /// Takes the value if it has come. It works in a cancelled scope too.
    #[must_use]
    pub fn try_recv(&self) -> Option<T> {
        self.0.try_recv()
    }
}

impl<T> fmt::Debug for OneshotReceiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OneshotReceiver").field(&self.0).finish()
    }
}
