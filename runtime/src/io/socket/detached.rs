//! A socket on its way from one core to another.

use super::Socket;
use crate::context::simulation;
use crate::driver::SharedFd;
use socket2::Type;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::{fmt, io};

/// A stream socket that belongs to no core, from [`Socket::detach`]. It is `Send`, and dropping it
/// closes the socket.
pub struct DetachedSocket {
    /// For a simulated socket, a stand-in.
    fd: OwnedFd,
    unread: Vec<u8>,
    sent: u64,
}

impl DetachedSocket {
    pub(super) fn new(handle: Rc<SharedFd>, unread: Vec<u8>) -> io::Result<DetachedSocket> {
        let sent = handle.sent.get();
        let fd = match Rc::try_unwrap(handle) {
            Ok(handle) => handle.into_fd()?,
            // The kernel still has the wait of a relay that was dropped.
            Err(shared) => shared.duplicate()?,
        };
        Ok(DetachedSocket { fd, unread, sent })
    }

    /// The socket again, with all that it had received and not yet given out.
    #[must_use]
    pub fn attach(self) -> Socket {
        let handle =
            simulation::exchange(&self.fd, Type::STREAM).unwrap_or_else(|| SharedFd::new(self.fd));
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
