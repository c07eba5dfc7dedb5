//! What a core needs of its driver when it sleeps inside tokio, and not in the backend.

use super::{Dispatcher, Tick};
use std::cmp::Reverse;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

impl Dispatcher {
    /// A descriptor that becomes readable when a [quiet](Self::is_quiet) driver has news.
    pub(crate) fn duplicate_descriptor(&self) -> io::Result<OwnedFd> {
        let raw = self.backend.descriptor().ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the backend keeps it open.
        unsafe { BorrowedFd::borrow_raw(raw) }.try_clone_to_owned()
    }

    /// Whether nothing is left to start, to cancel or to reap.
    pub(crate) fn is_quiet(&mut self) -> bool {
        self.unstarted.is_empty()
            && self.uncancelled.is_empty()
            && self.table.events.is_empty()
            && self.backend.is_quiet()
    }

    /// When a cancel must be sent again.
    pub(crate) fn next_retry(&self) -> Option<Tick> {
        self.retries.peek().map(|&Reverse((due, ..))| due)
    }
}
