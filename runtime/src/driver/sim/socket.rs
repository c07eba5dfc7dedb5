//! A simulated descriptor.

use super::network::{Network, Protocol, SocketId};
use super::{Errno, Thread, World};
use crate::driver::SharedFd;
use crate::driver::datagram::{Ecn, Received};
use socket2::{Domain, SockAddr, Type};
use std::cell::Cell;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::{io, iter};

/// Keeps a socket of the network open.
pub(in crate::driver) struct Socket {
    world: Rc<World>,
    id: SocketId,
    is_open: Cell<bool>,
}

fn protocol_of(kind: Type) -> Protocol {
    if kind == Type::STREAM { Protocol::Tcp } else { Protocol::Udp }
}

impl Socket {
    pub(super) fn new(world: &Rc<World>, id: SocketId) -> Socket {
        Socket { world: world.clone(), id, is_open: Cell::new(true) }
    }

    pub(super) fn open(thread: &Thread, domain: Domain, kind: Type) -> io::Result<Socket> {
        let protocol = protocol_of(kind);
        if ![Domain::IPV4, Domain::IPV6].contains(&domain) {
            let message = "the simulator has TCP and UDP sockets only: test this on a real driver";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        if thread.is_dead() {
            return Err(io::Error::from_raw_os_error(libc::ESRCH));
        }
        let id =
            thread.world.network.borrow_mut().open(thread.host(), protocol, domain == Domain::IPV6);
        Ok(Socket::new(&thread.world, id))
    }

    /// Its id, if it belongs to `world`.
    pub(super) fn id_in(&self, world: &Rc<World>) -> Option<SocketId> {
        (self.is_open.get() && Rc::ptr_eq(&self.world, world)).then_some(self.id)
    }

    fn call<T>(&self, call: impl FnOnce(&mut Network) -> Result<T, Errno>) -> io::Result<T> {
        let network = &mut *self.world.network.borrow_mut();
        let result = if network.has(self.id) { call(network) } else { Err(libc::EBADF) };
        result.map_err(io::Error::from_raw_os_error)
    }

    pub(in crate::driver) fn bind(&self, address: &SockAddr) -> io::Result<()> {
        self.call(|network| network.bind(self.id, address.as_socket().ok_or(libc::EAFNOSUPPORT)?))
    }

    pub(in crate::driver) fn set_reuse_port(&self, shares: bool) -> io::Result<()> {
        self.call(|network| {
            network.share_port(self.id, shares);
            Ok(())
        })
    }

    pub(in crate::driver) fn listen(&self, backlog: i32) -> io::Result<()> {
        self.call(|network| network.listen(self.id, backlog as usize))
    }

    pub(in crate::driver) fn local_addr(&self) -> io::Result<SockAddr> {
        self.call(|network| Ok(network.local_addr(self.id).into()))
    }

    pub(in crate::driver) fn peer_addr(&self) -> io::Result<SockAddr> {
        self.call(|network| network.peer_addr(self.id).map(Into::into))
    }

    pub(in crate::driver) fn has_peer_finished(&self) -> bool {
        self.call(|network| network.has_peer_finished(self.id)).unwrap_or(false)
    }

    /// `parts` are not all empty.
    pub(in crate::driver) fn send(&self, parts: &[io::IoSlice<'_>]) -> io::Result<usize> {
        self.call(|network| network.send(self.id, || parts.iter().map(|part| &**part)))
    }

    pub(in crate::driver) fn connect_datagram(&self, address: &SockAddr) -> io::Result<()> {
        let address = address.as_socket().ok_or(libc::EAFNOSUPPORT);
        self.call(|network| network.connect_datagram(self.id, address?))
    }

    /// `route` is the source and the receiver, if they are named.
    pub(in crate::driver) fn send_datagram(
        &self,
        bytes: &[u8],
        route: (Option<IpAddr>, Option<SocketAddr>),
        ecn: Ecn,
    ) -> io::Result<()> {
        self.call(|network| network.send_datagram(self.id, bytes, route, ecn))
    }

    pub(in crate::driver) fn receive_datagram(&self) -> io::Result<Received<Vec<u8>>> {
        self.call(|network| network.receive_datagram(self.id))
    }

    /// It ignores all but the one that `report_ancillary_data` always sets.
    pub(in crate::driver) fn set_option(&self, level: i32, name: i32) -> io::Result<()> {
        match (level, name) {
            (libc::SOL_IP, libc::IP_RECVTOS) => self.call(|it| it.report_ancillary_data(self.id)),
            _ => Ok(()),
        }
    }

    pub(in crate::driver) fn stand_in(&self) -> io::Result<OwnedFd> {
        self.call(|network| Ok(network.stand_in(self.id)))?
    }

    pub(in crate::driver) fn abort(&self) {
        self.world.network.borrow_mut().abort(self.id);
    }

    pub(in crate::driver) fn close(&self) {
        if self.is_open.replace(false) {
            self.world.network.borrow_mut().release(self.id);
        }
    }

    pub(in crate::driver) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.call(|network| network.shutdown(self.id, how))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.close();
    }
}

impl Thread {
    /// The socket that `fd` stands in for.
    pub(crate) fn exchange(&self, fd: &OwnedFd, kind: Type) -> Option<SharedFd> {
        let id = self.world.network.borrow_mut().exchange(fd, self.host(), protocol_of(kind))?;
        Some(SharedFd::simulated(Socket::new(&self.world, id)))
    }
}

impl SharedFd {
    /// The connections that wait at a simulated listener. They cannot be accepted from its stand-in.
    pub(crate) fn simulated_backlog(&self) -> impl Iterator<Item = SharedFd> {
        iter::from_fn(|| {
            let listener = self.as_simulated()?;
            let (id, _) = listener.call(|network| network.accept(listener.id)).ok()?;
            Some(SharedFd::simulated(Socket::new(&listener.world, id)))
        })
    }
}
