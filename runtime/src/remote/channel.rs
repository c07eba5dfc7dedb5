//! A bounded queue between any threads.

use std::sync::{Arc, Mutex};

crate::sync::channel_ends!("remote", Arc, Mutex, "remote send", "remote recv");

impl<T> Receiver<T> {
    /// Waits for a message, and appends all that are there to `batch`, under one lock. Returns how
    /// many, which is 0 only where [`recv`](Self::recv) would give `None`.
    ///
    /// # Cancellation
    /// As for [`recv`](Self::recv).
    pub async fn recv_all(&self, batch: &mut Vec<T>) -> Result<usize, Cancelled> {
        let before = batch.len();
        let drain = |queue: &mut Queue<T>, to_wake: &mut _| queue.pop_all(batch, to_wake);
        with_permit("remote recv", &*self.0, |queue| &mut queue.messages, drain).await?;
        Ok(batch.len() - before)
    }
}
