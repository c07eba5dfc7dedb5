//! Socket addresses of any family.

use socket2::SockAddr;
use std::fmt;
use std::net::SocketAddr;

/// The address of a [`Socket`](super::Socket).
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address(pub(super) SockAddr);

impl Address {
    /// The IP address and port, if it is of that kind.
    pub fn as_ip(&self) -> Option<SocketAddr> {
        self.0.as_socket()
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Address {
        Address(address.into())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_ip() {
            Some(address) => address.fmt(f),
            None => self.0.fmt(f),
        }
    }
}
