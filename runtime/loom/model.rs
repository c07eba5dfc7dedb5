//! What `inbox.rs` is built from, in forms that loom can see into.

pub(crate) use loom::sync::{Mutex, atomic::AtomicU8};

/// Low enough for a model to pass.
pub(crate) const WAKE_LIMIT: usize = 2;

pub(crate) type Doorbell = std::sync::Arc<EventFd>;

/// A ring ends one wait, now or later, as with both real backends.
#[derive(Default)]
pub(crate) struct EventFd {
    bell: loom::sync::Notify,
    /// Hidden from loom, so that counting orders nothing.
    pub(crate) writes: std::sync::atomic::AtomicU64,
}

impl EventFd {
    pub(crate) fn ring(&self) {
        self.writes.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        self.bell.notify();
    }

    pub(crate) fn wait(&self) {
        self.bell.wait();
    }
}
