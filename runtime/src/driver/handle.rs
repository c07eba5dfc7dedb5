//! Descriptors, and the set-up calls that never wait.

use super::epoll::Watch;
use socket2::{Domain, SockAddr, SockRef, Type};
use std::cell::{Cell, RefCell};
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

/// An open descriptor. Requests share it, so it closes only after the last has ended (rule 3).
pub(crate) struct Handle {
    /// Declared first, so that it goes while the descriptor is open.
    pub(super) watch: RefCell<Option<Watch>>,
    fd: OwnedFd,
    /// Bytes that the kernel has taken from sends.
    pub(crate) sent: Cell<u64>,
}

impl Handle {
    /// Takes over a descriptor, which must be non-blocking unless it is a regular file.
    pub(crate) fn new(fd: OwnedFd) -> Handle {
        Handle { watch: RefCell::new(None), fd, sent: Cell::new(0) }
    }

    pub(crate) fn socket(domain: Domain, kind: Type) -> io::Result<Handle> {
        Ok(Handle::new(socket2::Socket::new(domain, kind.nonblocking(), None)?.into()))
    }

    /// The real descriptor. A simulated socket has none.
    pub(crate) fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.fd.as_fd())
    }

    /// The descriptor's number, or -1, which every system call refuses, if there is none.
    #[inline]
    pub(crate) fn raw(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    pub(crate) fn into_fd(self) -> io::Result<OwnedFd> {
        Ok(self.fd)
    }

    pub(crate) fn bind(&self, address: &SockAddr) -> io::Result<()> {
        SockRef::from(&self.fd).bind(address)
    }

    pub(crate) fn listen(&self, backlog: i32) -> io::Result<()> {
        SockRef::from(&self.fd).listen(backlog)
    }

    pub(crate) fn local_addr(&self) -> io::Result<SockAddr> {
        SockRef::from(&self.fd).local_addr()
    }

    pub(crate) fn peer_addr(&self) -> io::Result<SockAddr> {
        SockRef::from(&self.fd).peer_addr()
    }

    /// Called directly, because `IORING_OP_SHUTDOWN` always takes a worker thread.
    pub(crate) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        SockRef::from(&self.fd).shutdown(how)
    }
}
