//! Taking the connections that wait behind the one that a request has brought.

use super::SharedFd;
use super::registry::Registration;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{SockAddr, SockRef};
use std::io;

impl SharedFd {
    /// Takes a connection of a real listener, or fails with `EAGAIN`.
    pub(super) fn accept(&self) -> io::Result<(SharedFd, SockAddr)> {
        let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        let (stream, address) = SockRef::from(&self.fd()?).accept4(flags)?;
        Ok((SharedFd::new(stream.into()), address))
    }

    /// Takes a connection that is there already, with no request and so with no turn of the driver.
    /// `None` leaves it to a request.
    pub(crate) fn accept_waiting(&self) -> Option<io::Result<(SharedFd, SockAddr)>> {
        let (fd, registration) = (self.fd().ok()?, self.registration.borrow());
        let is_blocked = |it: &Registration| it.with_reading_side(|side| side.blocked);
        if registration.as_ref().and_then(is_blocked) == Some(true) {
            return None;
        }
        // An accept that finds nothing has made and freed a socket, which costs several polls.
        if poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(0) {
            match self.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => return None,
                accepted => return Some(accepted),
            }
        }
        // The next connection is an event, so the request need not try again before that.
        registration.as_ref()?.with_reading_side(|side| side.blocked = true);
        None
    }
}
