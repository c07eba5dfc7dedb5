//! A socket on its way from one core to another.

use super::Socket;
use crate::driver::SharedFd;
use crate::util::Local;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::{fmt, io};

/// A stream socket that belongs to no core, from [`Socket::detach`]. It is `Send`, and dropping it
/// closes the socket.
pub struct DetachedSocket {
    descriptor: Descriptor,
    unread: Vec<u8>,
    sent: u64,
}

enum Descriptor {
    Real(OwnedFd),
    /// Simulated cores share one thread.
    Simulated(Local<SharedFd>),
}

impl DetachedSocket {
    pub(super) fn new(handle: Rc<SharedFd>, unread: Vec<u8>) -> io::Result<DetachedSocket> {
        let sent = handle.sent.get();
        let descriptor = match Rc::try_unwrap(handle) {
            Ok(handle) if handle.fd().is_err() => Descriptor::Simulated(Local::new(handle)),
            Ok(handle) => Descriptor::Real(handle.into_fd()?),
            // The kernel still has the wait of a relay that was dropped.
            Err(shared) => Descriptor::Real(shared.fd()?.try_clone_to_owned()?),
        };
        Ok(DetachedSocket { descriptor, unread, sent })
    }

    /// The socket again, with all that it had received and not yet given out.
    #[must_use]
    pub fn attach(self) -> Socket {
        let handle = match self.descriptor {
            Descriptor::Real(fd) => SharedFd::new(fd),
            Descriptor::Simulated(handle) => Local::into_inner(handle),
        };
        handle.sent.set(self.sent);
        let socket = Socket::new(handle);
        socket.unread(&self.unread);
        socket
    }
}

impl fmt::Debug for DetachedSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DetachedSocket").field("unread", &self.unread.len()).finish_non_exhaustive()
    }
}
