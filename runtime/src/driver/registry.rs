//! The descriptors that an epoll instance watches.

use super::OpId;
use crate::util::Process;
use nix::sys::epoll::Epoll;
use slab::Slab;
use std::cell::RefCell;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use std::rc::Weak;

/// The kernel tells epoll of each message that a datagram socket sends. So many of those cost several
/// times as much as leaving epoll and coming back.
const SENDS_WORTH_LEAVING: u32 = 256;

#[derive(Default)]
pub(super) struct Side {
    pub(super) blocked: bool,
    pub(super) waiting: Vec<OpId>,
}

pub(super) struct Source {
    /// For reading, and for writing.
    pub(super) sides: [Side; 2],
    /// A read that does not fill its buffer has taken all there is. That holds for TCP until it
    /// reports an end, an error or an urgent mark; a Unix socket also stops, unannounced, at a passed descriptor.
    pub(super) short_read_drains: bool,
    /// Set once a write has blocked. Before that, each datagram sent would be an event for nobody.
    pub(super) watches_writes: bool,
    /// Messages sent on a datagram socket since a request last waited for it.
    pub(super) sent_unawaited: u32,
}

pub(super) struct Registry {
    pub(super) epoll: Epoll,
    pub(super) sources: RefCell<Slab<Source>>,
    pub(super) process: Process,
}

/// A descriptor's registration, which its `SharedFd` drops before closing it or giving it away.
///
/// Closing is not enough: epoll watches the open file, which lives on in any duplicate.
pub(super) struct Registration {
    pub(super) registry: Weak<Registry>,
    pub(super) source: u32,
    /// `None` once the kernel no longer watches it.
    pub(super) fd: Option<RawFd>,
}

impl Registration {
    /// `None` once the epoll instance is gone.
    pub(super) fn with_reading_side<T>(&self, work: impl FnOnce(&mut Side) -> T) -> Option<T> {
        let registry = self.registry.upgrade()?;
        Some(work(&mut registry.sources.borrow_mut()[self.source as usize].sides[0]))
    }

    /// Counts messages that were sent. Returns whether the socket is so busy that it is better off
    /// unregistered until it next has to wait.
    #[inline]
    pub(super) fn is_wasted_after(&self, messages: usize) -> bool {
        let Some(registry) = self.registry.upgrade() else { return true };
        let source = &mut registry.sources.borrow_mut()[self.source as usize];
        source.sent_unawaited = source.sent_unawaited.saturating_add(messages as u32);
        source.sent_unawaited >= SENDS_WORTH_LEAVING
            && source.sides.iter().all(|side| side.waiting.is_empty())
    }

    /// Takes the descriptor out of epoll. Requests that wait for it stay, until they are cancelled.
    pub(super) fn stop(&mut self) {
        // The child of a fork shares the epoll instance, and would remove its parent's descriptor.
        let registry = self.registry.upgrade().filter(|registry| registry.process.is_current());
        if let Some((registry, fd)) = registry.zip(self.fd.take()) {
            let epoll = registry.epoll.0.as_raw_fd();
            // SAFETY: removing takes no event. It cannot fail, since the descriptor is still open.
            unsafe { libc::epoll_ctl(epoll, libc::EPOLL_CTL_DEL, fd, ptr::null_mut()) };
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.stop();
        if let Some(registry) = self.registry.upgrade() {
            registry.sources.borrow_mut().remove(self.source as usize);
        }
    }
}
