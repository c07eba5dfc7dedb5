//! Noticing that the process is the child of a `fork`.
//!
//! A child has none of its parent's other threads, and shares its rings and epoll instances.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made. It differs in every child that `fork` makes later.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub(crate) fn current() -> Process {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static COUNTING: Once = Once::new();
        // SAFETY: the handler only adds to an atomic, which is async-signal-safe.
        COUNTING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Process(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}
