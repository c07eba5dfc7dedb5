//! Descriptors, and the set-up calls that never wait.

use super::registry::Registration;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, SockAddr, SockRef, Type};
use std::cell::{Cell, RefCell};
use std::io;
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::time::Duration;

/// An open descriptor. Requests share it, so it closes only after the last has ended (rule 3).
pub(crate) struct SharedFd {
    /// Declared first, so that it goes while the descriptor is open.
    pub(super) registration: RefCell<Option<Registration>>,
    descriptor: Descriptor,
    /// Bytes that the kernel has taken from sends.
    pub(crate) sent: Cell<u64>,
    /// Its only requests are waits for readiness.
    pub(super) is_only_polled: bool,
    /// Its owner marks it as blocked in epoll before each wait to read.
    pub(super) reports_blocked_reads: Cell<bool>,
}

enum Descriptor {
    Real(Fd),
    /// Boxed, so that the feature adds little to a real handle.
    #[cfg(feature = "sim")]
    Simulated(Box<super::sim::Socket>),
}

/// An owned descriptor, or -1 once it has been taken.
struct Fd(Cell<RawFd>);

impl Fd {
    fn get(&self) -> io::Result<BorrowedFd<'_>> {
        match self.0.get() {
            -1 => Err(io::Error::from_raw_os_error(libc::EBADF)),
            // SAFETY: it is ours, and `take` is not called while it is borrowed.
            fd => Ok(unsafe { BorrowedFd::borrow_raw(fd) }),
        }
    }

    /// # Safety
    /// Nothing from [`get`](Self::get) may still be in use.
    unsafe fn take(&self) -> Option<OwnedFd> {
        let fd = self.0.replace(-1);
        // SAFETY: it was ours, and is given up once.
        (fd != -1).then(|| unsafe { OwnedFd::from_raw_fd(fd) })
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        // SAFETY: nothing borrows what is being dropped.
        drop(unsafe { self.take() });
    }
}

/// Makes a call that the kernel's sockets and the simulator's both have.
macro_rules! on_socket {
    ($fd:ident.$call:ident($($argument:ident)?)) => {
        match &$fd.descriptor {
            Descriptor::Real(fd) => SockRef::from(&fd.get()?).$call($($argument)?),
            #[cfg(feature = "sim")]
            Descriptor::Simulated(socket) => socket.$call($($argument)?),
        }
    };
}

impl SharedFd {
    /// Takes over a descriptor, which must be non-blocking unless it is a regular file.
    pub(crate) fn new(fd: OwnedFd) -> SharedFd {
        SharedFd::of(Descriptor::Real(Fd(Cell::new(fd.into_raw_fd()))))
    }

    /// Promises that its only requests will be waits for readiness.
    pub(crate) fn only_polled(self) -> SharedFd {
        SharedFd { is_only_polled: true, ..self }
    }

    fn of(descriptor: Descriptor) -> SharedFd {
        SharedFd {
            registration: RefCell::new(None),
            descriptor,
            sent: Cell::new(0),
            is_only_polled: false,
            reports_blocked_reads: Cell::new(false),
        }
    }

    pub(crate) fn socket(domain: Domain, kind: Type) -> io::Result<SharedFd> {
        #[cfg(feature = "sim")]
        if let Some(thread) = super::sim::Thread::current() {
            return thread.socket(domain, kind);
        }
        Ok(SharedFd::new(socket2::Socket::new(domain, kind.nonblocking(), None)?.into()))
    }

    /// The real descriptor. A simulated socket has none.
    pub(crate) fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        match &self.descriptor {
            Descriptor::Real(fd) => fd.get(),
            #[cfg(feature = "sim")]
            Descriptor::Simulated(_) => Err(no_descriptor()),
        }
    }

    /// The descriptor's number, or -1, which every system call refuses, if there is none.
    #[inline]
    pub(crate) fn raw(&self) -> RawFd {
        match &self.descriptor {
            Descriptor::Real(fd) => fd.0.get(),
            #[cfg(feature = "sim")]
            Descriptor::Simulated(_) => -1,
        }
    }

    /// Another descriptor for the same thing. For a simulated socket that is a stand-in.
    pub(crate) fn duplicate(&self) -> io::Result<OwnedFd> {
        match &self.descriptor {
            Descriptor::Real(fd) => fd.get()?.try_clone_to_owned(),
            #[cfg(feature = "sim")]
            Descriptor::Simulated(socket) => socket.stand_in(),
        }
    }

    /// A simulated socket gives a stand-in.
    pub(crate) fn into_fd(self) -> io::Result<OwnedFd> {
        #[cfg(feature = "sim")]
        if let Some(socket) = self.as_simulated() {
            return socket.stand_in();
        }
        self.fd()?;
        // SAFETY: nothing else has the handle.
        Ok(unsafe { self.release() }.expect("it has a descriptor"))
    }

    /// Gives up the descriptor now, though requests still share the handle. They end when they are
    /// cancelled, or fail at their next attempt. A simulated socket closes.
    ///
    /// # Safety
    /// Nothing from [`fd`](Self::fd) may still be in use, and every request that has the handle
    /// must be one that [waits in epoll](super::Request::ring_route).
    pub(crate) unsafe fn release(&self) -> Option<OwnedFd> {
        self.registration.borrow_mut().iter_mut().for_each(Registration::stop);
        match &self.descriptor {
            // SAFETY: the caller's promise.
            Descriptor::Real(fd) => unsafe { fd.take() },
            #[cfg(feature = "sim")]
            Descriptor::Simulated(socket) => {
                socket.close();
                None
            }
        }
    }

    pub(crate) fn bind(&self, address: &SockAddr) -> io::Result<()> {
        on_socket!(self.bind(address))
    }

    pub(crate) fn set_reuse_port(&self, shares: bool) -> io::Result<()> {
        on_socket!(self.set_reuse_port(shares))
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

    pub(crate) fn has_peer_finished(&self) -> bool {
        match &self.descriptor {
            Descriptor::Real(fd) => fd.get().is_ok_and(|fd| {
                let wanted = PollFd::new(fd, PollFlags::from_bits_retain(libc::POLLRDHUP));
                poll(&mut [wanted], PollTimeout::ZERO) == Ok(1)
            }),
            #[cfg(feature = "sim")]
            Descriptor::Simulated(socket) => socket.has_peer_finished(),
        }
    }

    /// Makes the close a reset. That fails only where there is no connection to reset.
    pub(crate) fn reset_on_close(&self) {
        match &self.descriptor {
            Descriptor::Real(fd) => {
                _ = fd.get().and_then(|fd| SockRef::from(&fd).set_linger(Some(Duration::ZERO)))
            }
            #[cfg(feature = "sim")]
            Descriptor::Simulated(socket) => socket.abort(),
        }
    }

    /// Called directly, because `IORING_OP_SHUTDOWN` always takes a worker thread.
    pub(crate) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        match on_socket!(self.shutdown(how)) {
            // The connection is over already, perhaps by a reset, which a receive or a send reports.
            Err(error) if error.raw_os_error() == Some(libc::ENOTCONN) => Ok(()),
            outcome => outcome,
        }
    }
}

#[cfg(feature = "sim")]
impl SharedFd {
    pub(super) fn simulated(socket: super::sim::Socket) -> SharedFd {
        SharedFd::of(Descriptor::Simulated(Box::new(socket)))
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
