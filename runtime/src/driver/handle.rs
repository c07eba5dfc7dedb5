//! Descriptors, and the set-up calls that never wait.

use super::epoll::Watch;
use socket2::{Domain, SockAddr, SockRef, Type};
use std::cell::{Cell, RefCell};
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

/// An open descriptor. Requests share it, so it closes only after the last has ended (rule 3).
pub(crate) struct Handle {
    /// Declared first, so that it goes while the descriptor is open.
    pub(super) watch: RefCell<Option<Watch>>,
    descriptor: Descriptor,
    /// Bytes that the kernel has taken from sends.
    pub(crate) sent: Cell<u64>,
}

enum Descriptor {
    Real(OwnedFd),
    /// Boxed, so that the feature adds little to a real handle.
    #[cfg(feature = "sim")]
    Simulated(Box<super::sim::Socket>),
}

/// Makes a call that the kernel's sockets and the simulator's both have.
macro_rules! on_socket {
    ($handle:ident.$call:ident($($argument:ident)?)) => {
        match &$handle.descriptor {
            Descriptor::Real(fd) => SockRef::from(fd).$call($($argument)?),
            #[cfg(feature = "sim")]
            Descriptor::Simulated(socket) => socket.$call($($argument)?),
        }
    };
}

impl Handle {
    /// Takes over a descriptor, which must be non-blocking unless it is a regular file.
    pub(crate) fn new(fd: OwnedFd) -> Handle {
        Handle::of(Descriptor::Real(fd))
    }

    fn of(descriptor: Descriptor) -> Handle {
        Handle { watch: RefCell::new(None), descriptor, sent: Cell::new(0) }
    }

    pub(crate) fn socket(domain: Domain, kind: Type) -> io::Result<Handle> {
        Ok(Handle::new(socket2::Socket::new(domain, kind.nonblocking(), None)?.into()))
    }

    /// The real descriptor. A simulated socket has none.
    pub(crate) fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        match &self.descriptor {
            Descriptor::Real(fd) => Ok(fd.as_fd()),
            #[cfg(feature = "sim")]
            Descriptor::Simulated(_) => Err(no_descriptor()),
        }
    }

    /// The descriptor's number, or -1, which every system call refuses, if there is none.
    #[inline]
    pub(crate) fn raw(&self) -> RawFd {
        match &self.descriptor {
            Descriptor::Real(fd) => fd.as_raw_fd(),
            #[cfg(feature = "sim")]
            Descriptor::Simulated(_) => -1,
        }
    }

    pub(crate) fn into_fd(self) -> io::Result<OwnedFd> {
        match self.descriptor {
            Descriptor::Real(fd) => Ok(fd),
            #[cfg(feature = "sim")]
            Descriptor::Simulated(_) => Err(no_descriptor()),
        }
    }

    pub(crate) fn bind(&self, address: &SockAddr) -> io::Result<()> {
        on_socket!(self.bind(address))
    }

    pub(crate) fn listen(&self, backlog: i32) -> io::Result<()> {
        on_socket!(self.listen(backlog))
    }

    pub(crate) fn local_addr(&self) -> io::Result<SockAddr> {
        on_socket!(self.local_addr())
    }

    pub(crate) fn peer_addr(&self) -> io::Result<SockAddr> {
        on_socket!(self.peer_addr())
    }

    /// Makes the close a reset. That fails only where there is no connection to reset.
    pub(crate) fn reset_on_close(&self) {
        match &self.descriptor {
            Descriptor::Real(fd) => _ = SockRef::from(fd).set_linger(Some(Duration::ZERO)),
            #[cfg(feature = "sim")]
            Descriptor::Simulated(socket) => socket.abort(),
        }
    }

    /// Called directly, because `IORING_OP_SHUTDOWN` always takes a worker thread.
    pub(crate) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        on_socket!(self.shutdown(how))
    }
}

#[cfg(feature = "sim")]
impl Handle {
    pub(super) fn simulated(socket: super::sim::Socket) -> Handle {
        Handle::of(Descriptor::Simulated(Box::new(socket)))
    }

    pub(super) fn as_simulated(&self) -> Option<&super::sim::Socket> {
        match &self.descriptor {
            Descriptor::Real(_) => None,
            Descriptor::Simulated(socket) => Some(socket),
        }
    }
}

#[cfg(feature = "sim")]
fn no_descriptor() -> io::Error {
    let message = "a simulated socket has no descriptor: test this on a real driver";
    io::Error::new(io::ErrorKind::Unsupported, message)
}
