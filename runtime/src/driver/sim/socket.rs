//! A simulated descriptor.

use super::tcp::{Errno, Network, SocketId};
use socket2::{Domain, SockAddr, Type};
use std::cell::{Cell, RefCell};
use std::io;
use std::net::Shutdown;
use std::rc::Rc;

/// Keeps a socket of the network open.
pub(in crate::driver) struct Socket {
    network: Rc<RefCell<Network>>,
    id: SocketId,
    is_open: Cell<bool>,
}

impl Socket {
    pub(super) fn new(network: &Rc<RefCell<Network>>, id: SocketId) -> Socket {
        Socket { network: network.clone(), id, is_open: Cell::new(true) }
    }

    pub(super) fn open(
        network: &Rc<RefCell<Network>>,
        domain: Domain,
        kind: Type,
    ) -> io::Result<Socket> {
        if kind != Type::STREAM || ![Domain::IPV4, Domain::IPV6].contains(&domain) {
            let message = "the simulator has TCP sockets only: test this on a real driver";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        Ok(Socket::new(network, network.borrow_mut().open(domain == Domain::IPV6)))
    }

    /// Its id, if it belongs to `network`.
    pub(super) fn id_in(&self, network: &Rc<RefCell<Network>>) -> Option<SocketId> {
        (self.is_open.get() && Rc::ptr_eq(&self.network, network)).then_some(self.id)
    }

    fn call<T>(&self, call: impl FnOnce(&mut Network) -> Result<T, Errno>) -> io::Result<T> {
        call(&mut self.network.borrow_mut()).map_err(io::Error::from_raw_os_error)
    }

    pub(in crate::driver) fn bind(&self, address: &SockAddr) -> io::Result<()> {
        self.call(|network| network.bind(self.id, address.as_socket().ok_or(libc::EAFNOSUPPORT)?))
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

    pub(in crate::driver) fn abort(&self) {
        self.network.borrow_mut().abort(self.id);
    }

    pub(in crate::driver) fn close(&self) {
        if self.is_open.replace(false) {
            self.network.borrow_mut().close(self.id);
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
