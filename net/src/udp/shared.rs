//! One UDP port for all cores.

use super::{UdpOptions, UdpSocket};
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};

/// A UDP port on which every core has a socket of its own, and the kernel spreads the senders. Each
/// sender keeps to one socket, as long as none is added or dropped.
///
/// As with a [`SharedPort`](crate::SharedPort), binding it fails with `AddrInUse` if another server
/// has the port. It is `Send + Sync`.
///
/// ```
/// use ringfence_net::SharedUdpPort;
///
/// let port = SharedUdpPort::bind(([127, 0, 0, 1], 0).into())?;
/// let addresses = ringfence::Cores::new().count(2).run(async |_| {
///     let socket = port.socket()?;
///     // Serve from `socket` here.
///     socket.local_addr()
/// })?;
/// assert_eq!(addresses, [port.local_addr(); 2]);
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct SharedUdpPort {
    /// Those of the sockets that join the first.
    options: UdpOptions,
    addr: SocketAddr,
    /// The socket that claimed the port, until a core takes it.
    first: Mutex<Option<OwnedFd>>,
}

impl SharedUdpPort {
    /// Claims `addr`, and keeps the datagrams that arrive from now on. With port 0, all cores share
    /// the one that is chosen. [`UdpOptions::bind_shared`] can set options first.
    pub fn bind(addr: SocketAddr) -> io::Result<SharedUdpPort> {
        UdpOptions::new().bind_shared(addr)
    }

    pub(super) fn new(options: UdpOptions, addr: SocketAddr) -> io::Result<SharedUdpPort> {
        // Bound with either option, it would join another server's port, and take some of its senders.
        let options = options.reuse_address(false).reuse_port(false);
        let first = options.bind(addr)?;
        first.socket.set_reuse_port(true)?;
        let (addr, fd) = (first.local_addr()?, first.socket.try_clone_fd()?);
        Ok(SharedUdpPort { options: options.reuse_port(true), addr, first: Mutex::new(Some(fd)) })
    }

    /// The address that it is bound to.
    #[must_use]
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// A socket for the calling core. Each must be received from, since each gets its share.
    pub fn socket(&self) -> io::Result<UdpSocket> {
        match self.first.lock().unwrap_or_else(PoisonError::into_inner).take() {
            Some(fd) => UdpSocket::from_std(fd.into()),
            None => self.options.bind(self.addr),
        }
    }
}
