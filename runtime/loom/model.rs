//! What `inbox.rs` is built from, in forms that loom can see into.

pub(crate) use loom::sync::atomic::{AtomicU8, AtomicUsize};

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

/// A channel that promises no more than the real one: a message may stay unseen until something
/// else orders the receiver after its sender. loom's own shows it at once, and would hide bugs.
pub(crate) mod mpsc {
    use super::AtomicUsize;
    use std::collections::VecDeque;
    use std::sync::atomic::Ordering;
    use std::sync::{Arc, Mutex};

    pub(crate) struct Channel<T> {
        sent: AtomicUsize,
        /// How many were taken, and the rest. loom switches threads only at its own operations.
        messages: Mutex<(usize, VecDeque<T>)>,
    }

    pub(crate) type Sender<T> = Arc<Channel<T>>;
    pub(crate) type Receiver<T> = Arc<Channel<T>>;

    pub(crate) fn channel<T>() -> (Sender<T>, Receiver<T>) {
        let messages = Mutex::new((0, VecDeque::new()));
        let channel = Arc::new(Channel { sent: AtomicUsize::new(0), messages });
        (channel.clone(), channel)
    }

    impl<T> Channel<T> {
        pub(crate) fn send(&self, message: T) -> Result<(), T> {
            self.sent.fetch_add(1, Ordering::Release);
            self.messages.lock().unwrap().1.push_back(message);
            Ok(())
        }

        pub(crate) fn try_iter(&self) -> impl Iterator<Item = T> {
            std::iter::from_fn(|| {
                let sent = self.sent.load(Ordering::Acquire);
                let (taken, rest) = &mut *self.messages.lock().unwrap();
                (*taken < sent).then(|| {
                    *taken += 1;
                    rest.pop_front().unwrap()
                })
            })
        }
    }
}
