//! Waking tasks on any core, with no message.

use crate::error::Cancelled;
use crate::sync::{FairPermits, Lock, with_permit};
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

/// Wakes one waiting task, or all of them, from any thread.
///
/// ```
/// # ringfence::Runtime::new()?.block_on(async {
/// let work_is_ready = ringfence::remote::Notify::new();
/// work_is_ready.notify_one(); // kept, since nobody waits yet
/// work_is_ready.notified().await?;
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Default)]
pub struct Notify {
    /// A wait holds the permits that were here when it was made. `notify_waiters` closes those, and
    /// puts new ones here.
    current: Mutex<Arc<Mutex<FairPermits>>>,
}

impl Notify {
    /// One with no notification kept.
    #[must_use]
    pub fn new() -> Notify {
        Notify::default()
    }

    /// Ends the oldest wait. If there is none it ends the next, and several such calls count as one.
    pub fn notify_one(&self) {
        self.current.update(|current, to_wake| {
            let mut permits = current.locked();
            if permits.free() == 0 {
                permits.give(1, to_wake);
            }
        });
    }

    /// Ends every wait that has been made, even one that has not been polled. Nothing is kept.
    pub fn notify_waiters(&self) {
        self.current.update(|current, to_wake| {
            if Arc::strong_count(current) > 1 {
                let ended = mem::take(current);
                let mut ended = ended.locked();
                current.locked().give(ended.free().min(1), to_wake);
                ended.close(to_wake);
            }
        });
    }

    /// Waits for a notification. To miss no [`notify_waiters`](Self::notify_waiters), call this, then
    /// check your condition, and then await.
    ///
    /// # Cancellation
    /// A `notify_one` that was meant for this wait either ends it, or goes to the next.
    pub fn notified(&self) -> impl Future<Output = Result<(), Cancelled>> + use<> {
        self.notified_as("notify")
    }

    pub(super) fn notified_as(
        &self,
        name: &'static str,
    ) -> impl Future<Output = Result<(), Cancelled>> + use<> {
        let permits = Arc::clone(&self.current.locked());
        async move { with_permit(name, &*permits, |permits| permits, |_, _| ()).await.map(drop) }
    }
}

impl fmt::Debug for Notify {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notify").finish_non_exhaustive()
    }
}
