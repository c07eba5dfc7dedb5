//! One value from any thread, in one allocation.

use crate::error::Cancelled;
use crate::sync::SendError;
use crate::task::cancellable;
use crate::util::lock;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::{fmt, mem};

/// Makes a channel for one value from another core, such as the reply to a message. Sending never
/// waits, and needs no runtime.
///
/// ```
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let (reply, mut answer) = ringfence::remote::oneshot();
/// std::thread::spawn(move || reply.send(42));
/// assert_eq!(answer.recv().await?, Some(42));
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[must_use]
pub fn oneshot<T>() -> (OneshotSender<T>, OneshotReceiver<T>) {
    let slot = Arc::new(Mutex::new(Slot::Empty(None)));
    (OneshotSender(Some(slot.clone())), OneshotReceiver(slot))
}

enum Slot<T> {
    Empty(Option<Waker>),
    Full(T),
    /// The value was taken, or an end is gone.
    Closed,
}

impl<T> Slot<T> {
    /// Takes the value, or gives `None` if there never will be one.
    fn take(&mut self) -> Poll<Option<T>> {
        if let Slot::Empty(_) = self {
            return Poll::Pending;
        }
        Poll::Ready(mem::replace(self, Slot::Closed).into_value())
    }

    fn into_value(self) -> Option<T> {
        if let Slot::Full(value) = self { Some(value) } else { None }
    }
}

/// The sending end of a [`oneshot`].
pub struct OneshotSender<T>(Option<Arc<Mutex<Slot<T>>>>);

impl<T> OneshotSender<T> {
    /// Sends `value`, in a cancelled scope too.
    ///
    /// # Errors
    /// [`SendError::Closed`], with the value, if the receiver is gone.
    pub fn send(mut self, value: T) -> Result<(), SendError<T>> {
        self.finish(Slot::Full(value)).map_or(Ok(()), |value| Err(SendError::Closed(value)))
    }

    /// Whether the receiver is gone, so that the value is no longer wanted.
    #[must_use]
    pub fn is_closed(&self) -> bool {
        self.0.as_ref().is_none_or(|slot| matches!(*lock(slot), Slot::Closed))
    }

    /// Leaves `last` for the receiver. Returns its value if the receiver is gone.
    fn finish(&mut self, mut last: Slot<T>) -> Option<T> {
        if let slot @ Slot::Empty(_) = &mut *lock(self.0.take().as_ref()?) {
            mem::swap(slot, &mut last);
        }
        if let Slot::Empty(Some(waker)) = &last {
            waker.wake_by_ref();
        }
        last.into_value()
    }
}

impl<T> Drop for OneshotSender<T> {
    fn drop(&mut self) {
        self.finish(Slot::Closed);
    }
}

/// The receiving end of a [`oneshot`].
pub struct OneshotReceiver<T>(Arc<Mutex<Slot<T>>>);

impl<T> OneshotReceiver<T> {
    /// Waits for the value. Gives `None` if the sender was dropped unused, or the value was taken.
    /// It takes `&mut self` because the one allocation has room for one waiter.
    ///
    /// # Cancellation
    /// The value is either returned or kept for the next call, also if this future is dropped.
    pub fn recv(&mut self) -> impl Future<Output = Result<Option<T>, Cancelled>> {
        let value = poll_fn(|cx| {
            // Declared first, so that it is dropped after the lock.
            let mut waker = Some(cx.waker().clone());
            let mut slot = lock(&self.0);
            if let Slot::Empty(previous) = &mut *slot {
                mem::swap(previous, &mut waker);
            }
            slot.take()
        });
        cancellable("remote oneshot", value)
    }

    /// Takes the value if it has come. It works in a cancelled scope, and needs no runtime.
    #[must_use]
    pub fn try_recv(&self) -> Option<T> {
        if let Poll::Ready(value) = lock(&self.0).take() { value } else { None }
    }
}

impl<T> Drop for OneshotReceiver<T> {
    fn drop(&mut self) {
        let _unread = mem::replace(&mut *lock(&self.0), Slot::Closed);
    }
}

impl<T> fmt::Debug for OneshotSender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OneshotSender").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for OneshotReceiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OneshotReceiver").finish_non_exhaustive()
    }
}
