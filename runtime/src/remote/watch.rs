//! A value that any thread can replace, and whose changes tasks can wait for.
//!
//! A receiver sees the latest value, and may skip those in between. It gets the value in an `Arc`,
//! which it can keep across waits without holding up a sender.
//!
//! ```
//! use ringfence::remote::watch;
//!
//! # ringfence::Runtime::new()?.block_on(async {
//! let (settings, mut current) = watch::channel(10);
//! assert_eq!(*current.get(), 10);
//! settings.send(20);
//! settings.send(30);
//! assert_eq!(current.changed().await?.as_deref(), Some(&30));
//! # std::io::Result::Ok(()) })?;
//! # std::io::Result::Ok(())
//! ```

use super::feed::{Feed, Reader, Writer};
use crate::error::Cancelled;
use crate::task::cancellable;
use std::fmt;
use std::future::ready;
use std::sync::Arc;

/// Makes a channel that holds `initial`, which the receiver counts as seen.
#[must_use]
pub fn channel<T>(initial: T) -> (Sender<T>, Receiver<T>) {
    let sender = Sender(Writer::new(1));
    sender.0.push(initial);
    let receiver = sender.subscribe();
    (sender, receiver)
}

fn latest<T>(feed: &Feed<T>) -> (u64, Arc<T>) {
    feed.at_or_after(0).expect("it always has a value")
}

/// The sending end of a watch [`channel`].
pub struct Sender<T>(Writer<T>);

impl<T> Sender<T> {
    /// Replaces the value, even if there is no receiver now, and returns the old one. It needs no
    /// runtime.
    pub fn send(&self, value: T) -> Arc<T> {
        self.0.push(value).expect("it always has a value")
    }

    /// The latest value.
    #[must_use]
    pub fn get(&self) -> Arc<T> {
        latest(&self.0.0).1
    }

    /// A receiver that counts the latest value as seen.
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

/// A receiving end of a watch [`channel`]. A clone has seen the same values.
pub struct Receiver<T>(Reader<T>);

impl<T> Receiver<T> {
    /// The latest value. It does not count as seen.
    #[must_use]
    pub fn get(&self) -> Arc<T> {
        latest(&self.0.feed).1
    }

    /// Waits for a value that it has not seen, and returns the latest. Gives `None` once the senders
    /// are gone and it has seen the last.
    ///
    /// # Cancellation
    /// A change is either returned or left for the next call, also if this future is dropped.
    pub async fn changed(&mut self) -> Result<Option<Arc<T>>, Cancelled> {
        Ok(self.0.wait("watch").await?.then(|| self.see()))
    }

    /// Waits until the latest value meets `condition`, which it may already. Gives `None` if the
    /// senders are gone and it does not.
    ///
    /// # Cancellation
    /// The values that did not meet it count as seen.
    pub async fn wait_for(
        &mut self,
        mut condition: impl FnMut(&T) -> bool,
    ) -> Result<Option<Arc<T>>, Cancelled> {
        cancellable("watch", ready(())).await?;
        let mut value = Some(self.see());
        while value.as_deref().is_some_and(|value| !condition(value)) {
            value = self.changed().await?;
        }
        Ok(value)
    }

    fn see(&mut self) -> Arc<T> {
        let (number, value) = latest(&self.0.feed);
        self.0.next = number + 1;
        value
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Sender<T> {
        Sender(self.0.clone())
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Receiver<T> {
        Receiver(self.0.clone())
    }
}

impl<T: fmt::Debug> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sender").field(&self.get()).finish()
    }
}

impl<T: fmt::Debug> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receiver").field(&self.get()).finish()
    }
}
